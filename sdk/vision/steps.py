"""Image steps for plugin authors. The built-in image plugins are made of these.

Make the steps in `load`, and use each from one thread at a time. Pass `request` on, so that the
model's layers appear in dumps. The classes of options are msgspec structs, so they can be fields of
your plugin's own `Options`.
"""

import dataclasses
from typing import TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from inferd.sdk.plugin import Context, DataInfo, InvalidInput, Request, decode
from inferd.sdk.scorer import Labels, Scorer
from inferd.sdk.vision._detector import Detector, DetectorOptions
from inferd.sdk.vision._finder import Share
from inferd.sdk.vision._frames import Frame, Positive
from inferd.sdk.vision._input import ImageInput
from inferd.sdk.vision._options import InputOptions
from inferd.sdk.vision._poser import Poser, PoserOptions
from inferd.sdk.vision._results import Prediction
from inferd.sdk.vision._segmenter import Segmenter, SegmenterOptions
from inferd.sdk.vision._suppression import suppress

__all__ = [
    "Classifier",
    "ClassifierOptions",
    "Detector",
    "DetectorOptions",
    "ImageInput",
    "InputOptions",
    "Poser",
    "PoserOptions",
    "Positive",
    "Segmenter",
    "SegmenterOptions",
    "Share",
    "read_frame",
    "read_question",
    "suppress",
]

Q = TypeVar("Q", bound=Struct)

_FIELDS = [field.name for field in dataclasses.fields(Frame) if field.name != "data"]


class ClassifierOptions(InputOptions, kw_only=True):
    """The options of the plugin `image-classification`."""

    labels: Labels = None
    softmax: bool = False


class Classifier:
    """Names what a frame shows, with the engine's `model` or the one of its `models` by `name`."""

    def __init__(
        self, context: Context, name: str | None = None, options: ClassifierOptions | None = None
    ) -> None:
        options = options or ClassifierOptions()
        self._scorer = scorer = Scorer(context, options.labels, options.softmax, name)
        self.input, self.labels = ImageInput(scorer.input, options, scorer.metadata), scorer.labels

    def classify(
        self, frame: Frame, request: Request | None = None, top_k: int = 5
    ) -> list[Prediction]:
        """The best first. With `request`, the model's layers are part of its dump."""
        if top_k < 1:
            raise InvalidInput(f"top_k is 1 or more, not {top_k}")
        tensor = self.input.tensor(frame, reuse=not (request and request.dumping))
        scores = self._scorer.run(tensor, request)
        others = max(len(scores) - top_k, 0)
        (classes,) = np.nonzero(scores >= np.partition(scores, others)[others])
        classes = classes[np.argsort(-scores[classes], kind="stable")[:top_k]]
        return [Prediction(self.labels[at], float(scores[at]), at) for at in classes.tolist()]


class _NoQuestion(Struct, forbid_unknown_fields=True):
    pass


def read_frame(request: Request) -> Frame:
    """The frame that a client sent as `frame.values()`. Its pixels are lent until the answer."""
    return read_question(request, _NoQuestion)[0]


def read_question(request: Request, question: type[Q]) -> tuple[Frame, Q]:
    """The frame, and the keywords of `frame.values(...)` as your msgspec struct `question`."""
    match decode(request.msg):
        case (DataInfo() | bytes() | np.ndarray() as data, dict() as rest):
            form = {name: rest.pop(name) for name in _FIELDS if name in rest}
            if missing := [name for name in ("format", "width", "height") if name not in form]:
                raise InvalidInput(f"bad frame: its map has no {missing[0]!r}")
            try:
                return Frame(data, **form), msgspec.convert(rest, question)
            except msgspec.ValidationError as error:
                raise InvalidInput(f"bad request: {error}") from None
    raise InvalidInput("this plugin takes a frame's bytes, and a map that gives its form")
