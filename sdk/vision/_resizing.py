"""Resizing, turning and converting, all by OpenCV.

Resizing and the change from YCbCr to RGB are both linear, so their order matters only where a
colour clips. A frame that shrinks is therefore resized plane by plane, and its colours are
converted last, on the few pixels that the model takes.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.extras import require
from inferd.sdk.vision._frames import PLANAR, Form, Format, Matrix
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
_MOST_KEPT = 2**22  # bytes for one step, so that a rare huge picture leaves nothing behind


class Resized(NamedTuple):
    """Pixels in one of the RGB formats, or grey with no axis for it. They may be the frame's."""

    pixels: Pixels
    format: Format


@cache
def opencv() -> Any:
    """The module `cv2`, which a caller whose frames are in shared memory never loads."""
    return require("cv2", "vision")


class Resizer:
    """Makes small pictures of frames.

    With `keep` it holds on to the arrays that it works in, so a picture lasts only until the next.
    Otherwise the allocator hands them back to the kernel after each frame, and faulting them in
    again can take longer than the work.
    """

    def __init__(self, antialias: bool, keep: bool = False) -> None:
        self.antialias = antialias
        self._cv, self._keep = opencv(), keep
        self._kept: dict[int, Pixels] = {}  # by step
        self._step = 0

    def upright(self, planes: Planes, form: Form, box: WholeBox, size: Size) -> Resized:
        """A part of the frame, at this size."""
        self._step = 0
        left, top, right, bottom = _stored(box, form.reduced) if form.reduced else box
        first, format = planes.first[top:bottom, left:right], planes.format
        if not planes.colours:
            return Resized(self._resize(first[..., 0] if format == "grey" else first, size), format)

        rows = slice(top // 2, -(-bottom // 2)) if format in PLANAR else slice(top, bottom)
        colours = [plane[rows, left // 2 : -(-right // 2)] for plane in planes.colours]
        usual = form.colours == "bt601" and not form.full_range
        if usual and not (left | top | right | bottom) & 1 and _are_few(first, size):
            pixels = self._convert_usual(format, first, colours)
        else:
            least = min(size[0], right - left), min(size[1], bottom - top)
            channels = self._merge(self._ycbcr(format, first, colours, least))
            weights = _to_rgb(form.colours, form.full_range)
            pixels = self._cv.transform(channels, weights, self._room(*channels.shape))
        return Resized(self._resize(pixels, size), "rgb")

    def turned(self, planes: Planes, form: Form, placement: Placement, fill: int) -> Resized:
        """A turned region of the frame, with `fill` where it leaves the frame."""
        left, top, right, bottom = box = placement.source
        if left == right or top == bottom:
            self._step = 0
            return Resized(np.full(placement.size[::-1], fill, np.uint8), "grey")
        # Turning reads four pixels for each that it writes, so antialiasing must shrink first.
        step = np.hypot(*placement.back[:2, :2]).min() if self.antialias else 1
        step = max(step, 1, (right - left) / _LONGEST, (bottom - top) / _LONGEST)
        size = max(round((right - left) / step), 1), max(round((bottom - top) / step), 1)
        pixels, format = self.upright(planes, form, box, size)
        back = onto(box, (0, 0, *size)) @ placement.back @ _shift(*placement.corner)
        return Resized(_warp(pixels, back, placement.size, self._cv.INTER_LINEAR, fill), format)

    def in_order(self, picture: Resized, wanted: str) -> Pixels:
        """The latest picture as "rgb", "bgr" or "grey"."""
        pixels, format = picture
        if format.startswith("x"):  # which OpenCV has no conversion for
            pixels, format = self._merge(self.split(pixels)[1:]), cast(Format, format[1:])
        if format != wanted:
            room = self._room(*pixels.shape[:2], *([] if wanted == "grey" else [3]))
            pixels = self._cv.cvtColor(pixels, _conversion(format, wanted), room)
        return pixels

    def split(self, pixels: Pixels) -> Sequence[Pixels]:
        """Each channel as a picture of its own."""
        rows, columns, count = pixels.shape
        room = [self._room(rows, columns) for _ in range(count)]
        channels: Sequence[Pixels] = self._cv.split(pixels, room)
        return channels

    def _merge(self, channels: Sequence[Pixels]) -> Any:
        return self._cv.merge(channels, self._room(*channels[0].shape[:2], len(channels)))

    def _resize(self, pixels: Pixels, size: Size, nearest: bool = False) -> Pixels:
        """Interpolation reads every pixel if a side at most halves, so antialiasing goes by halves.

        That is several times as fast as INTER_AREA.
        """
        how = self._cv.INTER_NEAREST_EXACT if nearest else self._cv.INTER_LINEAR
        while (now := pixels.shape[1::-1]) != size:
            halves = max(size[0], -(-now[0] // 2)), max(size[1], -(-now[1] // 2))
            width, height = halves if self.antialias else size
            room = self._room(height, width, *pixels.shape[2:])
            pixels = self._cv.resize(pixels, (width, height), room, interpolation=how)
        return pixels

    def _ycbcr(
        self, format: Format, first: Pixels, colours: list[Pixels], size: Size
    ) -> list[Pixels]:
        """The three channels, each at this size."""
        brightness, differences = _BYTES[format]
        if self.antialias and format not in PLANAR and first.shape[1] >= 2 * size[0]:
            # One pass serves all three, since the mean of a pair is its brightness halved.
            pairs = self.split(self._resize(colours[0], size))
            one, other = pairs[brightness::2]
            mean = self._cv.addWeighted(one, 0.5, other, 0.5, 0, one)
            return [mean, *(pairs[at] for at in differences)]
        channels = self._channels(first, (brightness,), size, nearest=False)
        for plane in colours:  # the nearest is also what OpenCV takes to convert a whole frame
            channels += self._channels(plane, differences, size, nearest=not self.antialias)
        return channels

    def _channels(
        self, plane: Pixels, which: tuple[int, ...], size: Size, nearest: bool
    ) -> list[Pixels]:
        """Some bytes of a plane, each as a picture of this size."""
        if plane.shape[2] == 1:
            return [self._resize(plane[..., 0], size, nearest)]
        if nearest or not (self.antialias or _are_few(plane, size)):
            channels = self.split(self._resize(plane, size, nearest))
            return [channels[at] for at in which]
        channels = self.split(plane)  # first, as OpenCV halves pixels of two bytes very slowly
        return [self._resize(channels[at], size) for at in which]

    def _convert_usual(self, format: Format, first: Pixels, colours: list[Pixels]) -> Any:
        """OpenCV has a conversion in one pass for BT.601 of limited range, on an even size."""
        code = _conversion("yuv", f"rgb_{'nv12' if format == 'i420' else format}")
        room = self._room(*first.shape[:2], 3)
        if format not in PLANAR:
            return self._cv.cvtColor(first, code, room)
        both = self._merge(colours) if format == "i420" else colours[0]
        return self._cv.cvtColorTwoPlane(first, both, code, room)

    def _room(self, *shape: int) -> Pixels:
        """An array for the result of the next step."""
        length = math.prod(shape)
        if not self._keep or length > _MOST_KEPT:
            return np.empty(shape, np.uint8)
        self._step += 1
        if len(self._kept.get(self._step, ())) < length:
            self._kept[self._step] = np.empty(length, np.uint8)
        return np.ndarray(shape, np.uint8, self._kept[self._step])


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
