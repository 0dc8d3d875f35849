"""A check refuses a model only on evidence, and changes no session's state."""

import numpy as np
import pytest

from inferd.ipc.codec import decode
from inferd.plugins.model.plugin import ModelPlugin
from inferd.plugins.model.trial import Trial
from inferd.sdk import InvalidInput, PluginError
from inferd.sdk.plugin import PluginSession, Request
from tests.support import onnx
from tests.support.opening import opened

DOUBLE = "(float[1, 4] x) => (float[1, 4] y) { y = Add(x, x) }"

# Models that refuse what is made up, or for which nothing is, each with inputs that suit it.
PICKY = {
    "sizes": (
        "(float[N, M] x) => (float[7] y) <int64[1] s = {7}> { y = Reshape(x, s) }",
        [np.ones((1, 7), "float32")],
    ),
    "ids": (
        "(int64[1] x) => (float[1] y) <float[2] t = {1, 2}, int64 k = {900}> "
        "{ at = Sub(x, k) y = Gather(t, at) }",
        [np.int64([901])],
    ),
    "ids as floats": (
        "(float[1] x) => (float[1] y) <float[2] t = {1, 2}, int64 k = {900}> "
        "{ n = Cast<to = 7>(x) at = Sub(n, k) y = Gather(t, at) }",
        [np.float32([901])],
    ),
    "any rank": ("(float[] x) => (float[] y) { y = Neg(x) }", [np.float32([1])]),
    "a loop that only some inputs end": (
        """(float x) => (float y) <bool go = {1}> { y = Loop<body = b (int64 i, bool c, float v)
            => (bool d, float w) <float k = {1}, float z = {-5}>
            { w = Add(v, k) e = Equal(w, z) d = Not(e) }>("", go, x) }""",
        [np.array(-7, "float32")],
    ),
}


class Device:
    """A model on a device that can be lost, with its runtime's way of saying so."""

    def __init__(self, model, error=None):
        self._model, self.error, self.runs = model, error, 0

    def __getattr__(self, name):
        return getattr(self._model, name)

    def run(self, inputs, request=None):
        self.runs += 1
        if self.error:
            raise self.error("the device is gone")
        return self._model.run(inputs, request)


def serving(tmp_path, text, error=None, **settings):
    plugin = ModelPlugin()
    model = opened(onnx.save(tmp_path / "m.onnx", f"g {text}"), **settings)
    plugin._model = device = Device(model, error)
    plugin._trial = Trial(device)
    return plugin, device


def ask(plugin, *values, session=None):
    message = Request(1, 0, None, PluginSession(1, 0, 0), None).encode(*values)
    request = Request(1, 0, message, session or PluginSession(1, 0, 0), None)
    return decode(plugin.sync_process(request).result)


@pytest.mark.parametrize(
    "text",
    [
        DOUBLE,
        "(float[N, M] x, int64[N, M] k) => (float[N, M] y) { f = Cast<to = 1>(k) y = Mul(x, f) }",
        "(int32[2] a, int32[2] b) => (int32[2] y) { y = Div(a, b) }",
        "(string[N] x) => (string[N] y) { y = Identity(x) }",
        "(float[2] x, optional(float[2]) o) => (bool y) { y = OptionalHasElement(o) }",
    ],
)
def test_one_run_passes_a_model_and_one_shows_that_its_device_is_lost(tmp_path, text):
    plugin, device = serving(tmp_path, text)
    plugin.check()
    assert device.runs == 1
    device.error = InvalidInput
    with pytest.raises(PluginError, match="an input that it once took: the device is gone"):
        plugin.check()


@pytest.mark.parametrize("name", PICKY)
def test_a_picky_model_passes_and_is_then_checked_with_a_callers_request(tmp_path, name):
    text, inputs = PICKY[name]
    plugin, device = serving(tmp_path, text)
    plugin.check()
    runs = device.runs
    with pytest.raises(InvalidInput):
        ask(plugin, "nonsense")
    plugin.check()
    assert device.runs == runs + 1
    ask(plugin, *inputs)
    plugin.check()
    device.error = InvalidInput
    with pytest.raises(PluginError, match="the device is gone"):
        plugin.check()


def test_a_model_that_no_input_could_suit_fails(tmp_path):
    text = "(float[4] x) => (float[1] y) <int64[1] at = {9}> { y = Gather(x, at) }"
    with pytest.raises(PluginError, match=r"fails whatever its inputs hold.*out of data bounds"):
        serving(tmp_path, text)[0].check()


def test_so_does_one_whose_device_never_answers(tmp_path):
    with pytest.raises(PluginError, match="the device is gone"):
        serving(tmp_path, DOUBLE.replace("[1,", "[N,"), RuntimeError)[0].check()


def test_a_check_leaves_a_sessions_state_alone(tmp_path):
    text = "(float[1] x, float[1] s) => (float[1] y, float[1] t) { y = Add(x, s) t = Identity(y) }"
    (plugin, _), session = serving(tmp_path, text, feedback={"t": "s"}), PluginSession(1, 0, 0)
    sums = []
    for _ in range(3):
        plugin.check()
        sums += ask(plugin, np.float32([5]), session=session)
    assert np.ravel(sums).tolist() == [5, 10, 15]
