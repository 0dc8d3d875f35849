from importlib.util import find_spec

import numpy as np
import pytest

from inferd.plugins.executorch import reader
from inferd.sdk import LoadFailed
from tests.support import pte
from tests.support.opening import backends, opened

needs_runtime = pytest.mark.skipif(not find_spec("executorch"), reason="needs that extra")


def unary(path, operator, name="forward"):
    b = pte.Builder()
    x = b.tensor("float32", (4,))
    return b.save(path, [x], [b.kernel(operator, [x], b.tensor("float32", (4,)))], name)


def test_numpy_quantises_as_executorch_does(tmp_path):
    b = pte.Builder()
    x = b.tensor("float32", (8,))
    path = b.save(tmp_path / "m.pte", [x], [b.convert(x, "int8", 0.5, 1)])
    model = opened(path, heuristics={"heuristic::numpy::*": 200})
    given = np.array([0.25, 0.75, -0.25, 1.3, 3e38, -np.inf, np.nan, 62.9], "float32")
    assert model.run([given])[0].tolist() == [1, 3, 1, 4, 127, -128, -128, 127]


def test_a_tensor_at_the_address_of_another_is_a_view_of_it(tmp_path):
    b = pte.Builder()
    x = b.tensor("int8", (6,))
    path = b.save(tmp_path / "m.pte", [x], [b.tensor("int8", (2, 3), over=x)])
    model = opened(path, heuristics={"heuristic::numpy::*": 200})
    assert model.run([np.arange(6, dtype="int8")])[0].tolist() == [[0, 1, 2], [3, 4, 5]]
    assert not model.stateful


def test_a_tensor_that_is_read_before_it_is_written_is_state(tmp_path):
    b = pte.Builder()
    x, kept, y = (b.tensor("float32", (4,)) for _ in range(3))
    path = b.save(tmp_path / "m.pte", [x], [b.kernel("aten::mul.out", [x, kept], y)])
    assert reader.read(path).stateful


def with_weights_apart(path):
    """Its custom operator takes a constant of shape (2, 3), which is stored by columns."""
    b = pte.Builder()
    x, weights = b.tensor("int8", (2, 3)), b.external("weight", "int8", (2, 3), order=(1, 0))
    return b.save(path, [x], [b.kernel("mine::plus.out", [x, weights], b.tensor("int8", (2, 3)))])


def test_a_layers_plugin_gets_a_constant_from_a_ptd_file(tmp_path):
    (tmp_path / "plus.py").write_text(
        "from inferd.sdk.kinds import Kernel, Layers, register_layers\n"
        "@register_layers(name='mine::plus.out', api='1.0')\n"
        "class Plus(Layers, Kernel):\n"
        "    def load(self, node, graph, target): return self\n"
        "    def run(self, inputs, empty): return [sum(x for x in inputs if x is not None)]\n"
    )
    pte.save_data(tmp_path / "any.ptd", {"weight": bytes(range(6))})
    model = opened(with_weights_apart(tmp_path / "m.pte"), [tmp_path])
    assert model.run([np.ones((2, 3), "int8")])[0].tolist() == [[1, 3, 5], [2, 4, 6]]


def test_a_model_does_not_take_the_weights_of_its_neighbour(tmp_path):
    first, second = (with_weights_apart(tmp_path / name) for name in ("a.pte", "b.pte"))
    data = pte.save_data(tmp_path / "a.ptd", {"weight": bytes(6)})
    assert reader.read(first).data_files == [data]
    with pytest.raises(LoadFailed, match=r"keeps 'weight' in a \.ptd file"):
        reader.read(second)


def test_the_signature_names_a_method(tmp_path):
    path = unary(tmp_path / "m.pte", "aten::neg.out", "encode")
    assert reader.read(path).name == "encode"
    with pytest.raises(LoadFailed, match=r"no method 'decode', but \['encode'\]"):
        opened(path, signature="decode")


def test_without_the_runtime_the_error_names_the_operator_and_the_extra(tmp_path, monkeypatch):
    pte.hide_runtime(monkeypatch)
    with pytest.raises(LoadFailed, match=r"aten::neg\.out.*pip install 'inferd\[executorch\]'"):
        opened(unary(tmp_path / "m.pte", "aten::neg.out"))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda whole: b"", "not an ExecuTorch program"),
        (lambda whole: b"version https://git-lfs.github.com", "starts with b'version https"),
        (lambda whole: whole[:-10], "damaged or cut short"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, damage, words):
    path = unary(tmp_path / "m.pte", "aten::neg.out")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(LoadFailed, match=words):
        opened(path)


@needs_runtime
def test_an_operator_that_the_runtime_lacks_is_named(tmp_path):
    with pytest.raises(LoadFailed, match=r"runtime cannot run mine::cube\.out"):
        opened(unary(tmp_path / "m.pte", "mine::cube.out"))


@needs_runtime
def test_an_exported_file_equals_pytorch(data):
    model = opened(data / "executorch/cnn_xnnpack.pte")
    assert set(backends(model)) == {"executorch"}
    with np.load(data / "executorch/cnn_xnnpack.npz") as known:
        got = [model.run([x.reshape(model.inputs[0].shape)])[0] for x in known["inputs"]]
        np.testing.assert_allclose(np.ravel(got), known["torch_outputs"].ravel(), atol=1e-5)
