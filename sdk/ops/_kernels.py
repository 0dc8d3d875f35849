"""How a basic operator runs: check the operands, address them, and hand the views to numpy."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import numpy as np

from inferd.ipc.errors import InvalidInput
from inferd.sdk.ops._operands import NUMBERS, Array, check_overlap, first, flat, scalar_of
from inferd.sdk.ops._tiling import Tiles, Tiling

RoundMode = Literal["rint", "floor", "ceil", "trunc"]

_ROUNDINGS = {"rint": np.rint, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc}
_ACCUMULATING = (np.add, np.subtract, np.multiply, np.minimum, np.maximum)
_PIECE = 2**16  # elements, for the kernels that take more than one step


def apply(
    kernel: Callable[..., object],
    dst: Array,
    sources: dict[str, Array],
    count: int | None,
    tiling: Tiling,
    kinds: str = NUMBERS,
    mixed: bool = False,
) -> None:
    """Call `kernel(*sources, out=dst)`. Unless `mixed`, the operands are of one type."""
    operands = {"dst": flat("dst", dst, kinds, written=True)}
    for name, source in sources.items():
        operands[name] = flat(name, source, kinds)
        if not mixed and source.dtype != dst.dtype:
            raise InvalidInput(f"dst is {dst.dtype} and {name} is {source.dtype}; see cast")
    with np.errstate(all="ignore"):
        if tiling:
            tiles = Tiles(operands, count, **tiling)
            tiles.check_writes("src1" if kernel in _ACCUMULATING else None)
            for _, (out, *views) in tiles.views():
                kernel(*views, out=out)
        else:
            out, *views = first(operands, count)
            for (name, source), view in zip(sources.items(), views, strict=True):
                if source is not dst:
                    check_overlap("dst", out, name, view)
            kernel(*views, out=out)


def apply_scalar(
    ufunc: np.ufunc,
    dst: Array,
    src: Array,
    scalar: float,
    count: int | None,
    tiling: Tiling,
    kinds: str = NUMBERS,
) -> None:
    value = scalar_of(flat("src", src, kinds).dtype, scalar)
    apply(lambda view, out: ufunc(view, value, out=out), dst, {"src": src}, count, tiling, kinds)


def reduce(
    ufunc: np.ufunc, dst: Array, src: Array, count: int | None, tiling: Tiling, total: bool
) -> None:
    """Write one result if `total`, and otherwise one for each repeat."""
    out, values = flat("dst", dst, written=True), flat("src", src)
    if not np.can_cast(values.dtype, out.dtype):
        raise InvalidInput(f"dst is {out.dtype}, which cannot hold the {values.dtype} of src")
    wide = np.dtype(np.float32) if out.dtype == np.float16 else out.dtype
    with np.errstate(all="ignore"):
        if tiling or not total:
            count = len(values) if count is None and not tiling else count
            tiles = Tiles({"src": values}, count, **tiling)
            results, done = np.empty(tiles.repeats, wide), 0
            for rows, (view,) in tiles.views():
                part = ufunc.reduce(view, axis=1, dtype=wide)
                results[rows] = ufunc(results[rows], part) if rows.stop == done else part
                done = rows.stop
        else:
            (results,) = first({"src": values}, count)
        if total and len(results):
            results = ufunc.reduce(results, dtype=wide, keepdims=True)
        if len(results) > len(out):
            raise InvalidInput(f"dst has {len(out)} elements, for {len(results)} results")
        out[: len(results)] = results


def converter(round_mode: RoundMode) -> Callable[..., None]:
    if str(round_mode) not in _ROUNDINGS:
        raise InvalidInput(f"round_mode is one of {', '.join(_ROUNDINGS)}, not {round_mode!r}")

    def convert(src: Array, out: Array) -> None:
        if out.dtype.kind == "f" or np.can_cast(src.dtype, out.dtype):
            np.copyto(out, src, "unsafe")
        elif src.dtype.kind == "f":
            _round(src, out, _ROUNDINGS[round_mode])
        else:
            ours, theirs, number = np.iinfo(src.dtype), np.iinfo(out.dtype), src.dtype.type
            low, high = max(ours.min, theirs.min), min(ours.max, theirs.max)
            np.clip(src, number(low), number(high), out=out, casting="unsafe")

    return convert


def multiply_add(value: Any, src: Array, out: Array) -> None:
    for source, target in _pieces(src, out):
        target += np.multiply(source, value, dtype=out.dtype)


def _round(src: Array, out: Array, rounding: np.ufunc) -> None:
    limits = np.iinfo(out.dtype)
    exact = np.promote_types(src.dtype, np.float32 if out.itemsize <= 2 else np.float64)
    for source, target in _pieces(src, out):
        values = rounding(source, dtype=exact)
        values.clip(float(limits.min), float(limits.max), out=values)
        try:  # converting a NaN signals, which saves a pass to look for one
            with np.errstate(invalid="raise"):
                target[...] = values
        except FloatingPointError:
            values[np.isnan(values)] = 0
            target[...] = values
        if out.itemsize == 8:  # as a float, its limit is one too many
            target[values == float(limits.max)] = limits.max


def _pieces(src: Array, out: Array) -> Iterator[tuple[Array, Array]]:
    """Cut both up, so that intermediate values take a fixed amount of memory."""
    step = _PIECE // math.prod(src.shape[1:])
    for start in range(0, len(src), step):
        yield src[start : start + step], out[start : start + step]
