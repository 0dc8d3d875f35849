"""From a picture as a caller holds it to the frame that is sent.

A frame in the caller's own memory must be copied for the worker, and copying a large one costs more
than resizing it. So the caller takes the worker's first step, with the same code, and sends only
the pixels that the model gets. The frame keeps its size, so results need no scaling afterwards.
"""

import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.block import span_of
from inferd.ipc.errors import InvalidInput
from inferd.sdk.vision._frames import Format, Frame, buffer_of, form_of
from inferd.sdk.vision._images import (
    Pixels,
    check_spare_channel,
    from_array,
    from_pillow,
    read_image,
)
from inferd.sdk.vision._placement import Fit, place
from inferd.sdk.vision._planes import planes_of
from inferd.sdk.vision._resizing import Resizer

if TYPE_CHECKING:
    from PIL.Image import Image

#: An array is uint8 or uint16, with rows first and then grey or RGB.
Picture: TypeAlias = "str | os.PathLike[str] | NDArray[Any] | Image | Frame"

#: The data for `prepare` that asks an image plugin how it resizes.
ASK_RESIZING = b"resizing"

_SMALL = 2**18  # so many bytes take only microseconds to copy
_DRAFT = 4  # a JPEG is decoded with at least so many pixels along a side for each of the model's


class Wanted(NamedTuple):
    """What an engine has said about its model's input."""

    width: int
    height: int
    black: float
    white: float
    fit: Fit | None = None  # None if it takes no reduced frames
    antialias: bool = True


def to_frame(image: Picture) -> Frame:
    """The pixels that a viewer shows, as grey or RGB. A frame stays as it is.

    Args:
        image: A path, a Pillow image, an array or a `Frame`. A file is any picture that Pillow
            decodes itself, such as JPEG, PNG, BMP, GIF, TIFF, WebP or PPM, with up to 16 bits to a
            sample. An array is uint8, or uint16 with white at 65535, of shape (height, width), or
            with a third axis of grey or RGB. A fourth channel must be opaque or all 0, and is left
            out. Floats are refused, since their range could be anything. For OpenCV's arrays, make
            a `Frame` of the format "bgr".
    """
    if isinstance(image, Frame):
        return image
    if isinstance(image, str | os.PathLike):
        pixels, _ = read_image(Path(image))
    elif isinstance(image, np.ndarray):
        check_spare_channel(pixels := from_array(image))
        pixels = pixels[..., : 1 if pixels.shape[2] < 3 else 3]
    elif hasattr(image, "getexif"):  # a caller with frames only does not load Pillow
        pixels = from_pillow(image)
    else:
        raise InvalidInput(
            f"an image is a path, an array, a Pillow image or a Frame, not {type(image).__name__}"
        )
    return _frame(pixels)


def frame_for(image: Picture, wanted: Wanted) -> Frame:
    """Like `to_frame`, with no more pixels than this engine needs."""
    if isinstance(image, Frame):
        return _reduced(image, wanted)
    if isinstance(image, np.ndarray):
        if image.ndim != 3 or image.shape[2] != 4:
            return _reduced(to_frame(image), wanted)
        frame = _reduced(_frame(from_array(image)), wanted)
        pixels = np.asarray(frame.data)  # only what the model sees is worth a look
        check_spare_channel(pixels if frame.format == "rgbx" else pixels[..., ::-1])
        return frame
    if wanted.fit and isinstance(image, str | os.PathLike):
        pixels, size = read_image(Path(image), _DRAFT * max(wanted.width, wanted.height))
        draft = _frame(pixels)
        return Frame(pixels, draft.format, *size, reduced=(0, 0, *size, draft.width, draft.height))
    return to_frame(image)


def _frame(pixels: Pixels) -> Frame:
    height, width, channels = pixels.shape
    format: Format = "grey" if channels == 1 else "rgb" if channels == 3 else "rgbx"
    return Frame(pixels, format, width, height)


def _reduced(frame: Frame, wanted: Wanted) -> Frame:
    data, _ = buffer_of(frame)
    if not isinstance(data, np.ndarray) or data.nbytes < _SMALL or span_of(data):
        return frame
    if not wanted.fit or frame.angle is not None or not _can_resize():
        return frame
    form = form_of(frame)
    planes, placement = planes_of(frame, form), place(form, wanted[:2], wanted.fit)
    width, height = placement.size
    # As `bgr[..., ::-1]` does, a view may be slow to copy and yet be read in place.
    if data.flags.c_contiguous and data.nbytes <= 3 * width * height:
        return frame
    pixels, format = Resizer(wanted.antialias).upright(
        planes, form, placement.source, placement.size
    )
    reduced = (*placement.source, width, height)
    return Frame(pixels, format, form.width, form.height, roi=form.roi, reduced=reduced)


@cache
def _can_resize() -> bool:
    """A client may be installed without the extra `vision`, which only the service needs."""
    return find_spec("cv2") is not None
