"""The step that finds things in a frame."""

from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed
from inferd.sdk.labels import scored
from inferd.sdk.plugin import Context, InvalidInput, Request
from inferd.sdk.scorer import Labels, choose_labels, open_described
from inferd.sdk.vision._frames import Frame, Positive
from inferd.sdk.vision._heads import Family, recognise
from inferd.sdk.vision._input import ImageInput, InputOptions
from inferd.sdk.vision._results import Detection
from inferd.sdk.vision._suppression import YOLO_IOU, suppress

Share = Annotated[float, Meta(ge=0, le=1)]

YOLO_FILL = 114
YOLO_THRESHOLD = 0.25
SSD_THRESHOLD = 0.4


class DetectorOptions(InputOptions, kw_only=True):
    """The options of the plugin `object-detection`."""

    labels: Labels = None
    head: Family | None = None
    threshold: Share | None = None
    iou: Share | None = None
    classes: list[str | int] | None = None
    max_results: Positive = 100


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
