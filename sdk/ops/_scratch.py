"""How a high-level operator runs: in passes, each as long as its scratch memory allows.

One `Scratch` describes an operator's needs. It answers the size queries and also cuts the buffer
up, so the two cannot disagree. No pass changes another's arithmetic: an operator that works along
the last axis always has whole rows.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from inferd.ipc.arguments import expect
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InvalidInput
from inferd.sdk.ops._operands import Array, address, check_overlap, whole
from inferd.sdk.ops._tiling import REPEAT

TmpBuffer = Array | DataInfo | bytearray | memoryview

_LONGEST_PASS = 2**15  # elements; a longer one only falls out of the cache


class TmpSize(NamedTuple):
    """Less than `min_value` bytes is refused, and more than `max_value` is not used."""

    max_value: int
    min_value: int


class TmpFactor(NamedTuple):
    """A pass over n elements takes `n * type_size * max_live_node_count + extra_buf` bytes."""

    max_live_node_count: int
    extra_buf: int


class Pass(NamedTuple):
    rows: slice
    columns: slice
    work: list[Array]  # each has the shape of the pass
    column: Array  # one value for each row, if the operator asked for it


@dataclass(frozen=True)
class Scratch:
    arrays: int  # how many intermediate values of an element are live at once
    reuses: bool = True  # the source may serve as the first, if it is as wide
    by_rows: bool = False
    column: bool = False
    halves_only: bool = False  # wider sources need no scratch
    dtype: str | None = None  # of intermediate values; by default float32, or float64 for its like

    def max_min_tmp_size(
        self, src_shape: Sequence[int], type_size: int, is_reuse_source: bool = False
    ) -> TmpSize:
        """Return the most and the least scratch for this shape and bytes per element."""
        expect("src_shape", src_shape, Iterable, "a list of sizes")
        shape = [whole("a size in src_shape", size) for size in src_shape] or [1]
        each, extra = self._bytes(type_size, is_reuse_source)
        if self.by_rows:
            row = each * shape[-1] + extra
            return TmpSize(row * max(math.prod(shape[:-1]), 1), row)
        least = REPEAT // type_size
        return TmpSize(each * max(math.prod(shape), least), each * least)

    def tmp_buffer_factor_size(self, type_size: int, is_reuse_source: bool = False) -> TmpFactor:
        """Return what it takes to work out how many elements fit in a pass."""
        each, extra = self._bytes(type_size, is_reuse_source)
        return TmpFactor(max(each // type_size, 1), extra)

    def passes(
        self,
        src: Array,
        tmp_buffer: TmpBuffer | None,
        is_reuse_source: bool,
        written: dict[str, Array],
    ) -> Iterator[Pass]:
        """`src` has two dimensions. A row is only cut if it is too long for a pass."""
        height, width = src.shape
        work = self._work(src.itemsize)
        each, extra = self._bytes(src.itemsize, is_reuse_source)
        reused = self._reused(src.itemsize, is_reuse_source)
        if reused and not src.flags.writeable:
            raise InvalidInput("src is read-only, so is_reuse_source cannot be set")
        most, least = self.max_min_tmp_size(src.shape, src.itemsize, is_reuse_source)
        if tmp_buffer is None:
            tmp_buffer = np.empty(min(most, max(least, _LONGEST_PASS * (each + extra))), np.uint8)
        tmp = _checked(tmp_buffer, least, {"src": src, **written})
        if not src.size:
            return
        columns = width
        if not self.by_rows:
            columns = min(width, _LONGEST_PASS, len(tmp) // each if each else width)
        cost = each * columns + extra
        rows = min(height, max(_LONGEST_PASS // columns, 1), len(tmp) // cost if cost else height)
        rows = rows if columns == width else 1
        memory = tmp[: rows * cost].view(work)
        arrays = memory[: rows * columns * (each // work.itemsize)].reshape(-1, rows, columns)
        column = memory[arrays.size :, None]
        for top in range(0, height, rows):
            for left in range(0, width, columns):
                part = src[top : top + rows, left : left + columns]
                down, across = part.shape
                own = [part.view(work)] if reused else []
                own += list(arrays[:, :down, :across])
                yield Pass(slice(top, top + down), slice(left, left + across), own, column[:down])

    def _work(self, type_size: int) -> np.dtype[Any]:
        return np.dtype(self.dtype or f"f{max(type_size, 4)}")

    def _reused(self, type_size: int, is_reuse_source: bool) -> bool:
        as_wide = type_size == self._work(type_size).itemsize
        return bool(is_reuse_source) and self.reuses and as_wide

    def _bytes(self, type_size: int, is_reuse_source: bool) -> tuple[int, int]:
        """Return the bytes for each element, and for each row."""
        if type_size not in (1, 2, 4, 8):
            raise InvalidInput(f"type_size is 1, 2, 4 or 8 bytes, not {type_size!r}")
        if self.halves_only and type_size >= 4:
            return 0, 0
        size = self._work(type_size).itemsize
        return (self.arrays - self._reused(type_size, is_reuse_source)) * size, self.column * size


def _checked(buffer: TmpBuffer, least: int, operands: dict[str, Array]) -> Array:
    try:
        tmp = np.frombuffer(buffer.data if isinstance(buffer, DataInfo) else buffer, np.uint8)
    except (TypeError, ValueError, BufferError) as error:
        raise InvalidInput(f"tmp_buffer must be contiguous memory: {error}") from None
    if len(tmp) < least:
        raise InvalidInput(f"tmp_buffer has {len(tmp)} bytes, and this call needs {least}")
    if len(tmp) and (not tmp.flags.writeable or address(tmp) % 8):
        raise InvalidInput("tmp_buffer must be writable, and start on a multiple of 8 bytes")
    for name, operand in operands.items():
        check_overlap("tmp_buffer", tmp, name, operand, in_place=False)
    return tmp
