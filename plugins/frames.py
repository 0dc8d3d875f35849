"""From a raw frame to a small RGB picture.

Resizing and the change from YCbCr to RGB are both linear, so their order matters only where a
colour clips. Each plane is therefore resized as it lies, and colours are converted last, on the few
pixels that the model takes.
"""

import math
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray

from inferd.sdk import InvalidInput, LimitExceeded
from inferd.sdk.vision import MAX_PIXELS, Format, Matrix

Fit = Literal["stretch", "crop", "pad"]
Positive = Annotated[int, Meta(ge=1, le=2**31)]
Plane = NDArray[np.uint8]
Box = tuple[float, float, float, float]  # left, top, right, bottom

#: The shares of red, green and blue in brightness.
LUMA = {"bt601": (0.299, 0.587, 0.114), "bt709": (0.2126, 0.7152, 0.0722)}


class Form(Struct, kw_only=True, forbid_unknown_fields=True):
    """How a frame lies in its buffer. See `inferd.sdk.vision.Frame`."""

    format: Format
    width: Positive
    height: Positive
    stride: Positive | None = None
    uv_offset: Positive | None = None
    matrix: Matrix = "bt601"
    full_range: bool = False

    def planes(self, data: Plane) -> list[Plane]:
        """Views of the bytes, by row, column and channel."""
        width, height, nv12 = self.width, self.height, self.format == "nv12"
        name = f"the {self.format} frame of {width} x {height}"
        if width * height > MAX_PIXELS:
            raise LimitExceeded(f"{name} is past the limit of {MAX_PIXELS} pixels")
        shapes = [(height, width, 3 if self.format in ("rgb", "bgr") else 1)]
        shapes += [(-(-height // 2), -(-width // 2), 2)] * nv12
        row = shapes[-1][1] * shapes[-1][2]
        stride = self.stride or row
        if stride < row:
            raise InvalidInput(f"{name} has rows of {row} bytes, and a stride of only {stride}")
        if data.ndim > 1 and math.prod(data.shape[1:]) != stride:
            raise InvalidInput(f"{name} has rows of {stride} bytes, unlike its array {data.shape}")
        data = data.ravel()
        starts = [0] + [self.uv_offset or stride * height] * nv12
        if nv12 and starts[1] < stride * (height - 1) + width:
            raise InvalidInput(f"uv_offset is {starts[1]}, inside the brightness plane of {name}")
        end = starts[-1] + stride * (shapes[-1][0] - 1) + row
        if len(data) < end:
            raise InvalidInput(f"{name} needs {end} bytes, and has {len(data)}")
        if len(data) > end and self.stride is None:  # padding would shear the picture unnoticed
            raise InvalidInput(
                f"{name} takes {end} bytes, and has {len(data)}; check its format, "
                "and give its stride"
            )
        if nv12 and self.uv_offset is None and len(data) > end - row + stride:
            raise InvalidInput(
                f"{name} takes {end} bytes, and has {len(data)}; give its uv_offset, which is "
                f"{starts[1]} unless there are spare rows between the planes"
            )
        return [
            np.ndarray(shape, np.uint8, data, start, (stride, shape[2], 1))
            for shape, start in zip(shapes, starts, strict=True)
        ]


def picture(data: Plane, form: Form, size: tuple[int, int], fit: Fit) -> NDArray[np.float32]:
    """RGB from 0 to 255, in `size`, which is a width and a height."""
    first, *others = form.planes(data)
    box, inner = _placement(form.width, form.height, size, fit)
    planes = [_resize(first, box, inner)]
    for colours in others:
        half = (box[0] / 2, box[1] / 2, box[2] / 2, box[3] / 2)
        planes += [_resize(colours[..., index, None], half, inner) for index in (0, 1)]
    small = np.dstack(planes).astype(np.float32)
    if others:
        small = _rgb(small, form)
    canvas = np.zeros((size[1], size[0], 3), np.float32)
    left, top = (size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2
    canvas[top : top + inner[1], left : left + inner[0]] = (
        small[..., ::-1] if form.format == "bgr" else small
    )
    return canvas


def _placement(
    width: int, height: int, size: tuple[int, int], fit: Fit
) -> tuple[Box, tuple[int, int]]:
    """The part of the frame that is used, and the size that it gets."""
    ratios = (width / size[0], height / size[1])
    if fit == "crop":
        left = max(width - size[0] * ratios[1], 0) / 2
        top = max(height - size[1] * ratios[0], 0) / 2
        return (left, top, width - left, height - top), size
    if fit == "pad":
        size = (max(round(width / max(ratios)), 1), max(round(height / max(ratios)), 1))
    return (0, 0, width, height), size


def _resize(plane: Plane, box: Box, size: tuple[int, int]) -> Plane:
    """Every pixel counts, so that fine patterns do not turn into coarse ones."""
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(plane[..., 0] if plane.shape[2] == 1 else plane))
    return np.asarray(image.resize(size, Image.Resampling.BILINEAR, box, reducing_gap=2))


def _rgb(ycbcr: NDArray[np.float32], form: Form) -> NDArray[np.float32]:
    red, green, blue = LUMA[form.matrix]
    cb, cr = 2 * (1 - blue), 2 * (1 - red)
    weights = np.array([[1, 1, 1], [0, -cb * blue / green, cb], [cr, -cr * red / green, 0]])
    if not form.full_range:
        weights *= [[255 / 219], [255 / 224], [255 / 224]]
    ycbcr -= np.array([0 if form.full_range else 16, 128, 128], np.float32)
    rgb: NDArray[np.float32] = ycbcr @ weights.astype(np.float32)
    return rgb.clip(0, 255, out=rgb)
