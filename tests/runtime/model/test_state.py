import os
import signal

import numpy as np
import pytest

from inferd.sdk import InvalidInput, LoadFailed, Service, StateLost, WorkerDied
from inferd.sdk.plugin import PluginSession, Request
from tests.support import onnx, worker_pid
from tests.support.opening import opened
from tests.support.tflite import Graph, schema

ONE = np.ones((1, 1), "float32")
SUM = """g (float[N, 1] before, float[N, 1] x) => (float[N, 1] after, float[N, 1] y) {
    after = Add(before, x)
    y = Identity(after)
}"""


def carried_sum(path, dtype="float32", after_scale=None, **quantised):
    graph = Graph()
    before, x, y = (graph.tensor(n, [1, 1], dtype, **quantised) for n in ("before", "x", "y"))
    other = {"scale": after_scale} if after_scale else {}
    after = graph.tensor("after", [1, 1], dtype, **{**quantised, **other})
    for output in (after, y):
        graph.operator("ADD", [before, x], [output], "Add")
    return graph.save(path, [before, x], [after, y])


def recurrent(graph, shape, time_major=False):
    """A fused recurrent layer whose state is the sum of its inputs."""
    x, y = graph.tensor("x", shape), graph.tensor("y", shape)
    state = graph.tensor("state", [shape[1 if time_major else 0], 1])
    graph.graph.tensors[state].isVariable = True
    one, zero = graph.tensor("one", [1, 1], value=[1]), graph.tensor("zero", [1], value=[0])
    inputs = [x, one, one, zero, state]
    graph.operator("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, [y], "SequenceRNN", timeMajor=time_major)
    return [x], [y]


def sequence_sum(path, shape, time_major=False):
    graph = Graph()
    return graph.save(path, *recurrent(graph, shape, time_major))


def subgraph(graph, build, *arguments):
    """Adds one, with the inputs and outputs that `build` returns. Gives its index."""
    outer, graph.graph = graph.graph, schema.SubGraphT(tensors=[], operators=[])
    graph.graph.inputs, graph.graph.outputs = build(graph, *arguments)
    graph.model.subgraphs.append(graph.graph)
    graph.graph = outer
    return len(graph.model.subgraphs) - 1


def handle(graph):
    tensor = graph.tensor("handle", [])
    graph.graph.tensors[tensor].type = schema.TensorType.RESOURCE
    graph.operator("VAR_HANDLE", [], [tensor], "VarHandle", container="", sharedName="sum")
    return tensor


def zeroing(graph):
    graph.operator("ASSIGN_VARIABLE", [handle(graph), graph.tensor("zero", [1, 1], value=[0])], [])
    return [], []


def adding(graph, stores):
    variable, (x, before, y) = handle(graph), (graph.tensor(n, [1, 1]) for n in ("x", "was", "y"))
    graph.operator("READ_VARIABLE", [variable], [before])
    graph.operator("ADD", [before, x], [y], "Add")
    if stores:
        graph.operator("ASSIGN_VARIABLE", [variable, y], [])
    return [x], [y]


def branch(graph, x, called):
    yes, y = graph.tensor("yes", [1], "bool", [True]), graph.tensor("z", [1, 1])
    graph.operator("IF", [yes, x], [y], "If", thenSubgraphIndex=called, elseSubgraphIndex=called)
    return [x], [y]


def resource_sum(path, stores=True, inside=False):
    """The sum lies in a resource variable, which a second subgraph sets to zero at first."""
    graph = Graph()
    graph.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=subgraph(graph, zeroing))
    if inside:
        called = subgraph(graph, adding, stores)
        return graph.save(path, *branch(graph, graph.tensor("x", [1, 1]), called))
    return graph.save(path, *adding(graph, stores))


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder, feedback = tmp_path_factory.mktemp("models"), {"after": "before"}
    engines = {
        "onnx": {"model": onnx.save(folder / "sum.onnx", SUM), "feedback": feedback},
        "tflite": {"model": carried_sum(folder / "sum.tflite"), "feedback": feedback},
        "variable": {"model": sequence_sum(folder / "step.tflite", [1, 1, 1])},
        "resource": {"model": resource_sum(folder / "resource.tflite")},
    }
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.mark.parametrize("engine", ["onnx", "tflite", "variable", "resource"])
def test_each_session_has_its_own_state_until_it_resets(client, engine):
    with client.prepare(engine) as one, client.prepare(engine) as two:
        assert [spec.name for spec in (*one.inputs, *one.outputs)] == ["x", "y"]
        assert not one.info.stateless
        x = np.ones([1] * len(one.inputs[0].shape), "float32")
        assert [each.infer(x).item() for each in (one, one, two, one)] == [1, 2, 1, 3]
        one.reset()
        assert [each.infer(x=x).item() for each in (one, two, one)] == [1, 2, 2]
    with client.prepare(engine) as later:
        assert later.infer(x).item() == 1


def test_fed_back_state_survives_a_bad_request_and_not_a_crash(client):
    with client.prepare("onnx") as session:
        assert session.infer(ONE) == 1
        with pytest.raises(InvalidInput, match="takes 1 inputs, 'x'"):
            session.infer(ONE, ONE)
        with pytest.raises(InvalidInput, match=r"'before' must keep its shape.*\(3, 1\)"):
            session.infer(ONE.repeat(3, axis=0))
        assert session.infer(ONE) == 2
        session.reset()
        assert session.infer(ONE.repeat(5000, axis=0)).tolist() == [[1]] * 5000
        assert session.infer(ONE.repeat(5000, axis=0)).tolist() == [[2]] * 5000
        os.kill(worker_pid(client, "onnx"), signal.SIGKILL)
        with pytest.raises((StateLost, WorkerDied)):
            session.infer(ONE)
        assert session.infer(ONE) == 1


def test_a_state_finds_its_batch_behind_the_time_axis(tmp_path):
    text = """g (float[T, N, 1] x, float[1, N, 1] h) => (float[T, 1, N, 1] y, float[1, N, 1] next) {
        one = Constant<value = float[1, 1, 1] {1}>()
        y, next = RNN<hidden_size = 1, activations = ["Relu"]>(x, one, one, , , h)
    }"""
    model = opened(onnx.save(tmp_path / "m.onnx", text), feedback={"next": "h"})
    assert model.run([np.ones((3, 2, 1), "float32")])[0].ravel().tolist() == [1, 1, 2, 2, 3, 3]


@pytest.mark.parametrize("shape", [(3, 1, 2), (1, 3, 2), (3, 2, 2)])
def test_a_state_that_would_broadcast_still_has_the_size_of_the_batch(tmp_path, shape):
    text = """g (float[T, N, 2] x, float[N, 2] h) => (float[N, 2] y, float[N, 2] next) {
        time = Constant<value = int64[1] {0}>() sum = ReduceSum<keepdims = 0>(x, time)
        y = Add(sum, h) next = Identity(y)
    }"""
    model = opened(onnx.save(tmp_path / "m.onnx", text), feedback={"next": "h"})
    x = np.ones(shape, "float32")
    np.testing.assert_array_equal(model.run([x])[0], x.sum(axis=0), strict=True)


def test_an_input_may_be_nothing_but_a_batch(tmp_path):
    model = opened(
        onnx.save(tmp_path / "m.onnx", SUM.replace("N, 1", "N")), feedback={"after": "before"}
    )
    assert model.run([np.float32([1, 2, 3])])[0].tolist() == [1, 2, 3]


def test_quantised_state_starts_at_its_zero_point(tmp_path):
    path = carried_sum(tmp_path / "m.tflite", "int8", scale=1, zero_point=-100)
    assert opened(path, feedback={"after": "before"}).run([np.int8([[-95]])]) == [-95]


@pytest.mark.parametrize(
    ("state", "feedback", "message"),
    [
        ("float[2]", {"afte": "before"}, "no output 'afte'; did you mean 'after'"),
        ("float[2]", {"after": "y"}, "no input 'y'"),
        ("float[2]", {"after": "before", "y": "before"}, "two outputs"),
        ("float[3]", {"after": "before"}, "shapes differ"),
        ("int32[2]", {"after": "before"}, "types differ"),
        ("float[N, M]", {"after": "before"}, "at most one free dimension"),
    ],
)
def test_a_pair_that_does_not_fit_is_refused(tmp_path, state, feedback, message):
    ends = f"({state} before, float[2] x) => (float[2] after, float[2] y)"
    path = onnx.save(tmp_path / "m.onnx", f"g {ends} {{ after = Neg(x) y = Abs(x) }}")
    with pytest.raises(LoadFailed, match=message):
        opened(path, feedback=feedback)


def test_a_pair_with_different_scales_is_refused(tmp_path):
    path = carried_sum(tmp_path / "m.tflite", "int8", scale=1, after_scale=2)
    with pytest.raises(LoadFailed, match="scales and zero points differ"):
        opened(path, feedback={"after": "before"})


@pytest.mark.parametrize(
    ("shape", "time_major", "state", "kept"),
    [
        ([1, 3, 1], False, None, False),
        ([3, 1, 1], True, None, False),
        ([3, 1, 1], False, None, True),
        ([1, 3, 1], False, "keep", True),
        ([1, 1, 1], False, "reset", False),
    ],
)
def test_only_a_layer_over_a_whole_sequence_starts_afresh(tmp_path, shape, time_major, state, kept):
    model = opened(sequence_sum(tmp_path / "m.tflite", shape, time_major), state=state)
    request = Request(1, 0, None, PluginSession(1, 0, 0), None)
    first, second = (model.run([np.ones(shape, "float32")], request)[0] for _ in range(2))
    assert model.stateful == kept == (first != second).any()
    assert first.flat[0] == 1
    assert model.plan.notes[0].startswith(f'state = "{"keep" if kept else "reset"}"')


@pytest.mark.parametrize("others", [(recurrent, [1, 1, 1]), (adding, True)])
def test_the_variables_of_another_signature_are_no_reason_to_keep_state(tmp_path, others):
    def served(graph):
        x = graph.tensor("unused", [1, 1], value=[0])
        branch(graph, x, subgraph(graph, lambda graph: ([graph.tensor("same", [1, 1])],) * 2))
        return recurrent(graph, [1, 3, 1])

    graph = Graph()
    ends = served(graph)
    for key, index in (("first", 0), ("last", subgraph(graph, served))):
        graph.sign(key, index, {"x": ends[0][0]}, {"y": ends[1][0]})
    graph.sign("other", subgraph(graph, *others), {}, {})
    path, x = graph.save(tmp_path / "m.tflite", *ends), np.ones((1, 3, 1), "float32")
    request = Request(1, 0, None, PluginSession(1, 0, 0), None)
    for model in (opened(path, signature=key) for key in ("first", "last")):
        assert [model.run([x], request)[0].ravel().tolist() for _ in range(2)] == [[1, 2, 3]] * 2


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("stores", [False, True])
def test_a_resource_variable_is_state_only_if_requests_write_to_it(tmp_path, stores, inside):
    model = opened(resource_sum(tmp_path / "m.tflite", stores, inside))
    request = Request(1, 0, None, PluginSession(1, 0, 0), None)
    assert [model.run([ONE], request)[0].item() for _ in range(2)] == [1, 1 + stores]
    assert model.stateful == stores


def test_variables_outlive_the_return_of_memory(tmp_path):
    model = opened(sequence_sum(tmp_path / "m.tflite", [1, None, 1]), state="keep")
    request = Request(1, 0, None, PluginSession(1, 0, 0), None)
    assert model.run([np.ones((1, 3, 1), "float32")], request)[0].flat[-1] == 3
    model.trim()
    assert model.run([np.ones((1, 2, 1), "float32")], request)[0].flat[-1] == 5


def test_resource_variables_can_start_afresh_in_each_request(tmp_path):
    model = opened(resource_sum(tmp_path / "m.tflite"), state="reset")
    request = Request(1, 0, None, PluginSession(1, 0, 0), None)
    assert [model.run([ONE], request)[0].item() for _ in range(3)] == [1, 1, 1]
