"""The output stage of every operation: scale, round, add the zero point, clamp and look up.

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

from inferd.plugins.ethosu.operations import Computation, Rounding, Scalar, Scale, Values
from inferd.plugins.ethosu.registers import bits

Array = NDArray[Any]
Function = Callable[..., Array]

# The built-in sigmoid and tanh interpolate between 256 points of the sigmoid, 1/24 apart, as
# TFLite's 16-bit kernels do. The points whose bits are set here lie one step above the curve.
_RAISED = 0x800000000000000000000000000000800011009020440005C0467BAEFA7BD110
_SIGMOID = np.array([round(65536 / (1 + math.exp(-i / 24))) + bits(_RAISED, i) for i in range(256)])

_SIGN = np.array(63)
_ROW = 4096  # elements for which constants by channel are repeated, since numpy likes long loops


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

    The results lack `offset`, and are overwritten.
    """
    output, (height, width, depth) = op.output, op.shape
    bias, multiplier, shift = 0, 1, 0
    if records is not None:
        bias, multiplier, shift = records
    elif isinstance(output.scale, Scale):
        multiplier, shift = output.scale.multiplier, output.scale.shift
    constants: list[Any] = [multiplier, shift, bias + offset]
    by_channel = any(map(np.ndim, constants))
    if by_channel:
        most = min(max(_ROW // depth, 1), height * width)
        places = next(n for n in range(most, 0, -1) if height * width % n == 0)
        constants = [np.tile(np.broadcast_to(each, depth), places) for each in constants]
    curved = output.curved
    negatives = curved or not output.clamp or output.clamp[0] < op.ofm.zero_point
    scale = scaler(constants[0], constants[1], output.rounding, bound, constants[2], negatives)
    clamp, shape = _clamper(op), op.shape
    rows = (-1, np.size(constants[0])) if np.size(constants[0]) < math.prod(shape) else -1

    def narrow(values: Array) -> Array:
        values = scale(values.reshape(rows)).reshape(shape) if by_channel else scale(values)
        return clamp(_squashed(values, output.activation, table) if curved else values)

    return narrow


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


def look_up(index: Array, table: Array, dtype: str) -> Array:
    """A table starts with the entry for the lowest index."""
    if index.itemsize == 1:
        if index.dtype.kind == "i":
            table = np.concatenate([table[128:], table[:128]])
        return by_byte(index, table)
    # 512 straight segments, each a start and a rise.
    index = index.astype(np.int64) + 32768
    start, rise = table.T.astype(np.int64).take(index >> 7, axis=1)
    fine = (start << 7) + rise * (index & 127)
    result: Array = fine if dtype == "int32" else np.clip(fine + 64 >> 7, -32768, 32767)
    return result.astype(dtype)


def by_byte(index: Array, table: Array) -> Array:
    """Each byte's entry of 256."""
    if table.itemsize > 1:
        return table.take(index.view(np.uint8))
    return np.ndarray(index.shape, table.dtype, index.tobytes().translate(table.tobytes()))


def tabulated(function: Function, sources: list[Values], size: int) -> Function:
    """The same function of one or two bytes, by a table of all of its results if that pays."""
    varying = [at for at, each in enumerate(sources) if not isinstance(each, Scalar)]
    types = [np.dtype(sources[at].dtype) for at in varying]
    if {each.itemsize for each in types} != {1} or (len(varying) == 2 and size < 8192):
        return function
    every = np.indices((256,) * len(varying), np.uint8).reshape(len(varying), 1, 1, -1)
    given = {at: each.view(dtype) for at, each, dtype in zip(varying, every, types, strict=True)}
    table = function(
        *(
            np.array([[[each.value]]]) if isinstance(each, Scalar) else given[at]
            for at, each in enumerate(sources)
        )
    ).ravel()
    if len(varying) == 2:
        return lambda a, b: table.take(a.view(np.uint8) * np.uint16(256) + b.view(np.uint8))
    (at,) = varying
    if table.tobytes() == every.tobytes():
        return lambda *inputs: inputs[at].copy().view(table.dtype)
    return lambda *inputs: by_byte(inputs[at], table)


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
