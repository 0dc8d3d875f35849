"""The order of the weights, and the table of biases and scales, on the Ethos-U85.

The larger sizes have several weight decoders, which take turns at four output channels each. In
the standard coding each has a stream of its own. The fast coding has one stream, with fixed-width
codes, in which their shares alternate.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator.operations import Sliding
from inferd.plugins.ethosu.emulator.registers import bits, signed
from inferd.plugins.ethosu.emulator.u85 import WEIGHT_DECODERS
from inferd.plugins.ethosu.emulator.weights import (
    Integers,
    Order,
    decompress,
    scale_records,
    unfolded,
)
from inferd.sdk import InvalidInput

Weights = NDArray[np.int16]

_TURN = 4
_FAST_HEADER = 32  # bytes
_RECORD_32 = np.dtype([("bias", "<i4"), ("multiplier", "<u4"), ("shift", "<u2")])
_RECORD_48 = np.dtype([("low", "<u4"), ("high", "<i2"), ("multiplier", "<u2"), ("shift", "<u2")])


def weights(streams: Sequence[bytes], order: Order) -> Weights:
    """In the shape that `order` has."""
    layout = _Layout(order)
    parts = [(_fast if order.fast else decompress)(data) for data in streams]
    found = sum(part.size for part in parts)
    if found < math.prod(order.shape) or order.lanes % (_TURN * layout.decoders):
        raise order.misfit(found)
    result = np.empty(order.shape, np.int16)
    blocks = list(layout.blocks(result))
    needed = sum(math.prod(layout.stored_shape(block)) for block in blocks)
    if order.fast:  # it is filled up to a multiple of 32 bytes
        if not 0 <= found - needed < 128:
            raise order.misfit(found)
        turns = parts[0][:needed].reshape(-1, layout.decoders, layout.fast_turn)
        shares = turns.transpose(1, 0, 2).reshape(layout.decoders, -1)
    elif any(part.size * layout.decoders != needed for part in parts):
        raise order.misfit(found)
    else:
        shares = np.stack(parts)
    at = 0
    for block in blocks:
        at += layout.fill(block, shares[:, at:])
    if np.count_nonzero(result) != np.count_nonzero(shares):
        raise order.misfit(found)  # the padding of a stream that is read rightly is all zeros
    return result


def scales(tables: Sequence[bytes], op: Sliding) -> Integers:
    """Three rows: the bias, the multiplier and the shift of each channel."""
    if op.accumulator == "int32":
        records = scale_records(tables[0], _RECORD_32, op.shape[2])
        bias = records["bias"].astype(np.int64)
    else:
        records = scale_records(tables[0], _RECORD_48, op.shape[2])
        bias = records["high"].astype(np.int64) << 32 | records["low"]
    return np.stack([bias, records["multiplier"], records["shift"] & 63])


def _fast(data: bytes) -> Weights:
    """The header says whether the codes are bytes, or indices of 2 or 4 bits into its palette."""
    if len(data) < _FAST_HEADER:
        raise InvalidInput("its weight stream is cut off")
    header = int.from_bytes(data[:_FAST_HEADER], "little")
    codes = np.frombuffer(data, np.uint8, offset=_FAST_HEADER)
    if bits(header, 0):
        return codes.view(np.int8).astype(np.int16) - np.int16(signed(header >> 104, 8))
    palette = unfolded(np.array([bits(header, 112 + 9 * at, 9) for at in range(16)], np.int16))
    width = 2 if bits(header, 1) else 4
    indices = codes[:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return np.take(palette, indices.ravel())


class _Layout:
    def __init__(self, order: Order) -> None:
        self._order, self.decoders = order, WEIGHT_DECODERS[order.macs]
        wide, sparse = order.wide_input, order.sparse
        self._stride = order.stride
        self._lanes = 16 if sparse else 8  # input channels that lie together
        self._gap = 0  # empty kernel elements after each round
        if order.traversal == "depthwise":
            self._block = self._slice = self._lanes = 1
            self._round = 10
            self._gap = 0 if not wide and order.macs <= 256 else 2 if order.macs <= 512 else 6
        elif order.traversal == "part-kernel":
            self._block, self._slice = 16, 8 if wide and not sparse else 16
            self._round = 10 if wide or sparse else 5
        else:
            narrow = order.macs <= 256 and order.lanes == 16 and not sparse
            self._block = self._slice = 32 if narrow else 128 if sparse and not wide else 64
            self._round, self._stride = 1, (1, 1)
        self.fast_turn = order.lanes * self._slice * self._round // self.decoders

    def blocks(self, whole: Weights) -> Iterator[Weights]:
        """Every second block of output channels goes through the input channels backwards."""
        (height, width, inputs, outputs), depth = whole.shape, self._order.block_depth
        rows, columns = self._order.subkernel
        starts = range(0, inputs, self._block)
        for o in range(0, outputs, depth):
            for i, x, y in product(starts, range(0, width, columns), range(0, height, rows)):
                yield whole[y : y + rows, x : x + columns, i : i + self._block, o : o + depth]
            starts = starts[::-1]

    def stored_shape(self, block: Weights) -> tuple[int, ...]:
        height, width, inputs, outputs = block.shape
        lanes = self._order.lanes
        return (
            self.decoders,
            -(-inputs // self._slice),
            -(-outputs // lanes),
            -(-height * width // self._round) * (self._round + self._gap),
            self._slice // self._lanes,
            lanes // (_TURN * self.decoders),
            _TURN,
            self._lanes,
        )

    def fill(self, block: Weights, shares: Weights) -> int:
        """Fill a block from the start of each decoder's share, and return how much that took."""
        (height, width, inputs, outputs), shape = block.shape, self.stored_shape(block)
        size = math.prod(shape[1:])
        stored = shares[:, :size].reshape(shape).transpose(3, 1, 4, 7, 2, 5, 0, 6)
        padded = stored.reshape(shape[3], shape[1] * self._slice, -1)
        block[:] = padded[self._places(height, width), :inputs, :outputs]
        return size

    def _places(self, height: int, width: int) -> Integers:
        """Where each kernel element comes. Each phase of the stride is walked like a snake."""
        places, count = np.empty((height, width), np.int64), 0
        for y, x in product(*map(range, self._stride)):
            phase = places[y :: self._stride[0], x :: self._stride[1]]
            phase[:] = np.arange(count, count + phase.size).reshape(phase.shape)
            phase[1::2] = phase[1::2, ::-1]
            count += phase.size
        return places + places // self._round * self._gap
