"""The four outputs of TFLite's operator for detections, as SSD and EfficientDet-Lite give them."""

from collections.abc import Sequence

import numpy as np

from inferd.sdk._calibration import Calibrator
from inferd.sdk.scorer import real
from inferd.sdk.vision._heads.head import (
    MOST_OF_A_FRACTION,
    Found,
    Head,
    Unfit,
    as_classes,
    as_scores,
    whole_input,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject, Training

_LEFT_FIRST = np.array([1, 0, 3, 2])


class Ssd(Head):
    name = "ssd"
    form = "boxes as fractions (top, left, bottom, right), classes, scores and a count"
    training, threshold = Training(), 0.4
    certain = False  # only the operator shows the order of a box's sides

    def __init__(self, subject: Subject) -> None:
        metadata, self._specs = subject.metadata, subject.specs
        if not metadata.order and len(self._specs) != 4:
            raise Unfit
        outputs, size = subject.trial(self.training)
        self._order = metadata.order or _usual_order([each.shape for each in outputs])
        self.classes, self._unit = metadata.classes, whole_input(size)
        # With fewer classes than rows for a box, the operator leaves the other rows unwritten.
        self._rows_per_box = metadata.rows_per_box
        self._written = self.classes or 1
        self._calibrator = Calibrator(metadata.calibration) if metadata.calibration else None
        boxes = self.decode(outputs, 0).boxes
        if len(boxes) and np.median(abs(boxes / self._unit).max(axis=1)) > MOST_OF_A_FRACTION:
            raise Unfit("its boxes are not fractions")

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        boxes, classes, scores, count = (real(outputs[at], self._specs[at]) for at in self._order)
        if not 0 <= count.item() * self._rows_per_box < scores.size + 0.5:
            raise Unfit(f"it counted {count.item():g} boxes in {scores.size} rows")
        rows = np.arange(round(count.item()) * self._rows_per_box)
        if self._written < self._rows_per_box:
            rows = rows[rows % self._rows_per_box < self._written]
        scores = as_scores(scores.take(rows), self._specs[self._order[2]])
        numbers = as_classes(classes.take(rows), self._specs[self._order[1]], self.classes)
        if self._calibrator:
            scores = self._calibrator.apply(scores, numbers)
        (keep,) = (scores >= threshold).nonzero()
        sides = boxes.reshape(-1, 4).take(rows[keep], axis=0).take(_LEFT_FIRST, axis=1)
        return Found(sides * self._unit, scores[keep], numbers[keep])


def _usual_order(shapes: Sequence[tuple[int, ...]]) -> Sequence[int]:
    """Which outputs are the boxes, classes, scores and count, as TensorFlow 1 and 2 convert."""
    match shapes:
        case [(1, rows, 4), (1, a), (1, b), (1,)] if rows == a == b:
            return 0, 1, 2, 3
        case [(1, a), (1, rows, 4), (1,), (1, b)] if rows == a == b:
            return 1, 3, 0, 2
    raise Unfit
