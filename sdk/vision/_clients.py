"""The clients of the image plugins."""

import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import Client, InvalidInput, ServiceDeadEvent, decode
from inferd.sdk.vision._frames import Frame
from inferd.sdk.vision._images import from_array, from_pillow, read_image
from inferd.sdk.vision._results import Detection, Prediction

if TYPE_CHECKING:
    from PIL.Image import Image


PLUGIN = "image-classification"
DETECTION_PLUGIN = "object-detection"

#: An array is uint8 or uint16, with rows first and then grey or RGB, and perhaps alpha.
Picture: TypeAlias = "str | os.PathLike[str] | NDArray[Any] | Image | Frame"


class _ImageEngine:
    _PLUGIN: ClassVar[str]

    def __init__(
        self,
        engine: str,
        *,
        client: Client | None = None,
        channel: Literal["zmq", "lane"] = "zmq",
        on_service_dead: Callable[[ServiceDeadEvent], object] | None = None,
    ) -> None:
        with ExitStack() as stack:
            client = client or stack.enter_context(Client())
            self._session = session = stack.enter_context(
                client.prepare(engine, channel=channel, on_service_dead=on_service_dead)
            )
            if (plugin := session.info.plugin) != self._PLUGIN:
                raise InvalidInput(f"engine {engine!r} runs {plugin}, not {self._PLUGIN}")
            self._resources = stack.pop_all()

    @property
    def size(self) -> tuple[int, int]:
        """The width and height that the model takes."""
        width, height, _, _ = decode(self._session.prepared)
        return width, height

    @property
    def range(self) -> tuple[float, float]:
        """What black and white become, before the engine's `mean` and `std`."""
        _, _, black, white = decode(self._session.prepared)
        return black, white

    def close(self) -> None:
        """Release the session, as the end of a `with` block does."""
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _frame(self, image: Picture) -> tuple[Frame, tuple[int, int]]:
        """And the image's own width and height, which a large JPEG's frame falls short of."""
        if isinstance(image, str | os.PathLike):
            pixels, size = read_image(Path(image), 4 * max(self.size))
            return to_frame(pixels), size
        frame = to_frame(image)
        return frame, (frame.width, frame.height)


class ImageClassifier(_ImageEngine):
    """Names what pictures show. It is safe across threads, and works again after any death.

    Args:
        engine: The name of an engine with the plugin `image-classification`.
        client: By default it has one of its own, to the installed service.
        channel: As for `Client.prepare`.
        on_service_dead: Called when the worker or the server dies.
    """

    _PLUGIN = PLUGIN

    def classify(
        self, image: Picture, top_k: int = 5, timeout: float | None = None
    ) -> list[Prediction]:
        """The `top_k` labels with the highest scores, the best first."""
        values = self._session.infer(*self._frame(image)[0].values(top_k=top_k), timeout=timeout)
        return list(map(Prediction, values[::3], values[1::3], values[2::3]))


class ObjectDetector(_ImageEngine):
    """Finds the things in pictures. It is safe across threads, and works again after any death.

    Args:
        engine: The name of an engine with the plugin `object-detection`.
        client: By default it has one of its own, to the installed service.
        channel: As for `Client.prepare`.
        on_service_dead: Called when the worker or the server dies.
    """

    _PLUGIN = DETECTION_PLUGIN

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
        frame, (width, height) = self._frame(image)
        values = frame.values(threshold=threshold, classes=classes, max_results=max_results)
        rows = self._session.infer(*values, timeout=timeout)
        x, y = width / frame.width, height / frame.height
        return [
            Detection(label, score, class_id, (left * x, top * y, right * x, bottom * y))
            for label, score, class_id, (left, top, right, bottom) in rows
        ]


def to_frame(image: Picture) -> Frame:
    """The pixels that a viewer shows, as grey or RGB. A frame stays as it is.

    Args:
        image: A path, a Pillow image, an array or a `Frame`. A file is any picture that Pillow
            decodes itself, such as JPEG, PNG, BMP, GIF, TIFF, WebP or PPM, with up to 16 bits to a
            sample. An array is uint8, or uint16 with white at 65535, of shape (height, width), or
            with a third axis of grey or RGB and perhaps alpha. Floats are refused, since their
            range could be anything. For OpenCV's arrays, make a `Frame` of the format "bgr".
    """
    if isinstance(image, Frame):
        return image
    if isinstance(image, str | os.PathLike):
        pixels, _ = read_image(Path(image))
    elif isinstance(image, np.ndarray):
        pixels = from_array(image)
    elif hasattr(image, "getexif"):  # a caller with frames only does not load Pillow
        pixels = from_pillow(image)
    else:
        raise InvalidInput(
            f"an image is a path, an array, a Pillow image or a Frame, not {type(image).__name__}"
        )
    height, width, channels = pixels.shape
    return Frame(pixels, "grey" if channels == 1 else "rgb", width, height)
