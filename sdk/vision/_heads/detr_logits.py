"""The DETR family with nothing decoded, as Hugging Face's transformers and RF-DETR export it."""

import numpy as np

from inferd.sdk import ops
from inferd.sdk._calibration import sigmoid
from inferd.sdk.scorer import real
from inferd.sdk.vision._heads.detr_table import check_queries
from inferd.sdk.vision._heads.head import (
    Floats,
    Found,
    Head,
    Unfit,
    check_labels,
    check_mostly_empty,
    corners,
    whole_input,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject, Training

# The publishers' names for the logits and for the boxes.
_NAMES = (("logits", "pred_boxes"), ("pred_logits", "pred_boxes"), ("labels", "dets"))


class DetrLogits(Head):
    name = "detr-logits"
    form = "logits for each query of a DETR, and its centre and size as fractions"
    # Some take pixels from 0 to 1, and some need ImageNet's statistics.
    training, threshold = Training(antialias=True), 0.4

    def __init__(self, subject: Subject) -> None:
        names = [each.name for each in subject.specs]
        named = next((pair for pair in _NAMES if set(pair) <= set(names)), None)
        if not named and subject.ranks() != [3, 3]:
            raise Unfit
        outputs, size = subject.trial(self.training)
        if named:
            order = [*map(names.index, named)]
        else:  # logits reach lower than fractions do
            order = sorted(
                (0, 1), key=lambda at: real(outputs[at], subject.specs[at]).min(initial=0)
            )
        self._outputs, self._unit = [(at, subject.specs[at]) for at in order], whole_input(size)
        first, second = (outputs[at].shape for at in order)
        if len(first) != 3 or second != (1, first[1], 4):
            raise Unfit
        logits, boxes = self._read(outputs)
        if logits.min(initial=0) >= 0:
            raise Unfit("its scores are not logits")
        check_queries(boxes)
        # Most queries find nothing. The first DETR says so with a last class, and a softmax. Later
        # ones have a sigmoid for each class, and say so with logits well below 0. Just below 0 is
        # where the logarithm of a softmax has its last class.
        self._softmax = bool(np.median(logits[:, -1]) > -0.5)
        self.classes, self.certain = logits.shape[1] - self._softmax, bool(named)
        check_labels(self.classes, ())
        check_mostly_empty(self._scores(logits).max(axis=1), self.threshold)

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        logits, boxes = self._read(outputs)
        scores = self._scores(logits)
        if self._softmax:
            (queries,) = np.nonzero(scores.max(axis=1) >= threshold)
            classes = scores[queries].argmax(axis=1)
        else:
            queries, classes = np.nonzero(scores >= threshold)
        return Found(corners(boxes[queries]) * self._unit, scores[queries, classes], classes)

    def _read(self, outputs: Outputs) -> tuple[Floats, Floats]:
        logits, boxes = (real(outputs[at][0], spec) for at, spec in self._outputs)
        if not np.isfinite(logits).all():
            raise Unfit("it gave a score that is not a finite number")
        return logits, boxes

    def _scores(self, logits: Floats) -> Floats:
        if not self._softmax:
            return sigmoid(logits)
        ops.softmax(shares := np.empty_like(logits), logits)
        return shares[:, :-1]
