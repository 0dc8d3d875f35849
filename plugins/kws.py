"""Keyword spotting: raw PCM in, and the words that were heard out. See `inferd.sdk.kws`.

The model sees the latest window of a stream once in every hop. Hops are counted in samples from
the start of the stream, so it does not matter how the audio was cut into chunks.
"""

import math
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.plugins.classifier import Classifier, describe
from inferd.plugins.mfcc import Features, Mfcc, SlidingWindow
from inferd.sdk import LimitExceeded, LoadFailed
from inferd.sdk.kws import BEGIN, END, PLUGIN, Detection
from inferd.sdk.plugin import (
    Callback,
    Context,
    DataInfo,
    InvalidInput,
    Plugin,
    PluginError,
    PluginSession,
    Request,
    Response,
    decode,
    encode,
    plugin_interface_impl,
)

MAX_CHUNK = 10  # seconds, so that one request holds up other sessions only briefly
MLPERF_TINY = "down go left no off on right stop up yes silence unknown"

_NO_VALUES = encode()


class Trigger(Struct, kw_only=True, forbid_unknown_fields=True):
    """When a score is a detection. A session may have its own."""

    threshold: Annotated[float, Meta(gt=0, le=1)] = 0.8
    debounce: Annotated[float, Meta(ge=0, le=3600)] = 1.0


class Settings(Trigger, kw_only=True):
    hop: Annotated[float, Meta(ge=0.001, le=MAX_CHUNK)] = 0.1
    smoothing: Annotated[int, Meta(ge=1, le=100)] = 2
    labels: str | list[str] = msgspec.field(default_factory=MLPERF_TINY.split)
    background: tuple[str, ...] = ("silence", "unknown", "_silence_", "_unknown_")
    softmax: bool = False
    features: Features = Features()

    def __post_init__(self) -> None:
        if self.hop_samples > self.features.window:
            raise ValueError("hop is longer than features.window, so audio would go unheard")

    @property
    def hop_samples(self) -> int:
        return round(self.hop * self.features.sample_rate)


class Stream:
    """One session's audio, from its start to its end."""

    def __init__(self, settings: Settings, mfcc: Mfcc, labels: list[str]) -> None:
        self._settings = settings
        self._labels = labels
        self._window = SlidingWindow(mfcc)
        self._recent = deque([[0.0] * len(labels)] * settings.smoothing, settings.smoothing)
        self._waiting = b""  # less than a hop
        self._position = 0  # in samples, as is the next
        self._deaf_until = 0

    def hear(
        self, pcm: bytes, score: Callable[[NDArray[np.float32]], list[float]]
    ) -> list[Detection]:
        hop, pcm = self._settings.hop_samples, self._waiting + pcm
        whole = len(pcm) // (2 * hop) * hop
        self._waiting = pcm[2 * whole :]
        detections = []
        for samples in np.frombuffer(pcm, "<i2", whole).reshape(-1, hop):
            self._position += hop
            self._recent.append(score(self._window.advance(samples)))
            if detection := self._decide():
                detections.append(detection)
        return detections

    def _decide(self) -> Detection | None:
        settings, rate = self._settings, self._settings.features.sample_rate
        if self._position < self._deaf_until:
            return None
        # A word that is half inside the window can look like another, but seldom twice running.
        sums = list(map(sum, zip(*self._recent, strict=True)))
        best = sums.index(max(sums))
        score = sums[best] / settings.smoothing
        if score < settings.threshold or self._labels[best] in settings.background:
            return None
        self._deaf_until = self._position + round(settings.debounce * rate)
        return Detection(self._labels[best], score, self._position / rate)


@plugin_interface_impl(name="keyword-spotting", version=1, api="1.0", algorithm_type=2)
class KeywordSpotting(Plugin):
    """Finds words in a stream of audio."""

    Options = Settings

    # Other chunks wait in the worker's queue, where their sessions' priorities count.
    concurrency = 1

    def load(self, context: Context) -> None:
        self._settings: Settings = context.options
        features = self._settings.features
        self._classifier = Classifier(context, self._settings.labels, self._settings.softmax)
        spec, wanted = self._classifier.input, (features.frames, features.coefficients)
        self._shape = tuple(size or 1 for size in spec.shape or ())
        flat = math.prod(wanted)
        if _squeezed(self._shape) not in (_squeezed(wanted), (flat,)):
            raise LoadFailed(
                f"the model takes {describe(spec)}, and the option `features` gives "
                f"{features.frames} frames of {features.coefficients} coefficients"
            )
        if np.dtype(spec.dtype).kind != "f" and not spec.scale:
            raise LoadFailed(f"the model takes {spec.dtype}, and does not say at which scale")
        self._mfcc = Mfcc(features)
        self._thread = ThreadPoolExecutor(1, PLUGIN)

    def unload(self) -> None:
        self._thread.shutdown()

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        settings = self._settings
        if data.length:
            try:
                (given,) = decode(data)
                trigger = msgspec.convert(given, Trigger)
            except (ValueError, msgspec.ValidationError) as error:
                raise InvalidInput(f"bad settings for {PLUGIN}: {error}") from None
            own = {name: getattr(trigger, name) for name in given}
            settings = msgspec.structs.replace(settings, **own)
        session.state["settings"] = settings
        return encode(settings.features.sample_rate, settings.hop_samples, *self._classifier.labels)

    def async_process(self, request: Request, callback: Callback) -> None:
        limit = 2 * MAX_CHUNK * self._settings.features.sample_rate
        if request.msg.length > limit:
            raise LimitExceeded(
                f"a chunk of {request.msg.length} bytes is past the limit of {limit}, "
                f"which is {MAX_CHUNK} s of audio"
            )
        if request.operation & ~(BEGIN | END):
            raise InvalidInput(f"{PLUGIN} has no operation {request.operation}")
        if request.msg.length <= 2 * self._settings.hop_samples and not request.operation & END:
            callback(self._listen(request))  # one run of the model is not worth waking a thread
        else:
            work = self._thread.submit(self._listen, request)
            work.add_done_callback(lambda done: callback(done.exception() or done.result()))

    def _listen(self, request: Request) -> Response:
        state, pcm = request.session.state, bytes(request.msg)
        stream = state.pop("stream", None)  # and so a failure ends it
        if stream is None or request.operation & BEGIN:
            stream = Stream(state["settings"], self._mfcc, self._classifier.labels)
        if request.operation & END:
            # Silence moves the last word through the window, as more audio would have.
            pcm += bytes(2 * self._settings.features.window)
        detections = stream.hear(pcm, partial(self._score, request))
        if not request.operation & END:
            state["stream"] = stream
        values = [value for each in detections for value in each]
        return Response(request.encode(*values) if values else _NO_VALUES)

    def _score(self, request: Request, coefficients: NDArray[np.float32]) -> list[float]:
        """A list, because on so few numbers Python is quicker than numpy."""
        values = coefficients.reshape(self._shape)
        scores: list[float] = self._classifier.scores(values, request).tolist()
        if min(scores) < -0.01 or max(scores) > 1.01:
            raise PluginError(
                f"the model gave scores from {min(scores):.3g} to {max(scores):.3g}, which are "
                "not probabilities; set the option `softmax = true`"
            )
        return scores


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
