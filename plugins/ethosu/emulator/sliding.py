"""The operations that look at several places of the IFM: convolutions, poolings and resizing."""

import math
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator import arithmetic, tables
from inferd.plugins.ethosu.emulator.arithmetic import Array, Function
from inferd.plugins.ethosu.emulator.operations import (
    POINT,
    Convolution,
    MatrixProduct,
    Pooling,
    Resize,
    Sampling,
    Sliding,
)
from inferd.sdk import InvalidInput

_PATCHES = 1 << 17  # elements that a convolution lays out at a time


@dataclass(frozen=True)
class Weights:
    values: NDArray[np.float32]  # by row, column, input channel and output channel
    sums: Array  # for each output channel
    gain: int  # the largest sum of the magnitudes of one output channel's weights

    @classmethod
    def of(cls, values: NDArray[np.int16]) -> "Weights":
        gain = int(np.abs(values).sum(axis=(0, 1, 2)).max())
        return cls(values.astype(np.float32), values.sum(axis=(0, 1, 2), dtype=np.int64), gain)


@dataclass(frozen=True)
class Sums:
    """How to get an operation's wide results from its stored inputs."""

    compute: Function
    bound: int  # on their magnitude
    offset: Array | int = 0  # which they still lack


def convolution(op: Convolution, weights: Weights) -> Sums:
    """The zero point stays in the values, and its share of each sum goes into the offset."""
    # Only floats get a fast matrix product. They are exact while every sum fits their mantissa.
    limits, zero_point = np.iinfo(op.ifm.dtype), op.ifm.zero_point
    bound = weights.gain * max(limits.max, -limits.min, abs(zero_point))
    dtype = np.float32 if bound <= 1 << 24 else np.float64
    height, width, depth = op.shape
    size = math.prod(op.window.size) * op.ifm.shape[2]  # of what the kernel meets at one place
    # A matrix product needs some hundred places to be fast, as far as memory allows.
    places = max(_PATCHES // size, min(256, 128 * _PATCHES // size), 1)
    columns = min(places, width)
    rows, windows = places // columns, _windows(op, zero_point, dtype)
    if op.traversal == "depthwise":
        multiply = partial(_depthwise, np.tile(weights.values[:, :, 0], columns).astype(dtype))
    else:
        multiply = partial(_dense, weights.values.reshape(size, depth))

    def whole(ifm: Array) -> Array:
        return multiply(windows(ifm)).reshape(height, width, depth)

    def in_parts(ifm: Array) -> Array:
        seen, total = windows(ifm), np.empty(op.shape, dtype)
        for y, x in product(range(0, height, rows), range(0, width, columns)):
            part = total[y : y + rows, x : x + columns]
            part[...] = multiply(seen[y : y + rows, x : x + columns]).reshape(part.shape)
        return total

    compute = whole if height * width <= places else in_parts
    return Sums(compute, bound, -zero_point * weights.sums)


def _dense(matrix: Array, seen: Array) -> Array:
    total: Array = np.dot(seen.reshape(-1, len(matrix)), matrix)
    return total


def _depthwise(taps: Array, seen: Array) -> Array:
    """Columns and channels become one axis, since numpy likes long loops."""
    rows = seen.transpose(2, 3, 0, 1, 4).reshape(*taps.shape[:2], len(seen), -1)
    total: Array = np.einsum("yxhn,yxn->hn", rows, taps[:, :, : rows.shape[3]])
    return total


def matrix_product(op: MatrixProduct) -> Sums:
    windows = _windows(op, op.ifm.zero_point, np.float64)

    def compute(ifm: Array, ifm2: Array) -> Array:
        a = windows(ifm)[:, :, 0, 0] - op.ifm.zero_point
        b = ifm2.astype(np.float64) - op.ifm2.zero_point
        total: Array = np.matmul(a, b.transpose(0, 2, 1))
        return total

    return Sums(compute, op.ifm.shape[2] * arithmetic.reach(op.ifm) * arithmetic.reach(op.ifm2))


def pooling(op: Pooling) -> Sums:
    limits, zero_point, reach = np.iinfo(op.ifm.dtype), op.ifm.zero_point, arithmetic.reach(op.ifm)
    if op.name in ("MAX_POOL", "MIN_POOL"):
        extreme, fill = (
            (np.maximum, limits.min) if op.name == "MAX_POOL" else (np.minimum, limits.max)
        )
        windows = _windows(op, fill, limits.dtype.type)
        return Sums(lambda x: arithmetic.centred(extreme.reduce(windows(x), (2, 3)), op.ifm), reach)
    if op.name.startswith("ARGMAX"):
        windows = _windows(op, limits.min, limits.dtype.type)
        across = 2 if op.name == "ARGMAX_X" else 3
        # The index of the first maximum is in the upper half, which the output scale picks.
        return Sums(lambda x: windows(x).max(across).argmax(2).astype(np.int64) << 16, 1 << 32)

    axes = (2, 3, 4) if op.name == "REDUCE_SUM" else (2, 3)
    count = math.prod(op.window.size) * (op.ifm.shape[2] if op.name == "REDUCE_SUM" else 1)
    windows, shape = _windows(op, zero_point, np.int64), op.shape

    def added(ifm: Array) -> Array:
        total: Array = np.add.reduce(windows(ifm), axes).reshape(shape)
        return total - count * zero_point if zero_point else total

    if not op.divides:
        return Sums(added, count * reach)
    real = _windows(op, 0, np.int64)(np.ones(op.ifm.shape, np.int8))[..., :1]
    counts = np.maximum(real.sum((2, 3)), 1)
    half = 0 if op.output.rounding.mode == "truncate" else counts // 2

    def averaged(ifm: Array) -> Array:
        total = added(ifm)
        average: Array = np.sign(total) * ((np.abs(total) + half) // counts)
        return average

    return Sums(averaged, reach + 1)


def pointwise(op: Pooling, table: Array | None) -> Function | None:
    """Vela copies, rescales and activates by pooling single elements. This does it directly."""
    if op.window != POINT or op.start or not op.name.endswith("_POOL"):
        return None
    narrow = arithmetic.narrower(op, None, arithmetic.reach(op.ifm), table)

    def compute(ifm: Array) -> Array:
        return narrow(arithmetic.centred(ifm, op.ifm))

    return compute if op.output.curved else tables.tabulated(compute, [op.ifm], 0)


def accumulated(op: Sliding, sums: Sums) -> Sums:
    """Begin with the operation's start, and refuse what its accumulators cannot hold."""
    width = int(op.accumulator[3:]) if op.accumulator.startswith("int") else 32
    if op.start is None and sums.bound + np.abs(sums.offset).max() < 1 << width - 1:
        return sums
    combine = {"MAX_POOL": np.maximum, "MIN_POOL": np.minimum}.get(op.name, np.add)

    def compute(*inputs: Array) -> Array:
        given = list(inputs)
        start = given.pop(1) if op.start else None
        total: Array = sums.compute(*given).astype(np.int64) + sums.offset
        if start is not None:
            total = combine(total, start)
        if total.min() < -1 << width - 1 or total.max() >= 1 << width - 1:
            raise InvalidInput(f"the emulator does not implement a sum that overflows {width} bits")
        return total

    return Sums(compute, 1 << width - 1)


def resize(op: Resize) -> Sums:
    """The result has 16 more bits, which the output scale takes off again."""
    axes = [_neighbours(op, axis, each) for axis, each in enumerate((op.rows, op.columns))]

    def compute(ifm: Array) -> Array:
        values = arithmetic.centred(ifm, op.ifm) << 16
        for axis, (before, after, way, parts) in enumerate(axes):
            if op.name == "RESIZE_NEAREST":
                values = values.take(np.where(2 * way >= parts, after, before), axis)
            else:
                share = way.reshape(-1, *[1] * (2 - axis))
                values = (
                    values.take(before, axis) * (parts - share) + values.take(after, axis) * share
                )
        return values

    return Sums(compute, arithmetic.reach(op.ifm) * op.rows.parts * op.columns.parts << 16)


def _neighbours(op: Resize, axis: int, sampling: Sampling) -> tuple[Array, Array, Array, int]:
    """The two places of the IFM that each place of the OFM lies between, and how far along."""
    places = np.arange(op.shape[axis]) * sampling.step + sampling.offset
    before, way = np.divmod(places, sampling.parts)
    last = op.ifm.shape[axis] - 1
    return before.clip(0, last), (before + 1).clip(0, last), way, sampling.parts


def _windows(op: Sliding, fill: int, dtype: type) -> Function:
    """What the kernel meets, by the OFM's row and column, the kernel's, and the channel."""
    window, (height, width, depth) = op.window, op.ifm.shape
    (top, bottom), (left, right) = window.padding
    rows, columns = window.span(op.shape)
    inner = np.s_[top : max(rows - bottom, top), left : max(columns - right, left)]
    size = np.dtype(dtype).itemsize
    row, column = columns * depth * size, depth * size
    (sy, sx), (dy, dx) = window.stride, window.dilation
    shape = (*op.shape[:2], *window.size, depth)
    strides = sy * row, sx * column, dy * row, dx * column, size
    plain = (height, width) == (rows, columns) and not window.padded and window.upscale == "none"

    def windows(ifm: Array) -> Array:
        if plain:
            return np.ndarray(shape, dtype, ifm.astype(dtype, "C"), 0, strides)
        padded: Array = np.empty((rows, columns, depth), dtype)
        padded.fill(fill)
        real = padded[inner]
        if window.upscale == "none":
            real[...] = ifm
        elif window.upscale == "zeros":
            real[...] = op.ifm.zero_point
            real[::2, ::2] = ifm
        else:
            real[...] = ifm.repeat(2, 0).repeat(2, 1)[: real.shape[0], : real.shape[1]]
        return np.ndarray(shape, dtype, padded, 0, strides)

    return windows
