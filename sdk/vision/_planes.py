"""Where a frame's samples lie in its buffer.

A wrong layout gives a sheared or discoloured picture, and no error. So a field may keep its default
only while the buffer's length bears that out, and no message offers a value for one.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.lib.stride_tricks import as_strided

from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InvalidInput
from inferd.sdk.vision._frames import (
    PLANAR,
    Form,
    Format,
    Frame,
    buffer_of,
    has_plain_rows,
    packed,
)
from inferd.sdk.vision._images import Pixels

#: The bytes of a pixel in the first plane, where that is not 1.
_BYTES = {"rgb": 3, "bgr": 3, "rgbx": 4, "bgrx": 4, "xrgb": 4, "xbgr": 4, "yuyv": 2, "uyvy": 2}
_PAIRED = ("yuyv", "uyvy")  # two pixels share their colours, in four bytes
_REVERSED: dict[Format, Format] = {"rgb": "bgr", "rgbx": "xbgr", "bgrx": "xrgb"}
_REVERSED |= {other: one for one, other in _REVERSED.items()}


class Planes(NamedTuple):
    """Views of a frame's buffer, each by row, column and byte."""

    format: Format
    first: Pixels  # all of an RGB or grey frame, or the plane with the brightness
    colours: list[Pixels]  # the planes with Cb and Cr, which have a column for two pixels


class _Place(NamedTuple):
    shape: tuple[int, int, int]
    offset: int
    stride: int

    @property
    def end(self) -> int:
        rows, columns, size = self.shape
        return self.offset + (rows - 1) * self.stride + columns * size


def planes_of(frame: Frame, form: Form) -> Planes:
    """Nothing is copied, unless the frame is in an array whose rows are not runs of bytes."""
    given, stride = buffer_of(frame)
    data, format = given.array() if isinstance(given, DataInfo) else given, form.format
    if data.dtype != np.uint8:
        raise InvalidInput(f"a frame's data is uint8, not {data.dtype}")
    # Without the region, so that all the crops of a stream share their places.
    places = _places(replace(form, stride=stride, roi=None, angle=None), data.shape)
    if data.ndim == 3 and data.strides[2] == -1 and format in _REVERSED:
        data, format = data[..., ::-1], _REVERSED[format]
    if not data.flags.c_contiguous:
        if has_plain_rows(data) and format not in PLANAR:
            places = [each._replace(stride=data.strides[0]) for each in places]
            data = as_strided(data, (max(each.end for each in places),), (1,))
        else:
            data = packed(data)
    first, *colours = [
        np.ndarray(shape, np.uint8, data, offset, (step, shape[2], 1))
        for shape, offset, step in places
    ]
    return Planes(format, first, colours)


@lru_cache(32)
def _places(form: Form, shape: tuple[int, ...]) -> list[_Place]:
    """Those of the planes in a buffer of this shape."""
    (width, height), size = form.stored, _BYTES.get(form.format, 1)
    pairs, halves = -(-width // 2), -(-height // 2)
    row = 4 * pairs if form.format in _PAIRED else size * width
    stride = form.stride or (2 * pairs if form.format in ("nv12", "nv21") else row)
    if stride < row:
        raise InvalidInput(f"{form} has rows of {row} bytes, and a stride of only {stride}")
    _check_shape(form, shape, stride)
    places = [_Place((height, width, size), 0, stride)]
    if form.format in _PAIRED:
        places.append(_Place((height, pairs, 4), 0, stride))
    elif form.format in PLANAR:
        size = 1 if form.format == "i420" else 2
        uv_stride = form.uv_stride or -(-stride * size // 2)
        if uv_stride < size * pairs:
            raise InvalidInput(
                f"{form} has colour rows of {size * pairs} bytes, more than its uv_stride"
            )
        first = _Place((halves, pairs, size), form.uv_offset or stride * height, uv_stride)
        if first.offset < places[0].end:
            raise InvalidInput(
                f"uv_offset is {first.offset}, inside the brightness plane of {form}"
            )
        places.append(first)
        if form.format == "i420":
            places.append(first._replace(offset=form.v_offset or first.offset + uv_stride * halves))
            if places[2].offset < first.end:
                raise InvalidInput(f"v_offset is {form.v_offset}, before the end of U in {form}")
    _check_length(form, math.prod(shape), places)
    return places


def _check_shape(form: Form, shape: tuple[int, ...], stride: int) -> None:
    """An array with several axes states a layout of its own."""
    size = _BYTES.get(form.format, 1)
    if len(shape) > 2 and shape[2:] not in ((size,), (4 if form.format in _PAIRED else size,)):
        fitting = [name for name, each in {"grey": 1, **_BYTES}.items() if (each,) == shape[2:]]
        raise InvalidInput(
            f"{form} has pixels of {size} bytes, unlike its array {shape}"
            + (f"; the formats for that are {', '.join(fitting)}" if fitting else "")
        )
    if len(shape) > 1 and math.prod(shape[1:]) != stride:
        raise InvalidInput(
            f"{form} has rows of {stride} bytes, unlike its array {shape}; "
            "check its format, width and stride"
        )


def _check_length(form: Form, length: int, places: list[_Place]) -> None:
    fields = {"stride": form.stride}
    if form.format in PLANAR:
        fields |= {"uv_offset": form.uv_offset, "uv_stride": form.uv_stride}
    if form.format == "i420":
        fields["v_offset"] = form.v_offset
    last = places[-1]
    if length < last.end:
        raise InvalidInput(
            f"{form} needs {last.end} bytes, and has {length}; "
            f"check its {_listed(['format', 'width', 'height', *fields])}"
        )
    unset = [name for name, value in fields.items() if value is None]
    spare = length > last.offset + last.shape[0] * last.stride
    doubtful = spare and any(name != "uv_stride" for name in unset)
    if form.format == "i420" and form.uv_stride is None:
        # Producers round its colour rows up in several ways. The default holds if U then ends
        # where V starts, with as many spare rows as the brightness has.
        brightness, u, v = places
        rows = {u.shape[0], -(-u.offset // (2 * brightness.stride))}
        doubtful = doubtful or (v.offset - u.offset) / u.stride not in rows
    if doubtful:
        raise InvalidInput(
            f"{form} takes {last.end} bytes, and has {length}, with room for padding that would "
            f"distort it; check its format and size, and give its {_listed(unset)} as its "
            "producer states them"
        )


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
