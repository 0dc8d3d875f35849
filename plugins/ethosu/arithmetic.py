"""The NPU's integer arithmetic, on arrays that are indexed by row, column and channel.

Values come in as they are stored. Each operation removes its inputs' zero points and gives a wide
result, which `rescale` and `finish` bring into the OFM's type.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.operations import (
    Computation,
    Convolution,
    Elementwise,
    FeatureMap,
    Scalar,
    Scale,
    Sliding,
)
from inferd.plugins.ethosu.registers import bits
from inferd.sdk import InvalidInput

Array = NDArray[Any]

_INT32 = np.iinfo(np.int32)

# The built-in sigmoid and tanh interpolate between 256 points of the sigmoid, 1/24 apart, as
# TFLite's 16-bit kernels do. The points whose bits are set here lie one step above the curve.
_RAISED = 0x800000000000000000000000000000800011009020440005C0467BAEFA7BD110
_SIGMOID = np.array([round(65536 / (1 + math.exp(-i / 24))) + bits(_RAISED, i) for i in range(256)])


def rescale(values: Array, multiplier: Array | int, shift: Array | int, rounding: str) -> Array:
    """values * multiplier / 2**shift, for int64 values."""
    if _magnitude(values) * int(np.max(multiplier)) >= 1 << 62:
        values = values.astype(object)  # Python's integers are slow, but do not overflow
    result: Array = values * multiplier
    if rounding == "truncate":
        result = np.sign(result) * (np.abs(result) >> shift)
    else:
        nudge = np.where(np.greater(shift, 0), 1 << np.maximum(shift - 1, 0), 0)
        if rounding == "double":
            # TFLite rounds after the first 31 bits of a shift and again after the rest. That is
            # the same as to move away from zero by 2**30 and to round once.
            early = np.where(np.greater(shift, 31), 1 << 30, 0)
            result += (result < 0) * (-2 * early)
            nudge = nudge + early
        result += nudge
        result >>= shift
    if result.dtype == object:
        return np.clip(result, -1 << 62, 1 << 62).astype(np.int64)
    return result


def finish(op: Computation, values: Array, table: Array | None) -> Array:
    """Add the zero point, clamp, and look up."""
    if op.output.clamp_type == "int32":
        return np.clip(values, _INT32.min, _INT32.max).astype(np.int32)
    if op.output.activation in ("tanh", "sigmoid"):
        values = _squashed(values, op.output.activation)
    limits, (low, high) = np.iinfo(op.output.clamp_type), op.output.clamp
    values = np.clip(values + op.ofm.zero_point, max(low, limits.min), min(high, limits.max))
    if table is not None:
        index = values - limits.min
        if limits.bits == 8:
            values = table[index]
        else:  # 512 straight segments, each a start and a rise
            start, rise = table[index >> 7].astype(np.int64).transpose(3, 0, 1, 2)
            values = np.clip(start + (rise * (index & 127) + 64 >> 7), limits.min, limits.max)
    stored: Array = values.astype(op.ofm.dtype)
    return stored


def convolve(op: Convolution, ifm: Array, weights: NDArray[np.float32], gain: int) -> Array:
    """`gain` is the largest sum of the magnitudes of one output channel's weights."""
    # Only floats get a fast matrix product. They are exact while every sum fits their mantissa.
    limits, zero_point = np.iinfo(ifm.dtype), op.ifm.zero_point
    bound = gain * max(limits.max - zero_point, zero_point - limits.min)
    dtype = np.float32 if bound <= 1 << 24 else np.float64
    total = np.zeros(op.ofm.shape, dtype)
    for place, seen in _taps(op, _centred(ifm, op.ifm, dtype), 0):
        if op.traversal == "depthwise":
            total += seen * weights[place][0]
        else:
            total += (seen.reshape(-1, seen.shape[2]) @ weights[place]).reshape(total.shape)
    return _accumulated(op, total.astype(np.int64))


def pool(op: Sliding, ifm: Array) -> Array:
    values = _centred(ifm, op.ifm)
    if op.name == "MAX_POOL":
        largest = np.full(op.ofm.shape, _INT32.min, np.int64)
        for _, seen in _taps(op, values, _INT32.min):
            np.maximum(largest, seen, out=largest)
        return largest
    if op.name == "REDUCE_SUM":
        values = values.sum(axis=2, keepdims=True)
    total = _accumulated(op, _window_sum(op, values))
    if op.output.scale is not None:
        return total
    counts = np.maximum(_window_sum(op, np.ones((*ifm.shape[:2], 1), np.int64)), 1)
    half = 0 if op.output.rounding == "truncate" else counts // 2
    average: Array = np.sign(total) * ((np.abs(total) + half) // counts)
    return average


def elementwise(op: Elementwise, ifm: Array, ifm2: Array | None = None) -> Array:
    """The result, with the output scale applied."""
    a = b = _centred(ifm, op.ifm)
    if op.ifm2 is not None:
        b = _centred(np.array(op.ifm2.value) if isinstance(op.ifm2, Scalar) else ifm2, op.ifm2)
    if op.reversed:
        a, b = b, a
    match op.name:
        case "MUL":
            return _scaled(op, a * b)
        case "ADD" | "SUB":
            a, b = _aligned(op, a, op.operand_scales[0]), _aligned(op, b, op.operand_scales[1])
            return _scaled(op, a + b if op.name == "ADD" else a - b)
        case "MIN" | "MAX":
            extreme: Array = np.minimum(a, b) if op.name == "MIN" else np.maximum(a, b)
            return extreme
        case "ABS":
            return _scaled(op, np.abs(a))
        case "LRELU":
            return np.where(a < 0, _scaled(op, a), a)
        case "CLZ":
            length: Array = np.frexp(a & 0xFFFFFFFF)[1]
            return 32 - length.astype(np.int64)
        case _:
            return _shifted(op, *np.broadcast_arrays(a, b))


def _scaled(op: Elementwise, values: Array) -> Array:
    scale = op.output.scale
    assert isinstance(scale, Scale)
    # The multiplier is bypassed on the 32-bit path, although Vela often sets one.
    multiplier = 1 if "int32" in (op.ifm.dtype, op.ofm.dtype) else scale.multiplier
    return rescale(values, multiplier, scale.shift, op.output.rounding)


def _aligned(op: Elementwise, operand: Array, scale: Scale | None) -> Array:
    """Bring an operand of a sum to the scale that both share."""
    if scale is not None and None not in op.operand_scales:
        return operand if op.ifm.dtype == "int32" else operand * scale.multiplier
    headroom = 20 if np.dtype(op.ifm.dtype).itemsize == 1 else 15
    if scale is None:
        return operand << headroom - 1
    shift = min(scale.shift + headroom, 62)  # either way, nothing is left
    return rescale(np.atleast_1d(operand << headroom), scale.multiplier, shift, op.operand_rounding)


def _shifted(op: Elementwise, values: Array, amounts: Array) -> Array:
    most = 63 if op.name == "SHR" else 31
    if amounts.min() < 0 or amounts.max() > most:
        raise InvalidInput(f"the emulator does not implement shifts outside 0 to {most}")
    if op.name == "SHR":
        return rescale(values, 1, amounts, op.output.rounding)
    result: Array = values << amounts
    if result.min() < _INT32.min or result.max() > _INT32.max:
        raise InvalidInput("the emulator does not implement a left shift that overflows 32 bits")
    return result


def _squashed(values: Array, function: str) -> Array:
    """The input counts in steps of 1/12288, and the result in steps of 1/32768."""
    width = 8 if function == "tanh" else 9  # tanh(x) is 2 * sigmoid(2 * x) - 1
    index, rest = np.divmod(np.minimum(np.abs(values), 255 << width), 1 << width)
    curve = (_SIGMOID[index] << width) + rest * np.diff(_SIGMOID, append=0)[index]
    if function == "tanh":
        return np.asarray(np.sign(values) * (curve - (1 << 23) + 128 >> 8))
    upper = np.where(index == 255, 32767, curve + 512 >> 10)
    return np.where(values < 0, 32768 - upper, upper)


def _centred(stored: Array | None, source: FeatureMap | Scalar, dtype: Any = np.int64) -> Array:
    assert stored is not None
    values = stored.astype(dtype)
    if source.dtype != "int32":
        values -= source.zero_point
    return values


def _taps(op: Sliding, values: Array, fill: int) -> Iterator[tuple[tuple[int, int], Array]]:
    """Each element of the kernel, and the input that it meets at every place of the OFM."""
    window, (height, width, _) = op.window, op.ofm.shape
    if window.upscale == "nearest":
        values = values.repeat(2, axis=0).repeat(2, axis=1)
    elif window.upscale == "zeros":
        spread = np.zeros((2 * values.shape[0], 2 * values.shape[1], values.shape[2]), values.dtype)
        spread[::2, ::2] = values
        values = spread
    if window.padded:
        (top, bottom), (left, right) = window.padding
        rows, columns = window.span(op.ofm.shape)
        padded = np.full((rows, columns, values.shape[2]), fill, values.dtype)
        inner = padded[top : max(rows - bottom, 0), left : max(columns - right, 0)]
        inner[...] = values[: inner.shape[0], : inner.shape[1]]
        values = padded
    for y in range(window.size[0]):
        band = values[y * window.dilation[0] :: window.stride[0]][:height]
        for x in range(window.size[1]):
            yield (y, x), band[:, x * window.dilation[1] :: window.stride[1]][:, :width]


def _window_sum(op: Sliding, values: Array) -> Array:
    total = np.zeros((*op.ofm.shape[:2], values.shape[2]), np.int64)
    for _, seen in _taps(op, values, 0):
        total += seen
    return total


def _accumulated(op: Sliding, total: Array) -> Array:
    width = 40 if op.accumulator == "int40" else 32
    if total.min() < -1 << width - 1 or total.max() >= 1 << width - 1:
        raise InvalidInput(f"the emulator does not implement a sum that overflows {width} bits")
    return total


def _magnitude(values: Array) -> int:
    return max(-int(values.min()), int(values.max()))
