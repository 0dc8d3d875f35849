"""YOLOv8, and the others of Ultralytics that have no anchors, such as YOLO11."""

import numpy as np

from inferd.sdk.scorer import real
from inferd.sdk.vision._heads import grid
from inferd.sdk.vision._heads.head import (
    Found,
    Head,
    Unfit,
    as_scores,
    check_labels,
    check_mostly_empty,
    corners,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject
from inferd.sdk.vision._suppression import YOLO_IOU


class YoloV8(Head):
    name = "yolov8"
    form = "a centre, a size and a score for each class, for each cell of its grids"
    training, threshold, iou = grid.YOLO, 0.25, YOLO_IOU

    def __init__(self, subject: Subject) -> None:
        self._table, cells, self._unit, rows = grid.fit(subject, self.training)
        if cells.anchors != 1:
            raise Unfit
        self.classes, labels = rows.shape[1] - 4, subject.metadata.labels
        check_labels(self.classes, labels)
        grid.check_no_places(rows[:, 4:], cells)
        scores = as_scores(rows[:, 4:], self._table.spec)
        if not labels:  # then a column may be the angle of an oriented box, or an objectness of 1
            check_mostly_empty(scores.max(axis=1), self.threshold)
        # Those that have a row for each cell mostly start their scores with an objectness.
        self.certain = self._table.by_column or bool(labels)

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        table, spec = self._table.rows(outputs), self._table.spec
        best = as_scores(real(table[:, 4:].max(axis=1), spec), spec)
        (keep,) = np.nonzero(best >= threshold)
        rows = real(table[keep], spec)
        return Found(corners(rows) * self._unit, best[keep], rows[:, 4:].argmax(axis=1))
