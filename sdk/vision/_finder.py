"""What detectors and pose estimators share: from a frame to the best candidates of a head."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from msgspec import Meta

from inferd.sdk.plugin import PluginError, Request
from inferd.sdk.vision._frames import Box, Frame, Positive
from inferd.sdk.vision._heads.choice import choose
from inferd.sdk.vision._heads.head import Found, Head, Unfit
from inferd.sdk.vision._heads.subject import Subject
from inferd.sdk.vision._options import InputOptions
from inferd.sdk.vision._suppression import suppress

Share = Annotated[float, Meta(ge=0, le=1)]


class FinderOptions(InputOptions, kw_only=True):
    """Which candidates are reported. What is None comes from the model's family."""

    threshold: Share | None = None
    iou: Share | None = None
    max_results: Positive = 100


class Kept(NamedTuple):
    """One result, with its box in the frame's pixels and its points still in the input's."""

    score: float
    class_id: int
    box: Box
    points: Any  # as `Found` has them for one candidate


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
    ) -> list[Kept]:
        """The best first. `wanted` has the classes that count, for a head with no points."""
        limit = self._max_results if max_results is None else max_results
        threshold = self._threshold if threshold is None else threshold
        outputs = self._subject.run(self.input, frame, request)
        try:
            found = self.head.decode(outputs, threshold)
            if not len(found.scores):
                return []
            boxes, scores, classes, points = found
            if not np.isfinite(boxes).all() or not (points is None or np.isfinite(points).all()):
                raise Unfit("it gave a place that is not a finite number")
        except Unfit as unfit:
            raise PluginError(f"the model does not answer as {self.head.name}: {unfit}") from None
        if wanted is not None:
            among = np.isin(classes, wanted)
            found = Found(boxes[among], scores[among], classes[among])
        count = limit
        while True:  # a box that lies wholly in the padding makes room for the next
            best = self._best(found, count)
            placed = self.input.to_frame(found.boxes.take(best, axis=0), frame).tolist()
            kept = [
                Kept(
                    found.scores.item(at),
                    found.classes.item(at),
                    (left, top, right, bottom),
                    None if found.points is None else found.points[at],
                )
                for at, (left, top, right, bottom) in zip(best, placed, strict=True)
                if left < right and top < bottom
            ]
            if len(kept) >= limit or len(best) < count:
                return kept[:limit]
            count *= 4

    def _best(self, found: Found, count: int) -> list[int]:
        if self._iou is not None:
            return suppress(found.boxes, found.scores, self._iou, found.classes, count)
        indexes: list[int] = (-found.scores).argsort(kind="stable")[:count].tolist()
        return indexes
