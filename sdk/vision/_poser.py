"""The step that finds bodies in a frame, with their keypoints."""

import numpy as np

from inferd.sdk.plugin import Context, Request
from inferd.sdk.vision._finder import Finder, FinderOptions
from inferd.sdk.vision._frames import Frame
from inferd.sdk.vision._heads.choice import POSE_HEADS, PoseFamily
from inferd.sdk.vision._heads.subject import Subject
from inferd.sdk.vision._results import Keypoint, Pose


class PoserOptions(FinderOptions, kw_only=True):
    """The options of the plugin `pose-estimation`."""

    head: PoseFamily | None = None


class Poser:
    """Finds poses in a frame, with the engine's `model` or the one of its `models` by `name`."""

    def __init__(
        self, context: Context, name: str | None = None, options: PoserOptions | None = None
    ) -> None:
        options = options or PoserOptions()
        subject = Subject(context, name, options, options.head)
        if options.head is None:
            subject.check_task("pose")
        self._finder = Finder(subject, POSE_HEADS, options)
        self.input = self._finder.input
        self.family = self._finder.head.name
        """The `head` that the model was found to have."""

    def estimate(
        self,
        frame: Frame,
        request: Request | None = None,
        *,
        threshold: float | None = None,
        max_results: int | None = None,
    ) -> list[Pose]:
        """The best first. The keywords replace the options of the same names."""
        found = self._finder.find(frame, request, threshold, max_results)
        if not found:
            return []
        points = np.array([each.points for each in found])
        points[..., :2] = self.input.points_to_frame(points[..., :2], frame)
        rows = zip(found, points.tolist(), strict=True)
        return [Pose(each.score, each.box, [*map(Keypoint._make, at)]) for each, at in rows]
