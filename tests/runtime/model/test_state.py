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


def sequence_sum(path, shape, time_major=False, signatures=()):
    """A fused recurrent layer whose state is the sum of its inputs."""
    graph = Graph()
    x, y = graph.tensor("x", shape), graph.tensor("y", shape)
    state = graph.tensor("state", [shape[1 if time_major else 0], 1])
    graph.graph.tensors[state].isVariable = True
    one, zero = graph.tensor("one", [1, 1], value=[1]), graph.tensor("zero", [1], value=[0])
    inputs = [x, one, one, zero, state]
    graph.operator("UNIDIRECTIONAL_SEQUENCE_RNN", inputs, [y], "SequenceRNN", timeMajor=time_major)
    for index, key in enumerate(signatures):
        graph.sign(key, index, {"x": x}, {"y": y})
    graph.model.subgraphs *= max(len(signatures), 1)
    return graph.save(path, [x], [y])


def resource_sum(path):
    """The sum lies in a resource variable, which a second subgraph sets to zero at first."""
    graph = Graph()
    main, start = graph.graph, schema.SubGraphT()
    start.tensors, start.operators, start.inputs, start.outputs = [], [], [], []
    graph.model.subgraphs.append(start)

    def handle():
        tensor = graph.tensor("handle", [])
        graph.graph.tensors[tensor].type = schema.TensorType.RESOURCE
        graph.operator("VAR_HANDLE", [], [tensor], "VarHandle", container="", sharedName="sum")
        return tensor

    graph.graph = start
    graph.operator("ASSIGN_VARIABLE", [handle(), graph.tensor("zero", [1, 1], value=[0])], [])
    graph.graph = main
    graph.operator("CALL_ONCE", [], [], "CallOnce", initSubgraphIndex=1)
    variable, (x, before, y) = handle(), (graph.tensor(n, [1, 1]) for n in ("x", "before", "y"))
    graph.operator("READ_VARIABLE", [variable], [before])
    graph.operator("ADD", [before, x], [y], "Add")
    graph.operator("ASSIGN_VARIABLE", [variable, y], [])
    return graph.save(path, [x], [y])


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


@pytest.mark.parametrize("signature", ["first", "second"])
def test_the_layer_of_another_signature_is_no_reason_to_keep_state(tmp_path, signature):
    path = sequence_sum(tmp_path / "m.tflite", [1, 3, 1], signatures=["first", "second"])
    model = opened(path, signature=signature)
    request = Request(1, 0, None, PluginSession(1, 0, 0), None)
    for _ in range(2):
        assert model.run([np.ones((1, 3, 1), "float32")], request)[0].ravel().tolist() == [1, 2, 3]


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
