"""Watching workers' memory, descriptors and CPU time from outside. `growth` has the rules."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic

from inferd.ipc.loop import Loop
from inferd.runtime.server import usage
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.growth import NOTICED, Growth, OpenFiles, Verdict, Work
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.shared.control import Leaving
from inferd.runtime.shared.log import log

# Seconds between samples: the least while a worker grows, and then twice as many each time.
SHORTEST, LONGEST = 0.02, 0.64


@dataclass
class _Seen:
    cpu_seconds: float = 0.0
    errors: int = 0
    rules: tuple[Growth, OpenFiles] | None = None  # once it has loaded
    shared: int = 0  # when its mappings were last read
    own_shared: int = 0

    def memory(self, pid: int, size: usage.Size) -> int:
        """All that its plugin can have leaked."""
        if abs(size.shared - self.shared) >= NOTICED:
            self.shared, self.own_shared = size.shared, usage.own_shared_of(pid)
        return size.private + self.own_shared


class Watch:
    """The server calls `wake` whenever an engine changes or a session opens."""

    def __init__(self, loop: Loop, engines: Mapping[str, Engine]) -> None:
        self._loop, self._engines = loop, engines
        self._seen: dict[WorkerRecord, _Seen] = {}
        self._cpu_seconds: dict[str, float] = defaultdict(float)
        self._interval, self._sampled = SHORTEST, 0.0
        self._timer = loop.call_later(0, self._tick)

    def wake(self) -> None:
        self._interval = SHORTEST
        self._timer.cancel()
        self._timer = self._loop.call_later(self._sampled + SHORTEST - monotonic(), self._tick)

    def cpu_seconds(self, engine: Engine) -> float:
        """Of all the workers that it has had. A dead one counts up to its last sample."""
        for worker in engine.workers:
            if worker.pid is not None:
                seen = self._seen.setdefault(worker, _Seen())
                now = max(worker.cpu_seconds(), seen.cpu_seconds)
                self._cpu_seconds[engine.name] += now - seen.cpu_seconds
                seen.cpu_seconds = now
        return self._cpu_seconds[engine.name]

    def _tick(self) -> None:
        self._interval, self._sampled = min(2 * self._interval, LONGEST), monotonic()
        engines = [engine for engine in self._engines.values() if engine.workers]
        for engine in engines:
            self.cpu_seconds(engine)
            for worker in tuple(engine.workers):
                if worker.state in ("ready", "leaving") and (verdict := self._judge(worker)):
                    _replace(engine, worker, verdict)
        self._seen = {worker: seen for worker, seen in self._seen.items() if worker.state != "gone"}
        for name in self._cpu_seconds.keys() - self._engines.keys():
            del self._cpu_seconds[name]
        if engines:
            self._timer = self._loop.call_later(self._interval, self._tick)

    def _judge(self, worker: WorkerRecord) -> Verdict | None:
        pid, page = worker.pid, worker.page
        if pid is None or page is None or (size := usage.size_of(pid)) is None:
            return None
        seen = self._seen[worker]
        memory = seen.memory(pid, size)
        growth, files = seen.rules = seen.rules or (
            Growth(memory, usage.page_faults(pid)),
            OpenFiles(usage.descriptors_of(pid)[1], usage.descriptor_limit(pid)),
        )
        counts, verdict = page.counts(), None
        if growth.has_grown(memory):
            self._interval = SHORTEST
            room, faults = usage.room_for(pid, size), usage.page_faults(pid)
            work = Work(counts.requests, bool(page.running().session), len(worker.sessions))
            verdict = growth.on_growth(memory, room, faults, work)
        # Where an allocation fails instead of calling the kernel's killer, growth just stops.
        errors, seen.errors = counts.errors - seen.errors, counts.errors
        if not verdict and errors and "MemoryError" in page.last_error():
            verdict = growth.on_memory_error(memory, usage.room_for(pid, size))
        if not verdict and files.is_large(size.table):
            verdict = files.on_count(*usage.descriptors_of(pid), len(worker.sessions))
        return verdict


def _replace(engine: Engine, worker: WorkerRecord, verdict: Verdict) -> None:
    reason, ready = f"it {verdict.reason}", worker.state == "ready"
    if verdict.at_once:
        if not ready:
            log.error("%s %s; killing it", worker, verdict.reason)
        worker.kill(verdict.reason)
    elif ready:
        log.warning("%s %s; replacing it", worker, verdict.reason)
        engine.on_leaving(Leaving(reason, idle=False))
        worker.drain(reason)
