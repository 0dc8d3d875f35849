"""Pools: blocks cut from a process's own segments, and reused.

A signal's exception may end an allocation at any step, and its handler may start another. So no
step leaves a list half changed, and the worst outcome is a range that is never handed out again.
A range that a forked child may read shares that fate. Both go with their segment, which is retired
once it has no live block. So a pool that loses much to forks gives each block its own segment.
"""

import bisect
import mmap
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Protocol

from inferd.ipc.block import ALIGNMENT, Block, Forks, Lease
from inferd.ipc.errors import Closed, LimitExceeded
from inferd.ipc.interrupts import Mailbox
from inferd.ipc.segment import Segment

SMALLEST_SEGMENT = 64 * 1024
IDLE_SECONDS = 2.0  # an unused segment is retired after this long
_MOST_SEPARATE = 256  # segments for one block each: half of what a session may share


class Budget(Protocol):
    """A budget says what a pool may hold."""

    def take(self, size: int, held: int) -> None:
        """Allow a new segment beside the bytes that the pool holds, or raise LimitExceeded."""

    def give_back(self, size: int) -> None: ...


class Quota:
    """A quota is a budget of a fixed number of bytes."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def take(self, size: int, held: int) -> None:
        if held + size > self._limit:
            raise LimitExceeded(
                f"{size} more bytes of shared memory do not fit: this client holds {held} "
                f"of its {self._limit}. Free buffers, or raise Client(quota=...)"
            )

    def give_back(self, size: int) -> None:
        pass


class _Arena:
    """An arena is a segment and its free ranges, which are sorted and never adjacent."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.free = [(0, segment.size)]  # start and end
        self.leases: set[Lease] = set()
        self.idle_since: float | None = None

    @property
    def empty(self) -> bool:
        return all(lease() is None for lease in tuple(self.leases))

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
    """Any thread may allocate, by first fit. `poke` asks the owner to call `trim` soon."""

    def __init__(self, budget: Budget, poke: Callable[[], None]) -> None:
        self._budget = budget
        self._lock = threading.RLock()
        self._allocating = False
        self._arenas: dict[int, _Arena] = {}
        self._returned = Mailbox[Lease](poke)
        self._retired: list[_Arena] = []  # for `trim`: a segment's finalizer is Python code
        self._poke = poke
        self._closed = ""
        self._lost = 0  # bytes that could not be reused, in all its life

    @property
    def size(self) -> int:
        """The bytes of all segments."""
        return sum(arena.segment.size for arena in tuple(self._arenas.values()))

    def owns(self, block: Block) -> bool:
        return block.segment is not None and block.segment.id in self._arenas

    def block(self, length: int) -> Block:
        size = _round_up(length or 1, ALIGNMENT)
        with self._lock:
            nested = self._allocating  # in a signal handler, which gets a segment of its own
            try:
                self._allocating = True
                arena, start = (None if nested else self._find(size)) or self._grow(size)
                block = Block(arena.segment.memory[start : start + length], arena.segment, start)
                lease = Lease(block, self._returned.put)
                lease.place, lease.forks = (arena, start, start + size), Forks.finished
                arena.leases.add(lease)
                return block
            finally:
                self._allocating = nested

    def trim(self, now: float) -> bool:
        """Retire idle segments, and say whether others may follow. This never waits."""
        if not self._lock.acquire(blocking=False):
            return True
        try:
            self._collect()
            empty = [arena for arena in tuple(self._arenas.values()) if arena.empty]
            for arena in empty:
                arena.idle_since = now if arena.idle_since is None else arena.idle_since
                if now - arena.idle_since >= IDLE_SECONDS:
                    self._retire(arena)
            self._retired.clear()
            return any(arena.segment.id in self._arenas for arena in empty)
        finally:
            self._lock.release()

    def close(self, why: str = "cannot allocate: the owner of this pool is closed") -> None:
        """Let go of every segment. Blocks that are still held stay valid."""
        self._closed = why
        self._lock = threading.RLock()  # after a fork, the old one's holder may be gone
        arenas, self._arenas = self._arenas, {}
        for arena in (*arenas.values(), *self._retired):
            arena.leases.clear()
        self._retired.clear()
        self._returned.clear()

    def _collect(self) -> None:
        while self._returned:
            lease, _ = self._returned.popitem()
            arena, start, end = lease.place
            arena.leases.discard(lease)
            if lease.reusable:
                arena.put(start, end)
            else:
                self._lost += end - start

    def _find(self, size: int) -> tuple[_Arena, int] | None:
        self._collect()
        for arena in tuple(self._arenas.values()):
            if (start := arena.take(size)) is not None:
                return arena, start
        return None

    def _grow(self, size: int) -> tuple[_Arena, int]:
        if self._closed:
            raise Closed(self._closed)
        for arena in tuple(self._arenas.values()):
            if arena.empty:  # and without room, or we would not be here
                self._retire(arena)
        # Growing by a quarter keeps the segments few, however many blocks there are.
        wanted = self.size // 4
        if self._lost > wanted // 2 and len(self._arenas) < _MOST_SEPARATE:
            wanted = 0  # or each block that is kept would hold a segment of lost ones
        segment = self._reserve_up_to(max(SMALLEST_SEGMENT, wanted), size)
        arena = self._arenas[segment.id] = _Arena(segment)
        self._poke()  # in case no block ever comes of it
        arena.take(size)
        return arena, 0

    def _reserve_up_to(self, wanted: int, unit: int) -> Segment:
        """Halving keeps the segments few near the end of the budget too."""
        while wanted > unit:
            with suppress(LimitExceeded):
                return self._reserve(_round_up(wanted, unit))
            wanted //= 2
        return self._reserve(unit)

    def _reserve(self, size: int) -> Segment:
        size = _round_up(size, mmap.PAGESIZE)
        self._budget.take(size, self.size)
        try:
            return Segment.create(size)
        except LimitExceeded:
            self._budget.give_back(size)
            raise

    def _retire(self, arena: _Arena) -> None:
        self._retired.append(arena)
        arena.leases.clear()
        if self._arenas.pop(arena.segment.id, None):
            self._budget.give_back(arena.segment.size)


def _round_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit
