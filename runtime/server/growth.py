"""The rules that tell a leak from a large model: samples of one worker go in.

Size alone proves nothing, and neither does one step, such as a runtime's first arena. A leak sets
new records again and again. It is acted on only when it sets one while memory is short, and has
taken more than is left. So a worker is not blamed for what another process takes.
"""

from typing import NamedTuple

from inferd.runtime.server.usage import Room

NOTICED = 2**20  # less growth than this is not looked into
STEP = 0.005  # of all memory: by this much a record must be beaten
RECORDS = 3
SHORT, CRITICAL = 0.15, 0.04  # of all memory, still free
# What libzmq's threads may hold: calls wait there while the worker is busy.
MAX_RECEIVED, MORE_PER_SESSION = 64 * 2**20, 2**19
# Each costs the kernel memory that no sample shows, and `ulimit -n` may allow half a million.
MAX_OPENED, OPEN_PER_SESSION = 8192, 2


class Verdict(NamedTuple):
    reason: str  # reads on from "the worker ..."
    at_once: bool = False  # there is no time to finish its requests


class Work(NamedTuple):
    requests: int  # answered so far
    busy: bool
    sessions: int


class Growth:
    """`start` is the worker's own memory once it has loaded."""

    def __init__(self, start: int, faults: tuple[int, int]) -> None:
        self._start = self._record = self._mark = start
        self._faults = faults
        self._records = 0
        self._requests = 0  # that it had answered at the last record
        self._received = 0

    def has_grown(self, private: int) -> bool:
        """Whether `on_growth` is due."""
        if private < self._mark:
            self._received = max(self._received - (self._mark - private), 0)
            self._mark = private
        return private >= self._mark + NOTICED

    def on_growth(
        self, private: int, room: Room, faults: tuple[int, int], work: Work
    ) -> Verdict | None:
        """`faults` are the page faults of libzmq's threads, and of all threads."""
        rise, self._mark = private - self._mark, private
        (by_zeromq, by_all), self._faults = map(int.__sub__, faults, self._faults), faults
        if 2 * by_zeromq > by_all > 0:
            self._received += rise
        is_record = private >= self._record + STEP * room.total
        if is_record:
            # One long request may take its memory over many samples.
            self._records += not work.busy or work.requests != self._requests
            self._record, self._requests = private, work.requests
        grown = f"grew from {_mb(self._start)} to {_mb(private)}"
        left = f"{grown}, with {_mb(room.free)} left of the {_mb(room.total)} of {room.name}"
        critical = room.shared and room.free < CRITICAL * room.total
        if self._received > MAX_RECEIVED + MORE_PER_SESSION * work.sessions:
            return Verdict(f"{grown} on ZeroMQ frames that make no request", critical)
        short = room.free < min(max(SHORT * room.total, 2 * rise), private - self._start)
        if is_record and self._records >= RECORDS and short:
            return Verdict(left, critical)
        if is_record and critical and private - self._start > SHORT * room.total and work.busy:
            return Verdict(left, at_once=True)
        return None

    def on_memory_error(self, private: int, room: Room) -> Verdict | None:
        """A fresh worker would do better if this one has taken more than is left."""
        if private - self._start <= room.free:
            return None
        return Verdict(f"grew from {_mb(self._start)} to {_mb(private)}, and ran out of memory")


class OpenFiles:
    """`start` is how many descriptors the worker has once it has loaded, segments aside."""

    def __init__(self, start: int, limit: int) -> None:
        self._start, self._limit = start, limit

    def is_large(self, table: int) -> bool:
        """Whether `on_count` is due, since counting takes time."""
        return self._is_leak(table, table)

    def on_count(self, total: int, others: int, sessions: int) -> Verdict | None:
        opened = others - self._start - OPEN_PER_SESSION * sessions
        if not self._is_leak(opened, total):
            return None
        return Verdict(f"opened {opened} files or sockets, and has not closed them")

    def _is_leak(self, opened: int, total: int) -> bool:
        return opened > min(MAX_OPENED, max(3 * (self._limit - total), self._limit // 4))


def _mb(size: int) -> str:
    return f"{max(size, 0) / 1e6:.0f} MB"
