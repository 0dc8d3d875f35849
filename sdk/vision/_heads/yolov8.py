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
    seldom_faint,
    shows_objectness,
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
        if not labels:  # then nothing says that each column is a class
            check_mostly_empty(best := scores.max(axis=1), self.threshold)
            uneven = np.median(best) > max(10 * np.median(scores, axis=0).min(), 0.05)
            if uneven and not (subject.head == self.name and subject.labelled):
                raise Unfit(
                    "some of its scores are seldom faint, like the angle of a turned box, or "
                    "classes that count only with an objectness (unless each is a class of its "
                    "own: then set both `head` and `labels`)"
                )
            if self.classes == 1 and self._table.is_split(subject.trial(self.training).outputs):
                raise Unfit("it has one score, and another output that may hold its classes")
        # Those that have a row for each cell mostly start their scores with an objectness.
        doubtful = not self._table.by_column or shows_objectness(scores) or seldom_faint(scores)
        self.certain = bool(labels) or not doubtful

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        table, spec = self._table.rows(outputs), self._table.spec
        best = as_scores(real(table[:, 4:].max(axis=1), spec), spec)
        (keep,) = np.nonzero(best >= threshold)
        rows = real(table[keep], spec)
        return Found(corners(rows) * self._unit, best[keep], rows[:, 4:].argmax(axis=1))
