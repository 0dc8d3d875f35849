"""The rules for leaks that harm a worker although the device has memory left. Samples go in.

Each reason reads on from "the worker ...". `budget` has the rules for memory that runs short.
"""

# What libzmq's threads may hold: calls wait there while the worker is busy.
MAX_RECEIVED, MORE_PER_SESSION = 64 * 2**20, 2**19
# Each costs the kernel memory that no sample shows, and `ulimit -n` may allow half a million.
MAX_OPENED, OPEN_PER_SESSION = 8192, 2


class Frames:
    """What libzmq's threads have taken. `faults` are their page faults, and all threads'."""

    def __init__(self, size: int, faults: tuple[int, int]) -> None:
        self.size, self._faults, self._received = size, faults, 0

    def on_change(self, size: int, faults: tuple[int, int], sessions: int) -> str | None:
        rise, self.size = size - self.size, size
        (by_zeromq, by_all), self._faults = map(int.__sub__, faults, self._faults), faults
        if rise < 0 or 2 * by_zeromq > by_all > 0:
            self._received = max(self._received + rise, 0)
        if self._received <= MAX_RECEIVED + MORE_PER_SESSION * sessions:
            return None
        return f"grew by {self._received / 1e6:.0f} MB on ZeroMQ frames that make no request"


class OpenFiles:
    """`start` is how many descriptors the worker has once it has loaded, segments aside."""

    def __init__(self, start: int, limit: int) -> None:
        self._start, self._limit = start, limit

    def is_large(self, table: int) -> bool:
        """Say whether `on_count` is due, since counting takes time."""
        return self._is_leak(table, table)

    def on_count(self, total: int, others: int, sessions: int) -> str | None:
        opened = others - self._start - OPEN_PER_SESSION * sessions
        if not self._is_leak(opened, total):
            return None
        return f"opened {opened} files or sockets, and has not closed them"

    def _is_leak(self, opened: int, total: int) -> bool:
        return opened > min(MAX_OPENED, max(3 * (self._limit - total), self._limit // 4))
