"""The memory that an emulated job can reach. Every view is checked against its region."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.operations import SHRAM, FeatureMap, Range, Tile, region_name
from inferd.sdk import InvalidInput

Buffer = bytes | bytearray | memoryview | NDArray[np.uint8]

_BRICK = 16


class Memory:
    def __init__(self, regions: Mapping[int, Buffer], shram_size: int) -> None:
        self._regions = {number: np.frombuffer(data, np.uint8) for number, data in regions.items()}
        self._regions[SHRAM] = np.zeros(shram_size, np.uint8)

    def view(
        self,
        region: int,
        address: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        write: bool = False,
    ) -> NDArray[Any]:
        verb, name = "writes" if write else "reads", region_name(region)
        if region not in self._regions:
            raise InvalidInput(f"it {verb} {name}, which the job does not have")
        data = self._regions[region]
        reach = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        start = address + sum(min(each, 0) for each in reach)
        end = address + sum(max(each, 0) for each in reach) + np.dtype(dtype).itemsize
        if start < 0 or end > data.size:
            raise InvalidInput(f"it {verb} bytes {start} to {end} of {name}, which has {data.size}")
        if write and not data.flags.writeable:
            raise InvalidInput(f"it writes {name}, which is read-only")
        return np.ndarray(shape, dtype, data, address, strides)

    def range(self, where: Range, write: bool = False) -> NDArray[np.uint8]:
        return self.view(where.region, where.address, "uint8", (where.length,), (1,), write)


class Mapped:
    """A feature map, as views of the pieces that its tiles and bricks cut it into."""

    def __init__(self, memory: Memory, where: FeatureMap, write: bool = False) -> None:
        self._shape, self._dtype = where.shape, where.dtype
        self._pieces = [
            (
                np.s_[_slice(tile.rows), _slice(tile.columns), channels],
                memory.view(where.region, address, where.dtype, shape, strides, write),
            )
            for tile in where.tiles
            for channels, address, shape, strides in _pieces(where, tile)
        ]

    def read(self) -> NDArray[Any]:
        """A copy, indexed by row, column and channel."""
        values = np.empty(self._shape, self._dtype)
        for place, view in self._pieces:
            values[place].reshape(view.shape)[...] = view  # splitting an axis never copies
        return values

    def write(self, values: NDArray[Any]) -> None:
        for place, view in self._pieces:
            view[...] = values[place].reshape(view.shape)


def _pieces(
    where: FeatureMap, tile: Tile
) -> Iterator[tuple[slice, int, tuple[int, ...], tuple[int, ...]]]:
    """The channels, address, shape and strides of each piece of a tile."""
    size, depth = np.dtype(where.dtype).itemsize, where.shape[2]
    area, (row, column, brick) = (len(tile.rows), len(tile.columns)), where.strides
    if where.layout == "NHWC":
        yield slice(depth), tile.address, (*area, depth), (row, column, size)
        return
    bricks, rest = divmod(depth, _BRICK)
    strides = row, _BRICK * size, brick, size
    if bricks:
        yield slice(depth - rest), tile.address, (*area, bricks, _BRICK), strides
    if rest:
        yield slice(depth - rest, depth), tile.address + bricks * brick, (*area, 1, rest), strides


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)
