"""Telling a process that hangs from one that waits for a CPU, which load must not get killed."""

from collections.abc import Mapping

from inferd.runtime.shared.tasks import OWN_TIME, cpu_waits, seconds, stat_of, threads_of

Waits = Mapping[str, float]  # each thread's total wait for a CPU, in seconds


class Watchdog:
    """It adds up the time that a process shows no progress, from a sample every `interval`."""

    def __init__(self, limit: float, interval: float | None = None) -> None:
        self.limit = limit
        self.interval = interval or min(max(limit / 10, 0.01), 1.0)
        self._stalled = 0.0
        self._progress: int | None = None
        self._time = 0.0
        self._waits: Waits | None = None

    def moved(self, progress: int) -> bool:
        """Note the process's progress mark, and say whether it has changed."""
        if progress == self._progress:
            return False
        self._progress, self._waits, self._stalled = progress, None, 0.0
        return True

    def hung(self, now: float, waits: Waits, calls: int = 1) -> bool:
        """Note a sample with no progress, in work that has the time of so many calls."""
        if self._waits is not None:
            before = self._waits
            waited = max((wait - before.get(tid, 0) for tid, wait in waits.items()), default=0)
            # The kernel books a wait when it ends, so one sample may be negative. And a long gap
            # between samples means that we were stopped ourselves, perhaps along with the process.
            self._stalled += min(now - self._time, 3 * self.interval) - waited
        self._time, self._waits = now, waits
        return self._stalled >= self.limit * calls


class WaitMeter:
    """It reads each thread's wait, with the part that the kernel has not booked.

    A background thread may wait for seconds on end, and some kernels book nothing. So a thread that
    is runnable at two samples counts as having waited for as long as it has not run.
    """

    def __init__(self) -> None:
        self._waits: dict[str, float] = {}
        self._runnable: dict[str, float] = {}  # with the time less its CPU time

    def read(self, pid: int | None, now: float) -> Waits:
        booked, before = cpu_waits(pid), self._runnable
        self._runnable = {tid: now - used for tid, used in _runnable(pid).items()}
        for tid in before.keys() & self._runnable.keys():
            self._waits[tid] = self._waits.get(tid, 0) + self._runnable[tid] - before[tid]
        for tid, wait in booked.items():
            self._waits[tid] = max(self._waits.get(tid, 0), wait)
        return dict(self._waits)


def _runnable(pid: int | None) -> dict[str, float]:
    """Give the CPU time of each thread that runs or wants to."""
    stats = {each.name: stat_of(each) for each in threads_of(pid)}
    return {tid: seconds(f[OWN_TIME]) for tid, f in stats.items() if f[:1] == [b"R"]}
