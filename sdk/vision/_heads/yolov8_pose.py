"""The pose head of YOLOv8 and YOLO11: a detector's table, with keypoints after the scores."""

import numpy as np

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
)
from inferd.sdk.vision._heads.subject import Outputs, Subject
from inferd.sdk.vision._suppression import YOLO_IOU


class YoloV8Pose(Head):
    name = "yolov8"
    form = "a centre, a size, a score for each class and keypoints, for each cell of its grids"
    training, threshold, iou = grid.YOLO, 0.25, YOLO_IOU

    def __init__(self, subject: Subject) -> None:
        self._table, cells, self._unit, rows = grid.fit(subject, self.training)
        if cells.anchors != 1 or not np.isfinite(rows).all():
            raise Unfit
        xs, ys = (np.flatnonzero(each) + 4 for each in grid.rising(rows[:, 4:], cells))
        if not len(xs):
            raise Unfit("it has no keypoints that follow its grid")
        self._start, end = int(xs[0]), rows.shape[1]
        self._shape = len(xs), (end - self._start) // len(xs)
        regular = self._shape[1] in (2, 3) and [*xs] == [*range(self._start, end, self._shape[1])]
        if not regular or [*ys] != [*(xs + 1)] or (end - self._start) % len(xs):
            raise Unfit("its keypoints are not each an x, a y and perhaps a score")
        self.classes, metadata = self._start - 4, subject.metadata
        check_labels(self.classes, metadata.labels)
        if metadata.keypoints not in (None, self._shape):
            raise Unfit(f"it has keypoints of {self._shape}, and its metadata {metadata.keypoints}")
        as_scores(rows[:, 4 : self._start], self._table.spec)
        # Ultralytics' exports have had boxes as fractions beside keypoints in pixels.
        across = np.median(rows[:, self._start] / cells.centres[:, 0])
        width, height = subject.trial(self.training).size
        fractions = across < width**-0.5
        self._point_unit = np.array((width, height) if fractions else (1, 1), np.float32)
        if not 2 / 3 < across * self._point_unit[0] < 3 / 2:
            raise Unfit("its keypoints are neither pixels nor fractions")
        self._keypoints(rows, rows[:, 4])
        self.certain = self._table.by_column or bool(metadata.labels)

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        table, spec = self._table.rows(outputs), self._table.spec
        best = as_scores(real(table[:, 4 : self._start].max(axis=1), spec), spec)
        (keep,) = np.nonzero(best >= threshold)
        rows, scores = real(table[keep], spec), best[keep]
        classes = rows[:, 4 : self._start].argmax(axis=1)
        return Found(corners(rows) * self._unit, scores, classes, self._keypoints(rows, scores))

    def _keypoints(self, rows: Floats, scores: Floats) -> Floats:
        values = rows[:, self._start :].reshape(len(rows), *self._shape)
        return keypoints(values, self._point_unit, scores, self._table.spec)


def keypoints(values: Floats, unit: Floats, scores: Floats, spec: TensorSpec) -> Floats:
    """Each as x and y in pixels, and a score. One that has no score takes that of its pose."""
    points = np.empty((*values.shape[:2], 3), np.float32)
    points[..., :2] = values[..., :2] * unit
    points[..., 2] = as_scores(values[..., 2], spec) if values.shape[2] == 3 else scores[:, None]
    return points
