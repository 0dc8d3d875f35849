"""Raw frames: what a caller says about one, and how it travels."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Annotated, Any, Literal, get_args

import msgspec
import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.ipc.datainfo import Data, DataInfo
from inferd.ipc.errors import InvalidInput
from inferd.sdk.vision._images import check_size

Format = Literal[
    "rgb", "bgr", "rgbx", "bgrx", "xrgb", "xbgr", "grey", "nv12", "nv21", "i420", "yuyv", "uyvy"
]
Matrix = Literal["bt601", "bt709", "bt2020"]
Box = tuple[float, float, float, float]  # left, top, right, bottom
Positive = Annotated[int, Meta(ge=1, le=2**31)]

#: The formats that keep their colours in planes after the brightness.
PLANAR = ("nv12", "nv21", "i420")

_SD_ROWS = 576  # the most that standard-definition video has
_SLIVER = 1e-6  # a turned region that is narrower could not be mapped back
_PLAIN = (int, str, bool, float)


@dataclass(frozen=True)
class Frame:
    """Raw pixels of 8 bits, as a camera gives them.

    Attributes:
        data: A `DataInfo`, a view of one, or any buffer of bytes. For a DMA-BUF or a memfd, use
            `client.attach(fd)`. The rows and pixels of an array must be those of the frame.
        format: "rgb", "bgr", "grey", one of the four-byte formats "rgbx", "bgrx", "xrgb" and
            "xbgr", or one of the YCbCr formats "nv12", "nv21", "i420", "yuyv" and "uyvy". The
            letters are in the order of the bytes, and the byte `x` is ignored.
        width: In pixels.
        height: In pixels.
        stride: Bytes from one row to the next. By default rows have no padding, except that NV12
            and NV21 round an odd width up.
        roi: The region of interest, as (left, top, right, bottom). It is rounded to whole pixels,
            and the model sees nothing else.
        angle: Set by `region`.
        uv_offset: For NV12, NV21 and I420, where the colours start. The default is `stride *
            height`.
        uv_stride: The stride of those colours. The default is `stride`, and half of it for I420.
        v_offset: For I420, where the last plane starts. By default it follows the rows of U.
        matrix: For YCbCr, "bt601", "bt709" or "bt2020". The default is "bt601" for up to 576 rows,
            and "bt709" for more.
        full_range: For YCbCr, whether black and white are 0 and 255, and not 16 and 235.
        reduced: For a client that resizes before it sends: (left, top, right, bottom, columns,
            rows). `data` then holds only that part of the frame, at that size.
    """

    data: Data
    format: Format
    width: int
    height: int
    stride: int | None = None
    _: KW_ONLY
    roi: Box | None = None
    angle: float | None = None
    uv_offset: int | None = None
    uv_stride: int | None = None
    v_offset: int | None = None
    matrix: Matrix | None = None
    full_range: bool = False
    reduced: tuple[int, int, int, int, int, int] | None = None

    def crop(self, box: Sequence[float]) -> "Frame":
        """The same pixels, with as much of `box` as lies in the frame as the region of interest."""
        left, top, right, bottom = _box(box)
        inside = max(left, 0), max(top, 0), min(right, self.width), min(bottom, self.height)
        return replace(self, roi=inside, angle=None)

    def region(self, box: Sequence[float], angle: float = 0.0) -> "Frame":
        """The same pixels, of which a model sees `box`, turned about its centre.

        The box is neither rounded nor cut. Where it leaves the frame, the model gets its `fill`.

        Args:
            box: Left, top, right and bottom, before it is turned.
            angle: In degrees, clockwise. A face that leans by this angle reaches the model upright.
        """
        return replace(self, roi=_box(box), angle=float(angle))

    def values(self, **question: object) -> tuple[DataInfo | NDArray[Any], dict[str, Any]]:
        """What to send to a plugin, as in `session.infer(*frame.values())`."""
        data, stride = buffer_of(self)
        if isinstance(data, np.ndarray) and not has_plain_rows(data):
            data = packed(data)
        return data, _given({**vars(self), "data": None, "stride": stride, **question})


class Form(Struct, kw_only=True, frozen=True):
    """The fields of a `Frame`, checked."""

    format: Format
    width: Positive
    height: Positive
    stride: Positive | None = None
    roi: Box | None = None
    angle: float | None = None
    uv_offset: Positive | None = None
    uv_stride: Positive | None = None
    v_offset: Positive | None = None
    matrix: Matrix | None = None
    full_range: bool = False
    reduced: tuple[int, int, int, int, Positive, Positive] | None = None

    def __str__(self) -> str:
        return "the {} frame of {} x {}".format(self.format, *self.stored)

    @property
    def stored(self) -> tuple[int, int]:
        """The columns and rows that the buffer holds."""
        return self.reduced[4:] if self.reduced else (self.width, self.height)

    @property
    def colours(self) -> Matrix:
        """The matrix, which unless it is given follows the size as it does in GStreamer."""
        return self.matrix or ("bt709" if self.height > _SD_ROWS else "bt601")


def form_of(frame: Frame) -> Form:
    """Checks all that does not depend on the frame's buffer."""
    try:
        form = msgspec.convert(frame, Form, from_attributes=True)
    except msgspec.ValidationError:
        form = _form_of_any_types(frame)
    check_size("the frame", form.width, form.height)
    left, top, right, bottom = form.roi or (0, 0, form.width, form.height)
    if form.angle is not None:
        finite = all(abs(each) < 2**31 for each in (left, top, right, bottom, form.angle))
        if not finite or min(right - left, bottom - top) < _SLIVER:
            raise InvalidInput(f"the roi {form.roi} and the angle {form.angle} give no region")
    elif not (0 <= left < right <= form.width and 0 <= top < bottom <= form.height):
        raise InvalidInput(f"the roi {form.roi} is no (left, top, right, bottom) inside {form}")
    if form.reduced:
        check_size("the reduced frame", *form.stored)
        left, top, right, bottom = form.reduced[:4]
        if not (0 <= left < right <= form.width and 0 <= top < bottom <= form.height):
            raise InvalidInput(f"reduced is {form.reduced}, which is no part of the frame")
        if form.angle is not None:
            raise InvalidInput("a frame that is reduced cannot have an angle")
    return form


def _form_of_any_types(frame: Frame) -> Form:
    """This also takes numpy's numbers and arrays."""
    try:
        return msgspec.convert(_given({**vars(frame), "data": None}), Form)
    except msgspec.ValidationError as error:
        known = {"format": Format, "matrix": Matrix}
        lists = [", ".join(get_args(it)) for key, it in known.items() if f"$.{key}" in str(error)]
        raise InvalidInput("; it is one of ".join([f"bad frame: {error}", *lists])) from None


def buffer_of(frame: Frame) -> tuple[DataInfo | NDArray[Any], int | None]:
    """The frame's data, and the stride that it has once any gaps of a view are closed."""
    data, stride = frame.data, frame.stride
    if isinstance(data, DataInfo):
        return data, stride
    if not isinstance(data, np.ndarray):
        try:
            data = np.asarray(memoryview(data))  # which the plugin then reads in place
        except TypeError:
            raise InvalidInput(f"a frame's data is a buffer, not {type(data).__name__}") from None
    if data.ndim > 1 and not data.flags.c_contiguous:
        row, step = math.prod(data.shape[1:]), data.strides[0]
        if frame.format in PLANAR and step > row and (frame.format == "i420" or stride == step):
            raise InvalidInput(
                f"the array {data.shape} is cut from rows of {step} bytes, and so may have lost "
                f"colours of the {frame.format} frame; give the whole array, and its stride"
            )
        if stride == step:
            stride = row
    return data, stride


def has_plain_rows(array: NDArray[Any]) -> bool:
    """Whether each row is one run of bytes, and the rows follow each other."""
    return array.flags.c_contiguous or (
        array.ndim > 1 and array[0].flags.c_contiguous and array.strides[0] >= array[0].nbytes
    )


def packed(array: NDArray[Any]) -> NDArray[Any]:
    """A copy in the order of C."""
    if array.ndim != 3 or array.shape[2] > 4:
        return array.copy()
    copy = np.empty(array.shape, array.dtype)
    for channel in range(array.shape[2]):  # all at once, numpy would start a loop for each pixel
        copy[..., channel] = array[..., channel]
    return copy


def _box(box: Sequence[float]) -> Box:
    try:
        left, top, right, bottom = map(float, box)
    except (TypeError, ValueError):
        raise InvalidInput(f"box is (left, top, right, bottom), not {box!r}") from None
    return left, top, right, bottom


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    """Those that are not None, in Python's own types."""
    return {
        key: it if type(it) in _PLAIN else _plain(it)
        for key, it in fields.items()
        if it is not None
    }


def _plain(value: object) -> object:
    if isinstance(value, (np.generic, np.ndarray)):
        return value.tolist()
    if isinstance(value, (tuple, list, set, range)):
        return [it if type(it) in _PLAIN else _plain(it) for it in value]
    return value
