"""The clients of the image plugins."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import lru_cache, partial
from typing import Any, ClassVar, Literal, Self, TypeVar

import numpy as np

from inferd.sdk import Client, InvalidInput, ServiceDeadEvent, decode
from inferd.sdk._channels import on_best_channel
from inferd.sdk.vision._answer import Answer, Reader
from inferd.sdk.vision._frames import Frame
from inferd.sdk.vision._results import Detection, Keypoint, Pose, Prediction, Segmentation
from inferd.sdk.vision._sending import ASK_RESIZING, Picture, Wanted, frame_for

T = TypeVar("T")


class _ImageEngine:
    """What the clients of all image tasks share.

    A task names its `_PLUGIN`, and has a method for each of `_ask`, `_ask_async` and `_submit`.
    """

    _PLUGIN: ClassVar[str]

    def __init__(
        self,
        engine: str,
        *,
        client: Client | None = None,
        channel: Literal["zmq", "lane"] | None = None,
        priority: int = 0,
        latest_only: bool = False,
        on_service_dead: Callable[[ServiceDeadEvent], object] | None = None,
    ) -> None:
        """Open a session. It is safe across threads, and works again after any death.

        Args:
            engine: The name of an engine with this task's plugin.
            client: By default it has one of its own, to the installed service.
            channel: As for `Client.prepare`. The default is the lane, if the engine allows it.
            priority: From -100 to 100. A worker serves the highest first.
            latest_only: A new picture takes the place of one that still waits for the worker,
                whose call ends with `Superseded`.
            on_service_dead: Called when the worker or the server dies.
        """
        with ExitStack() as stack:
            self._client = client or stack.enter_context(Client())
            prepare = partial(
                self._client.prepare,
                engine,
                ASK_RESIZING,
                priority=priority,
                latest_only=latest_only,
                on_service_dead=on_service_dead,
            )
            session = on_best_channel(prepare) if channel is None else prepare(channel=channel)
            self._session = stack.enter_context(session)
            if (plugin := session.info.plugin) != self._PLUGIN:
                raise InvalidInput(f"engine {engine!r} runs {plugin}, not {self._PLUGIN}")
            self._resources = stack.pop_all()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height that the model takes."""
        return _wanted(self._session.prepared)[:2]

    @property
    def range(self) -> tuple[float, float]:
        """What black and white become, before the engine's `mean` and `std`."""
        return _wanted(self._session.prepared)[2:4]

    def close(self) -> None:
        """Release the session, as the end of a `with` block does."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _ask(self, read: Reader[T], image: Picture, timeout: float | None, **question: Any) -> T:
        reply = self._session.infer(*self._frame(image).values(**question), timeout=timeout)
        return read(reply if type(reply) is tuple else (reply,))

    async def _ask_async(
        self, read: Reader[T], image: Picture, timeout: float | None, **question: Any
    ) -> T:
        import asyncio  # loaded already by any caller, and a cost to everyone else

        if isinstance(image, Frame | np.ndarray):
            frame = self._frame(image)
        else:  # decoding a file would hold up the loop
            frame = await asyncio.to_thread(self._frame, image)
        reply = await self._session.infer_async(*frame.values(**question), timeout=timeout)
        return read(reply if type(reply) is tuple else (reply,))

    def _submit(
        self, read: Reader[T], image: Picture, timeout: float | None, **question: Any
    ) -> Future[T]:
        with self._client.encode(*self._frame(image).values(**question)) as request:
            return Answer(self._session.submit(request, timeout), read)

    def _frame(self, image: Picture) -> Frame:
        return frame_for(image, _wanted(self._session.prepared))


class ImageClassifier(_ImageEngine):
    """Names what pictures show, with an engine of the plugin `image-classification`."""

    _PLUGIN = "image-classification"

    def classify(
        self, image: Picture, top_k: int = 5, timeout: float | None = None
    ) -> list[Prediction]:
        """The `top_k` labels with the highest scores, the best first."""
        return self._ask(_predictions, image, timeout, top_k=top_k)

    async def classify_async(
        self, image: Picture, top_k: int = 5, timeout: float | None = None
    ) -> list[Prediction]:
        """`classify` for asyncio. Cancelling the task withdraws the request."""
        return await self._ask_async(_predictions, image, timeout, top_k=top_k)

    def submit(
        self, image: Picture, top_k: int = 5, timeout: float | None = None
    ) -> Future[list[Prediction]]:
        """`classify` without waiting. Cancelling the future withdraws the request."""
        return self._submit(_predictions, image, timeout, top_k=top_k)


class ObjectDetector(_ImageEngine):
    """Finds the things in pictures, with an engine of the plugin `object-detection`."""

    _PLUGIN = "object-detection"

    def detect(
        self,
        image: Picture,
        timeout: float | None = None,
        *,
        threshold: float | None = None,
        classes: Sequence[str | int] | None = None,
        max_results: int | None = None,
    ) -> list[Detection]:
        """The best first. The keywords replace the engine's options of the same names."""
        search = {"threshold": threshold, "classes": classes, "max_results": max_results}
        return self._ask(_detections, image, timeout, **search)

    async def detect_async(
        self,
        image: Picture,
        timeout: float | None = None,
        *,
        threshold: float | None = None,
        classes: Sequence[str | int] | None = None,
        max_results: int | None = None,
    ) -> list[Detection]:
        """`detect` for asyncio. Cancelling the task withdraws the request."""
        search = {"threshold": threshold, "classes": classes, "max_results": max_results}
        return await self._ask_async(_detections, image, timeout, **search)

    def submit(
        self,
        image: Picture,
        timeout: float | None = None,
        *,
        threshold: float | None = None,
        classes: Sequence[str | int] | None = None,
        max_results: int | None = None,
    ) -> Future[list[Detection]]:
        """`detect` without waiting. Cancelling the future withdraws the request."""
        search = {"threshold": threshold, "classes": classes, "max_results": max_results}
        return self._submit(_detections, image, timeout, **search)


class PoseEstimator(_ImageEngine):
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


class ImageSegmenter(_ImageEngine):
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


@lru_cache(32)
def _wanted(prepared: bytes) -> Wanted:
    return Wanted(*decode(prepared))


def _predictions(values: tuple[Any, ...]) -> list[Prediction]:
    return list(map(Prediction, values[::3], values[1::3], values[2::3]))


def _detections(values: tuple[Any, ...]) -> list[Detection]:
    return [Detection(label, score, at, tuple(box)) for label, score, at, box in values[0]]


def _poses(values: tuple[Any, ...]) -> list[Pose]:
    return [Pose(score, tuple(box), [*map(Keypoint._make, at)]) for score, box, at in values[0]]


def _segmentation(values: tuple[Any, ...]) -> Segmentation:
    """With a copy, since a mask that the caller keeps would otherwise fill the session's pool."""
    classes, labels = values
    return Segmentation(classes.copy(), labels)
