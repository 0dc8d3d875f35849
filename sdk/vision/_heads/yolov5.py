"""YOLOv5, and the others that have its objectness, such as YOLOv6 and YOLOv7."""

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.plugin import TensorSpec
from inferd.sdk.scorer import real
from inferd.sdk.vision._heads import grid
from inferd.sdk.vision._heads.head import (
    Floats,
    Found,
    Head,
    Unfit,
    as_scores,
    check_labels,
    corners,
    seldom_faint,
    shows_objectness,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject
from inferd.sdk.vision._suppression import YOLO_IOU


class YoloV5(Head):
    name = "yolov5"
    form = "a centre, a size, an objectness and a score for each class, for each anchor"
    training, threshold, iou = grid.YOLO, 0.25, YOLO_IOU

    def __init__(self, subject: Subject) -> None:
        self._table, cells, self._unit, rows = grid.fit(subject, self.training)
        self._check_scores(subject, rows, cells)
        if cells.anchors == 1:
            self._check_objectness(subject, rows[:, 4:])
        # With one candidate for a cell it could be YOLOX, which takes other pixels, or YOLOv8.
        self.certain = cells.anchors > 1

    def _check_scores(self, subject: Subject, rows: Floats, cells: grid.Grid) -> None:
        self.classes = rows.shape[1] - 5
        check_labels(self.classes, subject.metadata.labels)
        grid.check_no_places(rows[:, 4:], cells)
        as_scores(rows[:, 4:], self._table.spec)
        if self.classes == 1 and _are_numbers(rows[:, 5], self._table.spec):
            raise Unfit("its last column holds the numbers of classes, and not the score of one")

    def _check_objectness(self, subject: Subject, scores: Floats) -> None:
        """A table without one is YOLOv8's. Those with a column for each cell seldom have one."""
        likely = subject.metadata.labels or seldom_faint(scores)
        if not shows_objectness(scores) and (self._table.by_column or not likely):
            raise Unfit("its first score does not act as an objectness")

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        table, spec = self._table.rows(outputs), self._table.spec
        objectness = as_scores(real(table[:, 4], spec), spec)
        (keep,) = np.nonzero(objectness >= threshold)  # which bounds the score
        rows = real(table[keep], spec)
        scores = objectness[keep] * as_scores(rows[:, 5:], spec).max(axis=1)
        sure = scores >= threshold
        rows = rows[sure]
        return Found(self._boxes(rows, keep[sure]), scores[sure], rows[:, 5:].argmax(axis=1))

    def _boxes(self, rows: Floats, candidates: NDArray[np.intp]) -> Floats:
        return corners(rows) * self._unit


def _are_numbers(column: Floats, spec: TensorSpec) -> bool:
    """The score of a model's only class may be 1 everywhere, but is not 0 or 1 everywhere."""
    return not spec.scale and column.min() == 0 and bool(np.isin(column, (0, 1)).all())
