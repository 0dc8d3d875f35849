"""Telling a hung worker from a slow one."""

from contextlib import suppress
from pathlib import Path


class Watchdog:
    """Adds up the time for which a worker shows no progress, from samples.

    Time that the worker spent waiting for a CPU does not count, so load cannot get it killed.
    """

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self.interval = min(max(limit / 10, 0.01), 1.0)
        self.stalled = 0.0
        self._progress: int | None = None
        self._time = 0.0
        self._waits: dict[str, float] | None = None

    def moved(self, progress: int) -> bool:
        """Note the worker's progress mark, and say whether it has changed."""
        if progress == self._progress:
            return False
        self._progress, self._waits, self.stalled = progress, None, 0.0
        return True

    def hung(self, now: float, waits: dict[str, float]) -> bool:
        """Note a sample with no progress. `waits` has each thread's total wait for a CPU."""
        if self._waits is not None:
            before = self._waits
            waited = max((wait - before.get(tid, 0) for tid, wait in waits.items()), default=0)
            # The kernel books a wait when it ends, so one sample may be negative. And a long gap
            # between samples means that we were stopped ourselves, perhaps along with the worker.
            self.stalled += min(now - self._time, 3 * self.interval) - waited
        self._time, self._waits = now, waits
        return self.stalled >= self.limit


def cpu_waits(pid: int) -> dict[str, float]:
    """Seconds on a run queue, by thread. Empty on a kernel without CONFIG_SCHED_INFO."""
    waits = {}
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                waits[task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    return waits
