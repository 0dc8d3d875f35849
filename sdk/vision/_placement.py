"""Where a frame lands in a model's input, and the way back.

Coordinates are continuous: the first pixel reaches from 0 to 1, and has its centre at 0.5.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput
from inferd.sdk.vision._frames import Box, Form

Fit = Literal["stretch", "crop", "pad", "pad-end"]
Size = tuple[int, int]  # width, height
WholeBox = tuple[int, int, int, int]
Affine = NDArray[np.float64]  # 3 x 3, for columns of x, y and 1


@dataclass(frozen=True)
class Placement:
    """The part of a frame that a model sees, and the part of its input which that fills."""

    source: WholeBox  # in the frame; for a turned region, the pixels around it, which may be none
    corner: tuple[int, int]  # in the input
    size: Size
    back: Affine  # from the input to the frame
    bounds: Box  # what boxes are cut to
    turned: bool

    def points(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """From the input to the frame. The last axis is x and y."""
        mapped: NDArray[np.float64] = points @ self.back[:2, :2].T + self.back[:2, 2]
        return mapped

    def boxes(self, boxes: NDArray[Any]) -> NDArray[np.float64]:
        """From the input to the frame. A box that is turned becomes the upright one around it."""
        scale, shift, low, high = self._for_boxes
        if self.turned:
            corners = self.points(boxes.reshape(-1, 4)[:, [[0, 1], [2, 1], [0, 3], [2, 3]]])
            placed = np.hstack([corners.min(axis=1), corners.max(axis=1)])
        else:
            placed = boxes.reshape(-1, 4) * scale + shift
        inside: NDArray[np.float64] = np.minimum(np.maximum(placed, low), high)
        return inside

    @cached_property
    def _for_boxes(self) -> tuple[NDArray[np.float64], ...]:
        """The scale, the shift and the two bounds, each with a value for every side of a box."""
        (across, _, x), (_, down, y), _ = self.back.tolist()
        pairs = (across, down), (x, y), self.bounds[:2], self.bounds[2:]
        return tuple(np.array([[*pair, *pair] for pair in pairs], np.float64))


@lru_cache(32)
def place(form: Form, size: Size, fit: Fit) -> Placement:
    """Fit the frame, or its region, to an input of this size."""
    whole = (0, 0, form.width, form.height)
    region = form.roi or whole
    left, top, right, bottom = region if form.angle is not None else rounded(region, whole)
    (width, height), across, down = size, right - left, bottom - top
    if fit == "crop":
        x = max(across - width * down / height, 0) / 2
        y = max(down - height * across / width, 0) / 2
        left, top, right, bottom = left + x, top + y, right - x, bottom - y
    elif fit != "stretch":
        ratio = max(across / width, down / height)
        width, height = max(round(across / ratio), 1), max(round(down / ratio), 1)
    x, y = corner = (
        (0, 0) if fit == "pad-end" else ((size[0] - width) // 2, (size[1] - height) // 2)
    )
    box, inside = (left, top, right, bottom), (x, y, x + width, y + height)
    if form.angle is None:
        held = form.reduced[:4] if form.reduced else whole
        if right <= held[0] or bottom <= held[1] or left >= held[2] or top >= held[3]:
            raise InvalidInput(f"the model needs {box}, and the frame is reduced to {held}")
        source = rounded(box, held)
        return Placement(source, corner, (width, height), onto(inside, source), region, False)

    back = _turning(form.angle, (left + right) / 2, (top + bottom) / 2) @ onto(inside, box)
    xs, ys, _ = back @ [[x, x + width] * 2, [y, y, y + height, y + height], [1] * 4]
    # With one more pixel on each side, which interpolation reads.
    around = np.floor([xs.min() - 1, ys.min() - 1, xs.max() + 2, ys.max() + 2])
    x0, y0, x1, y1 = map(int, around.clip(0, whole[2:] * 2))
    return Placement((x0, y0, x1, y1), corner, (width, height), back, whole, True)


def rounded(box: Box, within: WholeBox) -> WholeBox:
    """The nearest box of whole pixels, with at least one."""
    left = min(max(round(box[0]), within[0]), within[2] - 1)
    top = min(max(round(box[1]), within[1]), within[3] - 1)
    right = min(max(round(box[2]), left + 1), within[2])
    return left, top, right, min(max(round(box[3]), top + 1), within[3])


def onto(one: Box, other: Box) -> Affine:
    """The mapping that takes one box to the other."""
    x = (other[2] - other[0]) / (one[2] - one[0])
    y = (other[3] - other[1]) / (one[3] - one[1])
    return np.array([[x, 0, other[0] - x * one[0]], [0, y, other[1] - y * one[1]], [0, 0, 1]])


def _turning(degrees: float, x: float, y: float) -> Affine:
    """About a point. It is clockwise, since y grows downwards."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return np.array(
        [[cos, -sin, x - cos * x + sin * y], [sin, cos, y - sin * x - cos * y], [0, 0, 1]]
    )
