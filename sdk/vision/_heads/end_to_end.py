"""A list of finished boxes, as YOLOv10, YOLO26 and exports with their own suppression give it."""

import numpy as np

from inferd.sdk.scorer import real
from inferd.sdk.vision._heads import grid
from inferd.sdk.vision._heads.head import (
    MOST_OF_A_FRACTION,
    Floats,
    Found,
    Head,
    Unfit,
    as_classes,
    as_scores,
    check_inside,
    check_steps,
    inverted,
    whole_input,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject, trial_picture
from inferd.sdk.vision._suppression import YOLO_IOU


class EndToEnd(Head):
    name = "end-to-end"
    form = "rows of left, top, right, bottom, score and class"
    training, threshold = grid.YOLO, 0.25

    _columns = 6

    def __init__(self, subject: Subject) -> None:
        if subject.ranks() not in ([0], [3]):
            raise Unfit
        (output,), self._size = subject.trial(self.training)
        if output.shape[::2] != (1, self._columns) or output.ndim != 3:
            raise Unfit
        (self._spec,), self.classes = subject.specs, len(subject.metadata.labels) or None
        check_steps(self._spec)
        rows = real(output[0], self._spec)
        boxes, scores = rows[:, :4], as_scores(rows[:, 4], self._spec)
        placed = self._decode(rows, 0).boxes
        # YOLO26 does turn a few of its faintest boxes inside out.
        if np.count_nonzero(inverted(boxes)) > 0.2 * np.count_nonzero(boxes.any(axis=1)):
            raise Unfit("its boxes end before they start")
        ranked, grids = (np.diff(scores) <= 0).all(), list(grid.grids(self._size, len(rows)))
        if not (follows := grid.followed(boxes, grids, self._size, "corners")):
            check_inside(placed, self._size)
        if follows or (grids and not ranked):
            self.iou = YOLO_IOU  # it has a row for each cell, so nothing has been suppressed
        self.certain = bool(
            np.count_nonzero(boxes[:, 2] > boxes[:, 0]) >= 10
            and not inverted(boxes).any()
            and ranked
            and scores.any()
            and self.iou is None
            and (subject.head or not self._has_y_first(subject))
        )

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        return self._decode(real(outputs[0][0], self._spec), threshold)

    def _has_y_first(self, subject: Subject) -> bool:
        """Whether the boxes go to the bottom left when the trial picture goes to the top right.

        A detector's boxes, however faint, gather where a picture has something to see.
        """
        given, picture = subject.input(self.training), trial_picture(self._size)
        (width, height), leanings = self._size, []
        for around in ((-width, 0, width, 2 * height), (0, -height, 2 * width, height)):
            boxes, scores, *_ = self.decode(subject.run(given, picture.region(around)), 0)
            x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2 / self._size).T
            leanings.append(scores @ (x - y) / (scores.sum() or 1))
        return bool(leanings[1] - leanings[0] > 0.25)  # it is about 1 with y first, and else -1

    def _decode(self, rows: Floats, threshold: float) -> Found:
        scores = as_scores(rows[:, 4], self._spec)
        unit = self._unit(rows[:, :4])
        (keep,) = np.nonzero(scores >= threshold)
        rows, scores = rows[keep], scores[keep]
        if inverted(rows[scores > 0.5]).any():
            raise Unfit("its boxes end before they start")
        classes = as_classes(rows[:, 5], self._spec, self.classes)
        return Found(rows[:, :4] * unit, scores, classes, self._points(rows, scores))

    def _unit(self, places: Floats) -> Floats:
        return whole_input(self._size if places.max(initial=0) <= MOST_OF_A_FRACTION else (1, 1))

    def _points(self, rows: Floats, scores: Floats) -> Floats | None:
        return None
