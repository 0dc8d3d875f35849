"""A client's pool, and its list of live buffers."""

import sys
import weakref
from collections.abc import Callable
from typing import Literal, NamedTuple

from inferd.ipc import named
from inferd.ipc.block import Block, Span, Spans
from inferd.ipc.messages import MAX_INLINE, BufferCount
from inferd.ipc.pool import Pool, Quota

Kind = Literal["allocated", "named", "result"]


class BufferInfo(NamedTuple):
    """A live buffer. `origin` is the file and line that asked for it, if the client traces."""

    kind: Kind
    length: int
    origin: str | None


class Memory:
    def __init__(self, quota: int, trace: bool, poke: Callable[[], None]) -> None:
        self.pool = Pool(Quota(quota), poke)
        self.trace = trace
        self._ledger: dict[weakref.ref[Block], tuple[Kind, str | None]] = {}
        self._strike = self._ledger.pop

    def block(self, length: int) -> Block:
        block = self.pool.block(length)
        self.record(block, "allocated", caller() if self.trace else None)
        return block

    def record(self, block: Block, kind: Kind, origin: str | None) -> None:
        self._ledger[weakref.ref(block, self._strike)] = (kind, origin)

    def buffers(self) -> list[BufferInfo]:
        return [BufferInfo(kind, len(block.memory), origin) for block, kind, origin in self._live()]

    def shared_blocks(self) -> list[Block]:
        return [block for block, kind, _ in self._live() if block.segment and kind != "named"]

    def count(self) -> BufferCount:
        lengths = [
            len(block.memory)
            for block, kind, _ in self._live()
            if kind != "result" or block.segment is None
        ]
        return BufferCount(len(lengths), sum(lengths))

    def stage(self, spans: Spans, trust_named: bool) -> Spans:
        """What to send for `spans`: the same memory where a worker may read it, or else a copy."""
        segment = spans[0][0].segment
        if len(spans) == 1 and segment is not None and segment.name is None:
            return spans
        first = self._stage(spans[0], MAX_INLINE, trust_named)
        return (first, *[self._stage(span, 0, trust_named) for span in spans[1:]])

    def _live(self) -> list[tuple[Block, Kind, str | None]]:
        entries = self._ledger.copy().items()
        return [(block, *entry) for ref, entry in entries if (block := ref()) is not None]

    def _stage(self, span: Span, inline: int, trust_named: bool) -> Span:
        block, start, length = span
        segment = block.segment
        if segment is None:
            if length <= inline:
                return span if type(block.memory.obj) is bytes else snapshot(span)
        elif segment.name is None:
            return span
        elif trust_named:
            named.check_size(segment)
            return span
        copy = self.pool.block(length)
        named.copy_out(copy.memory, block, start)
        return copy, 0, length


def snapshot(span: Span) -> Span:
    """A private copy."""
    block, start, length = span
    copy = memoryview(bytearray(length))
    named.copy_out(copy, block, start)
    return Block(copy), 0, length


def caller() -> str:
    """The innermost line outside the SDK."""
    frame = sys._getframe(1)
    ours = ("inferd.sdk", "inferd.ipc")
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(ours):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
