"""RT-DETR as Ultralytics exports it: one table, whose rows have changed between its versions."""

import numpy as np

from inferd.sdk.scorer import real
from inferd.sdk.vision._heads import grid
from inferd.sdk.vision._heads.head import (
    Floats,
    Found,
    Head,
    Unfit,
    are_whole,
    as_classes,
    as_scores,
    check_labels,
    check_mostly_empty,
    corners,
    inverted,
    whole_input,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject, Training

_USUAL_QUERIES = 300


class DetrTable(Head):
    name = "detr-table"
    form = (
        "a row for each query of RT-DETR, with a centre and a size as fractions, and then a score "
        "for each class, or one score and its class"
    )
    training, threshold = Training(white=1), 0.4
    certain = False  # nothing in a trial tells a centre from a box's first corner

    def __init__(self, subject: Subject) -> None:
        if subject.ranks() not in ([0], [3]):
            raise Unfit
        (output,), size = subject.trial(self.training)
        if output.ndim != 3 or len(output) != 1 or output.shape[2] < 5:
            raise Unfit
        (self._spec,), self._unit, metadata = subject.specs, whole_input(size), subject.metadata
        rows = real(output[0], self._spec)
        # A detector with anchors that has not decoded its boxes also gives four fractions.
        cells = len(rows) != _USUAL_QUERIES and any(grid.grids(size, len(rows)))
        if (cells or not rows.any()) and subject.head != self.name:
            raise Unfit
        check_queries(rows[:, :4])
        if _follows_a_grid(subject, self.training):
            raise Unfit("its boxes follow a grid, as no DETR's do")
        # A row with the scores of two classes is as long as one with a score and its class.
        unlike_two = (np.diff(rows[:, 4]) <= 0).all() or len(metadata.labels) not in (0, 2)
        numbered = rows.shape[1] == 6 and are_whole(rows[:, 5], self._spec)
        self._ranked = numbered and unlike_two
        if numbered and not unlike_two and rows[:, 5].max() > 0.5:
            raise Unfit("its last column could be a class, or the score of a second class")
        self.classes = len(metadata.labels) or None
        if not self._ranked:
            self.classes = rows.shape[1] - 4
            check_labels(self.classes, metadata.labels)
        check_mostly_empty(self.decode([output], 0).scores, 0.5)

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        rows = real(outputs[0][0], self._spec)
        scores = as_scores(rows[:, 4:5] if self._ranked else rows[:, 4:], self._spec)
        classes = scores.argmax(axis=1)
        if self._ranked:
            classes = as_classes(rows[:, 5], self._spec, self.classes)
        best = scores.max(axis=1)
        (keep,) = np.nonzero(best >= threshold)
        return Found(corners(rows[keep]) * self._unit, best[keep], classes[keep])


def _follows_a_grid(subject: Subject, training: Training) -> bool:
    try:
        grid.fit(subject, training)
    except Unfit:
        return False
    return True


def check_queries(boxes: Floats) -> None:
    """A DETR's boxes are centres and sizes as fractions, and its queries cover the picture."""
    fractions = boxes.size and boxes.min() > -0.5 and boxes.max() < 2 and boxes[:, 2:].min() > -0.02
    # Only if they are sizes can the last two be less than the first two.
    if not fractions or (boxes.any(axis=1).sum() >= 10 and not inverted(boxes).any()):
        raise Unfit("its boxes are not centres and sizes as fractions")
