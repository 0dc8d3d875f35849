"""The client of the plugin `pose-estimation`."""

from concurrent.futures import Future
from typing import Any

from inferd.sdk.vision._clients import ImageEngine
from inferd.sdk.vision._results import Keypoint, Pose
from inferd.sdk.vision._sending import Picture


class PoseEstimator(ImageEngine):
    """Finds the poses in pictures, with an engine of the plugin `pose-estimation`."""

    _PLUGIN = "pose-estimation"

    def estimate(
        self,
        image: Picture,
        timeout: float | None = None,
        *,
        threshold: float | None = None,
        max_results: int | None = None,
    ) -> list[Pose]:
        """The best first. The keywords replace the engine's options of the same names."""
        return self._ask(_poses, image, timeout, threshold=threshold, max_results=max_results)

    async def estimate_async(
        self,
        image: Picture,
        timeout: float | None = None,
        *,
        threshold: float | None = None,
        max_results: int | None = None,
    ) -> list[Pose]:
        """`estimate` for asyncio. Cancelling the task withdraws the request."""
        search = {"threshold": threshold, "max_results": max_results}
        return await self._ask_async(_poses, image, timeout, **search)

    def submit(
        self,
        image: Picture,
        timeout: float | None = None,
        *,
        threshold: float | None = None,
        max_results: int | None = None,
    ) -> Future[list[Pose]]:
        """`estimate` without waiting. Cancelling the future withdraws the request."""
        return self._submit(_poses, image, timeout, threshold=threshold, max_results=max_results)


def _poses(values: tuple[Any, ...]) -> list[Pose]:
    return [Pose(score, tuple(box), [*map(Keypoint._make, at)]) for score, box, at in values[0]]
