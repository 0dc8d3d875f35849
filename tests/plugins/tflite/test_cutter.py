import random
from dataclasses import replace

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType

from inferd.plugins.tflite.cutter import in_memory
from inferd.plugins.tflite.framework import TfLite
from inferd.sdk import LoadFailed
from inferd.sdk.kinds import Graph as Part
from tests.support.opening import opened
from tests.support.tflite import Graph, run_in_process, schema

UNARY, BINARY = ["ABS", "NEG", "FLOOR"], ["ADD", "SUB", "MAXIMUM"]


def on_reference(operators):
    return {f"heuristic::litert-reference::{name}": 200 for name in operators}


@pytest.mark.parametrize("seed", range(25))
def test_a_random_graph_gives_the_same_when_cut(tmp_path, seed):
    """These have unused inputs, dead operators, and parts that read nothing but constants."""
    choose, graph = random.Random(seed), Graph()
    values = np.random.default_rng(seed).normal(0, 9, (4, 2, 3)).astype("float32")
    known = [graph.tensor(f"in{index}", [2, 3]) for index in range(2)]
    known += [graph.tensor(f"c{index}", [2, 3], value=values[index]) for index in (2, 3)]
    for index in range(10):
        name, made = choose.choice(UNARY + BINARY), graph.tensor(f"t{index}", [2, 3])
        options = name.title() if name in ("ADD", "SUB") else None
        graph.operator(name, choose.choices(known, k=1 + (name in BINARY)), [made], options)
        known.append(made)
    path = graph.save(tmp_path / "m.tflite", known[:2], [known[-1], *choose.sample(known[4:-1], 2)])
    model = opened(path, **on_reference(choose.sample(UNARY + BINARY, 3)))
    assert model.plan.operators[-1].part > 0
    expected = run_in_process(
        path, *values[:2], experimental_op_resolver_type=OpResolverType.BUILTIN_REF
    )
    for _ in range(2):
        np.testing.assert_array_equal(model.run(values[:2]), expected)


@pytest.mark.parametrize("name", ["kws_ref_model", "vww_96_int8", "pretrainedResnet_quant"])
def test_a_real_model_gives_the_same_when_cut(data, name):
    path = data / "models" / f"{name}.tflite"
    operators = {node.operator for node in TfLite().read(path).nodes}
    model = opened(path, **on_reference(operators - {"RESHAPE"}))
    assert model.plan.operators[-1].part == 2
    shape = [size or 1 for size in model.inputs[0].shape]
    x = np.random.default_rng(0).integers(-128, 128, shape, "int8")
    expected = run_in_process(path, x, experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    np.testing.assert_array_equal(model.run([x]), expected)


def test_a_part_takes_no_room_for_the_weights_of_others(tmp_path):
    graph, size = Graph(), 2**18
    x, a, y = (graph.tensor(name, [size]) for name in "xay")
    graph.operator("ABS", [x], [a])
    graph.operator("ADD", [a, graph.tensor("w", [size], value=np.full(size, 1 / 3))], [y], "Add")
    whole = TfLite().read(graph.save(tmp_path / "m.tflite", [x], [y]))
    first = whole.nodes[0]
    with (tmp_path / "part").open("wb") as file:
        TfLite().cut(whole, Part("tflite", whole.path, [first], first.inputs, first.outputs), file)
    assert np.count_nonzero(np.fromfile(tmp_path / "part", "uint8")) < 1000


def test_options_that_are_stored_apart_are_not_cut_loose(tmp_path):
    graph = Graph()
    x, a, y = (graph.tensor(name, [1]) for name in "xay")
    graph.operator("ABS", [x], [a])
    custom = graph.operator("Mine", [a], [y])
    custom.largeCustomOptionsOffset, custom.largeCustomOptionsSize = 4, 4
    for key in ("first", "second"):
        graph.sign(key, 0, {"x": x}, {"y": y})
    whole = TfLite().read(graph.save(tmp_path / "m.tflite", [x], [y]))
    assert whole.nodes[1].options == b"TFL3"
    with in_memory(whole, replace(whole, nodes=whole.nodes[:1])) as part:
        assert len(TfLite().read(part.path).nodes) == 1
    with pytest.raises(LoadFailed, match="options after its tables"), in_memory(whole, whole):
        pass
    with pytest.raises(LoadFailed, match="options after its tables"):
        TfLite().select(whole.path, "second")


def test_operators_that_share_a_resource_are_not_parted(tmp_path):
    graph = Graph()
    x, y, handle = graph.tensor("x", [1]), graph.tensor("y", [1]), graph.tensor("handle", [])
    graph.graph.tensors[handle].type = schema.TensorType.RESOURCE
    graph.operator("VAR_HANDLE", [], [handle], "VarHandle", sharedName="v")
    graph.operator("ASSIGN_VARIABLE", [handle, x], [])
    graph.operator("READ_VARIABLE", [handle], [y])
    path = graph.save(tmp_path / "m.tflite", [x], [y])
    assert opened(path).stateful
    with pytest.raises(LoadFailed, match="must be neighbours on one backend"):
        opened(path, **on_reference(["READ_VARIABLE"]))
