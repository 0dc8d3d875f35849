"""What a worker sends of a dumped request, and how both ends walk through a tensor.

A `Notice` comes just before the request's reply. The body follows in pieces of shared memory, at
the pace at which the client frees them: the list of layers, then the bytes of each tensor. Both
travel as replies with the id 0, and bodies come in the order of their notices.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

SLICE = 2**18  # bytes of a tensor that are worked on at a time


class Statistics(Struct, frozen=True):
    """The first three are of the finite values, and None if there are none."""

    max: float | int | None = None
    min: float | int | None = None
    mean: float | None = None
    nan: int = 0
    negative_inf: int = 0
    positive_inf: int = 0


class TensorRecord(Struct, frozen=True):
    name: str
    dtype: str  # little-endian, as `numpy.dtype.str` spells it
    shape: tuple[int, ...]
    scale: float | None = None
    zero_point: int = 0
    statistics: Statistics | None = None  # in place of the bytes
    checksum: int | None = None  # the CRC-32 that it had when it was published, if not copied

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize


class LayerRecord(Struct, frozen=True):
    name: str
    operator: str
    kernels: str
    part_of: str
    reads: list[str]  # the names of its inputs, whether or not they are dumped
    inputs: list[TensorRecord]
    outputs: list[TensorRecord]
    index: int  # among the layers of its request
    time: int  # microseconds since the epoch

    @property
    def tensors(self) -> list[TensorRecord]:
        """They are in the order of their bytes."""
        return [*self.inputs, *self.outputs]


class Notice(Struct, frozen=True, array_like=True):
    order: int  # the id of the `Dump` that asked for it
    step: int
    listing: int  # bytes of the list of layers
    size: int  # of the whole body
    problem: str  # why layers are missing


def slices(array: NDArray[Any], count: int | None = None) -> Iterator[NDArray[Any]]:
    """Give `count` elements at a time, in C order and little-endian. The whole is not copied."""
    flat = array.reshape(-1) if array.flags.c_contiguous else array.flat
    count = count or max(SLICE // max(array.itemsize, 1), 1)
    for start in range(0, array.size, count):
        yield flat[start : start + count].astype(array.dtype.newbyteorder("<"), copy=False)


def statistics(array: NDArray[Any]) -> Statistics:
    if array.dtype.kind not in "biuf":
        return Statistics()
    highs, lows, mean, finite, nan, below, above = [], [], 0.0, 0, 0, 0, 0
    for part in slices(array):
        if part.dtype.kind == "b":
            part = part.astype(np.uint8)
        elif part.dtype.kind == "f" and not (usable := np.isfinite(part)).all():
            nan += int(np.isnan(part).sum())
            below += int(np.isneginf(part).sum())
            above += int(np.isposinf(part).sum())
            part = part[usable]
        if part.size:
            highs.append(part.max().item())
            lows.append(part.min().item())
            mean += float(np.divide(part, array.size, dtype=np.float64).sum())  # cannot overflow
            finite += part.size
    if not finite:
        return Statistics(None, None, None, nan, below, above)
    return Statistics(max(highs), min(lows), mean * (array.size / finite), nan, below, above)
