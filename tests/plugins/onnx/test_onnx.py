import os
import signal

import numpy as np
import onnx
import psutil
import pytest

from inferd.plugins.onnx.plugin import Onnx
from inferd.sdk import Client, InvalidInput, LimitExceeded, LoadFailed, Service, TensorSpec
from tests.support import wait_until, worker_pid
from tests.support.onnx import build
from tests.support.opening import opened

A, B = np.array([[5, 7]], "float32"), np.array([[1, 2]], "float32")
PAIR = """pair (float[N, 2] a, float[N, 2] b) => (float[N, 2] sum, float[N, 2] difference) {
    sum = Add(a, b)
    difference = Sub(a, b)
}"""
MIXED = """mixed (string[N] text, int64 at) => (string word, int64 same) {
    word = Gather(text, at)
    same = Identity(at)
}"""


def save_split(path, weights):
    """y = x + 2 * weights, once from an initialiser and once from a constant in a branch."""
    model = build("""g (float[1, 2] x) => (float[1, 2] y) {
        yes = Constant<value = bool {1}>()
        more = If(yes) <
            then_branch = a () => (float[1, 2] v) { v = Constant<value = float {0}>() },
            else_branch = b () => (float[1, 2] u) { u = Identity(x) }
        >
        y = Sum(x, w, more)
    }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    constant = model.graph.node[1].attribute[0].g.node[0].attribute[0]
    constant.t.CopyFrom(onnx.numpy_helper.from_array(weights))
    how = {"location": "weights", "size_threshold": 0, "convert_attribute": True}
    path.with_name("weights").unlink(missing_ok=True)
    onnx.save(model, path, save_as_external_data=True, **how)
    assert path.with_name("weights").read_bytes().count(weights.tobytes()) == 2
    return path


def taken(path):
    chunks = Onnx().gather(path, path)
    return path.read_bytes() if chunks is None else b"".join(chunks)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    onnx.save(build(PAIR), folder / "pair.onnx")
    onnx.save(build(MIXED), folder / "mixed.onnx")
    onnx.save(build("g (float[1] x) => (float[1] y) { y = Nonsense(x) }"), folder / "unknown.onnx")
    return folder


@pytest.fixture(scope="module")
def service(folder):
    threaded = {"model": folder / "pair.onnx", "threads": 3}
    with Service([folder], {"engines": {"threaded": threaded}}) as service:
        yield service


@pytest.fixture
def pair(client):
    with client.prepare("pair") as session:
        yield session


def test_inputs_and_outputs_go_by_position_or_name(pair):
    assert pair.info.backend == "onnxruntime"
    assert pair.inputs == tuple(TensorSpec(name, "float32", (None, 2)) for name in "ab")
    np.testing.assert_array_equal(pair.infer(A, B), [A + B, A - B])
    np.testing.assert_array_equal(pair.infer_named(b=B, a=A)["difference"], A - B)


@pytest.mark.parametrize("rows", [0, 3, 5000])
def test_free_dimensions_take_any_size(client, pair, rows):
    shared = client.empty((rows, 2), "float32")
    shared[:] = A
    total, _ = pair.infer(shared, B.repeat(rows, axis=0).astype(">f4"))
    np.testing.assert_array_equal(total, (A + B).repeat(rows, axis=0))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([A], "takes 2 inputs"),
        ([A, B.T], r"'b' must be float32 of shape \(any, 2\); given was float32 of shape \(2, 1\)"),
        ([A.astype("float64"), B], "given was float64"),
    ],
)
def test_a_wrong_input_is_refused_and_the_next_request_works(pair, inputs, message):
    with pytest.raises(InvalidInput, match=message):
        pair.infer(*inputs)
    np.testing.assert_array_equal(pair.infer(A, B), [A + B, A - B])


def test_an_operator_that_fails_costs_one_request(pair):
    with pytest.raises(InvalidInput, match=r"cannot run on these inputs.*2 by 3"):
        pair.infer(A.repeat(3, axis=0), B.repeat(2, axis=0))
    np.testing.assert_array_equal(pair.infer(A, B), [A + B, A - B])


def test_strings_and_scalars_arrive_whole(client):
    words = ["a\0b", "grüße", ""]
    with client.prepare("mixed") as session:
        for at, word in enumerate(words):
            assert [each.item() for each in session.infer(np.array(words), np.int64(at))] == [
                word,
                at,
            ]
        with pytest.raises(InvalidInput, match="out of data bounds"):
            session.infer(np.array(words), np.int64(3))


def test_weights_beside_the_model_change_only_with_a_reload(tmp_path):
    model = save_split(tmp_path / "m.onnx", B)
    graph = model.read_bytes()
    with Service([model]) as service, Client(service.dir) as client, client.prepare("m") as session:
        np.testing.assert_array_equal(session.infer(A), A + 2 * B)
        assert save_split(model, -B).read_bytes() == graph
        os.kill(pid := worker_pid(client, "m"), signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(pid))
        np.testing.assert_array_equal(session.infer(A), A + 2 * B)
        assert client.reload()["replaced"] == ["m"]
        np.testing.assert_array_equal(session.infer(A), A - 2 * B)


def test_the_sealed_copy_holds_those_weights_also_from_a_download_cache(tmp_path):
    for name in ("blobs", "links"):
        (tmp_path / name).mkdir()
    save_split(tmp_path / "blobs/m.onnx", B)
    for name in ("m.onnx", "weights"):
        (tmp_path / "links" / name).symlink_to(f"../blobs/{name}")
    (tmp_path / "whole.onnx").write_bytes(taken(tmp_path / "links/m.onnx"))
    np.testing.assert_array_equal(opened(tmp_path / "whole.onnx").run([A]), [A + 2 * B])


def test_weights_that_no_one_file_can_hold_stay_where_they_are(tmp_path, monkeypatch):
    model = save_split(tmp_path / "m.onnx", B)
    monkeypatch.setattr("inferd.plugins.onnx.weights.MAX_SIZE", 100)
    assert taken(model) == model.read_bytes()
    np.testing.assert_array_equal(opened(model).run([A]), [A + 2 * B])


def test_weights_that_are_cut_short_missing_or_elsewhere_are_named(tmp_path):
    (tmp_path / "in").mkdir()
    model, weights = save_split(tmp_path / "in/m.onnx", B), tmp_path / "in/weights"
    weights.write_bytes(weights.read_bytes()[:-1])
    with pytest.raises(LoadFailed, match=r"m\.onnx: it needs the bytes .* of .*in/weights"):
        opened(model)
    weights.rename(tmp_path / "weights")
    with pytest.raises(LoadFailed, match="in/weights, which is not a file"):
        opened(model)
    weights.symlink_to("../weights")
    with pytest.raises(LoadFailed, match="outside its folder"):
        opened(model)


def test_shapes_may_depend_on_a_large_tensor(tmp_path):
    model = build("g (float[2048] x) => (seq(float[1]) y) { y = SplitToSequence(x, sizes) }")
    sizes = onnx.numpy_helper.from_array(np.ones(2048, "int64"), "sizes")
    model.graph.initializer.append(sizes)
    onnx.save(model, tmp_path / "m.onnx")
    (pieces,) = opened(tmp_path / "m.onnx").run([np.arange(2048, dtype="float32")])
    np.testing.assert_array_equal(np.concatenate(pieces), range(2048))


def test_an_input_may_be_a_sequence(tmp_path):
    text = "g (seq(float[N, 2]) x) => (float[M, 2] y) { y = ConcatFromSequence<axis = 0>(x) }"
    onnx.save(build(text), tmp_path / "m.onnx")
    model = opened(tmp_path / "m.onnx")
    np.testing.assert_array_equal(model.run([[A, B.astype(">f4")]])[0], [*A, *B])
    for wrong in ("text", [1], [A.astype("int8")], [A, B.astype("int8")], {"a": 1}, A, None):
        with pytest.raises(InvalidInput):
            model.run([wrong])


def test_a_result_past_all_memory_is_no_fault_of_its_shape(tmp_path):
    onnx.save(
        build("g (int64[1] x) => (float[N] y) { y = ConstantOfShape(x) }"), tmp_path / "m.onnx"
    )
    with pytest.raises(LimitExceeded, match="no memory"):
        opened(tmp_path / "m.onnx").run([np.int64([2**56])])


def test_the_thread_count_reaches_the_runtime(client, pair):
    with client.prepare("threaded") as threaded:
        np.testing.assert_array_equal(threaded.infer(A, B), pair.infer(A, B))
        one, three = (psutil.Process(worker_pid(client, name)) for name in ("pair", "threaded"))
        assert three.num_threads() >= one.num_threads() + 2


def test_an_unknown_operator_is_named(client):
    with pytest.raises(LoadFailed, match=r"unknown\.onnx.*Nonsense"):
        client.prepare("unknown")


def test_the_framework_lists_the_operators(folder):
    nodes = Onnx().read(folder / "pair.onnx").nodes
    assert [(each.operator, each.name) for each in nodes] == [("Add", "sum"), ("Sub", "difference")]


@pytest.mark.parametrize(
    "contents", [b"", b"version https://git", build(PAIR).SerializeToString()[:60]]
)
def test_a_file_that_is_no_model_is_refused(tmp_path, contents):
    (tmp_path / "m.onnx").write_bytes(contents)
    with pytest.raises(LoadFailed, match="not an ONNX model, or it is damaged or cut short"):
        Onnx().read(tmp_path / "m.onnx")
