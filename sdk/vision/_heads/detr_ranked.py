"""RT-DETR, D-FINE and DEIM as their publishers export them, with the best answers picked."""

import numpy as np

from inferd.sdk.scorer import real
from inferd.sdk.vision._heads.head import (
    MOST_OF_A_FRACTION,
    Found,
    Head,
    Unfit,
    as_classes,
    as_scores,
    check_inside,
    inverted,
)
from inferd.sdk.vision._heads.subject import SIZES, Outputs, Subject, Training

_OUTPUTS = ("labels", "boxes", "scores")


class DetrRanked(Head):
    name = "detr-ranked"
    form = f"the outputs 'labels', 'boxes' and 'scores', for the input {SIZES!r}"
    training, threshold = Training(white=1, antialias=True), 0.4

    def __init__(self, subject: Subject) -> None:
        names, model = [each.name for each in subject.specs], subject.model
        if not set(_OUTPUTS) <= set(names) or all(each.name != SIZES for each in model.inputs):
            raise Unfit
        self._outputs = [(at, subject.specs[at]) for at in map(names.index, _OUTPUTS)]
        self.classes = len(subject.metadata.labels) or None
        # DEIMv2's larger models have these same outputs, and take pixels as their backbone did.
        if any("dino" in each.name.lower() for each in model.plan.operators):
            self.training = self.training._replace(white=None)
        outputs, size = subject.trial(self.training)
        labels, boxes, scores = (outputs[at].shape for at, _ in self._outputs)
        if labels != scores or boxes != (*scores, 4) or len(scores) != 2:
            raise Unfit
        placed = self.decode(outputs, 0).boxes
        if inverted(placed).mean() > 0.2:
            raise Unfit("its boxes end before they start")
        if 0 < placed.max(initial=0) <= MOST_OF_A_FRACTION:
            raise Unfit("its boxes are not in pixels")
        check_inside(placed, size)

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        labels, boxes, scores = (real(outputs[at][0], spec) for at, spec in self._outputs)
        scores = as_scores(scores, self._outputs[2][1])
        (keep,) = np.nonzero(scores >= threshold)
        classes = as_classes(labels[keep], self._outputs[0][1], self.classes)
        return Found(boxes[keep], scores[keep], classes)
