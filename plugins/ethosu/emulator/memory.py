"""The memory that an emulated job can reach. Every view is checked against its region."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator.arithmetic import Array
from inferd.plugins.ethosu.emulator.operations import (
    SHRAM,
    Chained,
    Computation,
    Convolution,
    Dma,
    FeatureMap,
    Operation,
    Range,
    Scalar,
    Tile,
    Values,
    region_name,
)
from inferd.sdk import InvalidInput

Buffer = bytes | bytearray | memoryview | NDArray[np.uint8]

_BRICK = 16


class Memory:
    def __init__(self, regions: Mapping[int, Buffer], shram_size: int) -> None:
        self._regions = {number: np.frombuffer(data, np.uint8) for number, data in regions.items()}
        self._regions[SHRAM] = np.zeros(shram_size, np.uint8)
        # What a U85 holds between operations: in each chaining buffer, and in its accumulators.
        self._planned: dict[int | None, Values] = {}
        self._held: dict[int | None, Array] = {}

    def view(
        self,
        region: int,
        address: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        write: bool = False,
    ) -> Array:
        verb, name = "writes" if write else "reads", region_name(region)
        if region not in self._regions:
            raise InvalidInput(f"it {verb} {name}, which the job does not have")
        data = self._regions[region]
        start, end = _span(address, dtype, shape, strides)
        if start < 0 or end > data.size:
            raise InvalidInput(f"it {verb} bytes {start} to {end} of {name}, which has {data.size}")
        if write and not data.flags.writeable:
            raise InvalidInput(f"it writes {name}, which is read-only")
        return np.ndarray(shape, dtype, data, address, strides)

    def range(self, where: Range, write: bool = False) -> NDArray[np.uint8]:
        return self.view(where.region, where.address, "uint8", (where.length,), (1,), write)

    def reader(self, where: Values) -> Callable[[], Array]:
        """It gives values by row, column and channel. They may be a view, and must not change."""
        if isinstance(where, Scalar):
            value = np.full(where.shape, where.value)
            return lambda: value
        if not isinstance(where, FeatureMap):
            key = where.buffer if isinstance(where, Chained) else None
            held = self._planned.get(key)
            if not held or held.shape != where.shape or _size(held) != _size(where):
                raise InvalidInput(f"it reads {where}, which no operation has left there")
            return lambda: self._held[key].view(where.dtype)
        pieces = self._views(where, False)
        if len(pieces) == 1 and pieces[0][1].shape == where.shape:
            return pieces[0][1].view

        def read() -> Array:
            values = np.empty(where.shape, where.dtype)
            for place, view in pieces:
                values[place].view(view.dtype)[...] = view
            return values

        return read

    def writer(self, where: Values) -> Callable[[Array], None]:
        if not isinstance(where, FeatureMap):
            key = where.buffer if isinstance(where, Chained) else None
            self._planned[key] = where
            return partial(self._held.__setitem__, key)
        pieces = self._views(where, True)
        if len(pieces) == 1 and pieces[0][1].shape == where.shape:
            return partial(pieces[0][1].__setitem__, ...)

        def write(values: Array) -> None:
            values = np.ascontiguousarray(values)
            for place, view in pieces:
                view[...] = values[place].view(view.dtype)

        return write

    def copier(self, op: Dma) -> Callable[[], Array]:
        """It returns the rows that it has written, by plane."""
        ends, index = [], op.index
        for where, strides, write in (
            (op.source, op.source_strides, False),
            (op.destination, op.destination_strides, True),
        ):
            rows = index.most + 1 if index and index.scatters == write else op.count[1]
            shape = op.count[0], rows, where.length
            ends.append(
                self.view(where.region, where.address, "uint8", shape, (*strides, 1), write)
            )
        source, destination = ends
        if index is None:

            def copy() -> Array:
                destination[...] = source
                return destination

            return copy
        first, planes = index.first, np.arange(op.count[0])[:, None]
        numbers = self.view(
            first.region, first.address, "uint32", op.count, (index.plane_stride, 4)
        )

        def copy_indexed() -> Array:
            if (row := numbers.max()) > index.most:
                raise InvalidInput(f"it asks for row {row}, and the last is {index.most}")
            if index.scatters:
                destination[planes, numbers] = source
                return source
            destination[...] = source[planes, numbers]
            return destination

        return copy_indexed

    def _views(self, where: FeatureMap, write: bool) -> list[tuple[tuple[slice, ...], Array]]:
        """The pieces that tiles and bricks cut a feature map into, and where each belongs."""
        return [
            (
                (_slice(tile.rows), _slice(tile.columns), channels),
                self.view(where.region, address, dtype, shape, strides, write),
            )
            for tile in where.tiles
            for channels, address, dtype, shape, strides in _pieces(where, tile)
        ]


def reach(operations: Iterable[Operation]) -> Counter[int]:
    """The bytes of each region that these operations need, up to the last that they touch."""
    memory = _Measure()
    for op in operations:
        if isinstance(op, Dma):
            memory.copier(op)
        elif isinstance(op, Computation):
            for each in op.inputs.values():
                memory.reader(each)
            memory.writer(op.ofm)
            scales = op.output.scale if isinstance(op.output.scale, tuple) else ()
            for where in (*scales, *(op.weights if isinstance(op, Convolution) else ())):
                memory.range(where)
    return +memory.ends


class _Measure(Memory):
    """It has no memory, and only notes where each view would end."""

    def __init__(self) -> None:
        super().__init__({}, 0)
        self.ends = Counter[int]()

    def view(
        self,
        region: int,
        address: int,
        dtype: str,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        write: bool = False,
    ) -> Array:
        start, end = _span(address, dtype, shape, strides)
        if start < 0:
            raise InvalidInput(
                f"it reaches {-start} bytes before the start of {region_name(region)}"
            )
        if region != SHRAM:
            self.ends[region] = max(self.ends[region], end)
        return np.empty(0, dtype)


def _span(
    address: int, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, int]:
    steps = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    start = address + sum(min(each, 0) for each in steps)
    return start, address + sum(max(each, 0) for each in steps) + np.dtype(dtype).itemsize


def _pieces(
    where: FeatureMap, tile: Tile
) -> Iterator[tuple[slice, int, str, tuple[int, ...], tuple[int, ...]]]:
    """The channels, address, type, shape and strides of each piece of a tile.

    A brick is one element of a piece, which numpy copies much faster than its 16 values.
    """
    size, depth = _size(where), where.shape[2]
    area, (row, column, brick) = (len(tile.rows), len(tile.columns)), where.strides
    if where.layout == "NHWC" or depth == _BRICK:
        column = column if where.layout == "NHWC" else _BRICK * size
        yield slice(depth), tile.address, where.dtype, (*area, depth), (row, column, size)
        return
    (bricks, rest), column = divmod(depth, _BRICK), _BRICK * size
    if bricks:
        strides = row, column, brick
        yield slice(depth - rest), tile.address, f"V{column}", (*area, bricks), strides
    if rest:
        address, strides = tile.address + bricks * brick, (row, column, size)
        yield slice(depth - rest, depth), address, where.dtype, (*area, rest), strides


def _size(where: Values) -> int:
    return np.dtype(where.dtype).itemsize


def _slice(indices: range) -> slice:
    return slice(indices.start, indices.stop)
