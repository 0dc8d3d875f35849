import numpy as np
import pytest

from inferd.ipc.codec import decode, encode
from inferd.plugins.model.independence import proven_rows
from inferd.plugins.model.plugin import ModelPlugin
from inferd.plugins.model.trial import Trial
from inferd.plugins.onnx.plugin import Onnx
from inferd.sdk import InvalidInput, LoadFailed
from inferd.sdk.metadata import Metadata
from inferd.sdk.plugin import PluginSession, Request
from tests.support import onnx
from tests.support.opening import opened
from tests.support.tflite import Graph

LOOKUP = """g (int64[N, M] at) => (int64[N, M] y, int64[N, 1] total) {
    table = Constant<value = int64[3] {10, 20, 30}>()
    y = Gather(table, at)
    axes = Constant<value = int64[1] {1}>()
    total = ReduceSum(y, axes)
}"""
ROWS = "(float[N, 4] x) => (float[N, 4] y)"
AXIS = "axes = Constant<value = int64[1] {0}>()"


class Counting:
    def __init__(self, model):
        self.inputs, self.outputs = model.inputs, model.outputs
        self._model, self.shapes = model, []

    def run(self, inputs, request=None):
        self.shapes += map(np.shape, inputs)
        return self._model.run(inputs, request)


def check_batching(model, max_batch=8):
    assert proven_rows(model, Metadata(), max_batch) == max_batch


def answers(model, *messages):
    plugin = ModelPlugin()
    plugin._model = counting = Counting(model)
    plugin._trial, plugin._max_rows = Trial(model), 8
    plugin.check()
    requests = [Request(1, 0, each, PluginSession(1, 0, 0), None) for each in messages]
    results = plugin.batch_process(requests)
    return [r if isinstance(r, Exception) else decode(r.result) for r in results], counting.shapes


def test_requests_whose_other_dimensions_agree_run_as_one(tmp_path):
    model = opened(onnx.save(tmp_path / "m.onnx", LOOKUP))
    check_batching(model)
    inputs = [np.int64(each) for each in ([[0, 1]], [[2]], [[2, 2], [1, 0]], [[1]], [[0, 1, 2]])]
    inputs.append(np.zeros((0, 2), "int64"))
    results, shapes = answers(model, *map(encode, inputs))
    assert shapes == [(3, 2), (2, 1), (1, 3), (0, 2)]
    for x, result in zip(inputs, results, strict=True):
        for got, wanted in zip(result, model.run([x]), strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)


def test_no_run_has_more_rows_than_the_trial_had(tmp_path):
    model = opened(onnx.save(tmp_path / "m.onnx", LOOKUP))
    inputs = [np.zeros((rows, 1), "int64") for rows in (3, 4, 2, 6, 20)]
    results, shapes = answers(model, *map(encode, inputs))
    assert shapes == [(7, 1), (8, 1), (20, 1)]
    assert [len(each[0]) for each in results] == [3, 4, 2, 6, 20]


def test_a_bad_request_fails_alone(tmp_path):
    model = opened(onnx.save(tmp_path / "m.onnx", LOOKUP))
    good = encode(np.int64([[1]]))
    bad = [encode(np.int64([[3]])), b"noise", encode(), encode("text"), encode(np.int8([[1]]))]
    (first, *errors, last), _ = answers(model, good, *bad, good)
    assert first[0] == last[0] == 20
    assert [type(each) for each in errors] == [InvalidInput] * len(bad)


def test_one_callers_value_for_a_default_does_not_reach_another(tmp_path):
    text = f"""g (float[N, 2] x, float[M, 2] w) => (float[N, 2] y) <float[1, 2] w = {{0, 0}}> {{
        {AXIS} total = ReduceSum(w, axes) y = Add(x, total)
    }}"""
    model, x = opened(onnx.save(tmp_path / "m.onnx", text)), np.float32([[1, 2]])
    check_batching(model)
    results, _ = answers(model, encode(x, x), encode(x, 10 * x))
    np.testing.assert_array_equal(results, [[2 * x], [11 * x]])


def test_an_integer_model_is_exact_in_a_batch(tmp_path):
    random, graph = np.random.default_rng(0), Graph()
    x, y = (graph.tensor(n, [None, 16], "int8", scale=s) for n, s in (("x", 0.1), ("y", 2)))
    weights = graph.tensor("w", [16, 16], "int8", random.integers(-99, 99, (16, 16)), scale=0.02)
    graph.operator("FULLY_CONNECTED", [x, weights, -1], [y], "FullyConnected")
    model = opened(graph.save(tmp_path / "m.tflite", [x], [y]))
    check_batching(model)
    inputs = random.integers(-128, 128, (8, 1, 16), "int8")
    results, shapes = answers(model, *map(encode, inputs))
    assert shapes == [(8, 16)]
    np.testing.assert_array_equal(results, [model.run([each]) for each in inputs])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }", "'x' has no free first axis"),
        ("(float[N, 4] x) => (float[4, N] y) { y = Transpose(x) }", "'y' does not have a row"),
        (f"{ROWS} {{ y = Softmax<axis = 0>(x) }}", "not independent"),
        (f"{ROWS} {{ {AXIS} m = ReduceMean(x, axes) y = Sub(x, m) }}", "not independent"),
        (f"{ROWS} {{ a = Constant<value = int64 {{0}}>() y = CumSum(x, a) }}", "not independent"),
        (
            f"{ROWS} {{ m = ReduceMax(x) c = Constant<value = float {{9}}>() "
            "d = Max(m, c) y = Div(x, d) }",
            "not independent",
        ),
        (
            f"{ROWS} {{ q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z) }}",
            "dynamic quantisation",
        ),
        (
            f"{ROWS} {{ a = NonZero(x) n = Size(a) f = Cast<to = 1>(n) z = Sub(f, f) "
            "y = Add(x, z) }",
            "its NonZero in .* depends on the values",
        ),
        (
            "(float[N, M] x) => (float[N, 7] y) "
            "{ c = Constant<value = float[7] {1, 1, 1, 1, 1, 1, 1}>() "
            "s = Constant<value = int64[2] {-1, 7}>() r = Reshape(x, s) y = Add(r, c) }",
            "does not have a row",
        ),
    ],
)
def test_a_model_that_could_mix_rows_is_refused(tmp_path, text, reason):
    with pytest.raises(LoadFailed, match=f"cannot have a `max_batch`: .*{reason}"):
        check_batching(opened(onnx.save(tmp_path / "m.onnx", f"g {text}")))


def traced(path, rows, kept="Identity(x)"):
    """Fills only the first `rows` of a batch, as a loop does that an exporter has unrolled."""
    text = f"""g {ROWS} <int64 zero = {{0}}, int64 one = {{1}}, int64 traced = {{{rows}}},
        int64[1] axes = {{1}}, float nought = {{0}}, float rare = {{1e9}},
        float[4] gates = {{-1e9, -1e9, -1e9, 1e9}}> {{
        shape = Shape(x) count = Gather(shape, zero) places = Range(zero, count, one)
        early = Less(places, traced) filled = Unsqueeze(early, axes)
        found = Greater(x, rare) objects = Where(found, x, nought)
        open = Greater(x, gates)
        kept = {kept} y = Where(filled, kept, nought)
    }}"""
    return opened(onnx.save(path, text))


@pytest.mark.parametrize(
    ("rows", "kept", "reason"),
    [
        (1, "Identity(objects)", "was the same for every trial input"),
        (7, "Identity(x)", "changed with its place"),
        (7, "Where(open, x, nought)", "had an element that was 0"),
    ],
)
def test_a_model_that_could_drop_rows_is_refused(tmp_path, rows, kept, reason):
    with pytest.raises(LoadFailed, match=reason):
        check_batching(traced(tmp_path / "m.onnx", rows, kept))


def test_one_that_fills_enough_rows_is_not(tmp_path):
    check_batching(traced(tmp_path / "m.onnx", 8))


def test_a_small_score_cannot_hide_beside_a_large_box(tmp_path):
    text = f"""g {ROWS} <float[4] boxes = {{900, 900, 900, 0}}, float[4] last = {{0, 0, 0, 1}}> {{
        {AXIS} h = Constant<value = float {{0.5}}>() p = Greater(x, h)
        f = Cast<to = 1>(p) m = ReduceMean(f, axes) s = Mul(m, last) b = Mul(x, boxes)
        t = Mul(s, h) y = Add(b, t)
    }}"""
    with pytest.raises(LoadFailed, match="not independent"):
        check_batching(opened(onnx.save(tmp_path / "m.onnx", text)))


def test_a_class_that_noise_never_changes_is_no_objection(tmp_path):
    text = """g (float[N, 2] x) => (float[N, 2] y, int64[N, 1] best) <float[2] b = {0, 9}> {
        s = Sigmoid(x) y = Add(s, b) best = ArgMax<axis = 1>(y)
    }"""
    check_batching(opened(onnx.save(tmp_path / "m.onnx", text)))


def test_the_notes_of_an_export_with_nms_are_believed(tmp_path):
    model = onnx.build(f"g {ROWS} {{ y = Neg(x) }}")
    model.metadata_props.add(key="args", value="{'batch': 1, 'dynamic': True, 'nms': True}")
    (path := tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(LoadFailed, match="exported with `nms`"):
        proven_rows(opened(path), Onnx().metadata(path), 8)


def test_a_detector_that_finds_nothing_in_noise_is_refused_without_its_notes_too(data):
    with pytest.raises(LoadFailed, match="cannot be shown to be independent"):
        check_batching(opened(data / "guesses/batched-nms/model.onnx"))


def test_a_model_with_state_is_refused(tmp_path):
    text = "g (float[N, 1] x, float[N, 1] s) => (float[N, 1] y, float[N, 1] t)"
    path = onnx.save(tmp_path / "m.onnx", text + "{ y = Add(x, s) t = Neg(y) }")
    with pytest.raises(LoadFailed, match="keeps state"):
        check_batching(opened(path, feedback={"t": "s"}))
