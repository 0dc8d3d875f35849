"""Blocks: the memory behind buffers and arrays.

Whatever may still read a block holds a reference to it: its DataInfo, a request in flight, an
encoded value that refers to it, any array or memoryview. So there is one rule for reuse. A block
goes back when the last reference does.
"""

import threading
from collections.abc import Callable
from ctypes import addressof, c_char
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from inferd.ipc.segment import Segment

ALIGNMENT = 64

_first_byte = c_char.from_buffer


class Block(Struct, eq=False, weakref=True):
    """A range of a segment, or with no segment a piece of private memory."""

    memory: memoryview  # does not keep the block alive: hand out `view` or `array` instead
    segment: Segment | None = None
    offset: int = 0

    @staticmethod
    def private(length: int) -> "Block":
        """Aligned, writable memory that is not shared."""
        raw = bytearray(length + ALIGNMENT)
        start = -addressof(_first_byte(raw)) % ALIGNMENT
        return Block(memoryview(raw)[start : start + length])

    def view(self) -> memoryview:
        return self.memory

    def array(self) -> NDArray[np.uint8]:
        if self.segment is not None:
            return np.asarray(self)  # which makes this block the array's base
        if isinstance(self.memory.obj, bytes):  # it came inside a message, at any address
            aligned = self.private(len(self.memory)).memory
            aligned[:] = self.memory
            self.memory = aligned.toreadonly()
        return np.frombuffer(self.memory, np.uint8)

    @property
    def address(self) -> int:
        segment = self.segment
        assert segment is not None
        if not segment.address:
            segment.address = np.frombuffer(segment.memory, np.uint8).ctypes.data
        return segment.address + self.offset

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, self.memory.readonly)
        return {"version": 3, "typestr": "|u1", "shape": (len(self.memory),), "data": data}


class Lease(Block, kw_only=True):
    """A block that someone wants back. `on_return` is called from a finalizer."""

    on_return: Callable[[], None]

    def view(self) -> memoryview:
        return self.array().data

    def __del__(self) -> None:
        self.on_return()


Span = tuple[Block, int, int]  # start and length within the block
Spans = tuple[Span, ...]  # a buffer, then the buffers that its encoded values refer to


def span_of(array: NDArray[Any]) -> Span | None:
    """Where in shared memory an array lies, if it lies there in one piece."""
    base: object = array.base
    if base is None:
        return None
    while isinstance(base, np.ndarray | memoryview):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if not isinstance(base, Block) or not array.flags.c_contiguous or not array.size:
        return None
    return base, array.__array_interface__["data"][0] - base.address, array.nbytes


_returned = threading.Condition()
_waiting: list[Spans] = []
_loans: dict[object, Spans] = {}  # by call. Lending is frequent, and asking is rare.

lend = _loans.__setitem__


def end_loan(call: object) -> None:
    _loans.pop(call, None)
    if _waiting:
        with _returned:
            _returned.notify_all()


def is_lent(spans: Spans) -> bool:
    return any(
        (first, size) == (start, length) or (first < start + length and start < first + size)
        for loan in _loans.copy().values()
        for lent, first, size in loan
        for block, start, length in spans
        if block is lent
    )


def wait_returned(spans: Spans, timeout: float | None) -> bool:
    with _returned:
        _waiting.append(spans)
        try:
            return _returned.wait_for(lambda: not is_lent(spans), timeout)
        finally:
            _waiting.remove(spans)
