"""Image steps for plugin authors. The built-in image plugins are made of these.

Make the steps in `load`, and use each from one thread at a time. Pass `request` on, so that the
model's layers appear in dumps. The classes of options are msgspec structs, so they can be fields of
your plugin's own `Options`.
"""

import dataclasses
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np
from msgspec import Meta, Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from inferd.sdk import ops
from inferd.sdk.kinds import LoadFailed
from inferd.sdk.labels import scored
from inferd.sdk.plugin import Context, DataInfo, InvalidInput, Request, decode
from inferd.sdk.scorer import Labels, Scorer, choose_labels, open_described
from inferd.sdk.vision._frames import Frame, Positive
from inferd.sdk.vision._heads import Family, recognise
from inferd.sdk.vision._input import ImageInput, InputOptions
from inferd.sdk.vision._results import Detection, Prediction

__all__ = [
    "Classifier",
    "ClassifierOptions",
    "Detector",
    "DetectorOptions",
    "ImageInput",
    "InputOptions",
    "Positive",
    "Share",
    "read_frame",
    "read_question",
    "suppress",
]

Share = Annotated[float, Meta(ge=0, le=1)]
Q = TypeVar("Q", bound=Struct)

YOLO_FILL = 114
YOLO_IOU = 0.45
YOLO_THRESHOLD = 0.25
SSD_THRESHOLD = 0.4

_AT_ONCE = 32  # boxes that one round of suppression compares with all the others
_FIELDS = [field.name for field in dataclasses.fields(Frame) if field.name != "data"]


class ClassifierOptions(InputOptions, kw_only=True):
    """The options of the plugin `image-classification`."""

    labels: Labels = None
    softmax: bool = False


class DetectorOptions(InputOptions, kw_only=True):
    """The options of the plugin `object-detection`."""

    labels: Labels = None
    head: Family | None = None
    threshold: Share | None = None
    iou: Share | None = None
    classes: list[str | int] | None = None
    max_results: Positive = 100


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
        scores = self._scorer.run(self.input.tensor(frame), request)
        if top_k == 1:
            classes = scores.argmax(0, keepdims=True)
        else:
            classes = np.empty(min(top_k, len(scores)), np.int32)
            ops.topk(np.empty(len(classes), np.float32), classes, scores)
        return [Prediction(self.labels[at], float(scores[at]), at) for at in classes.tolist()]


class Detector:
    """Finds things in a frame, with the engine's `model` or the one of its `models` by `name`."""

    def __init__(
        self, context: Context, name: str | None = None, options: DetectorOptions | None = None
    ) -> None:
        options = options or DetectorOptions()
        self._max_results = options.max_results
        model, metadata = open_described(context, name)
        if len(model.inputs) != 1:
            raise LoadFailed(f"a detector has one input, and this model has {len(model.inputs)}")
        if model.stateful:
            raise LoadFailed("a detector looks at each frame alone, and this model keeps state")
        self._model, spec = model, model.inputs[0]
        yolo = (options.head or metadata.head) != "ssd"
        if yolo and not metadata.mean and np.dtype(spec.dtype).kind == "f":
            metadata = replace(metadata, mean=[0], std=[255])
        as_trained = replace(
            options,
            fit=options.fit or ("pad" if yolo else "stretch"),
            fill=YOLO_FILL if yolo and options.fill is None else options.fill,
            antialias=bool(options.antialias),
        )
        self.input = ImageInput(spec, as_trained, metadata)

        @cache
        def sample() -> Sequence[NDArray[Any]]:
            return model.run([self.input.tensor(Frame(bytes([YOLO_FILL]), "grey", 1, 1))])

        self._head = recognise(model.outputs, self.input.size, metadata, options.head, sample)
        self.family = self._head.family
        usual = YOLO_THRESHOLD if yolo else SSD_THRESHOLD
        self._threshold = usual if options.threshold is None else options.threshold
        dense = self.family in ("yolov5", "yolov8")  # the others have suppressed already
        self._iou = YOLO_IOU if dense and options.iou is None else options.iou
        embedded = scored(metadata.labels, self._head.classes)[: self._head.classes]
        self.labels = choose_labels(context, options.labels, embedded, self._head.classes)
        self._numbers: dict[str, list[int]] = {}
        for number, label in enumerate(self.labels):
            self._numbers.setdefault(label, []).append(number)
        try:
            self._classes = self._wanted(options.classes)
        except InvalidInput as error:
            raise LoadFailed(f"{error}; see the option `classes`") from None

    def detect(
        self,
        frame: Frame,
        request: Request | None = None,
        *,
        threshold: float | None = None,
        classes: Sequence[str | int] | None = None,
        max_results: int | None = None,
    ) -> list[Detection]:
        """The best first. The keywords replace the options of the same names."""
        wanted = self._classes if classes is None else self._wanted(classes)
        threshold = self._threshold if threshold is None else threshold
        limit = self._max_results if max_results is None else max_results
        outputs = self._model.run([self.input.tensor(frame)], request)
        boxes, scores, numbers = self._head.decode(outputs, threshold)
        if not len(scores):
            return []
        placed = self.input.to_frame(boxes, frame)
        useful = (placed[:, 2] > placed[:, 0]) & (placed[:, 3] > placed[:, 1])
        (at,) = np.nonzero(useful if wanted is None else useful & np.isin(numbers, wanted))
        if self._iou is None:
            at = at[np.argsort(-scores[at], kind="stable")[:limit]]
        else:
            at = at[suppress(boxes[at], scores[at], self._iou, numbers[at], limit)]
        rows = zip(numbers[at].tolist(), scores[at].tolist(), placed[at].tolist(), strict=True)
        return [Detection(self._label(n), score, n, tuple(box)) for n, score, box in rows]

    def _label(self, number: int) -> str:
        return self.labels[number] if 0 <= number < len(self.labels) else str(number)

    def _wanted(self, classes: Sequence[str | int] | None) -> list[int] | None:
        if classes is None:
            return None
        numbers = []
        for each in classes:
            if isinstance(each, str) and each in self._numbers:
                numbers += self._numbers[each]
            elif isinstance(each, int) and 0 <= each < (self._head.classes or 2**31):
                numbers.append(each)
            else:
                raise InvalidInput(f"the model has no class {each!r}")
        return numbers


def suppress(
    boxes: ArrayLike,
    scores: ArrayLike,
    iou: float = YOLO_IOU,
    classes: ArrayLike | None = None,
    limit: int | None = None,
) -> list[int]:
    """Which boxes to keep, the best first. A box is (left, top, right, bottom).

    One goes if it overlaps a better one by more than `iou`, as intersection over union. With
    `classes`, only boxes of the same class count.
    """
    order = np.argsort(-np.asarray(scores, np.float64), kind="stable")
    left, top, right, bottom = np.asarray(boxes, np.float64).reshape(-1, 4)[order].T
    kinds = np.zeros(len(order)) if classes is None else np.asarray(classes)[order]
    areas = (right - left) * (bottom - top)
    gone, kept = np.zeros(len(order), bool), list[int]()
    while len(kept) != limit and not gone.all():
        best = np.flatnonzero(~gone)[:_AT_ONCE, None]
        across = np.minimum(right, right[best]) - np.maximum(left, left[best])
        down = np.minimum(bottom, bottom[best]) - np.maximum(top, top[best])
        shared = np.maximum(across, 0) * np.maximum(down, 0)
        close = (shared > iou * (areas + areas[best] - shared)) & (kinds == kinds[best])
        for at, hidden in zip(best[:, 0].tolist(), close, strict=True):
            if not gone[at] and len(kept) != limit:
                kept.append(int(order[at]))
                gone |= hidden
                gone[at] = True
    return kept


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
