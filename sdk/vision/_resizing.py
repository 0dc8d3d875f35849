"""Resizing a part of a plane. Both ways write floats, by channel, row and column."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.extras import require
from inferd.sdk.vision._frames import Box, Plane

Floats = NDArray[np.float32]

GRID = 4


def average(plane: Plane, box: Box, out: Floats) -> None:
    """Every pixel counts, so that fine patterns do not turn into coarse ones."""
    pillow = require("PIL.Image", "vision")
    left, top, right, bottom = _inside(plane, box)
    x, y = int(left), int(top)
    rows = plane.rows[y : math.ceil(bottom), x : math.ceil(right)]

    def resized(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
        image = pillow.fromarray(np.ascontiguousarray(pixels))
        part, size = (left - x, top - y, right - x, bottom - y), out.shape[:0:-1]
        return np.asarray(image.resize(size, pillow.Resampling.BILINEAR, part, reducing_gap=2))

    if len(plane.channels) == 3:
        out[:] = resized(rows).transpose(2, 0, 1)[list(plane.channels)]
    else:
        for small, channel in zip(out, plane.channels, strict=True):
            small[:] = resized(rows[..., channel])


def sample(plane: Plane, box: Box, out: Floats) -> None:
    """Reads a few samples for each that it writes, so its time follows the output's size.

    It interpolates between the four nearest, as OpenCV's INTER_LINEAR does. Where that would skip
    most of the picture and turn fur into noise, it averages a grid of samples instead.
    """
    left, top, right, bottom = _inside(plane, box)
    _, height, width = out.shape
    part = plane.rows[int(top) : math.ceil(bottom), int(left) : math.ceil(right)]
    rows, size = part.reshape(len(part), -1), part.shape[2]
    shrinking = min((right - left) / width, (bottom - top) / height)
    if plane.across > 1 and shrinking >= 0.5:  # colours then stay as fine as the camera has them
        picked, columns = rows[_grid(top, bottom, height, 1)[0]], _grid(left, right, width, 1)[0]
        for small, at in zip(out, plane.channels, strict=True):
            small[:] = picked.take(columns * size + at, 1, mode="wrap")
    elif shrinking >= GRID:
        summed = np.add.reduce(rows[_grid(top, bottom, height, GRID)], 0, np.uint16)
        for small, at in zip(out, plane.channels, strict=True):
            total, *others = (
                summed.take(columns, 1, mode="wrap")
                for columns in _grid(left, right, width, GRID) * size + at
            )
            for other in others:
                total += other
            np.multiply(total, np.float32(GRID**-2), small)
    else:
        (ys, down), (xs, across) = _neighbours(top, bottom, height), _neighbours(left, right, width)
        # Rows mix in 256ths, which 16 bits hold. That is twice as fast as floats.
        share = np.rint(down * 256).astype(np.uint16)[:, None]
        mixed = rows[ys[0]] * (256 - share)
        mixed += rows[ys[1]] * share
        (before, after), second = xs * size, across / 256
        for small, at in zip(out, plane.channels, strict=True):
            np.multiply(mixed.take(before + at, 1, mode="wrap"), 1 / 256 - second, small)
            small += mixed.take(after + at, 1, mode="wrap") * second


def _inside(plane: Plane, box: Box) -> Box:
    return box[0] / plane.across, box[1] / plane.down, box[2] / plane.across, box[3] / plane.down


def _centres(start: float, end: float, count: int) -> NDArray[np.float64]:
    """From the first sample that the range touches."""
    return np.arange(0.5, count) * ((end - start) / count) + start % 1


@lru_cache(8)
def _grid(start: float, end: float, count: int, each: int) -> NDArray[np.intp]:
    """`each` rows of `count` samples. A column is spread evenly over one step of the output."""
    return _centres(start, end, count * each).astype(np.intp).reshape(count, each).T.copy()


@lru_cache(8)
def _neighbours(start: float, end: float, count: int) -> tuple[NDArray[np.intp], Floats]:
    """The samples before and after each centre, and the share of the second."""
    last = math.ceil(end) - int(start) - 1
    places = np.maximum(_centres(start, end, count) - 0.5, 0)
    before = places.astype(np.intp)
    return np.minimum(np.add(before, [[0], [1]]), last), (places - before).astype(np.float32)
