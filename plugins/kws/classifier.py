"""A classifier that names the word in a window of MFCCs, and a stream that slides past it.

Many models have the same shapes, and differ in their words and in how their features were made.
So both must be stated, by the options or by the file, unless the file is one that is known here.
"""

import hashlib
import math
from collections import deque

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferd.plugins.kws.mfcc import DcOffset, Features, Mfcc, SlidingWindow
from inferd.plugins.kws.settings import Settings
from inferd.sdk import LoadFailed, PluginError
from inferd.sdk.kinds import describe
from inferd.sdk.kws import Detection
from inferd.sdk.labels import scored
from inferd.sdk.plugin import Context, Request
from inferd.sdk.scorer import Scorer, quantised

MLPERF_TINY_WORDS = "down go left no off on right stop up yes silence unknown"

#: The SHA-256 of kws_ref_model.tflite and of kws_ref_model_float32.tflite, in mlcommons/tiny.
MLPERF_TINY_FILES = (
    "aeea436800704fce17b17292e4412630ad856e9d777c044c64ef748a880bd0ae",
    "e5004c6f1012246e33fa068d8488325538e0444073cd361f5a7edb40c73f12d2",
)


class Classifier:
    """An engine's model, with its labels and its features."""

    threshold = 0.8

    def __init__(self, context: Context, settings: Settings) -> None:
        self._scorer = _open(context, settings)
        self.labels, features = _meaning(context, settings, self._scorer)
        spec, wanted = self._scorer.input, (features.frames, features.coefficients)
        self._shape = tuple(size or 1 for size in spec.shape or ())
        if _squeezed(self._shape) not in (_squeezed(wanted), (math.prod(wanted),)):
            raise LoadFailed(
                f"the model takes {describe(spec)}, and the option `features` gives "
                f"{features.frames} frames of {features.coefficients} coefficients"
            )
        if np.dtype(spec.dtype).kind != "f" and not spec.scale:
            raise LoadFailed(f"the model takes {spec.dtype}, and does not say at which scale")
        self.rate, self.hop = features.sample_rate, round(settings.hop * features.sample_rate)
        if self.hop > features.window:
            raise LoadFailed("hop is longer than features.window, so audio would go unheard")
        self.mfcc = Mfcc(features)
        self.smoothing = settings.smoothing or 2
        background = set(map(_letters, settings.background))
        self.background = {label for label in self.labels if _letters(label) in background}
        words = [label for label in dict.fromkeys(self.labels) if label not in self.background]
        self.about = {"words": words, "languages": [], "author": "", "website": ""}

    def stream(self, threshold: float, debounce: float) -> "Stream":
        return Stream(self, threshold, debounce)

    def check(self) -> None:
        """Score a window of silence, which any stream may hold."""
        self.score(SlidingWindow(self.mfcc).advance(np.zeros(self.hop, np.int16)), None)

    def score(self, coefficients: NDArray[np.float32], request: Request | None) -> list[float]:
        """The scores come as a list, because on so few numbers Python is quicker than numpy."""
        tensor = quantised(coefficients.reshape(self._shape), self._scorer.input)
        scores: list[float] = self._scorer.run(tensor, request).tolist()
        if min(scores) < -0.01 or max(scores) > 1.01:
            raise PluginError(
                f"the model gave scores from {min(scores):.3g} to {max(scores):.3g}, which are "
                "not probabilities; if they are logits, set the option `softmax = true`"
            )
        return scores


class Stream:
    """One session's audio, from its start to its end.

    A word scores high for as long as some of it is in the window, which can be two windows' time,
    and its end alone can pass for another word. So the pause after a detection is noted. While the
    sound before that pause is in the window, the word is held back unless its score has fallen,
    and any word needs a louder sound after the pause.
    """

    def __init__(self, classifier: Classifier, threshold: float, debounce: float) -> None:
        self._classifier, self._threshold = classifier, threshold
        self._debounce = round(debounce * classifier.rate)
        self._window = SlidingWindow(classifier.mfcc)
        self._offset = DcOffset(max(classifier.rate // classifier.hop, 1))
        nothing, smoothing = [0.0] * len(classifier.labels), classifier.smoothing
        self._recent = deque([nothing] * smoothing, smoothing)
        self._waiting = b""  # less than a hop
        self._position = 0  # in samples, as are the next two
        self._deaf_until = 0
        self._pause: int | None = None  # the first since the latest detection
        self._held: int | None = None  # the class of that detection

    def hear(self, pcm: bytes, request: Request) -> list[Detection]:
        hop, pcm = self._classifier.hop, self._waiting + pcm
        whole = len(pcm) // (2 * hop) * hop
        self._waiting = pcm[2 * whole :]
        detections = []
        for samples in np.frombuffer(pcm, "<i2", whole).reshape(-1, hop):
            self._position += hop
            coefficients = self._window.advance(self._offset.remove(samples))
            self._recent.append(self._classifier.score(coefficients, request))
            if detection := self._decide():
                detections.append(detection)
            if self._held is not None and self._pause is None and self._window.paused():
                self._pause = self._position
        return detections

    def end(self, request: Request) -> list[Detection]:
        """Silence moves the last word through the window, as more audio would have."""
        silence = np.full(self._classifier.mfcc.features.window, self._offset.level, "<i2")
        return self.hear(bytes(len(self._waiting) % 2) + silence.tobytes(), request)

    def _decide(self) -> Detection | None:
        classifier = self._classifier
        # A word that is half inside the window can look like another, but seldom twice running.
        scores = [sum(each) / classifier.smoothing for each in zip(*self._recent, strict=True)]
        start = self._position - classifier.mfcc.features.window
        if self._pause is not None and self._pause <= start:
            self._held = self._pause = None
        if self._held is not None and scores[self._held] < self._threshold / 2:
            self._held = None
        best = scores.index(max(scores))
        if scores[best] < self._threshold or classifier.labels[best] in classifier.background:
            return None
        if best == self._held or self._position < self._deaf_until:
            return None
        if self._pause is not None and start + self._window.loudest() < self._pause:
            return None
        self._held, self._pause, self._deaf_until = best, None, self._position + self._debounce
        return Detection(classifier.labels[best], scores[best], self._position / classifier.rate)


def _open(context: Context, settings: Settings) -> Scorer:
    try:
        return Scorer(context, settings.labels, settings.softmax)
    except LoadFailed as error:
        manifest = context.model_source and context.model_source.with_suffix(".json")
        if manifest and manifest.is_file():
            hint = f"if it is a microWakeWord model, give {manifest.name} as the `model`"
            raise LoadFailed(f"{error}; {hint}") from None
        raise


def _meaning(context: Context, settings: Settings, scorer: Scorer) -> tuple[list[str], Features]:
    """The model's labels and features: those of the options, of the file, or of a known model."""
    own = scored(scorer.metadata.labels, len(scorer.labels))
    labels = scorer.labels if settings.labels is not None or scorer.labels == own else None
    features = settings.features or _stated_features(scorer.metadata.notes.get("features"))
    if not (labels and features) and _is_mlperf_tiny(context):
        return labels or MLPERF_TINY_WORDS.split(), features or Features()
    if labels and features:
        return labels, features
    wanted = [] if labels else [f"`labels`, with a word for each score ({len(scorer.labels)})"]
    wanted += [] if features else ["`features`, a table of the MFCCs that it was trained on"]
    raise LoadFailed(
        f"the keyword model {context.model_source} does not say what its numbers mean; "
        f"give the option {', and the option '.join(wanted)}"
    )


def _stated_features(table: object) -> Features | None:
    """Other exporters use the same key for a list of names, which says nothing here."""
    if not isinstance(table, dict):
        return None
    try:
        return msgspec.convert(table, Features)
    except msgspec.ValidationError as error:
        raise LoadFailed(
            f"the `features` in the model's metadata cannot be used ({error}); "
            "give the option `features`"
        ) from None


def _is_mlperf_tiny(context: Context) -> bool:
    assert context.model is not None
    with context.model.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() in MLPERF_TINY_FILES


def _letters(label: str) -> str:
    """The form in which `_background_noise_` and `Background Noise` are the same."""
    return "".join(filter(str.isalnum, label.casefold())) or label


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
