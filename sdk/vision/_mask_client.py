"""The client of the plugin `image-segmentation`."""

from concurrent.futures import Future
from typing import Any

from inferd.sdk.vision._clients import ImageEngine
from inferd.sdk.vision._results import Segmentation
from inferd.sdk.vision._sending import Picture


class ImageSegmenter(ImageEngine):
    """Gives each pixel a class, with an engine of the plugin `image-segmentation`."""

    _PLUGIN = "image-segmentation"

    def segment(self, image: Picture, timeout: float | None = None) -> Segmentation:
        """The class of each pixel, and the labels of the classes."""
        return self._ask(_segmentation, image, timeout)

    async def segment_async(self, image: Picture, timeout: float | None = None) -> Segmentation:
        """`segment` for asyncio. Cancelling the task withdraws the request."""
        return await self._ask_async(_segmentation, image, timeout)

    def submit(self, image: Picture, timeout: float | None = None) -> Future[Segmentation]:
        """`segment` without waiting. Cancelling the future withdraws the request."""
        return self._submit(_segmentation, image, timeout)


def _segmentation(values: tuple[Any, ...]) -> Segmentation:
    """With a copy, since a mask that the caller keeps would otherwise fill the session's pool."""
    classes, labels = values
    return Segmentation(classes.copy(), labels)
