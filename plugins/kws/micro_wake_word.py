"""microWakeWord: a JSON manifest that names a streaming model, and the model's audio front end.

TFLite Micro's front end turns the latest 30 ms into 40 features, every 10 ms. The model takes a
few such frames at a time, remembers the earlier ones, and gives the probability of its phrase.

A new model's memory holds nothing that audio could have put there, and some models take that for
their phrase. ESPHome therefore ignores the first 100 frames. Here that many frames of silence come
before a stream, so that a word at its very start still counts.
"""

import math
from collections import deque
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.sdk import LoadFailed, PluginError
from inferd.sdk.extras import require
from inferd.sdk.kinds import describe
from inferd.sdk.kws import Detection
from inferd.sdk.plugin import Context, Model, Request
from inferd.sdk.scorer import quantised

RATE = 16_000
STEP = 160  # samples, which the front end takes at a time
FEATURES = 40
SETTLING = 100  # frames
MAX_MANIFEST = 2**16

Cutoff = Annotated[float, Meta(ge=0, le=1)]
Window = Annotated[int, Meta(ge=1, le=1000)]


class Micro(Struct):
    probability_cutoff: Cutoff
    sliding_window_size: Window
    feature_step_size: Literal[10, 20, 30]  # milliseconds


class MicroV1(Struct):
    probability_cutoff: Cutoff
    sliding_window_average_size: Window


class Manifest(Struct, tag_field="version", kw_only=True):
    type: Literal["micro"]
    wake_word: str
    model: str
    author: str = ""
    website: str = ""
    trained_languages: tuple[str, ...] = ("en",)


class ManifestV1(Manifest, tag=1):
    micro: MicroV1


class ManifestV2(Manifest, tag=2):
    micro: Micro


class WakeWord:
    """An engine's manifest and model. `smoothing` replaces the manifest's window."""

    rate = RATE

    def __init__(self, context: Context, smoothing: int | None) -> None:
        assert context.model is not None and context.model_source is not None
        self.frontend = require("pymicro_features", "voice").MicroFrontend
        try:
            with context.model.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_MANIFEST + 1)
            if len(text) > MAX_MANIFEST:
                raise ValueError(f"it is longer than the limit of {MAX_MANIFEST} characters")
            manifest = msgspec.json.decode(text, type=ManifestV1 | ManifestV2)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            problem = f"{context.model_source} is not a microWakeWord manifest: {error}"
            raise LoadFailed(problem) from None
        if "://" in manifest.model:
            raise LoadFailed(
                f"{context.model_source} names its model by the address {manifest.model}; "
                "download that file, and put its name in the manifest"
            )
        micro = manifest.micro
        if isinstance(micro, MicroV1):
            micro = Micro(micro.probability_cutoff, micro.sliding_window_average_size, 20)
        self.model = context.open_model(context.model_source.parent / manifest.model, state="keep")
        self.frames = _frames_per_run(self.model)
        self.silence = quantised(np.zeros((1, self.frames, FEATURES)), self.model.inputs[0])
        self.steps_per_frame = micro.feature_step_size // 10
        self.hop = self.frames * self.steps_per_frame * STEP
        self.threshold: float = micro.probability_cutoff
        self.smoothing: int = smoothing or micro.sliding_window_size
        self.labels = [manifest.wake_word]
        self.about = {
            "words": self.labels,
            "languages": list(manifest.trained_languages),
            "author": manifest.author,
            "website": manifest.website,
        }

    def stream(self, threshold: float, debounce: float) -> "Stream":
        return Stream(self, threshold, debounce)

    def check(self) -> None:
        """Score silence. With no request, the run has a state of its own."""
        self.score(self.silence, None)

    def score(self, frames: NDArray[Any], request: Request | None) -> float:
        (output,), spec = self.model.run([frames], request), self.model.outputs[0]
        score: float = (output.item() - spec.zero_point) * (spec.scale or 1)
        if not -0.01 <= score <= 1.01:
            raise PluginError(f"the model gave the score {score:.3g}, which is no probability")
        return score


class Stream:
    """One session's audio, from its start to its end."""

    def __init__(self, word: WakeWord, threshold: float, debounce: float) -> None:
        self._word, self._threshold, self._debounce = word, threshold, round(debounce * RATE)
        self._frontend = word.frontend()
        self._waiting = b""  # less than a step
        self._features: list[float] = []  # less than the model takes
        self._recent = deque([0.0] * word.smoothing, word.smoothing)
        self._position = 0  # in samples, as is the next
        self._deaf_until = 0
        self._in_word = False

    def hear(self, pcm: bytes, request: Request) -> list[Detection]:
        word, detections = self._word, []
        if not self._position:
            word.model.forget(request.session)
            for _ in range(0, SETTLING, word.frames):
                word.score(word.silence, request)
        for position, frames in zip(*self._inputs(pcm), strict=True):
            self._recent.append(word.score(frames, request))
            if detection := self._decide(position):
                detections.append(detection)
        return detections

    def end(self, request: Request) -> list[Detection]:
        """The model answers some tenths of a second after a word."""
        return self.hear(bytes(2 * RATE), request)

    def _inputs(self, pcm: bytes) -> tuple[list[int], Any]:
        """The model's next inputs, and the position at which the audio of each ends."""
        word, features, pcm = self._word, self._features, self._waiting + pcm
        size, whole = word.frames * FEATURES, len(pcm) - len(pcm) % (2 * STEP)
        self._waiting, positions = pcm[whole:], []
        for start in range(0, whole, 2 * STEP):
            frame = self._frontend.process_samples(pcm[start : start + 2 * STEP]).features
            self._position += STEP
            # The front end's step is fixed, so a longer one leaves frames out. The first is at 3.
            if frame and (self._position // STEP - 3) % word.steps_per_frame == 0:
                features += frame
                if len(features) % size == 0:
                    positions.append(self._position)
        values = np.array(features[: len(positions) * size])
        del features[: len(values)]
        tensors = quantised(values, word.model.inputs[0])
        return positions, tensors.reshape(-1, 1, word.frames, FEATURES)

    def _decide(self, position: int) -> Detection | None:
        """An utterance lasts until its score has fallen well below the cut-off again."""
        score = sum(self._recent) / self._word.smoothing
        if self._in_word:
            self._in_word = score > self._threshold / 2
        elif score > self._threshold and position >= self._deaf_until:
            self._in_word, self._deaf_until = True, position + self._debounce
            return Detection(self._word.labels[0], score, position / RATE)
        return None


def _frames_per_run(model: Model) -> int:
    specs = [*model.inputs, *model.outputs]
    plain = all(s.dtype in (("int8", "uint8") if s.scale else ("float32",)) for s in specs)
    match [spec.shape for spec in model.inputs], [spec.shape for spec in model.outputs]:
        case [(1 | None, int(frames), 40)], [tuple(shape)] if (
            plain and frames and math.prod(size or 1 for size in shape) == 1
        ):
            return frames
    raise LoadFailed(
        f"a microWakeWord model takes frames of {FEATURES} features and gives one probability; "
        f"this one takes {', '.join(map(describe, model.inputs))} "
        f"and gives {', '.join(map(describe, model.outputs))}"
    )
