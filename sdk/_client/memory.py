"""A client's pool, its streams' slots, and its list of live buffers."""

import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct
from numpy.typing import NDArray

from inferd.ipc import named
from inferd.ipc.block import Block, Span, Spans, span_of
from inferd.ipc.codec import form_of, layout_for
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import LimitExceeded
from inferd.ipc.interrupts import interruptible
from inferd.ipc.messages import MAX_INLINE, BufferCount
from inferd.ipc.pool import Pool, Quota
from inferd.sdk._client.call import Result

Kind = Literal["allocated", "named", "result"]


class BufferInfo(NamedTuple):
    """Describes a live buffer. With `trace`, `origin` is the file and line that asked for it."""

    kind: Kind
    length: int
    origin: str | None


class Slot(Struct, eq=False, weakref=True):
    """A slot is shared memory with the header for arrays of these forms, and views to fill."""

    forms: list[Any]
    views: tuple[NDArray[Any], ...]
    spans: Spans
    used: bool = True


class Memory:
    def __init__(
        self, quota: int, trace: bool, poke: Callable[[], None], poke_idle: Callable[[], None]
    ) -> None:
        self.pool = Pool(Quota(quota), poke)
        self.trace = trace
        #: Each session has one. A call takes it out, and puts it back only if it was answered.
        self.slots: dict[int, Slot | None] = {}
        self._slots_alive: dict[weakref.ref[Slot], None] = {}  # with those that calls have
        self._poke_idle = poke_idle
        self._ledger: dict[weakref.ref[Block], tuple[Kind, str | None]] = {}

    def fill_slot(self, key: int, values: Sequence[Any]) -> Slot | None:
        """Return a slot with the values, if they are a few arrays that must be copied anyway."""
        slot = self.slots.pop(key, None)
        try:
            forms = [*map(form_of, values)]
        except AttributeError:
            return None
        if slot is None or slot.forms != forms:
            del slot  # so that its memory can serve
            if (layout := layout_for(*forms)) is None or any(map(span_of, values)):
                return None
            block = self._allocate(layout.length)
            slot = Slot(forms, layout.prepare(block.memory), ((block, 0, layout.length),))
            self._slots_alive[weakref.ref(slot, self._slots_alive.pop)] = None
            self._poke_idle()
        for view, value in zip(slot.views, values):  # noqa: B905
            if value.base is not None and span_of(value):
                return None
            view[...] = value
        slot.used = True
        return slot

    def drop_idle_slots(self) -> bool:
        """Drop the slots that were not used since the last time, and say whether any are left."""
        for key, slot in tuple(self.slots.items()):
            if slot is not None and slot.used:
                slot.used = False
            else:
                self.slots.pop(key, None)
        return bool(self._slots_alive)

    def block(self, length: int) -> Block:
        block = self._allocate(length)
        self.record(block, "allocated", self.origin())
        return block

    def result(self, result: Result, origin: str | None, must_free: bool = True) -> DataInfo:
        if isinstance(result, bytes):
            result = ((Block.copy_of(result), 0, len(result)),)
        for block, _, _ in result:
            self.record(block, "result", origin)
        return DataInfo(result, must_free)

    def origin(self) -> str | None:
        """If the client traces, return the innermost line outside the SDK."""
        if not self.trace:
            return None
        frame = sys._getframe(1)
        ours = ("inferd.sdk", "inferd.ipc")
        while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
            frame = frame.f_back
        return f"{frame.f_code.co_filename}:{frame.f_lineno}"

    def record(self, block: Block, kind: Kind, origin: str | None) -> None:
        self._ledger[weakref.ref(block, self._ledger.pop)] = (kind, origin)

    def buffers(self) -> list[BufferInfo]:
        return [BufferInfo(kind, len(block.memory), origin) for block, kind, origin in self._live()]

    def close(self, why: str) -> None:
        self.pool.close(why)
        self.slots.clear()

    def count(self) -> BufferCount:
        own, results = list[int](), list[int]()
        for block, kind, _ in self._live():
            (results if kind == "result" and block.segment else own).append(len(block.memory))
        return BufferCount(len(own), sum(own), sum(results))

    def stage(self, spans: Spans, trust_named: bool) -> Spans:
        """Return what to send: the same memory where a worker may read it, or else a copy."""
        first = self._stage(spans[0], MAX_INLINE, trust_named)
        return (first, *[self._stage(span, 0, trust_named) for span in spans[1:]])

    @interruptible
    def _allocate(self, length: int) -> Block:
        try:
            return self.pool.block(length)
        except LimitExceeded:
            self.slots.clear()
            return self.pool.block(length)

    def _live(self) -> list[tuple[Block, Kind, str | None]]:
        entries = self._ledger.copy().items()
        return [(block, *entry) for ref, entry in entries if (block := ref()) is not None]

    def _stage(self, span: Span, inline: int, trust_named: bool) -> Span:
        block, start, length = span
        segment = block.segment
        if segment is None:
            if length <= inline:
                return span if type(block.memory.obj) is bytes else private_copy(span)
        elif segment.name is None and segment.fd >= 0:
            if not (block.overlay and block.overlay.written):
                return span
        elif trust_named and segment.named:
            named.check_size(segment)
            return span
        copy = self._allocate(length)
        named.copy_out(copy.memory, block, start)
        return copy, 0, length


def private_copy(span: Span) -> Span:
    block, start, length = span
    copy = memoryview(bytearray(length))
    named.copy_out(copy, block, start)
    return Block(copy), 0, length
