import subprocess

import numpy as np
import psutil
import pytest

from inferd.sdk import InvalidInput, LoadFailed, Service, TensorSpec
from tests.support import ROOT, worker_pid
from tests.support.opening import opened
from tests.support.tflite import Graph, add_constant, schema

A, B = np.array([[5, 7]], "float32"), np.array([[1, 2]], "float32")


def two_by_two(path):
    graph = Graph()
    a, b, total, difference = (graph.tensor(n, [None, 2]) for n in ("a", "b", "sum", "difference"))
    graph.operator("ADD", [a, b], [total], "Add")
    graph.operator("SUB", [a, b], [difference], "Sub")
    return graph.save(path, [a, b], [total, difference])


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    pair = two_by_two(folder / "pair.tflite")
    engines = {"pair": {"model": pair}, "threaded": {"model": pair, "threads": 3}}
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.fixture
def pair(client):
    with client.prepare("pair") as session:
        yield session


def test_inputs_and_outputs_go_by_position_or_name(pair):
    assert pair.inputs == tuple(TensorSpec(name, "float32", (None, 2)) for name in "ab")
    for result in (pair.infer(A, B), pair.infer(b=B, a=A), pair.infer({"b": B, "a": A})):
        np.testing.assert_array_equal(result, [A + B, A - B])
    np.testing.assert_array_equal(pair.infer_named(A, b=B)["difference"], A - B)


def test_byte_order_and_strides_make_no_difference(pair):
    np.testing.assert_array_equal(pair.infer(A.astype(">f4"), B[:, ::-1])[0], A + B[:, ::-1])


def test_a_result_outlives_later_runs(pair):
    big = A.repeat(5000, axis=0)
    first, _ = pair.infer(big, big)
    pair.infer(big * 9, big)
    np.testing.assert_array_equal(first, big * 2)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([A], r"takes 2 inputs, 'a' \(float32 of shape \(any, 2\)\), 'b'.*given were 1"),
        ([A, B[0]], r"'b' must be float32 of shape \(any, 2\); given was float32 of shape \(2,\)"),
        ([A.T, B], r"'a' must be .* shape \(2, 1\)"),
        ([A.astype("int32"), B], "given was int32"),
        ([A.tolist(), B], "a list, not an array"),
        ([A.repeat(3, axis=0), B.repeat(2, axis=0)], r"cannot take the shapes \[\(3, 2\), \(2, 2"),
    ],
)
def test_a_wrong_input_is_refused_and_the_next_request_works(pair, inputs, message):
    with pytest.raises(InvalidInput, match=message):
        pair.infer(*inputs)
    np.testing.assert_array_equal(pair.infer(A, B), [A + B, A - B])


def test_the_thread_count_reaches_the_interpreter(client, pair):
    with client.prepare("threaded") as threaded:
        np.testing.assert_array_equal(threaded.infer(A, B), pair.infer(A, B))
        one, three = (psutil.Process(worker_pid(client, name)) for name in ("pair", "threaded"))
        assert three.num_threads() >= one.num_threads() + 2


def test_strings_keep_their_bytes(tmp_path):
    graph = Graph()
    x, y = graph.tensor("x", [3]), graph.tensor("y", [2])
    for tensor in graph.graph.tensors:
        tensor.type = schema.TensorType.STRING
    graph.operator("GATHER", [x, graph.tensor("at", [2], "int32", [2, 0])], [y], "Gather")
    model = opened(graph.save(tmp_path / "m.tflite", [x], [y]))
    (result,) = model.run([np.array([b"a\0b", b"", b"\xffc"])])
    assert result.tolist() == [b"\xffc", b"a\0b"]


@pytest.mark.filterwarnings("ignore:.*Delegate.__del__")  # LiteRT's own, after a failed load
def test_a_missing_delegate_is_no_reason_to_run_without_it(tmp_path):
    with pytest.raises(LoadFailed, match=r"cannot load the delegate .*nothing\.so"):
        opened(add_constant(tmp_path / "m.tflite"), delegate=str(tmp_path / "nothing.so"))


def test_a_delegate_that_cannot_resize_gets_no_batch(tmp_path):
    source, library = ROOT / "tests/plugins/ethosu/device/delegate.c", tmp_path / "delegate.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    model = opened(add_constant(tmp_path / "m.tflite"), delegate=str(library))
    for _ in range(2):
        with pytest.raises(InvalidInput, match=r"delegate computes only on \[\(1, 4\)\]"):
            model.run([np.zeros((8, 4), "float32")])
    assert model.run([np.zeros((1, 4), "float32")])[0].shape == (1, 4)


def test_a_model_loads_although_its_stored_sizes_are_too_small(tmp_path):
    graph = Graph()
    x, y = graph.tensor("x", [None, None]), graph.tensor("y", [None, 512])
    graph.operator("RESHAPE", [x, graph.tensor("frames", [2], "int32", [-1, 512])], [y])
    model = opened(graph.save(tmp_path / "m.tflite", [x], [y]))
    assert model.inputs[0].shape == (None, None)
    assert model.run([np.ones((1, 1536), "float32")])[0].shape == (3, 512)


def test_an_output_may_come_out_empty(tmp_path):
    graph = Graph()
    hit, places = graph.tensor("hit", [3], "bool"), graph.tensor("places", [None, 1], "int64")
    graph.operator("WHERE", [hit], [places])
    model = opened(graph.save(tmp_path / "m.tflite", [hit], [places]))
    for hits in np.array([[0, 0, 0], [0, 1, 1], [0, 0, 0]], bool):
        np.testing.assert_array_equal(model.run([hits])[0], np.argwhere(hits), strict=True)


def test_an_operator_that_fails_blames_the_input(tmp_path):
    graph = Graph()
    at, y = graph.tensor("at", [1], "int32"), graph.tensor("y", [1])
    graph.operator("GATHER", [graph.tensor("table", [2], value=[5, 6]), at], [y], "Gather")
    model = opened(graph.save(tmp_path / "m.tflite", [at], [y]))
    with pytest.raises(InvalidInput, match="index out of bounds"):
        model.run([np.int32([2])])
    assert model.run([np.int32([1])]) == [6]


def test_tensors_that_share_a_name_get_different_ones(tmp_path):
    graph = Graph()
    x, negative, size = (graph.tensor("", [2]) for _ in range(3))
    graph.operator("NEG", [x], [negative])
    graph.operator("ABS", [x], [size])
    model = opened(graph.save(tmp_path / "m.tflite", [x], [negative, size]))
    assert [spec.name for spec in model.outputs] == ["#0", "#1"]


def test_an_svdf_that_would_corrupt_litert_is_refused(tmp_path):
    graph = Graph()
    x, state, y = (graph.tensor(name, [1, 4], "int8", scale=1) for name in ("x", "state", "y"))
    graph.operator("SVDF", [x, x, x, -1, state], [y], "SVDF", rank=1)
    with pytest.raises(LoadFailed, match="SVDF 'y' has a state of int8"):
        opened(graph.save(tmp_path / "svdf.tflite", [x], [y]))
