"""A client's pool, and its list of live buffers."""

import sys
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
        self._ledger: dict[int, tuple[Kind, int, str | None, bool]] = {}

    def block(self, length: int) -> Block:
        block = self.pool.block(length)
        self.record(block, "allocated", caller() if self.trace else None)
        return block

    def record(self, block: Block, kind: Kind, origin: str | None) -> None:
        workers_own = kind == "result" and block.segment is not None
        self._ledger[id(block)] = (kind, len(block.memory), origin, workers_own)
        block.ledger = self._ledger

    def buffers(self) -> list[BufferInfo]:
        return [BufferInfo(*entry[:3]) for entry in self._ledger.copy().values()]

    def count(self) -> BufferCount:
        lengths = [entry[1] for entry in self._ledger.copy().values() if not entry[3]]
        return BufferCount(len(lengths), sum(lengths))

    def stage(self, spans: Spans, trust_named: bool) -> Spans:
        """What to send for `spans`: the same memory where a worker may read it, or else a copy."""
        if len(spans) == 1:
            return (self._stage(spans[0], MAX_INLINE, trust_named),)
        first = self._stage(spans[0], MAX_INLINE, trust_named)
        return (first, *[self._stage(span, 0, trust_named) for span in spans[1:]])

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
