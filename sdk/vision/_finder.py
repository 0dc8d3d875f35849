"""What detectors and pose estimators share: from a frame to the best candidates of a head."""

from collections.abc import Sequence
from typing import Annotated

import numpy as np
from msgspec import Meta

from inferd.sdk.plugin import PluginError, Request
from inferd.sdk.vision._frames import Frame, Positive
from inferd.sdk.vision._heads.choice import choose
from inferd.sdk.vision._heads.head import Found, Head, Unfit
from inferd.sdk.vision._heads.subject import Subject
from inferd.sdk.vision._input import InputOptions
from inferd.sdk.vision._suppression import suppress

Share = Annotated[float, Meta(ge=0, le=1)]


class FinderOptions(InputOptions, kw_only=True):
    """Which candidates are reported. What is None comes from the model's family."""

    threshold: Share | None = None
    iou: Share | None = None
    max_results: Positive = 100


class Finder:
    """Runs a model whose head is one of `heads`."""

    def __init__(
        self, subject: Subject, heads: Sequence[type[Head]], options: FinderOptions
    ) -> None:
        self.head = head = choose(subject, heads)
        self.input, self._subject = subject.input(head.training), subject
        self._threshold = head.threshold if options.threshold is None else options.threshold
        self._iou = head.iou if options.iou is None else options.iou
        self._max_results = options.max_results

    def find(
        self,
        frame: Frame,
        request: Request | None,
        threshold: float | None,
        max_results: int | None,
        wanted: Sequence[int] | None = None,
    ) -> Found | None:
        """The best first, with boxes in the frame's pixels and points still in the input's."""
        limit = self._max_results if max_results is None else max_results
        threshold = self._threshold if threshold is None else threshold
        outputs = self._subject.run(self.input, frame, request)
        try:
            boxes, scores, classes, points = self.head.decode(outputs, threshold)
            if not len(scores):
                return None
            if not np.isfinite(boxes).all() or not (points is None or np.isfinite(points).all()):
                raise Unfit("it gave a place that is not a finite number")
        except Unfit as unfit:
            raise PluginError(f"the model does not answer as {self.head.name}: {unfit}") from None
        placed = self.input.to_frame(boxes, frame)
        useful = (placed[:, 2] > placed[:, 0]) & (placed[:, 3] > placed[:, 1])
        (at,) = np.nonzero(useful if wanted is None else useful & np.isin(classes, wanted))
        if self._iou is None:
            at = at[np.argsort(-scores[at], kind="stable")[:limit]]
        else:
            at = at[suppress(boxes[at], scores[at], self._iou, classes[at], limit)]
        return Found(placed[at], scores[at], classes[at], None if points is None else points[at])
