"""ExecuTorch's two kinds of file: a program, `.pte`, and the data that it keeps apart, `.ptd`.

Each is a FlatBuffer, with a header at byte 8 that says where its segments of raw bytes start. The
slot numbers are those of program.fbs and flat_tensor.fbs.
"""

import struct
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from inferd.plugins.formats import flat
from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Table, item
from inferd.sdk.kinds import LoadFailed

IDENTIFIER = b"ET12"

#: A program's header: its mark and length, the FlatBuffer's size, and where the segments start.
HEADER, HEADER_MARK = struct.Struct("<4sIQQ"), b"eh00"

VERSION, METHODS, BUFFERS, BLOBS, SEGMENTS, CONSTANTS, _, NAMED = range(8)

_DATA_HEADER = struct.Struct("<4x4s4s20xQ")
_DATA_MARKS = (b"FT01", b"FH01")
_DATA_SEGMENTS, _DATA_NAMED = 1, 2

reading = partial(flat.reading, "the ExecuTorch program")


class Program:
    """The contents of a `.pte` file. Its methods give slices of `data`."""

    def __init__(self, data: memoryview) -> None:
        if data[4:8] != IDENTIFIER:
            raise LoadFailed(
                f"it is not an ExecuTorch program: it starts with {bytes(data[:24])!r}"
            )
        self.data, self.root = data, Table.root(data)
        if version := self.root.number(VERSION, "I"):
            raise LoadFailed(
                f"it is an ExecuTorch program of version {version}, and only 0 is known"
            )
        self.tables_size, self.base = len(data), 0
        if data[8:12] == HEADER_MARK:
            _, _, self.tables_size, self.base = HEADER.unpack_from(data, 8)
        if self.tables_size > len(data):
            raise ValueError("its tables end after the file does")
        self.segments = _segments(self.root.tables(SEGMENTS), self.base, len(data))
        self.named = _named(self.root.tables(NAMED), self.segments)
        self.methods = {each.text(0): each for each in self.root.tables(METHODS)}
        self._buffers, self._blobs = self.root.tables(BUFFERS), self.root.tables(BLOBS)

    def blob(self, delegate: Table) -> slice:
        """What a delegate's compiler has made."""
        if not (reference := delegate.table(1)):
            raise ValueError("a delegate has no data")
        if reference.number(0, "b"):
            return item(self.segments, reference.number(1, "I"), "segment")
        return slice(*item(self._blobs, reference.number(1, "I"), "blob").extent(0))

    def constant(self, index: int, size: int) -> slice:
        """The bytes of a constant tensor. They lie among the tables only in early files."""
        places = self.root.table(CONSTANTS)
        if places and len(offsets := places.array(1, "<u8")):
            room = item(self.segments, places.number(0, "I"), "segment")
            start = room.start + int(item(offsets.data, index, "constant"))
        else:
            room = slice(*item(self._buffers, index, "constant").extent(0))
            start = room.start
        if start + size > room.stop:
            raise ValueError(f"constant {index} ends after its segment does")
        return slice(start, start + size)


def named_data(path: Path) -> dict[str, memoryview]:
    """The contents of a `.ptd` file, by key."""
    data = contents(path)
    with flat.reading(path.name):
        *marks, base = _DATA_HEADER.unpack_from(data)
        if tuple(marks) != _DATA_MARKS:
            raise ValueError(f"it starts with {bytes(data[:24])!r}")
        root = Table.root(data)
        segments = _segments(root.tables(_DATA_SEGMENTS), base, len(data))
        return {key: data[at] for key, at in _named(root.tables(_DATA_NAMED), segments).items()}


def _segments(tables: Sequence[Table], base: int, file_size: int) -> list[slice]:
    places = [(base + each.number(0, "Q"), each.number(1, "Q")) for each in tables]
    if any(size and start + size > file_size for start, size in places):
        raise ValueError("a segment ends after the file does")
    return [slice(start, start + size) for start, size in places]


def _named(entries: Sequence[Table], segments: Sequence[slice]) -> dict[str, slice]:
    return {each.text(0): item(segments, each.number(1, "I"), "segment") for each in entries}
