"""As much of FlatBuffers as it takes to read a model, and to put new tables in front of one.

A table starts with the distance back to its vtable, which has the position of each field by
slot. Tables, vectors and strings are reached by unsigned offsets, so they always point forward.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed

T = TypeVar("T")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn what a reader raises on a damaged file into `LoadFailed`."""
    try:
        yield
        return
    except struct.error:
        problem = "it points past its own end"
    except (ValueError, IndexError) as error:
        problem = str(error)
    raise LoadFailed(f"{what} is damaged or cut short: {problem}")


def item(items: Sequence[T], index: int, what: str) -> T:
    """Look up an index that the file gives."""
    if not 0 <= index < len(items):
        raise ValueError(f"it refers to {what} {index}, and has {len(items)}")
    return items[index]


class Table:
    """Reading outside the data raises `struct.error` or `ValueError`."""

    __slots__ = ("_data", "_fields", "position")

    def __init__(self, data: memoryview, position: int) -> None:
        self._data, self.position = data, position
        vtable = position - struct.unpack_from("<i", data, position)[0]
        if vtable < 0:
            raise ValueError("a table starts before the file does")
        slots = min(struct.unpack_from("<H", data, vtable)[0] // 2 - 2, 16)
        self._fields: tuple[int, ...] = struct.unpack_from(f"<{slots}H", data, vtable + 4)

    @classmethod
    def root(cls, data: memoryview) -> "Table":
        return cls(data, _follow(data, 0))

    def number(self, slot: int, code: str) -> int:
        """`code` is one of the `struct` module's. A field that is left out is 0."""
        field = self._field(slot)
        return int(struct.unpack_from(f"<{code}", self._data, field)[0]) if field else 0

    def target(self, slot: int) -> int:
        """The position that a field points to, or 0."""
        field = self._field(slot)
        return field and _follow(self._data, field)

    def table(self, slot: int) -> "Table | None":
        position = self.target(slot)
        return Table(self._data, position) if position else None

    def extent(self, slot: int, item_size: int = 1) -> tuple[int, int]:
        """Where the items of a vector start and end."""
        position = self.target(slot)
        if not position:
            return 0, 0
        end = position + 4 + item_size * struct.unpack_from("<I", self._data, position)[0]
        if end > len(self._data):
            raise ValueError("a vector ends after the file does")
        return position + 4, end

    def raw(self, slot: int, item_size: int = 1) -> memoryview:
        start, end = self.extent(slot, item_size)
        return self._data[start:end]

    def text(self, slot: int) -> str:
        return str(self.raw(slot), "utf-8", "replace")

    def array(self, slot: int, dtype: str) -> NDArray[Any]:
        return np.frombuffer(self.raw(slot, np.dtype(dtype).itemsize), dtype)

    def integers(self, slot: int) -> tuple[int, ...]:
        start, end = self.extent(slot, 4)
        return struct.unpack_from(f"<{(end - start) // 4}i", self._data, start)

    def tables(self, slot: int) -> list["Table"]:
        data = self._data
        return [Table(data, _follow(data, at)) for at in range(*self.extent(slot, 4), 4)]

    def _field(self, slot: int) -> int:
        offset = self._fields[slot] if slot < len(self._fields) else 0
        return offset and self.position + offset


def _follow(data: memoryview, position: int) -> int:
    return position + int(struct.unpack_from("<I", data, position)[0])


class Prefix:
    """Grows backwards from an existing buffer, so its positions are negative.

    `size` is the room that it gets, a multiple of any alignment that the old buffer relies on.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._bytes = bytearray(size)
        self._start = 0

    def integers(self, values: Sequence[int]) -> int:
        return self._put(struct.pack(f"<I{len(values)}i", len(values), *values))

    def offsets(self, positions: Sequence[int]) -> int:
        first = self._start - 4 * len(positions)
        return self.integers([to - (first + 4 * at) for at, to in enumerate(positions)])

    def table(self, numbers: Mapping[int, int], targets: Mapping[int, int]) -> int:
        """Both by slot. Each field gets 8 bytes, which a narrower number reads just as well."""
        fields = {**numbers, **{slot: to for slot, to in targets.items() if to}}
        self._start -= self._start % 8
        first = self._start - 8 * len(fields)
        places = {slot: first + 8 * at for at, slot in enumerate(fields)}
        values = [fields[slot] - (at if slot in targets else 0) for slot, at in places.items()]
        position, slots = first - 4, max(fields, default=0) // 2 * 2 + 2
        vtable = [places[slot] - position if slot in places else 0 for slot in range(slots)]
        self._put(struct.pack(f"<i{len(values)}Q", 4 + 2 * slots, *values))
        self._put(struct.pack(f"<{slots + 2}H", 4 + 2 * slots, 4 + 8 * len(values), *vtable))
        return position

    def finish(self, root: int, identifier: bytes) -> bytearray:
        self._bytes[:8] = struct.pack("<I4s", self.size + root, identifier)
        return self._bytes

    def _put(self, data: bytes) -> int:
        self._start -= len(data)
        at = self.size + self._start
        assert at >= 8, "the prefix has too little room"
        self._bytes[at : at + len(data)] = data
        return self._start
