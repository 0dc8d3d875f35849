"""Four models behind one call: Silero's voice detector, and openWakeWord's chain of three.

A request is 80 ms of audio at 16 kHz. The answer is the probability that someone speaks, and the
probability that the wake word has just been said.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.plugin import (
    Context,
    InvalidInput,
    Plugin,
    PluginSession,
    Request,
    Response,
    TensorSpec,
    decode,
    plugin_interface_impl,
)

RATE, CHUNK = np.array(16_000, np.int64), 1280
WINDOW, CONTEXT = 512, 64  # Silero takes this many new samples, after so many earlier ones
OVERLAP = 480  # earlier samples that the spectrum's first frames reach back to
FRAMES, BANDS = 76, 32  # of the spectrum, for one embedding

Array = NDArray[np.float32]


class Listener:
    """One microphone's recent past. `run(name, *inputs)` gives the output of a model."""

    def __init__(self, wake_shape: tuple[Any, ...]) -> None:
        self._unjudged = np.zeros((1, CONTEXT), np.float32)
        self._samples = np.zeros((1, OVERLAP + CHUNK), np.float32)
        self._spectrum = np.zeros((1, FRAMES, BANDS, 1), np.float32)
        self._embeddings = np.zeros((1, *wake_shape[1:]), np.float32)
        self._first = True

    def hear(self, chunk: NDArray[np.int16], run: Callable[..., Array]) -> tuple[float, float]:
        samples = chunk.astype(np.float32)[None]
        return self._speech(samples, run), self._wake(samples, run)

    def _speech(self, samples: Array, run: Callable[..., Array]) -> float:
        audio, best = np.concatenate([self._unjudged, samples / 32768], axis=1), 0.0
        while audio.shape[1] >= CONTEXT + WINDOW:
            best = max(best, run("speech", audio[:, : CONTEXT + WINDOW], RATE).item())
            audio = audio[:, WINDOW:]
        self._unjudged = audio
        return best

    def _wake(self, samples: Array, run: Callable[..., Array]) -> float:
        frames = run("spectrum", _shift_in(self._samples, samples)).reshape(1, -1, BANDS, 1)
        frames = frames / 10 + 2  # the scale on which the embedding model was trained
        if self._first:  # a past of zeros is no sound that the models know, and can wake them
            self._spectrum[:] = frames[:, -1]
        embedding = run("embedding", _shift_in(self._spectrum, frames)).reshape(1, 1, -1)
        if self._first:
            self._embeddings[:], self._first = embedding, False
        return float(run("wake", _shift_in(self._embeddings, embedding)).item())


def _shift_in(old: Array, new: Array) -> Array:
    count = new.shape[1]
    old[:, :-count] = old[:, count:]
    old[:, -count:] = new
    return old


@plugin_interface_impl(name="voice", version=1, api="1.0")
class Voice(Plugin):
    """Tells speech from silence, and listens for a wake word."""

    inputs = (TensorSpec("audio", "int16", (CHUNK,)),)
    outputs = (TensorSpec("speech", "float32", ()), TensorSpec("wake", "float32", ()))

    def load(self, context: Context) -> None:
        self._models = {
            # The service carries Silero's state from one run to the next, for each session.
            "speech": context.open_model("speech", feedback={"stateN": "state"}),
            **{name: context.open_model(name) for name in ("spectrum", "embedding", "wake")},
        }

    def reset(self, session: PluginSession) -> None:
        session.state.clear()

    def sync_process(self, request: Request) -> Response:
        match decode(request.msg):
            case [np.ndarray(shape=shape, dtype=np.int16) as chunk] if shape == (CHUNK,):
                pass
            case _:
                raise InvalidInput(f"a request is one array of {CHUNK} int16 samples")
        state = request.session.state
        if not state:
            state["listener"] = Listener(self._models["wake"].inputs[0].shape or ())

        def run(name: str, *inputs: Array) -> Array:
            return self._models[name].run(inputs, request)[0]

        scores = state["listener"].hear(chunk, run)
        return Response(request.encode(*(np.array(each, np.float32) for each in scores)))
