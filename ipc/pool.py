"""Pools: blocks cut from a process's own segments, and reused."""

import bisect
import mmap
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Protocol

from inferd.ipc.block import ALIGNMENT, Block, Lease
from inferd.ipc.errors import Closed, LimitExceeded
from inferd.ipc.segment import Segment

SMALLEST_SEGMENT = 64 * 1024
IDLE_SECONDS = 2.0  # an unused segment is retired after this long


class Budget(Protocol):
    """What a pool may hold."""

    def take(self, size: int) -> None:
        """Count a new segment, or raise LimitExceeded."""

    def give_back(self, size: int) -> None: ...


class Quota:
    """A budget of a fixed number of bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._used = 0

    def take(self, size: int) -> None:
        if self._used + size > self._limit:
            raise LimitExceeded(
                f"{size} more bytes of shared memory do not fit: this client holds {self._used} "
                f"of its {self._limit}. Free buffers, or raise Client(quota=...)"
            )
        self._used += size

    def give_back(self, size: int) -> None:
        self._used -= size


class _Arena:
    """A segment and its free ranges, which are sorted and never adjacent."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.free = [(0, segment.size)]  # start and end
        self.idle_since: float | None = None

    @property
    def empty(self) -> bool:
        return self.free == [(0, self.segment.size)]

    def take(self, size: int) -> int | None:
        for index, (start, end) in enumerate(self.free):
            if end - start >= size:
                self.free[index : index + 1] = [(start + size, end)] if end - start > size else []
                self.idle_since = None
                return start
        return None

    def put(self, start: int, end: int) -> None:
        free = self.free
        first = last = bisect.bisect(free, (start, end))
        if last < len(free) and free[last][0] == end:
            end = free[last][1]
            last += 1
        if first and free[first - 1][1] == start:
            first -= 1
            start = free[first][0]
        free[first:last] = [(start, end)]


class Pool:
    """A first-fit allocator that any thread may use. `poke` asks the owner to call `trim` soon."""

    def __init__(self, budget: Budget, poke: Callable[[], None]) -> None:
        self._budget = budget
        self._poke = poke
        self._lock = threading.Lock()
        self._arenas: dict[int, _Arena] = {}
        self._returned: deque[tuple[int, int, int]] = deque()
        self._closed = False

    @property
    def size(self) -> int:
        """The bytes of all segments."""
        return sum(arena.segment.size for arena in tuple(self._arenas.values()))

    def owns(self, block: Block) -> bool:
        return block.segment is not None and block.segment.id in self._arenas

    def block(self, length: int) -> Block:
        size = _round_up(length or 1, ALIGNMENT)
        with self._lock:
            self._collect()
            for arena in self._arenas.values():
                start = arena.take(size)
                if start is not None:
                    break
            else:
                arena, start = self._grow(size), 0
                arena.take(size)
        segment = arena.segment
        on_return = partial(self._on_return, (segment.id, start, start + size))
        return Lease(segment.memory[start : start + length], segment, start, on_return=on_return)

    def trim(self, now: float) -> bool:
        """Retire idle segments, and say whether others may follow."""
        with self._lock:
            self._collect()
            waiting = False
            for arena in tuple(self._arenas.values()):
                if not arena.empty:
                    continue
                if arena.idle_since is None:
                    arena.idle_since = now
                if now - arena.idle_since >= IDLE_SECONDS:
                    self._retire(arena)
                else:
                    waiting = True
            return waiting

    def close(self) -> None:
        """Let go of every segment. Blocks that are still held stay valid."""
        with self._lock:
            self._closed = True
            self._arenas.clear()

    def _on_return(self, place: tuple[int, int, int]) -> None:
        # A finalizer can run at any moment, under this pool's lock too.
        if not self._closed:
            self._returned.append(place)
            self._poke()

    def _collect(self) -> None:
        if self._closed:
            self._returned.clear()
        while self._returned:
            segment, start, end = self._returned.popleft()
            self._arenas[segment].put(start, end)

    def _grow(self, size: int) -> _Arena:
        if self._closed:
            raise Closed("cannot allocate: the owner of this pool is closed")
        for arena in tuple(self._arenas.values()):
            if arena.empty:  # and too small, or we would not be here
                self._retire(arena)
        # Growing by a quarter keeps the segments few, however many blocks there are.
        segment = self._reserve_up_to(max(SMALLEST_SEGMENT, self.size // 4), size)
        arena = self._arenas[segment.id] = _Arena(segment)
        return arena

    def _reserve_up_to(self, wanted: int, unit: int) -> Segment:
        """Halving keeps the segments few near the end of the budget too."""
        while wanted > unit:
            with suppress(LimitExceeded):
                return self._reserve(_round_up(wanted, unit))
            wanted //= 2
        return self._reserve(unit)

    def _reserve(self, size: int) -> Segment:
        size = _round_up(size, mmap.PAGESIZE)
        self._budget.take(size)
        try:
            return Segment.create(size)
        except LimitExceeded:
            self._budget.give_back(size)
            raise

    def _retire(self, arena: _Arena) -> None:
        del self._arenas[arena.segment.id]
        self._budget.give_back(arena.segment.size)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
