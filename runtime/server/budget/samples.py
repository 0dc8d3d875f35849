"""What the server has measured of each worker's process, from outside."""

import math
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from time import monotonic

from inferd.runtime.config.room import kernel_score, read
from inferd.runtime.config.settings import IMPORTANCE
from inferd.runtime.server import usage
from inferd.runtime.server.budget.growth import NOTICED, Growth
from inferd.runtime.server.process import Process
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.server.worker_life import ALIVE
from inferd.runtime.shared import marks

# Counting pages is slow. In between, a change of the private memory is added to the last count.
RECOUNT_AFTER, RECOUNT_CHANGE = 5.0, 8 * 2**20
SCORE_STEP = 10  # a smaller change of oom_score_adj is not written


class Descendants:
    """The processes that plugins have started, by their worker's pid."""

    def __init__(self) -> None:
        self._workers: dict[str, int | None] = {}
        self._newest, self._found = b"", dict[int, list[int]]()

    def find(self) -> dict[int, list[int]]:
        """The list of processes is read only when one has started, or there are some to follow."""
        with suppress(OSError):  # the server may have no descriptor to spare
            if (newest := read("/proc/loadavg").split()[-1]) != self._newest or self._found:
                self._found, self._newest = self._look(), newest
        return self._found

    def _look(self) -> dict[int, list[int]]:
        names = filter(str.isdecimal, os.listdir("/proc"))  # noqa: PTH208
        known, found = self._workers, defaultdict(list)
        self._workers = {n: known[n] if n in known else marks.worker_of(int(n)) for n in names}
        for name, worker in self._workers.items():
            if worker not in (None, int(name)):
                found[worker or 0].append(int(name))
        return found


class Sample:
    """One process, with its descendants."""

    def __init__(self, process: Process) -> None:
        self.process = process
        self.size = usage.Size(0, 0, 0, 0, 0)
        self.growth: Growth | None = None  # once an engine has loaded
        self.busy = False
        self.at_work: list[WorkerRecord] = []  # busy, with no answer since the sample before
        self.beside = 0  # its plugin's shared memory, and its descendants
        self.active_at: dict[WorkerRecord, float] = {}
        self._activity: dict[WorkerRecord, tuple[int, int]] = {}  # its requests and its sessions
        self._answered = 0
        self._shared = 0, 0  # all its shared memory when that was last looked into, and its own
        self._pages = usage.Pages(0, 0), 0, -math.inf  # with the private memory and the time then
        self._trimming: list[WorkerRecord] = []
        self._score = self._engines = 0  # the latter counts those that had loaded

    @property
    def importance(self) -> int:
        return max(IMPORTANCE[each.order.engine.importance] for each in self.process.workers)

    def is_growing(self, now: float) -> bool:
        loading = any(each.state == "loading" for each in self.process.workers)
        return self.growth.rose_at == now if self.growth and not loading else loading

    def take(self, now: float, descendants: list[int]) -> None:
        pid, workers = self.process.pid, self.process.workers
        if pid is None or not self._is_alive() or (size := usage.size_of(pid)) is None:
            return
        if abs(size.shared - self._shared[0]) >= NOTICED:
            self._shared = size.shared, usage.own_shared_of(pid)
        self.size = size
        self.beside = self._shared[1] + sum(usage.pages_of(each).own for each in descendants)
        self._note_activity(now)
        if not self.at_work:  # or another engine's answers would cut one request into many steps
            self._answered = sum(requests for requests, _ in self._activity.values())
        memory = size.private + self.beside
        if self.growth is None:
            self.growth = Growth(memory) if any(each.page for each in workers) else None
        elif len(self._activity) != self._engines or not all(each.page for each in workers):
            self.growth.on_loading(memory)
        else:
            self.growth.on_sample(now, memory, self._answered, self.busy)
        self._engines = len(self._activity)

    def pages(self) -> usage.Pages:
        pages, private, taken = self._pages
        change, now = self.size.private - private, monotonic()
        is_old = now - taken > RECOUNT_AFTER or abs(change) > RECOUNT_CHANGE
        if is_old and self.process.pid and self._is_alive():
            # Both at one moment, or a request's peak would count until the next time.
            self.size = usage.size_of(self.process.pid) or self.size
            pages, change = usage.pages_of(self.process.pid), 0
            self._pages = pages, self.size.private, now
        return usage.Pages(*(max(each + change, 0) + self.beside for each in pages))

    def recount(self) -> None:
        """A process has come or gone, which changes the others' shares."""
        self._pages = *self._pages[:2], -math.inf

    def trim(self) -> None:
        if not self._trimming:
            self._trimming = [each for each in self.process.workers if each.state == "ready"]
            for worker in self._trimming:
                worker.trim()

    def collect_trim(self) -> bool:
        """Say whether a trim has ended since the last time."""
        asked = [each for each in self._trimming if each.state == "ready"]
        left = [each.size_after_trim for each in asked if each.size_after_trim is not None]
        if len(left) < len(asked):
            return False
        self._trimming = []
        if left and self.growth:
            # A worker counts only what is resident.
            self.growth.on_trimmed(self.size.private - self.size.swapped - min(left))
        return bool(left)

    def tell_the_kernel(self, total: int) -> None:
        """Set its oom_score_adj, which discounts the steady part of its own memory.

        That of its descendants is not discounted, since each of them inherits the score.
        """
        if self.growth is None or self.busy:
            return
        steady = min(self.growth.size - self.growth.gradual, self.size.private)
        score = kernel_score(self.importance, steady, total)
        if abs(score - self._score) >= SCORE_STEP:
            self._score = score
            with suppress(OSError):
                Path(f"/proc/{self.process.pid}/oom_score_adj").write_bytes(b"%d" % score)

    def _is_alive(self) -> bool:
        """One that is stuck in a driver may hold the lock on its mappings, and we would wait."""
        return any(each.life.state in ALIVE for each in self.process.workers)

    def _note_activity(self, now: float) -> None:
        before, self._activity, self.busy, self.at_work = self._activity, {}, False, []
        for worker in self.process.workers:
            if page := worker.page:
                requests = page.counts().requests
                busy = bool(page.running().session or page.queued() or page.streams())
                self._activity[worker] = requests, len(worker.sessions)
                joining = not all(each.introduced for each in worker.sessions.values())
                if busy or joining or self._activity[worker] != before.get(worker):
                    self.active_at[worker] = now
                if busy and requests == before.get(worker, (0, 0))[0]:
                    self.at_work.append(worker)
                self.busy = self.busy or busy
        self.active_at = {each: self.active_at[each] for each in self._activity}
