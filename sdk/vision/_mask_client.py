"""The client of the plugin `image-segmentation`."""

from concurrent.futures import Future

from inferd.sdk.vision._clients import ImageEngine
from inferd.sdk.vision._results import Segmentation
from inferd.sdk.vision._sending import Picture


class ImageSegmenter(ImageEngine):
    """Gives each pixel a class, with an engine of the plugin `image-segmentation`."""

    _PLUGIN = "image-segmentation"

    def segment(self, image: Picture, timeout: float | None = None) -> Segmentation:
        """The class of each pixel, and the labels of the classes."""
        return self._ask(Segmentation._make, image, timeout)

    async def segment_async(self, image: Picture, timeout: float | None = None) -> Segmentation:
        """`segment` for asyncio. Cancelling the task withdraws the request."""
        return await self._ask_async(Segmentation._make, image, timeout)

    def submit(self, image: Picture, timeout: float | None = None) -> Future[Segmentation]:
        """`segment` without waiting. Cancelling the future withdraws the request."""
        return self._submit(Segmentation._make, image, timeout)
