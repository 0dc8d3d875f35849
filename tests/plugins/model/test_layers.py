"""The layers that TFLite and ONNX models show of a dumped request."""

import numpy as np
import onnx
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from onnx import TensorProto, helper, numpy_helper

from inferd.sdk.plugin import PluginSession
from tests.support.opening import opened
from tests.support.tflite import Graph

REFERENCE = {"heuristic::litert-reference::*": 1000}


class Dumped(list):
    """As much of a request as a model uses."""

    dumping, empty, report = True, staticmethod(np.empty), list.extend

    def __init__(self):
        self.session = PluginSession(1, 0, 0)

    def __bool__(self):
        return True

    def outputs(self):
        return {spec.name: value.tolist() for layer in self for spec, value in layer.outputs}


def chain(path):
    """Its constant is stored as float16, which XNNPACK unpacks ahead of time."""
    graph = Graph()
    x, total, low, high, y = (
        graph.tensor(name, [None, width])
        for name, width in [("x", 4), ("total", 4), ("low", 2), ("high", 2), ("y", 2)]
    )
    one = graph.tensor("one", [1])
    graph.operator("DEQUANTIZE", [graph.tensor("half", [1], "float16", [1])], [one])
    graph.operator("ADD", [x, one], [total], "Add")
    axis = graph.tensor("axis", [], "int32", 1)
    graph.operator("SPLIT", [axis, total], [low, high], "Split", numSplits=2)
    graph.operator("MUL", [low, high], [y], "Mul")
    return graph.save(path, [x], [y])


@pytest.mark.parametrize(
    ("heuristics", "kernels"),
    [
        ({}, "xxxx"),
        (REFERENCE, "rrrr"),
        ({"heuristic::litert-reference::split": 1000}, "xxrx"),
    ],
)
def test_tflite_layers_are_named_after_their_outputs(tmp_path, heuristics, kernels):
    model, layers = opened(chain(tmp_path / "m.tflite"), heuristics=heuristics), Dumped()
    (y,) = model.run([np.arange(8, dtype="float32").reshape(2, 4)], layers)
    model.run([np.zeros((2, 4), "float32")])
    assert [each.name for each in layers] == ["one", "total", "low", "y"]
    labels = {"x": "litert-xnnpack", "r": "litert-reference"}
    assert [each.kernels for each in layers] == [labels[each] for each in kernels]
    assert [spec.name for spec, _ in layers[2].inputs] == ["axis", "total"]
    assert y.tolist() == [[3, 8], [35, 48]]
    assert layers.outputs() == {
        **({"one": [1]} if kernels[0] == "r" else {}),
        "total": [[1, 2, 3, 4], [5, 6, 7, 8]],
        "low": [[1, 2], [5, 6]],
        "high": [[3, 4], [7, 8]],
        "y": y.tolist(),
    }


def test_a_real_models_layers_are_litert_s_own(data):
    path, layers = data / "models/pretrainedResnet_quant.tflite", Dumped()
    x = np.random.default_rng(0).integers(-128, 128, (1, 32, 32, 3), "int8")
    opened(path, heuristics=REFERENCE).run([x], layers)
    oracle = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    oracle.allocate_tensors()
    oracle.set_tensor(oracle.get_input_details()[0]["index"], x)
    oracle.invoke()
    indices = {each["name"]: each["index"] for each in oracle.get_tensor_details()}
    assert len(layers) == 16
    assert layers.outputs() == {
        each.name: oracle.get_tensor(indices[each.name]).tolist() for each in layers
    }


def test_a_stateful_model_is_one_layer_and_runs_once(tmp_path):
    graph = Graph()
    x, state, y = (graph.tensor(name, [1, 1]) for name in ("x", "state", "y"))
    graph.graph.tensors[state].isVariable = True
    weights, bias = graph.tensor("w", [1, 1], value=[[1]]), graph.tensor("b", [1], value=[0])
    graph.operator("RNN", [x, weights, weights, bias, state], [y], "RNN")
    model, layers = opened(graph.save(tmp_path / "m.tflite", [x], [y])), Dumped()
    sums = [model.run([np.ones((1, 1), "float32")], layers)[0].item() for _ in range(3)]
    assert sums == [layer.outputs[0][1].item() for layer in layers] == [1, 2, 3]


def test_onnx_shows_what_its_optimiser_would_fuse_or_fold(tmp_path):
    long = "product" * 30
    nodes = [
        helper.make_node("Constant", [], ["bias"], value_floats=[1.0, -20.0]),
        helper.make_node("MatMul", ["x", "w"], [long], name="first"),
        helper.make_node("Add", [long, "bias"], ["sum"]),
        helper.make_node("Clip", ["sum", "", "top"], ["clipped"]),
        helper.make_node("Cast", ["clipped"], ["brain"], to=TensorProto.BFLOAT16),
        helper.make_node("Cast", ["brain"], ["wide"], to=TensorProto.FLOAT),
        helper.make_node("SequenceConstruct", ["wide"], ["list"]),
        helper.make_node("ConcatFromSequence", ["list"], ["y"], axis=0),
    ]
    ends = ([helper.make_tensor_value_info(n, TensorProto.FLOAT, [None, 2])] for n in "xy")
    constants = {"w": [[1, 2], [3, 4]], "top": 5}
    stored = [numpy_helper.from_array(np.float32(v), name) for name, v in constants.items()]
    graph = helper.make_graph(nodes, "g", *ends, stored)
    made = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    onnx.save(made, path := tmp_path / "m.onnx")
    layers = Dumped()
    (y,) = opened(path).run([np.float32([[1, 2]])], layers)
    assert [(each.name, each.operator) for each in layers[1:3]] == [
        ("first", "MatMul"),
        ("sum", "Add"),
    ]
    assert {each.kernels for each in layers} == {"onnxruntime-unoptimised"}
    assert layers.outputs() == {
        "bias": [1, -20],
        long: [[7, 10]],
        "sum": [[8, -10]],
        **dict.fromkeys(("clipped", "wide", "y"), y.tolist()),
    }
    assert y.tolist() == [[5, -10]]
