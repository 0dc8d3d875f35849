"""Raw frames: how one travels, and where its samples lie in its buffer."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.ipc.datainfo import Data, DataInfo
from inferd.ipc.errors import InvalidInput
from inferd.sdk.vision._images import Pixels, check_size

Format = Literal["rgb", "bgr", "grey", "nv12", "nv21", "i420", "yuyv", "uyvy"]
Matrix = Literal["bt601", "bt709"]
Box = tuple[float, float, float, float]  # left, top, right, bottom
Positive = Annotated[int, Meta(ge=1, le=2**31)]


@dataclass(frozen=True)
class Frame:
    """Raw pixels of 8 bits, as a camera gives them.

    Attributes:
        data: A `DataInfo`, a view of one, or any buffer of bytes. For a DMA-BUF or a memfd, use
            `client.attach(fd)`.
        format: "rgb", "bgr", "grey", or one of the YCbCr formats "nv12", "nv21", "i420", "yuyv" and
            "uyvy".
        width: In pixels.
        height: In pixels.
        stride: Bytes from one row to the next. By default rows have no padding, except that NV12
            and NV21 round an odd width up.
        roi: The region of interest, as (left, top, right, bottom) in pixels, which may be
            fractional. The model sees nothing else.
        uv_offset: For NV12, NV21 and I420, where the colours start. The default is `stride *
            height`.
        uv_stride: The stride of those colours. The default is `stride`, and half of it for I420.
        v_offset: For I420, where the last plane starts. By default it follows the rows of U.
        matrix: For YCbCr, "bt601" or "bt709".
        full_range: For YCbCr, whether black and white are 0 and 255, and not 16 and 235.
    """

    data: Data
    format: Format
    width: int
    height: int
    stride: int | None = None
    _: KW_ONLY
    roi: Box | None = None
    uv_offset: int | None = None
    uv_stride: int | None = None
    v_offset: int | None = None
    matrix: Matrix = "bt601"
    full_range: bool = False

    def crop(self, box: Sequence[float]) -> "Frame":
        """The same pixels, with as much of `box` as lies in the frame as the region of interest."""
        left, top, right, bottom = map(float, box)
        inside = max(left, 0), max(top, 0), min(right, self.width), min(bottom, self.height)
        return replace(self, roi=inside)

    def values(self, **question: object) -> tuple[DataInfo | NDArray[Any], dict[str, Any]]:
        """What to send to a plugin, as in `session.infer(*frame.values())`."""
        fields = {**vars(self), **question}
        del fields["data"]
        return self._buffer(), {key: _plain(it) for key, it in fields.items() if it is not None}

    def _buffer(self) -> DataInfo | NDArray[Any]:
        """Bytes go as an array, which the plugin reads in place."""
        if isinstance(self.data, DataInfo | np.ndarray):
            return self.data
        try:
            return np.asarray(memoryview(self.data))
        except TypeError:
            kind = type(self.data).__name__
            raise InvalidInput(f"a frame's data is a buffer, not {kind}") from None


class Form(Struct, kw_only=True):
    """The fields of a `Frame`, checked."""

    format: Format
    width: Positive
    height: Positive
    stride: Positive | None
    roi: Box | None
    uv_offset: Positive | None
    uv_stride: Positive | None
    v_offset: Positive | None
    matrix: Matrix
    full_range: bool


class Plane(NamedTuple):
    """Channels that share their rows and their size."""

    rows: Pixels  # by row, column and byte
    channels: tuple[int, ...]  # which bytes of a column they are
    across: int = 1  # how many of the frame's pixels a sample covers
    down: int = 1


def planes_of(frame: Frame) -> tuple[list[Plane], Box]:
    """Views of the channels, which are RGB, grey or YCbCr, and the part of the frame to use."""
    try:
        form = msgspec.convert(vars(frame), Form)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"bad frame: {error}") from None
    name = f"the {form.format} frame of {form.width} x {form.height}"
    check_size("the frame", form.width, form.height)
    left, top, right, bottom = box = form.roi or (0, 0, form.width, form.height)
    if not (0 <= left < right <= form.width and 0 <= top < bottom <= form.height):
        raise InvalidInput(f"the roi {box} is no (left, top, right, bottom) inside {name}")
    given = frame._buffer()
    data = given.array() if isinstance(given, DataInfo) else given
    if data.dtype != np.uint8:
        raise InvalidInput(f"a frame's data is uint8, not {data.dtype}")
    return _cut(data, form, name), box


def _cut(data: Pixels, form: Form, name: str) -> list[Plane]:
    kind, width, height = form.format, form.width, form.height
    pairs, halves = -(-width // 2), -(-height // 2)
    row = {"rgb": 3 * width, "bgr": 3 * width, "yuyv": 4 * pairs, "uyvy": 4 * pairs}.get(
        kind, width
    )
    uv_row = 2 * pairs if kind in ("nv12", "nv21") else pairs
    stride = form.stride or max(row, uv_row)
    if stride < row:
        raise InvalidInput(f"{name} has rows of {row} bytes, and a stride of only {stride}")
    if data.ndim > 1 and math.prod(data.shape[1:]) != stride:
        raise InvalidInput(f"{name} has rows of {stride} bytes, unlike its array {data.shape}")
    data = data.ravel()

    # The planes after the first: the field that says where each starts, and that start.
    later: dict[str, int] = {}
    uv_stride = form.uv_stride or (-(-stride // 2) if kind == "i420" else stride)
    if kind in ("nv12", "nv21", "i420"):
        later["uv_offset"] = form.uv_offset or stride * height
        if uv_stride < uv_row:
            raise InvalidInput(f"{name} has colour rows of {uv_row} bytes, more than its uv_stride")
        if later["uv_offset"] < stride * (height - 1) + width:
            raise InvalidInput(
                f"uv_offset is {form.uv_offset}, inside the brightness plane of {name}"
            )
    if kind == "i420":
        later["v_offset"] = form.v_offset or later["uv_offset"] + uv_stride * halves
        if later["v_offset"] < later["uv_offset"] + uv_stride * (halves - 1) + uv_row:
            raise InvalidInput(f"v_offset is {form.v_offset}, before the end of U in {name}")
    padded = max(later.values()) + uv_stride * halves if later else stride * height
    end = padded - (uv_stride - uv_row if later else stride - row)
    if len(data) < end:
        raise InvalidInput(f"{name} needs {end} bytes, and has {len(data)}")
    if len(data) > end and form.stride is None:  # padding would shear the picture unnoticed
        raise InvalidInput(
            f"{name} takes {end} bytes, and has {len(data)}; check its format, and give its stride"
        )
    for field, start in later.items():
        if len(data) > padded and getattr(form, field) is None:
            raise InvalidInput(
                f"{name} takes {end} bytes, and has {len(data)}; give its {field}, which is "
                f"{start} unless there are spare rows between the planes"
            )

    def first(columns: int, size: int) -> Pixels:
        return np.ndarray((height, columns, size), np.uint8, data, 0, (stride, size, 1))

    def colours(start: int, *channels: int) -> Plane:
        size = len(channels)
        rows = np.ndarray((halves, pairs, size), np.uint8, data, start, (uv_stride, size, 1))
        return Plane(rows, channels, 2, 2)

    match kind:
        case "rgb" | "bgr":
            return [Plane(first(width, 3), (0, 1, 2) if kind == "rgb" else (2, 1, 0))]
        case "yuyv":
            return [Plane(first(width, 2), (0,)), Plane(first(pairs, 4), (1, 3), 2)]
        case "uyvy":
            return [Plane(first(width, 2), (1,)), Plane(first(pairs, 4), (0, 2), 2)]
    order = {"nv12": (0, 1), "nv21": (1, 0)}.get(kind, (0,))
    return [Plane(first(width, 1), (0,)), *(colours(start, *order) for start in later.values())]


def _plain(value: object) -> object:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    return [*map(_plain, value)] if isinstance(value, tuple | list | set | range) else value
