"""Image classification: give a picture, and get the likeliest labels.

This is the SDK of a synchronous, stateless plugin. Files are decoded here, so the service only
ever sees raw pixels, and a frame that is in shared memory gets there without a copy.
"""

import operator
import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.datainfo import Data
from inferd.sdk import Client, DataInfo, InvalidInput, ServiceDeadEvent, decode
from inferd.sdk.vision._images import MAX_PIXELS, from_array, from_pillow, read_image

if TYPE_CHECKING:
    from PIL.Image import Image

__all__ = ["MAX_PIXELS", "PLUGIN", "Format", "Frame", "ImageClassifier", "Matrix", "Prediction"]

PLUGIN = "image-classification"

Format = Literal["rgb", "bgr", "grey", "nv12"]
Matrix = Literal["bt601", "bt709"]


@dataclass(frozen=True)
class Frame:
    """Raw pixels of 8 bits, as a camera gives them. The keywords are for NV12."""

    data: Data
    format: Format
    width: int
    height: int
    stride: int | None = None  # bytes from one row to the next; by default there is no padding
    _: KW_ONLY
    uv_offset: int | None = None  # where the plane of colours starts; by default stride * height
    matrix: Matrix = "bt601"
    full_range: bool = False  # black and white are 0 and 255, and not 16 and 235


class Prediction(NamedTuple):
    label: str
    score: float
    class_id: int  # the place of the score in the model's output


class ImageClassifier:
    """Safe across threads, and works again after any death.

    Without `client`, it has one of its own to the installed service.
    """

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
            if session.info.plugin != PLUGIN:
                raise InvalidInput(f"engine {engine!r} runs {session.info.plugin}, not {PLUGIN}")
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

    def classify(
        self,
        image: "str | os.PathLike[str] | NDArray[Any] | Image | Frame",
        top_k: int = 5,
        timeout: float | None = None,
    ) -> list[Prediction]:
        """The `top_k` labels with the highest scores, the best first.

        An array is uint8 or uint16, with rows first and then grey or RGB, and perhaps alpha.
        """
        frame = image if isinstance(image, Frame) else self._frame(image)
        form = {name: _plain(each) for name, each in vars(frame).items() if name != "data"}
        form["top_k"] = _plain(top_k)
        values = self._session.infer(_buffer(frame.data), form, timeout=timeout)
        return list(map(Prediction, values[::3], values[1::3], values[2::3]))

    def close(self) -> None:
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _frame(self, image: object) -> Frame:
        if isinstance(image, str | os.PathLike):
            pixels = read_image(Path(image), 4 * max(self.size))
        elif isinstance(image, np.ndarray):
            pixels = from_array(image)
        elif hasattr(image, "getexif"):  # a caller with frames only does not load Pillow
            pixels = from_pillow(image)
        else:
            raise InvalidInput(
                "an image is a path, an array, a Pillow image or a Frame, "
                f"not {type(image).__name__}"
            )
        height, width, channels = pixels.shape
        return Frame(pixels, "grey" if channels == 1 else "rgb", width, height)


def _buffer(data: Data) -> DataInfo | NDArray[Any]:
    """Bytes go as an array, which the plugin reads in place."""
    if isinstance(data, DataInfo | np.ndarray):
        return data
    try:
        return np.asarray(memoryview(data))
    except TypeError:
        raise InvalidInput(f"a frame's data is a buffer, not {type(data).__name__}") from None


def _plain(value: object) -> object:
    return operator.index(value) if isinstance(value, np.integer) else value
