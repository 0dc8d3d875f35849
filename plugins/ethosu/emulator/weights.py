"""Decompresses the weights of a convolution, in the coding that every Ethos-U reads.

Weights are stored in the order in which the NPU consumes them, padded with zeros to whole blocks,
and then entropy coded in slices. A slice has a header, a list of weight indices and, optionally, a
list with the number of zeros after each weight. Both lists are Golomb-Rice codes: a quotient in
unary, and a remainder of fixed width. The NPU reads several symbols in a cycle, so the bits come
in chunks, each with some quotients of both lists and the remainders that belong to the quotients
of the chunk before. `_separate` undoes this interleaving, and numpy does the rest.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator.operations import Convolution, Pair
from inferd.sdk import InvalidInput

Integers = NDArray[np.int64]

_NO_ZERO_RUNS, _END = 6, 7  # in place of the remainder width of the zero runs
_UNCOMPRESSED = 7  # in place of the remainder width of the indices


@dataclass(frozen=True)
class Order:
    """All that the order of a convolution's weights depends on."""

    shape: tuple[int, int, int, int]  # height, width, input channels, output channels
    traversal: str
    subkernel: Pair
    stride: Pair
    block_depth: int  # output channels in a block
    lanes: int  # output channels that the NPU computes at once
    wide_input: bool  # the IFM has 16 bits
    fast: bool
    sparse: bool
    macs: int

    @classmethod
    def of(cls, op: Convolution, macs: int) -> "Order":
        inputs, (dy, dx) = 1 if op.traversal == "depthwise" else op.ifm.shape[2], op.window.dilation
        return cls(
            (*op.window.size, inputs, op.shape[2]),
            op.traversal,
            (op.subkernel // dy, op.subkernel // dx),
            op.window.stride,
            op.block[2],
            op.lanes,
            np.dtype(op.ifm.dtype).itemsize == 2,
            op.fast,
            op.sparse,
            macs,
        )

    def misfit(self, values: int) -> InvalidInput:
        height, width, inputs, outputs = self.shape
        return InvalidInput(
            f"its weight stream holds {values} values, which do not fit a {self.traversal} kernel "
            f"of {height}x{width}x{inputs} for {outputs} channels in blocks of {self.block_depth}"
        )


def unfolded(codes: NDArray[np.int16]) -> NDArray[np.int16]:
    """The lowest bit of a weight's code is its sign."""
    return np.where(codes & 1, -(codes >> 1), codes >> 1)


def scale_records(data: bytes, record: np.dtype[np.void], channels: int) -> NDArray[np.void]:
    if len(data) < channels * record.itemsize:
        raise InvalidInput(f"its {len(data)} bytes of scales are too few for {channels} channels")
    return np.frombuffer(data, record, channels)


class _Bits:
    """Reads bits, each as a byte of its own, starting with the lowest of each byte."""

    def __init__(self, data: bytes) -> None:
        self._bits = np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little").tobytes()
        self._at, self._end = 0, len(self._bits)

    @property
    def left(self) -> int:
        return self._end - self._at

    def take(self, count: int) -> bytes:
        start = self._at
        self._at = start + count
        if self._at > self._end:
            raise InvalidInput("its weight stream is cut off")
        return self._bits[start : self._at]

    def number(self, width: int) -> int:
        return sum(bit << place for place, bit in enumerate(self.take(width)))


@dataclass(frozen=True)
class _Slice:
    indices: int  # how many there are
    index_width: int  # of a remainder
    compressed: bool  # if not, an index is all remainder
    truncated: bool  # no quotient of an index is above 2
    runs: int  # how many there are
    run_width: int


def decompress(data: bytes) -> NDArray[np.int16]:
    """The weights in the order of the stream, padding included."""
    bits, parts = _Bits(data), [np.zeros(0, np.int16)]
    values, plain_width = None, 0
    while bits.left:
        run_width = bits.number(3)
        if run_width == _END:
            bits.take(bits.left % 8)
            continue
        count, index_width, truncated, renewed = (bits.number(width) for width in (15, 3, 1, 1))
        if renewed:
            values, plain_width = _palette(bits)
        if values is None or run_width in (4, 5) or index_width == 6:
            raise InvalidInput("its weight stream has a damaged slice header")
        compressed, count = index_width != _UNCOMPRESSED, count + 1
        # A slice that brings a new palette also has a run before its first weight.
        runs = 0 if run_width == _NO_ZERO_RUNS else count + renewed
        width = index_width if compressed else plain_width
        indices, zeros = _separate(
            bits, _Slice(count, width, compressed, bool(truncated), runs, run_width)
        )
        if indices.max() >= values.size:
            raise InvalidInput("its weight stream has an index of more than 9 bits")
        part = values[indices]
        if runs:
            places = np.arange(count) + np.cumsum(zeros if renewed else np.r_[0, zeros])[:count]
            part = np.zeros(count + zeros.sum(), np.int16)
            part[places] = values[indices]
        parts.append(part)
    return np.concatenate(parts)


def _palette(bits: _Bits) -> tuple[NDArray[np.int16], int]:
    """The weight for each index, and the width of an index that is not compressed."""
    offset, size, width = bits.number(5), bits.number(5), bits.number(3) + 2
    size += size > 0
    listed = [bits.number(width) for _ in range(size)]
    codes = np.array([*listed, *range(offset, offset + 512 - size)], np.int16)
    return unfolded(codes), (size - 1).bit_length() if size else width


def _separate(bits: _Bits, layout: _Slice) -> tuple[Integers, Integers]:
    """The indices and the zero runs of one slice.

    A chunk has up to 12 steps of the indices' quotients. A step has a first bit and, if that is
    set, a second; it adds their sum to the quotient, and ends it unless both are set.
    """
    firsts, seconds, index_rest, run_unary, run_rest = (bytearray() for _ in range(5))
    steps = 8 if layout.index_width > 5 else 12
    run_steps = 12 if layout.run_width < 3 else 8
    indices = runs = 0  # quotients so far
    while True:
        # Neither list may get far ahead of the other.
        lead = indices - runs if layout.runs else 0
        more_indices, more_runs = (
            indices < layout.indices and lead < 8,
            runs < layout.runs and lead >= 0,
        )
        index_debt = min(indices, layout.indices) * layout.index_width - len(index_rest)
        run_debt = min(runs, layout.runs) * layout.run_width - len(run_rest)
        if more_indices:
            first = bits.take(steps) if layout.compressed else bytes(steps)
        if more_runs:
            run_unary += (unary := bits.take(run_steps))
            runs += unary.count(0)
        if more_indices:
            firsts += first
            seconds += (second := bits.take(first.count(1)))
            indices += steps if layout.truncated else steps - second.count(1)
        index_rest += bits.take(index_debt)
        run_rest += bits.take(run_debt)
        if not (more_indices or more_runs):
            break
    if indices < layout.indices or runs < layout.runs:
        raise InvalidInput("its weight stream has a damaged slice")
    sums = _array(firsts)
    sums[sums == 1] += _array(seconds)
    unary_bits = _array(run_unary)
    return (
        _rice(sums, (sums < 2) | layout.truncated, index_rest, layout.index_width, layout.indices),
        _rice(unary_bits, unary_bits == 0, run_rest, layout.run_width, layout.runs),
    )


def _rice(
    steps: Integers, ends: NDArray[np.bool_], rest: bytearray, width: int, n: int
) -> Integers:
    """The first `n` values. A quotient is the sum of the steps up to the next end."""
    quotients = np.diff(np.cumsum(steps)[ends][:n], prepend=0)
    values: Integers = (quotients << width) + _array(rest).reshape(n, width) @ 2 ** np.arange(width)
    return values


def _array(bits: bytearray) -> Integers:
    return np.frombuffer(bits, np.uint8).astype(np.int64)
