"""The order of the weights, and the table of biases and scales, on the Ethos-U55 and Ethos-U65.

Two cores take the output channels in turns, and each has a stream of its own.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator.operations import Sliding
from inferd.plugins.ethosu.emulator.weights import Integers, Order, decompress, scale_records
from inferd.sdk import InvalidInput

_INPUT_LANES = 8
_RECORD = np.dtype(
    [("bias_low", "<u4"), ("bias_high", "i1"), ("multiplier", "<u4"), ("shift", "u1")]
)


def weights(streams: Sequence[bytes], order: Order) -> NDArray[np.int16]:
    """In the shape that `order` has."""
    cores, parts = len(streams), []
    if order.block_depth < cores:
        raise InvalidInput(
            f"a block of depth {order.block_depth} cannot be shared by {cores} cores"
        )
    for core, data in enumerate(streams):
        outputs, depth = (len(range(core, n, cores)) for n in (order.shape[3], order.block_depth))
        own = replace(order, shape=(*order.shape[:3], outputs), block_depth=depth)
        parts.append(_unpack(decompress(data), own))
    return _interleaved(parts)


def scales(tables: Sequence[bytes], op: Sliding) -> Integers:
    """Three rows: the bias, the multiplier and the shift of each channel."""
    records = _interleaved(
        [
            scale_records(data, _RECORD, len(range(core, op.shape[2], len(tables))))
            for core, data in enumerate(tables)
        ]
    )
    bias = records["bias_high"].astype(np.int64) << 32 | records["bias_low"]
    return np.stack([bias, records["multiplier"], records["shift"] & 63])


def _interleaved(parts: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Merge the cores' output channels, which are on the last axis."""
    channels = sum(part.shape[-1] for part in parts)
    whole = np.empty((*parts[0].shape[:-1], channels), parts[0].dtype)
    for core, part in enumerate(parts):
        whole[..., core :: len(parts)] = part
    return whole


def _unpack(stream: NDArray[np.int16], order: Order) -> NDArray[np.int16]:
    height, width, inputs, outputs = order.shape
    if stream.size < math.prod(order.shape):
        raise order.misfit(stream.size)
    weights, at = np.empty(order.shape, np.int16), 0
    input_block = 16 if order.traversal == "part-kernel" or order.wide_input else 32
    for o, i, y, x in product(
        range(0, outputs, order.block_depth),
        range(0, inputs, input_block),
        range(0, height, order.subkernel[0]),
        range(0, width, order.subkernel[1]),
    ):
        block = weights[
            y : y + order.subkernel[0],
            x : x + order.subkernel[1],
            i : i + input_block,
            o : o + order.block_depth,
        ]
        try:
            at += _fill(block, stream[at:], order, input_block)
        except ValueError:
            raise order.misfit(stream.size) from None
    if at != stream.size or np.count_nonzero(weights) != np.count_nonzero(stream):
        raise order.misfit(stream.size)  # the padding of a stream that is read rightly is all zeros
    return weights


def _fill(block: NDArray[np.int16], stream: NDArray[np.int16], order: Order, depth: int) -> int:
    """Fill a block from the start of the stream, and return how many values that took."""
    height, width, inputs, outputs = block.shape
    elements, groups = height * width, -(-outputs // order.lanes)
    outer, inner, lanes = 1, 1, _INPUT_LANES  # groups of input channels, and their size
    if order.traversal == "depthwise":
        elements, lanes = elements + -elements % 4, 1
    elif order.traversal == "part-kernel":
        elements += -elements % (2 if order.wide_input else 4)
        outer = -(-inputs // lanes)
    else:
        inner = depth // lanes
    size: int = outer * groups * elements * inner * order.lanes * lanes
    stored = stream[:size].reshape(outer, groups, elements, inner, order.lanes, lanes)
    padded = stored.transpose(2, 0, 3, 5, 1, 4).reshape(elements, -1, groups * order.lanes)
    block[:] = padded[: height * width, :inputs, :outputs].reshape(block.shape)
    return size
