"""The output stage of every operation: scale, round, add the zero point and clamp.

Arrays are indexed by row, column and channel. A function here and in `sliding.py` and
`elementwise.py` plans its part of an operation once, and returns a function that does it. A plan
knows a bound on its values, and leaves out the checks that the bound makes needless.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator.operations import (
    Computation,
    Rounding,
    Scalar,
    Scale,
    Shape,
    Values,
)
from inferd.plugins.ethosu.emulator.registers import bits

Array = NDArray[Any]
Function = Callable[..., Array]

# The built-in sigmoid and tanh interpolate between 256 points of the sigmoid, 1/24 apart, as
# TFLite's 16-bit kernels do. The points whose bits are set here lie one step above the curve.
_RAISED = 0x800000000000000000000000000000800011009020440005C0467BAEFA7BD110
_SIGMOID = np.array([round(65536 / (1 + math.exp(-i / 24))) + bits(_RAISED, i) for i in range(256)])

_SIGN = np.array(63)
_ROW = 8192


def reach(source: Values) -> int:
    """The largest magnitude, once the zero point is removed."""
    if isinstance(source, Scalar):
        return abs(source.value - source.zero_point)
    limits = np.iinfo(source.dtype)
    return max(limits.max - source.zero_point, source.zero_point - limits.min)


def centred(stored: Array, source: Values) -> Array:
    """A copy in 64 bits, without the zero point."""
    values = stored.astype(np.int64)
    if source.zero_point:
        values -= source.zero_point
    return values


def nudges(shift: Array, rounding: Rounding) -> tuple[Array, Array]:
    """What to add before the shift: to a positive value, and on top of that to a negative one."""
    some, zero = np.minimum(shift, 1), np.zeros_like(shift)
    half = some << shift - some
    if rounding.mode.startswith("double"):
        # To round twice is the same as to move by half a step of the first, and round once.
        early = (shift > rounding.first) * (1 << rounding.first >> 1)
        return half + early, -2 * early if rounding.mode == "double" else zero
    return {
        "natural": (half, zero),
        "symmetric": (half, -some),
        "truncate": (zero, half - some + half),
        "floor": (zero, zero),
    }[rounding.mode]


def scaler(
    multiplier: Array | int,
    shift: Array | int,
    rounding: Rounding,
    bound: int,
    bias: Array | int = 0,
    negatives: bool = True,
) -> Function:
    """(values + bias) * multiplier / 2**shift. It overwrites the values, which have 64 bits.

    Without `negatives`, a negative result need only stay at or below zero.
    """
    multiplier, shift, bias = (np.asarray(each, np.int64) for each in (multiplier, shift, bias))
    nudge, negative = nudges(shift, rounding)
    room = ((1 << 63) - 1 - int(nudge.max())) // max(int(multiplier.max()), 1) - _magnitude(bias)
    offset = np.multiply(bias, multiplier)
    stages: list[tuple[Callable[..., object], Array, int]]  # with the operand that does nothing
    if negatives and negative.any():
        stages = [(np.multiply, multiplier, 1), (np.add, offset, 0)]
        stages += [(_add_to_negatives, negative, 0), (np.add, nudge, 0)]
    else:
        stages = [(np.multiply, multiplier, 1), (np.add, np.add(offset, nudge), 0)]
    stages.append((np.right_shift, shift, 0))
    needed = [(call, _squeezed(by)) for call, by, neutral in stages if np.any(by != neutral)]

    def scale(values: Array) -> Array:
        if bound > room and _magnitude(values) > room:
            exact = (values.astype(object) + bias) * multiplier  # slow, but without overflow
            exact = exact + nudge + (exact < 0) * negative >> shift
            return np.array(np.clip(exact, -1 << 62, 1 << 62), np.int64)
        for call, by in needed:
            call(values, by, values)
        return values

    return scale


def narrower(
    op: Computation, records: Array | None, bound: int, table: Array | None, offset: Array | int = 0
) -> Function:
    """From wide results to the clamp's type. `records` are the scales by channel, if any.

    The results are whole numbers of any type, which still lack `offset`. They are overwritten.
    """
    output, shape = op.output, op.shape
    bias, multiplier, shift = 0, 1, 0
    if records is not None:
        bias, multiplier, shift = records
    elif isinstance(output.scale, Scale):
        multiplier, shift = output.scale.multiplier, output.scale.shift
    constants: list[Any] = [multiplier, shift, bias + offset]
    negatives = output.curved or not output.clamp or output.clamp[0] < op.ofm.zero_point
    by_channel = any(map(np.ndim, constants))
    if by_channel:
        constants = [np.broadcast_to(each, shape[2]) for each in constants]
        if faster := _float_narrower(op, constants, bound, negatives):
            return faster
        constants = [_repeated(each, shape) for each in constants]
    scale = scaler(constants[0], constants[1], output.rounding, bound, constants[2], negatives)
    clamp, row = _clamper(op), np.size(constants[0])

    def narrow(values: Array) -> Array:
        values = values.astype(np.int64, copy=False)
        values = scale(values.reshape(-1, row)).reshape(shape) if by_channel else scale(values)
        return clamp(_squashed(values, output.activation, table) if output.curved else values)

    return narrow


def _float_narrower(
    op: Computation, constants: list[Array], bound: int, negatives: bool
) -> Function | None:
    """The same for 8-bit results in floats, which are twice as fast. None if they would round.

    A float holds 53 bits. With a shift of at most 44, that leaves 9 before the point: enough for
    every result that is not clamped anyway.
    """
    (multiplier, shift, bias), output, shape = constants, op.output, op.shape
    dtype = np.dtype(output.clamp_type)
    if dtype.itemsize > 1 or not output.clamp or output.curved:
        return None
    low, high = max(output.clamp[0], np.iinfo(dtype).min), min(output.clamp[1], np.iinfo(dtype).max)
    lift = 256 * (dtype.kind == "i")  # keeps results positive, so that the cast rounds them down
    # Pruned channels have extreme scales, but give one value whatever the input.
    extremes = np.repeat([[-bound], [bound]], shape[2], axis=1)
    extremes = scaler(multiplier, shift, output.rounding, bound, bias)(extremes)
    least, most = np.clip(extremes + op.ofm.zero_point, low, high)
    multiplier, shift, bias = (each * (least != most) for each in constants)
    (nudge, negative), unit = nudges(shift, output.rounding), 2.0**-shift
    start = np.where(least != most, op.ofm.zero_point, least) + lift
    largest = np.maximum(
        np.abs(bias + 0.0) + (np.abs(start) + 1) / unit / multiplier.clip(1), bound
    )
    if shift.max() > 44 or np.any(largest * multiplier >= np.minimum(2.0**53, 2.0**30 / unit)):
        return None
    factor, offset, step, threshold = (
        _squeezed(_repeated(each, shape))
        for each in (
            multiplier * unit,
            (bias * multiplier + nudge + (start << shift)) * unit,
            negative * unit,
            -bias.astype(np.float64),
        )
    )
    negatives, row = negatives and bool(negative.any()), _repeated(bias, shape).size
    ends = np.array(low + lift, np.int32), np.array(high + lift, np.int32)

    def narrow(values: Array) -> Array:
        wide = values.astype(np.float64).reshape(-1, row)
        below = wide < threshold if negatives else None
        wide *= factor
        wide += offset
        if below is not None:
            wide += below * step
        whole = wide.astype(np.int32)
        return whole.clip(*ends, whole).astype(dtype).reshape(shape)

    return narrow


def _repeated(constants: Array, shape: Shape) -> Array:
    """Constants by channel, for several places in a row, since numpy likes long loops."""
    places = shape[0] * shape[1]
    most = min(max(_ROW // shape[2], 1), places)
    return np.tile(constants, next(n for n in range(most, 0, -1) if places % n == 0))


def _clamper(op: Computation) -> Function:
    dtype, ends, zero_point = np.dtype(op.output.clamp_type), op.output.clamp, op.ofm.zero_point
    limits = np.iinfo(dtype)
    if op.output.table is not None:
        ends = ends or (limits.min, limits.max)
    low, high = (np.array(0),) * 2
    if ends:
        low = np.array(max(ends[0], limits.min) - zero_point)
        high = np.array(min(ends[1], limits.max) - zero_point)
    wrapped = np.array(zero_point).astype(dtype)  # it is cheaper to add in the narrow type

    small = math.prod(op.shape) < 1000  # `clip` takes one pass, but longer to start

    def clamp(values: Array) -> Array:
        if ends and small:
            values = np.minimum(np.maximum(values, low), high)
        elif ends:
            values.clip(low, high, values)
        stored = values.astype(dtype)
        if zero_point:
            stored += wrapped
        return stored

    return clamp


def _squashed(values: Array, function: str, table: Array | None) -> Array:
    """A U85 takes the curve from a table, whose two halves mirror each other."""
    curve = _curve(function, None if table is None else table[256:, 0].tobytes())
    return curve.take(values + len(curve) // 2, mode="clip").astype(np.int64)


@lru_cache(4)
def _curve(function: str, stored: bytes | None) -> Array:
    """Every result. The input counts in steps of 1/12288, and the result in steps of 1/32768."""
    points = _SIGMOID if stored is None else np.frombuffer(stored, np.int16).astype(int) + 32768
    width = 8 if function == "tanh" else 9  # tanh(x) is 2 * sigmoid(2 * x) - 1
    index, rest = np.divmod(np.arange((255 << width) + 1), 1 << width)
    fine = (points[index] << width) + rest * np.diff(points, append=0)[index]
    if function == "tanh":
        upper = fine - (1 << 23) + 128 >> 8
        lower = -upper
    else:
        upper = np.where(index == 255, 32767, fine + 512 >> 10)
        lower = 32768 - upper
    return np.concatenate([lower[:0:-1], upper]).astype(np.int32)


def _add_to_negatives(values: Array, amount: Array, out: Array) -> None:
    mask = np.right_shift(values, _SIGN)
    mask &= amount
    out += mask


def _squeezed(constant: Array) -> Array:
    return np.array(constant.flat[0]) if constant.min() == constant.max() else constant


def _magnitude(values: Array) -> int:
    return max(-int(values.min()), int(values.max()))
