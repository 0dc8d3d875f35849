"""The basic tier: one vector instruction to a call, complete when the call returns.

Operands are contiguous arrays, taken as flat. A call is continuous, over the first `count`
elements or all of them, or tiled, by the keywords of `Tiling`. Integers wrap around, and floats
follow IEEE 754 without warnings.
"""

from functools import partial
from typing import Unpack

import numpy as np

from inferd.ipc.errors import InvalidInput
from inferd.sdk.ops._kernels import RoundMode, apply, apply_scalar, converter, multiply_add, reduce
from inferd.sdk.ops._operands import FLOATS, Array, flat, scalar_of
from inferd.sdk.ops._tiling import Tiling

__all__ = [
    "abs",
    "add",
    "adds",
    "axpy",
    "cast",
    "copy",
    "div",
    "divs",
    "exp",
    "max",
    "maxs",
    "min",
    "mins",
    "mul",
    "muls",
    "reduce_max",
    "reduce_min",
    "reduce_sum",
    "relu",
    "sub",
    "subs",
    "whole_reduce_max",
    "whole_reduce_min",
    "whole_reduce_sum",
]

Count = int | None


def add(
    dst: Array, src0: Array, src1: Array, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src0 + src1."""
    apply(np.add, dst, {"src0": src0, "src1": src1}, count, tiling)


def sub(
    dst: Array, src0: Array, src1: Array, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src0 - src1."""
    apply(np.subtract, dst, {"src0": src0, "src1": src1}, count, tiling)


def mul(
    dst: Array, src0: Array, src1: Array, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src0 * src1."""
    apply(np.multiply, dst, {"src0": src0, "src1": src1}, count, tiling)


def div(
    dst: Array, src0: Array, src1: Array, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src0 / src1, for floats."""
    apply(np.divide, dst, {"src0": src0, "src1": src1}, count, tiling, FLOATS)


def min(
    dst: Array, src0: Array, src1: Array, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = the smaller of src0 and src1."""
    apply(np.minimum, dst, {"src0": src0, "src1": src1}, count, tiling)


def max(
    dst: Array, src0: Array, src1: Array, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = the larger of src0 and src1."""
    apply(np.maximum, dst, {"src0": src0, "src1": src1}, count, tiling)


def adds(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src + scalar."""
    apply_scalar(np.add, dst, src, scalar, count, tiling)


def subs(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src - scalar."""
    apply_scalar(np.subtract, dst, src, scalar, count, tiling)


def muls(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src * scalar."""
    apply_scalar(np.multiply, dst, src, scalar, count, tiling)


def divs(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = src / scalar, for floats."""
    apply_scalar(np.divide, dst, src, scalar, count, tiling, FLOATS)


def mins(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = the smaller of src and scalar."""
    apply_scalar(np.minimum, dst, src, scalar, count, tiling)


def maxs(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst = the larger of src and scalar."""
    apply_scalar(np.maximum, dst, src, scalar, count, tiling)


def axpy(
    dst: Array, src: Array, scalar: float, count: Count = None, **tiling: Unpack[Tiling]
) -> None:
    """dst += src * scalar, for floats. dst may be wider than src."""
    value = scalar_of(flat("src", src, FLOATS).dtype, scalar)
    if flat("dst", dst, FLOATS).itemsize < src.itemsize:
        raise InvalidInput(f"dst is {dst.dtype}, which is narrower than the {src.dtype} of src")
    apply(partial(multiply_add, value), dst, {"src": src}, count, tiling, mixed=True)


def abs(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """dst = |src|."""
    apply(np.absolute, dst, {"src": src}, count, tiling)


def exp(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """dst = e to the power of src, for floats."""
    apply(np.exp, dst, {"src": src}, count, tiling, FLOATS)


def relu(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """dst = the larger of src and 0."""
    apply_scalar(np.maximum, dst, src, 0, count, tiling)


def copy(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """dst = src."""
    apply(lambda view, out: np.copyto(out, view), dst, {"src": src}, count, tiling)


def cast(
    dst: Array,
    src: Array,
    count: Count = None,
    *,
    round_mode: RoundMode = "rint",
    **tiling: Unpack[Tiling],
) -> None:
    """dst = src in another type. An integer dst saturates, and takes NaN as 0.

    `round_mode` is "rint", "floor", "ceil" or "trunc".
    """
    apply(converter(round_mode), dst, {"src": src}, count, tiling, mixed=True)


def reduce_sum(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """`dst[0]` = the sum of src. dst may be wider."""
    reduce(np.add, dst, src, count, tiling, total=True)


def reduce_min(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """`dst[0]` = the smallest element of src. dst may be wider."""
    reduce(np.minimum, dst, src, count, tiling, total=True)


def reduce_max(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """`dst[0]` = the largest element of src. dst may be wider."""
    reduce(np.maximum, dst, src, count, tiling, total=True)


def whole_reduce_sum(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """`dst[r]` = the sum of repeat r of src."""
    reduce(np.add, dst, src, count, tiling, total=False)


def whole_reduce_min(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """`dst[r]` = the smallest element of repeat r of src."""
    reduce(np.minimum, dst, src, count, tiling, total=False)


def whole_reduce_max(dst: Array, src: Array, count: Count = None, **tiling: Unpack[Tiling]) -> None:
    """`dst[r]` = the largest element of repeat r of src."""
    reduce(np.maximum, dst, src, count, tiling, total=False)
