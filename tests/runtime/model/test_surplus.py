import numpy as np
import psutil
import pytest

from inferd.runtime.model.surplus import HOLD_TIME, Demand, trim_heap
from tests.support import onnx
from tests.support.opening import opened
from tests.support.tflite import Graph

MB = 2**20


@pytest.mark.parametrize(
    ("calls", "due"),
    [
        ([(0, 0.1, 25)], None),
        ([(0, 0.1, 300)], 0),
        ([(0, 0.1, 300), (1, 0.01, 300), (2, 0.01, 300)], 0),
        ([(0, 0.1, 300), (1, 0.01, 300), (2, 0.09, 300)], 2),
        ([(0, 0.1, 30), (1, 0.1, 40)], 1),
        # A stream whose first request was slow loses its memory once, and never again.
        ([(0, 1, 300), (2, 0.1, 300), None, (4, 1, 300), (5, 0.1, 300)], 5),
        ([(0, 1, 300), (2, 0.1, 300), None, (4, 0.1, 20), (5, 1, 300), (6, 0.1, 300)], 5),
    ],
)
def test_memory_is_held_while_calls_take_as_long_as_the_one_that_needed_it(calls, due):
    demand = Demand(20 * MB)
    for call in calls:
        if call is None:
            demand.on_trimmed(20 * MB)
        else:
            demand.on_call(call[0], call[1], call[2] * MB)
    assert demand.due == (None if due is None else due + HOLD_TIME)


def spread_onnx(folder):
    text = "g (float[1] x, int64[1] s) => (float[1] y) { e = Expand(x, s) y = ReduceMax(e) }"
    return onnx.save(folder / "m.onnx", text)


def spread_tflite(folder):
    graph = Graph()
    x, size = graph.tensor("x", [1]), graph.tensor("s", [1], "int64")
    wide, y = graph.tensor("wide", [None]), graph.tensor("y", [1])
    graph.operator("TILE", [x, size], [wide])
    axis = graph.tensor("axis", [1], "int32", [0])
    graph.operator("REDUCE_MAX", [wide, axis], [y], "Reducer", keepDims=True)
    return graph.save(folder / "m.tflite", [x, size], [y])


@pytest.mark.parametrize("build", [spread_onnx, spread_tflite])
def test_a_model_gives_back_what_a_large_request_took(tmp_path, build):
    model, process = opened(build(tmp_path)), psutil.Process()
    assert model.run([np.float32([1]), np.int64([10])]) == [1]
    before = process.memory_info().rss
    assert model.run([np.float32([2]), np.int64([16 * MB])]) == [2]
    assert process.memory_info().rss > before + 48 * MB
    model.trim()
    trim_heap()
    assert process.memory_info().rss < before + 16 * MB
    assert model.run([np.float32([3]), np.int64([10])]) == [3]
