"""MoveNet, for one person or for six. A keypoint is y, x and a score, with places as fractions."""

import numpy as np

from inferd.sdk.scorer import real
from inferd.sdk.vision._heads.head import Found, Head, Unfit, as_scores, whole_input
from inferd.sdk.vision._heads.subject import Outputs, Subject, Training

_KEYPOINTS = 17
_SINGLE = (1, 1, _KEYPOINTS, 3)
_MULTIPLE = (1, 6, 3 * _KEYPOINTS + 5)  # then top, left, bottom, right and a score
SHAPES = (_SINGLE, _MULTIPLE)


class MoveNet(Head):
    name = "movenet"
    form = f"the shape {_SINGLE} or {_MULTIPLE}, with y, x and a score for each keypoint"
    training, threshold = Training("pad", 0, 255), 0.2

    def __init__(self, subject: Subject) -> None:
        if subject.ranks() not in ([0], [3], [4]):
            raise Unfit
        (self._spec,) = subject.specs
        (output,), size = subject.trial(self.training)
        if output.shape not in SHAPES:
            raise Unfit
        self._unit = whole_input(size)
        points = self.decode([output], 0).points
        assert points is not None
        if not (abs(points[..., :2] / size - 0.5) < 1).all():
            raise Unfit("its keypoints are not fractions")

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        rows = real(outputs[0], self._spec).reshape(outputs[0].shape[1], -1)
        points = rows[:, : 3 * _KEYPOINTS].reshape(len(rows), _KEYPOINTS, 3)[..., [1, 0, 2]]
        points[..., :2] *= self._unit[:2]
        points[..., 2] = as_scores(points[..., 2], self._spec)
        if outputs[0].shape == _SINGLE:
            scores, places = points[..., 2].mean(axis=1), points[..., :2]
            boxes = np.hstack([places.min(axis=1), places.max(axis=1)])
        else:
            scores = as_scores(rows[:, -1], self._spec)
            boxes = rows[:, [-4, -5, -2, -3]] * self._unit
        (keep,) = np.nonzero(scores >= threshold)
        return Found(boxes[keep], scores[keep], np.zeros(len(keep), np.intp), points[keep])
