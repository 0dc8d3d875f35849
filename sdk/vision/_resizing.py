"""Resizing, turning and converting, all by OpenCV.

Resizing and the change from YCbCr to RGB are both linear, so their order matters only where a
colour clips. A frame that shrinks is therefore resized plane by plane, and its colours are
converted last, on the few pixels that the model takes.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.extras import require
from inferd.sdk.vision._frames import Form, Format, Matrix
from inferd.sdk.vision._images import Pixels
from inferd.sdk.vision._placement import Affine, Placement, Size, WholeBox, onto, rounded
from inferd.sdk.vision._planes import Planes

#: The shares of red, green and blue in brightness.
_LUMA = {
    "bt601": (0.299, 0.587, 0.114),
    "bt709": (0.2126, 0.7152, 0.0722),
    "bt2020": (0.2627, 0.678, 0.0593),
}
#: Which byte of the first plane is the brightness, and which of the others are Cb and Cr.
_BYTES = {
    "nv12": (0, (0, 1)),
    "nv21": (0, (1, 0)),
    "i420": (0, (0,)),
    "yuyv": (0, (1, 3)),
    "uyvy": (1, (0, 2)),
}
_FEW = 4  # with up to so many pixels for each that comes out, a pass over all of them is cheap
_LONGEST = 2**14  # OpenCV turns no picture with a side of 2**15


class Resized(NamedTuple):
    """Pixels in one of the RGB formats, or grey with no axis for it. They may be the frame's."""

    pixels: Pixels
    format: Format


@cache
def opencv() -> Any:
    """The module `cv2`, which a caller whose frames are in shared memory never loads."""
    return require("cv2", "vision")


def resized(planes: Planes, form: Form, box: WholeBox, size: Size, antialias: bool) -> Resized:
    """A part of the frame, at this size."""
    if form.reduced:
        box = _stored(box, form.reduced)
    left, top, right, bottom = box
    first = planes.first[top:bottom, left:right]
    if not planes.colours:
        pixels = first[..., 0] if planes.format == "grey" else first
        return Resized(_resize(pixels, size, antialias), planes.format)

    rows = slice(top // 2, -(-bottom // 2)) if first.shape[2] == 1 else slice(top, bottom)
    colours = [plane[rows, left // 2 : -(-right // 2)] for plane in planes.colours]
    usual = form.colours == "bt601" and not form.full_range
    if usual and not (left | top | right | bottom) & 1 and _are_few(first, size):
        pixels = _convert_usual(planes.format, first, colours)
    else:
        least = min(size[0], right - left), min(size[1], bottom - top)
        brightness, differences = _BYTES[planes.format]
        channels = _channels(first, (brightness,), least, antialias)
        for plane in colours:
            channels += _channels(plane, differences, least, antialias, nearest=not antialias)
        cv = opencv()
        pixels = cv.transform(cv.merge(channels), _to_rgb(form.colours, form.full_range))
    return Resized(_resize(pixels, size, antialias), "rgb")


def turned(planes: Planes, form: Form, placement: Placement, antialias: bool, fill: int) -> Resized:
    """A turned region of the frame, with `fill` where it leaves the frame."""
    left, top, right, bottom = box = placement.source
    (x, y), (width, height) = placement.corner, placement.size
    if left == right or top == bottom:
        return Resized(np.full((height, width), fill, np.uint8), "grey")
    # Turning reads four pixels for each that it writes, so antialiasing must shrink first.
    step = np.hypot(*placement.back[:2, :2]).min() if antialias else 1
    step = max(step, 1, (right - left) / _LONGEST, (bottom - top) / _LONGEST)
    size = max(round((right - left) / step), 1), max(round((bottom - top) / step), 1)
    pixels, format = resized(planes, form, box, size, antialias)
    back = onto(box, (0, 0, *size)) @ placement.back @ _shift(x, y)
    return Resized(_warp(pixels, back, placement.size, opencv().INTER_LINEAR, fill), format)


def in_order(picture: Resized, wanted: str) -> Pixels:
    """The pixels as "rgb", "bgr" or "grey"."""
    cv, (pixels, format) = opencv(), picture
    if format.startswith("x"):  # which OpenCV has no conversion for
        source, pixels = pixels, np.empty((*pixels.shape[:2], 3), np.uint8)
        cv.mixChannels([source], [pixels], [1, 0, 2, 1, 3, 2])
    if (have := format.removeprefix("x")) != wanted:
        pixels = cv.cvtColor(pixels, _conversion(have, wanted))
    return pixels


def mask_in_frame(
    mask: NDArray[Any], form: Form, placement: Placement, size: Size, fill: float
) -> NDArray[Any]:
    """A mask that covers an input of this size, as one that covers the frame."""
    cv, whole = opencv(), np.full((form.height, form.width), fill, mask.dtype)
    left, top, right, bottom = placement.source
    if left == right or top == bottom:
        return whole
    part, extent = whole[top:bottom, left:right], (right - left, bottom - top)
    to_input = np.linalg.inv(placement.back) @ _shift(left, top)
    to_mask = onto((0, 0, *size), (0, 0, mask.shape[1], mask.shape[0])) @ to_input
    how = cv.INTER_LINEAR if mask.dtype.kind == "f" else cv.INTER_NEAREST
    known = mask if mask.dtype.name in ("uint8", "uint16") else mask.astype(np.float32)
    seen: Any = True
    if placement.turned:
        (x, y), (width, height) = placement.corner, placement.size
        inside = np.ones((height, width), np.uint8)
        seen = _warp(inside, _shift(-x, -y) @ to_input, extent, cv.INTER_NEAREST, 0).view(bool)
    np.copyto(part, _warp(known, to_mask, extent, how, None), "unsafe", seen)
    return whole


def _stored(box: WholeBox, reduced: tuple[int, ...]) -> WholeBox:
    """Where a part of a reduced frame lies in its buffer."""
    left, top, right, bottom, columns, rows = reduced
    x, y = columns / (right - left), rows / (bottom - top)
    scaled = (box[0] - left) * x, (box[1] - top) * y, (box[2] - left) * x, (box[3] - top) * y
    return rounded(scaled, (0, 0, columns, rows))


def _are_few(pixels: Pixels, size: Size) -> bool:
    return bool(pixels.shape[0] * pixels.shape[1] <= _FEW * size[0] * size[1])


def _resize(pixels: Pixels, size: Size, antialias: bool) -> Pixels:
    """Interpolation reads every pixel if a side at most halves, so antialiasing goes by halves.

    That is several times as fast as INTER_AREA, and as near to what Pillow gives in training.
    """
    while (now := pixels.shape[1::-1]) != size:
        halves = max(size[0], -(-now[0] // 2)), max(size[1], -(-now[1] // 2))
        pixels = opencv().resize(pixels, halves if antialias else size)
    return pixels


def _channels(
    plane: Pixels, which: tuple[int, ...], size: Size, antialias: bool, nearest: bool = False
) -> list[Pixels]:
    """Some bytes of a plane, each as a picture of this size.

    Colours may take the `nearest` sample, as they do when OpenCV converts a whole frame.
    """
    cv = opencv()

    def resize(pixels: Pixels) -> Any:
        if nearest:
            return cv.resize(pixels, size, interpolation=cv.INTER_NEAREST_EXACT)
        return _resize(pixels, size, antialias)

    if plane.shape[2] == 1:
        return [resize(plane[..., 0])]
    # OpenCV halves pixels of two bytes very slowly.
    if _are_few(plane, size) or (antialias and plane.shape[2] == 2):
        return [resize(each) for each in _split(plane, which)]
    return _split(resize(plane), which)


def _split(plane: Pixels, which: tuple[int, ...]) -> list[Pixels]:
    channels = opencv().split(plane)
    return [channels[at] for at in which]


def _convert_usual(format: Format, first: Pixels, colours: list[Pixels]) -> Any:
    """OpenCV has a conversion in one pass for BT.601 of limited range, on an even size."""
    cv = opencv()
    code = getattr(cv, f"COLOR_YUV2RGB_{'NV12' if format == 'i420' else format.upper()}")
    if first.shape[2] == 2:
        return cv.cvtColor(first, code)
    return cv.cvtColorTwoPlane(first, cv.merge(colours) if format == "i420" else colours[0], code)


@cache
def _to_rgb(matrix: Matrix, full_range: bool) -> NDArray[np.float64]:
    """A row for each of red, green and blue, with the weights of Y, Cb and Cr and an offset."""
    red, green, blue = _LUMA[matrix]
    cb, cr = 2 * (1 - blue), 2 * (1 - red)
    weights = np.array([[1, 0, cr], [1, -cb * blue / green, -cr * red / green], [1, cb, 0]])
    if not full_range:
        weights *= [255 / 219, 255 / 224, 255 / 224]
    return np.column_stack([weights, -weights @ [0 if full_range else 16, 128, 128]])


@cache
def _conversion(have: str, wanted: str) -> Any:
    name = f"COLOR_{have}2{wanted}".upper().replace("X", "A").replace("GREY", "GRAY")
    return getattr(opencv(), name)


def _shift(x: float, y: float) -> Affine:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]], np.float64)


def _warp(pixels: NDArray[Any], back: Affine, size: Size, how: int, fill: int | None) -> Any:
    """`back` leads from the result to `pixels`, whose edge goes on outside if there is no fill."""
    cv = opencv()
    by_index = _shift(-0.5, -0.5) @ back @ _shift(0.5, 0.5)  # OpenCV counts from pixels' centres
    return cv.warpAffine(
        pixels,
        by_index[:2],
        size,
        flags=how | cv.WARP_INVERSE_MAP,
        borderMode=cv.BORDER_REPLICATE if fill is None else cv.BORDER_CONSTANT,
        borderValue=(fill or 0,) * 4,
    )
