"""Tiled addressing, as strided views.

Memory is read in blocks of 32 bytes, and a repeat is 8 blocks of the widest operand. With E
elements to a block, lane j of repeat r is the element

    E * (r * repeat_stride + j // E * block_stride) + j % E

Lanes that are neighbours in every operand form a run, and a run over all repeats is one view.
Views hold only the lanes that the mask selects, so nothing else is read, even at the very end.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TypedDict

import numpy as np
from numpy.lib.stride_tricks import as_strided

from inferd.ipc.errors import InvalidInput
from inferd.sdk.ops._operands import Array, address, whole

BLOCK = 32
REPEAT = 8 * BLOCK
MAX_REPEAT = 255
MAX_STRIDE = 2**16 - 1


class Tiling(TypedDict, total=False):
    """The keywords of a tiled call.

    A stride is one number for all operands, or a list in the order of the arguments. In place of
    `repeat` and `mask`, a call may give `count`: the total number of elements, which may need any
    number of repeats.

    Attributes:
        repeat: How many repeats, up to 255.
        mask: The lanes that take part in every repeat, by default all. A number m selects the first
            m. A list of 64-bit words selects by bit, from the lowest bit of the first word. Other
            lanes of dst keep their values.
        block_stride: Blocks from the start of one block to the next, by default 1. 0 reads one
            block again and again, and is refused for dst.
        repeat_stride: Blocks from the start of one repeat to the next. By default there is no gap,
            which is 8 for the widest operand.
    """

    repeat: int
    mask: int | Sequence[int]
    block_stride: int | Sequence[int]
    repeat_stride: int | Sequence[int]


class Tiles:
    """The elements that a tiled call touches. All are inside their operands."""

    def __init__(
        self,
        operands: dict[str, Array],
        count: int | None,
        repeat: int | None = None,
        mask: int | Sequence[int] | None = None,
        block_stride: int | Sequence[int] = 1,
        repeat_stride: int | Sequence[int] | None = None,
    ) -> None:
        self._names, self._arrays = list(operands), list(operands.values())
        width = REPEAT // max(each.itemsize for each in self._arrays)
        if count is None and repeat is not None:
            lanes = _selected(mask, width)
            self.repeats = whole("repeat", repeat, MAX_REPEAT) if len(lanes) else 0
            self._last = len(lanes)  # how many of the lanes the last repeat has
        elif count is not None and repeat is None and mask is None:
            count = whole("count", count, 2**63)
            lanes = np.arange(min(count, width))
            self.repeats = -(-count // width)
            self._last = count - (self.repeats - 1) * width
        else:
            raise InvalidInput("a tiled call has either repeat, with any mask, or count")
        per_block = [BLOCK // each.itemsize for each in self._arrays]
        self._blocks = self._strides("block_stride", block_stride)
        dense = [width // each for each in per_block]
        repeats = self._strides("repeat_stride", dense if repeat_stride is None else repeat_stride)
        self._steps = [size * stride for size, stride in zip(per_block, repeats, strict=True)]
        self._offsets = np.array(
            [
                lanes // size * size * stride + lanes % size
                for size, stride in zip(per_block, self._blocks, strict=True)
            ]
        )
        self._in_order = False
        if self.repeats:
            self._check_range()

    def views(self) -> Iterator[tuple[slice, list[Array]]]:
        """Some repeats, and a view of each operand with a row for each of them."""
        lanes = self._offsets.shape[1]
        breaks = np.flatnonzero((np.diff(self._offsets) != 1).any(axis=0)) + 1
        runs = list(pairwise([0, *breaks.tolist(), lanes]))
        full = self.repeats - (self._last < lanes)
        starts = range(self.repeats) if self._in_order else sorted({0, full} - {self.repeats})
        for start, stop in pairwise([*starts, self.repeats]) if self.repeats else ():
            limit = lanes if start < full else self._last
            for low, high in runs:
                if low < limit:
                    shape = (stop - start, min(high, limit) - low)
                    views = [self._view(i, start, low, shape) for i in range(len(self._arrays))]
                    yield slice(start, stop), views

    def check_writes(self, accumulator: str | None = None) -> None:
        """Take the first operand as the destination, and refuse what the hardware leaves open.

        The source that is the `accumulator` may be what an earlier repeat wrote, if its repeat
        stride or the destination's is 0. Repeats that affect each other then run one by one.
        """
        if not self._blocks[0]:
            raise InvalidInput("the block_stride of dst cannot be 0")
        if not self.repeats:
            return
        dst, offsets = self._arrays[0], self._offsets
        self._in_order = bool(self._steps[0] <= np.ptp(offsets[0]))
        for index, src in enumerate(self._arrays[1:], 1):
            if not np.may_share_memory(dst, src):
                continue
            same = (address(dst), dst.itemsize) == (address(src), src.itemsize)
            same &= self._steps[0] == self._steps[index] and self._blocks[0] == self._blocks[index]
            if same and not self._in_order:
                continue
            self._in_order = True
            stands = not (self._steps[0] and self._steps[index])
            self._check_overlap(index, stands and self._names[index] == accumulator)

    def _check_overlap(self, index: int, accumulates: bool) -> None:
        name = self._names[index]
        written: set[int] = set()
        for repeat in range(self.repeats):
            writes, reads = self._bytes(0, repeat), self._bytes(index, repeat)
            if writes != reads and not set(writes).isdisjoint(reads):
                raise InvalidInput(
                    f"in repeat {repeat}, dst and {name} overlap without being the same elements"
                )
            if not accumulates and not written.isdisjoint(reads):
                raise InvalidInput(f"repeat {repeat} reads from {name} what an earlier one wrote")
            written.update(writes)

    def _bytes(self, index: int, repeat: int) -> list[int]:
        array, lanes = self._arrays[index], self._last if repeat == self.repeats - 1 else None
        elements = self._offsets[index, :lanes, None] + repeat * self._steps[index]
        starts = address(array) + elements * array.itemsize
        return list((starts + np.arange(array.itemsize)).ravel().tolist())

    def _view(self, index: int, repeat: int, lane: int, shape: tuple[int, int]) -> Array:
        array, step = self._arrays[index], self._steps[index]
        start = repeat * step + self._offsets[index, lane]
        return as_strided(array[start:], shape, (step * array.itemsize, array.itemsize))

    def _check_range(self) -> None:
        for name, array, step, offsets in zip(
            self._names, self._arrays, self._steps, self._offsets, strict=True
        ):
            reach = (self.repeats - 1) * step + int(offsets[: self._last].max())
            if self.repeats > 1:  # a short last repeat may end before the one ahead of it
                reach = max(reach, (self.repeats - 2) * step + int(offsets.max()))
            if reach >= len(array):
                raise InvalidInput(f"the call reaches element {reach} of {name}, of {len(array)}")

    def _strides(self, name: str, given: int | Sequence[int]) -> list[int]:
        strides = list(given) if isinstance(given, Sequence) else [given] * len(self._names)
        if len(strides) != len(self._names):
            raise InvalidInput(f"{name} is one number, or one for each of {self._names}")
        return [whole(name, each, MAX_STRIDE) for each in strides]


def _selected(mask: int | Sequence[int] | None, width: int) -> Array:
    if not isinstance(mask, Sequence):
        return np.arange(width if mask is None else min(whole("mask", mask), width))
    words = np.array([whole("a word of mask", each, 2**64 - 1) for each in mask], "<u8")
    return np.flatnonzero(np.unpackbits(words.view(np.uint8), bitorder="little")[:width])
