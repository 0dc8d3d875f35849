"""Which bytes a feature map takes up."""

from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from inferd.sdk.npu import NpuAddressRange, NpuFeatureMap, NpuLayout, NpuShape3D

BRICK = 16  # channels that lie together in NHCWB16


class Box(NamedTuple):
    """The bytes of a strided array in a region."""

    region: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, span: NpuAddressRange) -> "Box":
        return cls(span.region, span.address, (span.length,), (1,))

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.address + sum((size - 1) * stride for size, stride in steps) + 1

    def overlaps(self, other: "Box") -> bool:
        """Exact, so two maps may interleave, as the halves of a concatenation do."""
        if self.region != other.region or self.end <= other.address or other.end <= self.address:
            return False
        try:
            return bool(np.shares_memory(self._phantom(), other._phantom(), max_work=100_000))  # type: ignore[arg-type]
        except (np.exceptions.TooHardError, ValueError):
            return True

    def _phantom(self) -> object:
        """An array at this address, for numpy's arithmetic. Nothing may read from it."""
        interface = {"version": 3, "typestr": "|u1", "data": (self.address + 1, True)}
        interface |= {"shape": self.shape, "strides": self.strides}
        return SimpleNamespace(__array_interface__=interface)


def strides_of(fm: NpuFeatureMap) -> NpuShape3D:
    if fm.strides is not None:
        return fm.strides
    size, (_, width, depth) = fm.data_type.size_in_bytes(), fm.shape
    if fm.layout is NpuLayout.NHWC:
        return NpuShape3D(width * depth * size, depth * size, size)
    row = width * BRICK * size
    return NpuShape3D(row * -(-depth // BRICK), BRICK * size, row)


def boxes_of(fm: NpuFeatureMap) -> list[Box]:
    """One for each tile in use."""
    (height, width, depth), tiles = fm.shape, fm.tiles
    size, strides = fm.data_type.size_in_bytes(), strides_of(fm)
    if fm.layout is NpuLayout.NHWC:
        channels, steps = (1, depth * size), (strides.height, strides.width, 0, 1)
    else:
        channels = (-(-depth // BRICK), min(depth, BRICK) * size)
        steps = (strides.height, BRICK * size, strides.depth, 1)
    left, right = min(width, tiles.width_0), width - tiles.width_0
    sizes = (
        (min(height, tiles.height_0), left),
        (min(height, tiles.height_1), right),
        (height - tiles.height_0, left),
        (height - tiles.height_1, right),
    )
    return [
        Box(fm.region, address, (rows, columns, *channels), steps)
        for address, (rows, columns) in zip(tiles.addresses, sizes, strict=True)
        if rows > 0 and columns > 0
    ]
