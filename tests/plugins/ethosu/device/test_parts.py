"""Compiled models with several parts: what they leave in the arena, and their variables."""

import copy
from itertools import pairwise

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from inferd.plugins.ethosu.compiler import Vela
from inferd.plugins.tflite.reader import PLAN
from inferd.sdk import Client, LoadFailed, Service
from tests.plugins.ethosu import operators
from tests.plugins.ethosu.networks import Network, Watched, like
from tests.support.opening import backends
from tests.support.tflite import Graph

U65 = "ethos-u65-256"


class Session:
    """Stands for a request, and is its own session."""

    dumping, empty = False, staticmethod(np.empty)

    def __init__(self):
        self.session = self

    def feed(self, model, value):
        return model.run([np.full((1, 1), value, "int8")], self)[0].ravel().tolist()


def waiting(read_on_cpu=False):
    """A join that two NPU parts fill, with the CPU between them."""
    net = Network(0)
    x = net.input((1, 4, 4, 3))
    early = net.other("ABS", [x], x.shape, like(x))
    late = net.other("ABS", [operators.reverse(net, early)], x.shape, like(x))
    parts = [net.other("RELU", [x], x.shape, like(x)), late]
    joined = net.other("CONCATENATION", parts, (1, 8, 4, 3), like(x), "Concatenation", axis=1)
    if read_on_cpu:
        operators.reverse(net, joined)
    return net


def streaming(path):
    """Gives its last three inputs, which start as 7. Like most, it has a handle for each use."""
    graph = Graph()

    def row(name, size, value=None):
        return graph.tensor(name, [1, size], "int8", value, scale=0.5)

    def handle(name):
        index = graph.tensor(name, [], "int8")
        graph.graph.tensors[index].type = schema.TensorType.RESOURCE
        graph.operator("VAR_HANDLE", [], [index], "VarHandle", sharedName="history")
        return index

    graph.operator("ASSIGN_VARIABLE", [handle("first"), row("sevens", 2, [7, 7])], [])
    setup, graph.graph = graph.graph, schema.SubGraphT()
    setup.inputs, setup.outputs, graph.graph.tensors, graph.graph.operators = [], [], [], []
    graph.model.subgraphs = [graph.graph, setup]
    x, old, y, new = row("x", 1), row("old", 2), row("y", 3), row("new", 2)
    graph.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    graph.operator("READ_VARIABLE", [handle("to read")], [old])
    graph.operator("CONCATENATION", [old, x], [y], "Concatenation", axis=1)
    window = [
        graph.tensor(f"w{at}", [2], "int32", each) for at, each in enumerate([[0, 1], [1, 2]])
    ]
    graph.operator("SLICE", [y, *window], [new])
    graph.operator("ASSIGN_VARIABLE", [handle("to assign"), new], [])
    return graph.save(path, [x], [y])


def edit(path, change):
    model = schema.ModelT.InitFromPackedBuf(path.read_bytes(), 0)
    change(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def start_subgraph(graph, inputs, outputs):
    """Ends the present one with these tensors."""
    graph.graph.inputs, graph.graph.outputs = inputs, outputs
    graph.graph = schema.SubGraphT(tensors=[], operators=[])
    graph.model.subgraphs.append(graph.graph)


def absolute(graph, name):
    x, y = (graph.tensor(name + end, [1, 4], "int8", scale=0.5) for end in "xy")
    graph.operator("ABS", [x], [y])
    return x, y


def test_a_branch_with_more_operators_than_the_model_does_not_spoil_a_dump(on_npu, tmp_path):
    x, y = absolute(graph := Graph(), "")
    choice, given, taken = graph.tensor("c", [1], "bool"), *(graph.tensor(n, [1]) for n in "ab")
    graph.operator("IF", [choice, given], [taken], "If", thenSubgraphIndex=1, elseSubgraphIndex=1)
    start_subgraph(graph, [x, choice, given], [y, taken])
    chain = [graph.tensor(f"t{at}", [1]) for at in range(6)]
    for before, after in pairwise(chain):
        graph.operator("NEG", [before], [after], "Neg")
    model = on_npu(graph.save(tmp_path / "m.tflite", chain[:1], chain[-1:]), "ethos-u85-256")
    inputs = np.int8([[-3, -1, 2, 5]]), np.array([True]), np.float32([2])
    model.run(inputs, request := Watched())
    shown = {each.name: each.outputs[0][1].tolist() for each in request.layers}
    assert (shown["y"], shown["b"]) == ([[3, 1, 2, 5]], [-2])


def test_a_second_signature_is_named_as_the_obstacle(on_npu, tmp_path):
    x, y = absolute(graph := Graph(), "a")
    graph.sign("serving_default", 0, {"x": x}, {"y": y})
    start_subgraph(graph, [x], [y])
    x, y = absolute(graph, "b")
    graph.sign("other", 1, {"x": x}, {"y": y})
    with pytest.raises(LoadFailed, match=r"NPU parts in .* a second signature"):
        on_npu(graph.save(tmp_path / "m.tflite", [x], [y]), U65)


def test_options_that_are_stored_apart_are_not_lost_in_compiling(on_npu, tmp_path):
    x, y = absolute(graph := Graph(), "")
    custom = graph.operator("Mine", [y], [z := graph.tensor("z", [1, 4])])
    custom.largeCustomOptionsOffset, custom.largeCustomOptionsSize = 4, 4
    with pytest.raises(LoadFailed, match="options after its tables; Vela loses them") as caught:
        on_npu(graph.save(tmp_path / "m.tflite", [x], [z]), U65)
    assert "damaged" not in str(caught.value)


@pytest.mark.parametrize("read_on_cpu", [False, True])
def test_a_join_that_only_its_first_part_names_is_whole(on_npu, tmp_path, read_on_cpu):
    """Vela's older compiler writes models like that."""

    def move(model):
        graph = model.subgraphs[0]
        first, _, second, *_ = graph.operators
        (join,) = [at for at in second.outputs if list(graph.tensors[at].shape) == [1, 8, 4, 3]]
        first.outputs = list({*first.outputs, join})
        second.outputs = [at for at in second.outputs if at != join]

    net = waiting(read_on_cpu)
    path = net.save(tmp_path / "m.tflite")
    Vela.init()
    path.write_bytes(Vela().compile({"m": path.read_bytes()}, {"accelerator": U65})["model.tflite"])
    net.check(on_npu(edit(path, move)))


def test_a_vendors_yolo_is_exact(on_npu, data):
    right = np.load(data / "public/npu/yolov8n_192.npz")
    (result,) = on_npu(data / "public/npu/yolov8n_192_vela.tflite").run([right["in0"][0]])
    np.testing.assert_array_equal(result, right["out0"][0], strict=True)


@pytest.mark.parametrize("accelerator", [U65, "ethos-u85-256"])
def test_each_session_has_its_own_variables(tmp_path, accelerator):
    engine = {"device": "ethos-u-emulator", "accelerator": accelerator}
    config = {"engines": {"m": {"model": streaming(tmp_path / "m.tflite"), **engine}}}

    def feed(session, value):
        return session.infer(np.full((1, 1), value, "int8")).ravel().tolist()

    with Service(config=config) as service, Client(service.dir) as client:
        with client.prepare("m") as a, client.prepare("m") as b:
            results = [feed(a, 1), feed(b, 9), feed(a, 2), feed(a, 3), feed(b, 8)]
            assert results == [[7, 7, 1], [7, 7, 9], [7, 1, 2], [1, 2, 3], [7, 9, 8]]
            a.reset()
            assert [feed(a, 4), feed(b, 5)] == [[7, 7, 4], [9, 8, 5]]
        with client.prepare("m") as later:
            assert feed(later, 6) == [7, 7, 6]


def test_a_dump_shows_what_a_variable_held_and_leaves_it_alone(on_npu, tmp_path):
    model, request = on_npu(streaming(tmp_path / "m.tflite"), U65), Watched()
    for value in (1, 2, 3):
        model.run([np.full((1, 1), value, "int8")], request)
    reads = [each for each in request.layers if each.operator == "ethos-u-variable"]
    assert [each.outputs[0][1].tolist() for each in reads] == [[[7, 7]], [[7, 1]], [[1, 2]]]


@pytest.mark.parametrize("accelerator", ["ethos-u55-128", "ethos-u85-256"])
def test_a_wake_word_streams_as_on_tflite_micro(on_npu, data, accelerator):
    right, session = np.load(data / "public/npu/alexa_stream.npz"), Session()
    model = on_npu(data / "public/voice/alexa.tflite", accelerator)
    results = [model.run([step], session)[0] for step in right["in0"]]
    np.testing.assert_array_equal(results, right["out0"], strict=True)


def test_assignments_that_vela_reorders_are_no_change_of_shape(on_npu, data):
    assert on_npu(data / "public/voice/okay_nabu.tflite", U65).stateful


def test_a_result_on_the_cpu_keeps_its_shape_when_vela_changes_that_of_its_input(on_npu, tmp_path):
    """As in MoveNet."""
    net = Network(0)
    x = net.input((1, 6))
    y = net.other("ABS", [x], x.shape, like(x))
    net.other("DEQUANTIZE", [y], y.shape, (), dtype="float32")
    path = net.save(tmp_path / "m.tflite")
    Vela.init()
    path.write_bytes(Vela().compile({"m": path.read_bytes()}, {"accelerator": U65})["model.tflite"])

    def flatten(model):
        graph = model.subgraphs[0]
        graph.tensors[graph.operators[0].outputs[0]].shape = [6]

    (result,) = on_npu(edit(path, flatten)).run([x.sample])
    np.testing.assert_array_equal(result, net.outputs[0].sample, strict=True)


def test_an_input_that_the_commands_do_not_read_needs_no_place(on_npu, tmp_path):
    net = Network(1)
    operators.transposed_convolution(net, net.input((1, 3, 3, 4)))
    (size, *_) = net.steps[0][1]

    def free(model):
        graph = model.subgraphs[0]
        graph.tensors[size.index].buffer, graph.inputs = 0, [*graph.inputs, size.index]

    model = on_npu(edit(net.save(tmp_path / "m.tflite"), free), U65)
    (result,) = model.run([net.inputs[0].sample, size.sample])
    assert backends(model) == ["layers"]
    np.testing.assert_array_equal(result, net.outputs[0].sample)


def test_a_tensor_of_a_type_that_the_arena_cannot_hold_is_named(on_npu, compiled, tmp_path):
    def retype(model):
        graph = model.subgraphs[0]
        graph.tensors[graph.outputs[0]].type = schema.TensorType.RESOURCE

    (path := tmp_path / "m.tflite").write_bytes(compiled.read_bytes())
    with pytest.raises(LoadFailed, match=r"tensor 't\d+' has the type resource"):
        on_npu(edit(path, retype))


def test_a_memory_plan_in_the_source_does_not_outlive_compiling(on_npu, small, tmp_path):
    def plan(model):
        count = len(model.subgraphs[0].tensors)
        model.buffers.append(buffer := copy.copy(model.buffers[0]))
        buffer.data = np.array([0, 0, count, *[-1] * count], "int32").view("uint8")
        model.metadata = [entry := schema.MetadataT()]
        entry.name, entry.buffer = PLAN, len(model.buffers) - 1

    (path := tmp_path / "m.tflite").write_bytes(small.path.read_bytes())
    small.check(on_npu(edit(path, plan), U65))
