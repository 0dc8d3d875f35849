"""Keyword spotting: raw PCM in, and the words that were heard out. See `inferd.sdk.kws`.

A model runs once in every hop: a classifier on the latest window, or a microWakeWord model on the
latest frames. Hops are counted in samples from the start of the stream, so it does not matter how
the audio was cut into chunks.
"""

import math
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.plugins.kws.mfcc import DcOffset, Features, Mfcc, SlidingWindow
from inferd.plugins.kws.micro_wake_word import WakeWord
from inferd.sdk import LimitExceeded, LoadFailed
from inferd.sdk.kinds import describe
from inferd.sdk.kws import BEGIN, END, LIVE_CHUNK, PLUGIN, Detection
from inferd.sdk.labels import scored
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
from inferd.sdk.scorer import Labels, Scorer, choose_labels, quantised

MAX_CHUNK = 10  # seconds, so that one request holds up other sessions only briefly
MLPERF_TINY = "down go left no off on right stop up yes silence unknown"

_NO_VALUES = encode()


class Trigger(Struct, kw_only=True, forbid_unknown_fields=True):
    """When a score is a detection. A session may have its own."""

    threshold: Annotated[float, Meta(gt=0, le=1)] | None = None  # the model's own
    debounce: Annotated[float, Meta(ge=0, le=3600)] = 1.0


class Settings(Trigger, kw_only=True):
    smoothing: Annotated[int, Meta(ge=1, le=100)] | None = None  # the model's own
    hop: Annotated[float, Meta(ge=0.001, le=MAX_CHUNK)] = 0.1
    labels: Labels = None  # the model's own, or else MLPerf Tiny's
    background: tuple[str, ...] = ("silence", "unknown", "background", "background noise", "noise")
    softmax: bool = False
    features: Features = Features()

    def __post_init__(self) -> None:
        if self.hop_samples > self.features.window:
            raise ValueError("hop is longer than features.window, so audio would go unheard")

    @property
    def hop_samples(self) -> int:
        return round(self.hop * self.features.sample_rate)


class Words:
    """An engine's classifier, which names the word in a window of MFCCs."""

    threshold = 0.8

    def __init__(self, context: Context, settings: Settings) -> None:
        features = settings.features
        self._scorer = Scorer(context, settings.labels, settings.softmax)
        spec, wanted = self._scorer.input, (features.frames, features.coefficients)
        self._shape = tuple(size or 1 for size in spec.shape or ())
        flat = math.prod(wanted)
        if _squeezed(self._shape) not in (_squeezed(wanted), (flat,)):
            raise LoadFailed(
                f"the model takes {describe(spec)}, and the option `features` gives "
                f"{features.frames} frames of {features.coefficients} coefficients"
            )
        if np.dtype(spec.dtype).kind != "f" and not spec.scale:
            raise LoadFailed(f"the model takes {spec.dtype}, and does not say at which scale")
        self.mfcc = Mfcc(features)
        self.rate, self.hop = features.sample_rate, settings.hop_samples
        self.smoothing = settings.smoothing or 2
        self.labels = self._scorer.labels
        own = scored(self._scorer.metadata.labels, len(self.labels))
        if settings.labels is None and self.labels != own:
            self.labels = choose_labels(context, MLPERF_TINY.split(), (), len(self.labels))
        background = set(map(_letters, settings.background))
        self.background = {label for label in self.labels if _letters(label) in background}
        words = [label for label in dict.fromkeys(self.labels) if label not in self.background]
        self.about = {"words": words, "languages": [], "author": "", "website": ""}

    def stream(self, threshold: float, debounce: float) -> "Stream":
        return Stream(self, threshold, debounce)

    def score(self, coefficients: NDArray[np.float32], request: Request) -> list[float]:
        """A list, because on so few numbers Python is quicker than numpy."""
        tensor = quantised(coefficients.reshape(self._shape), self._scorer.input)
        scores: list[float] = self._scorer.run(tensor, request).tolist()
        if min(scores) < -0.01 or max(scores) > 1.01:
            raise PluginError(
                f"the model gave scores from {min(scores):.3g} to {max(scores):.3g}, which are "
                "not probabilities; set the option `softmax = true`"
            )
        return scores


class Stream:
    """One session's audio, from its start to its end."""

    def __init__(self, words: Words, threshold: float, debounce: float) -> None:
        self._words, self._threshold = words, threshold
        self._debounce = round(debounce * words.rate)
        self._window = SlidingWindow(words.mfcc)
        self._offset = DcOffset(max(words.rate // words.hop, 1))
        self._recent = deque([[0.0] * len(words.labels)] * words.smoothing, words.smoothing)
        self._waiting = b""  # less than a hop
        self._position = 0  # in samples, as is the next
        self._deaf_until = 0

    def hear(self, pcm: bytes, request: Request) -> list[Detection]:
        hop, pcm = self._words.hop, self._waiting + pcm
        whole = len(pcm) // (2 * hop) * hop
        self._waiting = pcm[2 * whole :]
        detections = []
        for samples in np.frombuffer(pcm, "<i2", whole).reshape(-1, hop):
            self._position += hop
            coefficients = self._window.advance(self._offset.remove(samples))
            self._recent.append(self._words.score(coefficients, request))
            if detection := self._decide():
                detections.append(detection)
        return detections

    def end(self, request: Request) -> list[Detection]:
        """Silence moves the last word through the window, as more audio would have."""
        silence = np.full(self._words.mfcc.features.window, self._offset.level, "<i2")
        return self.hear(bytes(len(self._waiting) % 2) + silence.tobytes(), request)

    def _decide(self) -> Detection | None:
        words = self._words
        if self._position < self._deaf_until:
            return None
        # A word that is half inside the window can look like another, but seldom twice running.
        sums = list(map(sum, zip(*self._recent, strict=True)))
        best = sums.index(max(sums))
        score = sums[best] / words.smoothing
        if score < self._threshold or words.labels[best] in words.background:
            return None
        self._deaf_until = self._position + self._debounce
        return Detection(words.labels[best], score, self._position / words.rate)


@plugin_interface_impl(name="keyword-spotting", version=1, api="1.0", algorithm_type=2)
class KeywordSpotting(Plugin):
    """Finds words in a stream of audio."""

    Options = Settings

    # Other chunks wait in the worker's queue, where their sessions' priorities count.
    concurrency = 1

    def load(self, context: Context) -> None:
        self._settings = settings = context.options
        self._spotter: Words | WakeWord
        if context.model_source and context.model_source.suffix.lower() == ".json":
            for name in ("hop", "labels", "background", "softmax", "features"):
                if getattr(settings, name) != getattr(Settings(), name):
                    raise LoadFailed(f"the option `{name}` is not for a microWakeWord manifest")
            self._spotter = WakeWord(context, settings.smoothing)
        else:
            self._spotter = Words(context, settings)
        self._live = 2 * max(self._spotter.hop, LIVE_CHUNK * self._spotter.rate)  # in bytes
        self._thread = ThreadPoolExecutor(1, PLUGIN)

    def unload(self) -> None:
        self._thread.shutdown()

    def prepare(self, session: PluginSession, data: DataInfo) -> bytes:
        settings, spotter = self._settings, self._spotter
        if data.length:
            try:
                (given,) = decode(data)
                trigger = msgspec.convert(given, Trigger)
            except (ValueError, msgspec.ValidationError) as error:
                raise InvalidInput(f"bad settings for {PLUGIN}: {error}") from None
            own = {name: getattr(trigger, name) for name in given}
            settings = msgspec.structs.replace(settings, **own)
        session.state["trigger"] = settings.threshold or spotter.threshold, settings.debounce
        return encode(spotter.rate, spotter.hop, *spotter.labels)

    def reset(self, session: PluginSession) -> None:
        session.state.pop("stream", None)

    def get_option(self, session: PluginSession, option: int | str, data: DataInfo) -> bytes:
        if option != "about":
            super().get_option(session, option, data)
        return encode(self._spotter.about)

    def async_process(self, request: Request, callback: Callback) -> None:
        limit = 2 * MAX_CHUNK * self._spotter.rate
        if request.msg.length > limit:
            raise LimitExceeded(
                f"a chunk of {request.msg.length} bytes is past the limit of {limit}, "
                f"which is {MAX_CHUNK} s of audio"
            )
        if request.operation & ~(BEGIN | END):
            raise InvalidInput(f"{PLUGIN} has no operation {request.operation}")
        if request.msg.length <= self._live and not request.operation & END:
            callback(self._listen(request))
        else:
            work = self._thread.submit(self._listen, request)
            work.add_done_callback(lambda done: callback(done.exception() or done.result()))

    def _listen(self, request: Request) -> Response:
        state = request.session.state
        stream = state.pop("stream", None)  # and so a failure ends it
        if stream is None or request.operation & BEGIN:
            stream = self._spotter.stream(*state["trigger"])
        detections = stream.hear(bytes(request.msg), request)
        if request.operation & END:
            detections += stream.end(request)
        else:
            state["stream"] = stream
        values = [value for each in detections for value in each]
        return Response(request.encode(*values) if values else _NO_VALUES)


def _letters(label: str) -> str:
    """So that `_background_noise_` and `Background Noise` are the same."""
    return "".join(filter(str.isalnum, label.casefold())) or label


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
