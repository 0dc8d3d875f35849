"""Blocks: the memory behind buffers and arrays.

Whatever may still read a block holds a reference to it: its DataInfo, a request in flight, an
encoded value that refers to it, any array or memoryview. So there is one rule for reuse. A block
goes back when the last reference does, unless a forked child may hold a reference too.
"""

import os
import weakref
from array import array
from contextlib import suppress
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from inferd.ipc.loop import time_left
from inferd.ipc.overlay import Overlay, overlay_for
from inferd.ipc.segment import Segment

ALIGNMENT = 64

_ZERO = array("B", [0])


def aligned(length: int) -> memoryview:
    """Return private, writable memory."""
    raw = _ZERO * (length + ALIGNMENT)
    start = -raw.buffer_info()[0] % ALIGNMENT
    return memoryview(raw)[start : start + length]


class Block(Struct, eq=False, weakref=True):
    """A block is a range of a segment, or else memory that must be copied to be sent."""

    memory: memoryview  # does not keep the block alive: hand out `view` or `array` instead
    segment: Segment | None = None
    offset: int = 0
    overlay: Overlay | None = None  # what `memory` lies in, if not the segment's own mapping
    decoded: Any = None  # the codec's note of the arrays that it last found here

    @staticmethod
    def private(length: int) -> "Block":
        return Block(aligned(length))

    @staticmethod
    def copy_of(data: bytes | memoryview) -> "Block":
        memory = aligned(len(data))
        memory[:] = data
        return Block(memory)

    def with_overlay(self) -> "Block":
        """Return the same range, which can be written without an effect on it, or raise OSError."""
        assert self.segment is not None
        overlay = overlay_for(self.segment, self.offset, len(self.memory))
        block = Block(overlay.memory, self.segment, self.offset, overlay)
        overlay.user = weakref.ref(block)
        return block

    def view(self) -> memoryview:
        return self.memory if self.segment is None else self.array().data

    def array(self) -> NDArray[np.uint8]:
        if self.segment is not None:
            return np.asarray(self)  # which makes this block the array's base
        if isinstance(self.memory.obj, bytes):  # it came inside a message, at any address
            self.memory = Block.copy_of(self.memory).memory.toreadonly()
        return np.frombuffer(self.memory, np.uint8)

    @property
    def address(self) -> int:
        assert self.segment is not None
        return self.overlay.address if self.overlay else self.segment.address + self.offset

    @property
    def __array_interface__(self) -> dict[str, Any]:
        data = (self.address, self.memory.readonly)
        return {"version": 3, "typestr": "|u1", "shape": (len(self.memory),), "data": data}


class Lease(weakref.ref[Block]):
    """A lease watches a block that someone wants back. Its callback is a `Mailbox.put`."""

    __slots__ = ("forks", "place")
    __hash__ = object.__hash__  # that of a plain weak reference needs the block alive

    place: Any  # what its owner takes back
    forks: int  # `Forks.finished` when the block was handed out

    @property
    def reusable(self) -> bool:
        """Nothing tells a parent when its child lets go: a daemon closes every descriptor."""
        return self.forks == Forks.started


class Forks:
    started = finished = 0


os.register_at_fork(
    before=lambda: setattr(Forks, "started", Forks.started + 1),
    after_in_parent=lambda: setattr(Forks, "finished", Forks.finished + 1),
    after_in_child=lambda: setattr(Forks, "finished", Forks.started),
)


def never_reuse(block: Block) -> None:
    for lease in weakref.getweakrefs(block):
        if isinstance(lease, Lease):
            lease.forks = -1


Span = tuple[Block, int, int]  # start and length within the block
Spans = tuple[Span, ...]  # a buffer, then the buffers that its encoded values refer to


def bytes_of(span: Span) -> bytes:
    block, start, length = span
    return bytes(block.memory[start : start + length])


def span_of(array: NDArray[Any]) -> Span | None:
    """Say where in shared memory an array lies, if it lies there in one piece."""
    base: object = array.base
    while isinstance(base, (np.ndarray, memoryview)):
        base = base.base if isinstance(base, np.ndarray) else base.obj
    if not isinstance(base, Block) or not array.flags.c_contiguous or not array.size:
        return None
    return base, array.__array_interface__["data"][0] - base.address, array.nbytes


_waiters: set[SimpleQueue[None]] = set()
_loans: dict[object, Spans] = {}  # by call. Lending is frequent, and asking is rare.


def lend(call: object, spans: Spans) -> None:
    _loans[call] = spans


def end_loan(call: object) -> None:
    _loans.pop(call, None)
    for waiter in tuple(_waiters):
        waiter.put(None)


def is_lent(spans: Spans) -> bool:
    return any(
        (first, size) == (start, length) or (first < start + length and start < first + size)
        for loan in _loans.copy().values()
        for lent, first, size in loan
        for block, start, length in spans
        if block is lent
    )


def wait_returned(spans: Spans, timeout: float) -> bool:
    until, waiter = monotonic() + timeout, SimpleQueue[None]()
    try:
        _waiters.add(waiter)
        while (lent := is_lent(spans)) and monotonic() < until:
            with suppress(Empty):
                waiter.get(timeout=time_left(until))
        return not lent
    finally:
        _waiters.discard(waiter)
