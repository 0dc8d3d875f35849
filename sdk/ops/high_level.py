"""The high-level tier: algorithms made of basic operators, which work in scratch memory.

Without a `tmp_buffer`, a call allocates one. With `is_reuse_source`, it may overwrite its source
and then needs less. Arithmetic is in float32, or float64 for a source of 8 bytes, and the result
is rounded to the destination's type once.
"""

import math
from collections.abc import Sequence

import numpy as np

from inferd.ipc.errors import InvalidInput
from inferd.sdk.ops import basic
from inferd.sdk.ops._operands import (
    FLOATS,
    INTEGERS,
    NUMBERS,
    Array,
    check_overlap,
    first,
    flat,
    scalar_of,
    whole,
)
from inferd.sdk.ops._scratch import Scratch, TmpBuffer

_AXPY = Scratch(2, reuses=False, halves_only=True)
_EXP = Scratch(3)
_SOFTMAX = Scratch(1, by_rows=True, column=True)
_SCALING = Scratch(1)
_TOPK = Scratch(2, reuses=False, by_rows=True, dtype="int64")

get_axpy_max_min_tmp_size = _AXPY.max_min_tmp_size
get_axpy_tmp_buffer_factor_size = _AXPY.tmp_buffer_factor_size
get_exp_max_min_tmp_size = _EXP.max_min_tmp_size
get_exp_tmp_buffer_factor_size = _EXP.tmp_buffer_factor_size
get_softmax_max_min_tmp_size = _SOFTMAX.max_min_tmp_size
get_softmax_tmp_buffer_factor_size = _SOFTMAX.tmp_buffer_factor_size
get_normalize_max_min_tmp_size = _SCALING.max_min_tmp_size
get_normalize_tmp_buffer_factor_size = _SCALING.tmp_buffer_factor_size
get_quantize_max_min_tmp_size = _SCALING.max_min_tmp_size
get_quantize_tmp_buffer_factor_size = _SCALING.tmp_buffer_factor_size
get_dequantize_max_min_tmp_size = _SCALING.max_min_tmp_size
get_dequantize_tmp_buffer_factor_size = _SCALING.tmp_buffer_factor_size
get_topk_max_min_tmp_size = _TOPK.max_min_tmp_size
get_topk_tmp_buffer_factor_size = _TOPK.tmp_buffer_factor_size


def axpy(
    dst: Array,
    src: Array,
    scalar: float,
    tmp_buffer: TmpBuffer | None = None,
    count: int | None = None,
    *,
    is_reuse_source: bool = False,
) -> None:
    """dst += src * scalar. The scalar has the type of src.

    dst may be float32 for a float16 src, and may not overlap it.
    """
    out, values = _pair(dst, FLOATS, src, FLOATS, count)
    check_overlap("dst", out, "src", values, in_place=False)
    value = scalar_of(values.dtype, scalar)
    if out.dtype not in (values.dtype, np.promote_types(values.dtype, np.float32)):
        raise InvalidInput(f"dst is {out.dtype}, which does not go with the {src.dtype} of src")
    for rows, columns, work, _ in _AXPY.passes(values, tmp_buffer, is_reuse_source, {"dst": out}):
        target, source = out[rows, columns], values[rows, columns]
        if not work:
            basic.axpy(target, source, value)
            continue
        product, total = work
        basic.cast(product, source)
        basic.muls(product, product, value)
        basic.cast(total, target)
        basic.add(total, total, product)
        basic.cast(target, total)


def exp(
    dst: Array,
    src: Array,
    tmp_buffer: TmpBuffer | None = None,
    count: int | None = None,
    *,
    taylor_expand_level: int = 0,
    is_reuse_source: bool = False,
) -> None:
    """dst = e to the power of src.

    With a `taylor_expand_level`, the power's fraction goes through that many terms of the series.
    """
    out, values = _pair(dst, FLOATS, src, FLOATS, count)
    level = whole("taylor_expand_level", taylor_expand_level, 255)
    for rows, columns, work, _ in _EXP.passes(values, tmp_buffer, is_reuse_source, {"dst": out}):
        power, integer, series = work
        basic.cast(power, values[rows, columns])
        if level:
            np.clip(power, -1000, 1000, out=power)  # an infinity has no fraction
            np.floor(power, out=integer)
            basic.sub(power, power, integer)
            series.fill(1)
            for term in range(level, 0, -1):
                basic.mul(series, series, power)
                basic.divs(series, series, term)
                basic.adds(series, series, 1)
            basic.exp(power, integer)
            basic.mul(power, power, series)
        else:
            basic.exp(power, power)
        basic.cast(out[rows, columns], power)


def softmax(
    dst: Array, src: Array, tmp_buffer: TmpBuffer | None = None, *, is_reuse_source: bool = False
) -> None:
    """dst = the softmax of src along its last axis."""
    out, values = _pair(dst, FLOATS, src, FLOATS, None)
    if dst.shape != src.shape:
        raise InvalidInput(f"dst has the shape {dst.shape}, and src {src.shape}")
    out, values = _rows(dst), _rows(src)
    for rows, _, (work,), column in _SOFTMAX.passes(
        values, tmp_buffer, is_reuse_source, {"dst": out}
    ):
        basic.cast(work, values[rows])
        with np.errstate(all="ignore"):
            work -= np.maximum.reduce(work, axis=1, keepdims=True, out=column)
            basic.exp(work, work)
            work /= np.add.reduce(work, axis=1, keepdims=True, out=column)
        basic.cast(out[rows], work)


def normalize(
    dst: Array,
    src: Array,
    mean: float | Sequence[float] | Array,
    std: float | Sequence[float] | Array,
    tmp_buffer: TmpBuffer | None = None,
    count: int | None = None,
    *,
    is_reuse_source: bool = False,
) -> None:
    """dst = (src - mean) / std. Each is one number, or one for each index of the last axis.

    src may hold integers.
    """
    out, values = _pair(dst, FLOATS, src, NUMBERS, count)
    try:
        both = np.broadcast_arrays(
            *(np.asarray(each, f"f{max(src.itemsize, 4)}") for each in (mean, std))
        )
    except (TypeError, ValueError):
        raise InvalidInput("mean and std are numbers, or equally long lists of them") from None
    if math.prod(both[0].shape[:-1]) != 1:
        raise InvalidInput(f"mean and std go along the last axis, so cannot be {both[0].shape}")
    shift, divisor = (each.ravel() for each in both)
    if not (np.isfinite(shift).all() and np.isfinite(divisor).all() and divisor.all()):
        raise InvalidInput("mean and std must be finite, and std cannot be 0")
    if (channels := len(shift)) != 1:
        if not channels or src.shape[-1:] != (channels,) or values.size % channels:
            raise InvalidInput(
                f"{channels} values of mean and std do not fit "
                f"{values.size} elements of the shape {src.shape}"
            )
        out, values = out.reshape(-1, channels), values.reshape(-1, channels)
    for rows, columns, (work,), _ in _SCALING.passes(
        values, tmp_buffer, is_reuse_source, {"dst": out}
    ):
        basic.cast(work, values[rows, columns])
        with np.errstate(all="ignore"):
            work -= shift if channels == 1 else shift[columns]
            work /= divisor if channels == 1 else divisor[columns]
        basic.cast(out[rows, columns], work)


def quantize(
    dst: Array,
    src: Array,
    scale: float,
    zero_point: int = 0,
    tmp_buffer: TmpBuffer | None = None,
    count: int | None = None,
    *,
    is_reuse_source: bool = False,
) -> None:
    """dst = round(src / scale) + zero_point, in 8 or 16 bits. Ties go to even, and it saturates."""
    out, values = _pair(dst, INTEGERS, src, FLOATS, count)
    if out.itemsize > 2:
        raise InvalidInput(f"dst must have 8 or 16 bits, not be {out.dtype}")
    _check_scaling(out, scale, zero_point)
    for rows, columns, (work,), _ in _SCALING.passes(
        values, tmp_buffer, is_reuse_source, {"dst": out}
    ):
        basic.cast(work, values[rows, columns])
        basic.divs(work, work, scale)
        np.rint(work, out=work)
        basic.adds(work, work, zero_point)
        basic.cast(out[rows, columns], work)


def dequantize(
    dst: Array,
    src: Array,
    scale: float,
    zero_point: int = 0,
    tmp_buffer: TmpBuffer | None = None,
    count: int | None = None,
    *,
    is_reuse_source: bool = False,
) -> None:
    """dst = (src - zero_point) * scale."""
    out, values = _pair(dst, FLOATS, src, INTEGERS, count)
    _check_scaling(values, scale, zero_point)
    for rows, columns, (work,), _ in _SCALING.passes(
        values, tmp_buffer, is_reuse_source, {"dst": out}
    ):
        basic.cast(work, values[rows, columns])
        basic.subs(work, work, zero_point)
        basic.muls(work, work, scale)
        basic.cast(out[rows, columns], work)


def topk(
    dst: Array,
    dst_index: Array,
    src: Array,
    tmp_buffer: TmpBuffer | None = None,
    *,
    is_reuse_source: bool = False,
) -> None:
    """Find the largest values along the last axis and their indices, as many as dst holds.

    The largest comes first, and among equals the lowest index. NaN ranks with minus infinity. src
    must fit in float32 or int32.
    """
    flat("src", src)
    flat("dst", dst, written=True)
    flat("dst_index", dst_index, INTEGERS, written=True)
    out, indices, values = _rows(dst), _rows(dst_index), _rows(src)
    k, width = out.shape[1], values.shape[1]
    comparable = np.dtype(np.float32 if src.dtype.kind == "f" else np.int32)
    if dst.dtype != src.dtype or not np.can_cast(src.dtype, comparable):
        raise InvalidInput(
            f"dst and src need one type that fits in {comparable}, not {dst.dtype} and {src.dtype}"
        )
    if dst.shape != dst_index.shape or dst.shape[:-1] != src.shape[:-1] or k > width:
        raise InvalidInput(
            f"dst {dst.shape} and dst_index {dst_index.shape} must have the shape of "
            f"src {src.shape}, but for a last axis that may be shorter"
        )
    if width - 1 > min(np.iinfo(indices.dtype).max, 2**32 - 1):
        raise InvalidInput(f"dst_index is {indices.dtype}, which cannot count to {width - 1}")
    written = {"dst": out, "dst_index": indices}
    for name, operand in written.items():
        check_overlap(name, operand, "src", values, in_place=False)
    check_overlap("dst", out, "dst_index", indices, in_place=False)
    for rows, _, (keys, spare), _ in _TOPK.passes(values, tmp_buffer, is_reuse_source, written):
        if k:
            _rank(keys, spare, values[rows], comparable)
            keys.partition(k - 1)
            keys[:, :k].sort()
            places = spare.ravel()[: len(keys) * k].reshape(-1, k)
            np.bitwise_and(keys[:, :k], 2**32 - 1, out=places)
            np.take(values[rows], places, out=out[rows], mode="clip")
            np.remainder(places, width, out=indices[rows], casting="unsafe")


def _rank(keys: Array, spare: Array, values: Array, comparable: np.dtype[np.generic]) -> None:
    """Make keys of ~value and then place. They sort in place, where argpartition allocates."""
    narrow = spare.ravel().view(comparable)[: values.size].reshape(values.shape)
    basic.cast(narrow, values)
    if comparable.kind == "f":
        np.fmax(narrow, -np.inf, out=narrow)
        basic.adds(narrow, narrow, 0)  # which makes -0 into 0
        # Floats order as their bits do, once a negative one has its magnitude inverted.
        bits = narrow.view(np.int32)
        np.right_shift(bits, 31, out=keys)
        keys &= 2**31 - 1
        keys ^= bits
    else:
        basic.cast(keys, narrow)
    np.invert(keys, out=keys)
    keys <<= 32
    places, done = spare.ravel(), 1
    places[0] = 0
    while more := min(done, len(places) - done):  # arange, with no allocation
        np.add(places[:more], done, out=places[done : done + more])
        done += more
    keys |= spare


def _pair(
    dst: Array, dst_kinds: str, src: Array, src_kinds: str, count: int | None
) -> tuple[Array, Array]:
    """Return the elements to work on, each as one row."""
    operands = {"dst": flat("dst", dst, dst_kinds, True), "src": flat("src", src, src_kinds)}
    out, values = first(operands, count)
    check_overlap("dst", out, "src", values)
    return out[None], values[None]


def _rows(array: Array) -> Array:
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1] if array.ndim else 1)


def _check_scaling(quantized: Array, scale: float, zero_point: int) -> None:
    if not scalar_of(np.dtype(np.float32), scale, "scale") > 0 or math.isinf(scale):
        raise InvalidInput(f"scale must be a finite number above 0, not {scale}")
    scalar_of(quantized.dtype, zero_point, "zero_point")
