"""Signatures, types and ranks."""

import numpy as np
import pytest

from inferd.sdk import InvalidInput, LoadFailed, PluginError
from tests.support.opening import opened
from tests.support.tflite import Graph, Interpreter, schema

A, B = np.float32([[5, 7]]), np.float32([[1, 2]])
TYPES = [name for name in vars(schema.TensorType) if name.isupper()]


def signed(path, keys):
    """Each subgraph gives a + b and a - b, times its number from 1, and stores them backwards."""
    graph = Graph()
    graph.model.subgraphs, graph.model.signatureDefs = [], []
    for index, key in enumerate(keys):
        graph.graph = subgraph = schema.SubGraphT()
        subgraph.tensors, subgraph.operators = [], []
        graph.model.subgraphs.append(subgraph)
        a, b, plus, minus, y, z = (graph.tensor(f"raw:{at}", [None, 2]) for at in range(6))
        graph.operator("ADD", [a, b], [plus], "Add")
        graph.operator("SUB", [a, b], [minus], "Sub")
        factor = graph.tensor("factor", [1], value=[index + 1])
        graph.operator("MUL", [plus, factor], [y], "Mul")
        graph.operator("MUL", [minus, factor], [z], "Mul")
        subgraph.inputs, subgraph.outputs = [b, a], [z, y]
        graph.sign(key, index, {"a": a, "b": b}, {"output_0": y, "output_1": z})
    return graph.save(path, subgraph.inputs, subgraph.outputs)


def passing(path, kind, shape=(1, 5), has_rank=False):
    graph = Graph()
    x = graph.tensor("x", shape)
    graph.graph.tensors[x].type = getattr(schema.TensorType, kind)
    graph.graph.tensors[x].hasRank = has_rank
    return graph.save(path, [x], [x])


@pytest.mark.parametrize("heuristics", [{}, {"heuristic::litert::sub": 0}], ids=["whole", "cut"])
@pytest.mark.parametrize(
    ("keys", "signature", "factor"),
    [
        (["serving_default"], None, 1),
        (["train", "serving_default"], None, 2),
        (["encode", "decode"], None, 1),
        (["serving_default", "encode", "decode"], "decode", 3),
    ],
)
def test_a_signature_is_served_under_its_names(tmp_path, keys, signature, factor, heuristics):
    path = signed(tmp_path / "m.tflite", keys)
    model = opened(path, signature=signature, heuristics=heuristics)
    assert [spec.name for spec in model.inputs] == ["b", "a"]
    assert [spec.name for spec in model.outputs] == ["output_1", "output_0"]
    own = Interpreter(str(path)).get_signature_runner(keys[factor - 1])(a=A, b=B)
    np.testing.assert_array_equal(own["output_0"], factor * np.float32([[6, 9]]))
    for inputs in ([B, A], [{"a": A, "b": B}]):
        np.testing.assert_array_equal(model.run(inputs), [own["output_1"], own["output_0"]])


def test_a_wrong_name_shows_the_right_ones(tmp_path):
    path = signed(tmp_path / "m.tflite", ["encode", "decode"])
    with pytest.raises(LoadFailed, match=r"no signature 'code', but \['encode', 'decode'\]"):
        opened(path, signature="code")
    with pytest.raises(InvalidInput, match=r"has the inputs \['b', 'a'\]"):
        opened(path).run([{"raw:0": A, "raw:1": B}])


@pytest.mark.parametrize("kind", TYPES)
def test_each_type_is_exact_or_refused_by_name(tmp_path, kind):
    path = passing(tmp_path / "m.tflite", kind)
    if kind in ("RESOURCE", "VARIANT", "BFLOAT16", "INT2") or kind.startswith("FLOAT8"):
        with pytest.raises(LoadFailed, match=f"'x' has the type {kind.lower()}"):
            opened(path)
        return
    model = opened(path)
    x = np.array([[0, 1, 7, 15 if kind == "UINT4" else -8, 3]]).astype(model.inputs[0].dtype)
    assert model.run([x])[0].tolist() == x.tolist()


def test_packed_values_come_one_to_a_byte(tmp_path):
    graph = Graph()
    x, y = graph.tensor("x", [1, 8]), graph.tensor("y", [1, 8], "int8", scale=1)
    graph.graph.tensors[y].type = schema.TensorType.INT4
    graph.operator("QUANTIZE", [x], [y])
    model = opened(graph.save(tmp_path / "m.tflite", [x], [y]))
    assert model.run([np.float32([range(-4, 4)])])[0].tolist() == [[*range(-4, 4)]]
    with pytest.raises(InvalidInput, match="'x' is int4, from -8 to 7"):
        opened(passing(tmp_path / "in.tflite", "INT4")).run([np.int8([[0, 0, 8, 0, 0]])])


def test_an_unknown_rank_takes_any_shape_and_a_scalar_says_so(tmp_path):
    graph = Graph()
    x, y = graph.tensor("x", []), graph.tensor("y", [], "int32")
    graph.operator("CAST", [x], [y])
    model = opened(graph.save(tmp_path / "m.tflite", [x], [y]))
    assert model.inputs[0].shape is model.outputs[0].shape is None
    for shape in ((2, 3), (), (5000,)):
        (result,) = model.run([np.ones(shape, "float32")])
        np.testing.assert_array_equal(result, np.ones(shape, "int32"), strict=True)
    assert opened(passing(tmp_path / "s.tflite", "INT32", [], has_rank=True)).inputs[0].shape == ()


def test_strings_come_in_any_form(tmp_path):
    model, words = opened(passing(tmp_path / "m.tflite", "STRING", [2])), ["grüße", ""]
    raw = [word.encode() for word in words]
    for form in (words, raw):
        for value in (form, np.array(form), np.array(form, object)):
            assert model.run([value])[0].tolist() == raw
    for wrong in ([1, 2], np.int8([1, 2]), [["a"], "b"], None):
        with pytest.raises(InvalidInput, match="input 'x' must"):
            model.run([wrong])
    with pytest.raises(PluginError, match="ends in a zero byte"):
        model.run([[b"a\0", b""]])
