"""Watching workers from outside: their memory for its owner, their other leaks, and CPU time."""

from collections import defaultdict, deque
from collections.abc import Mapping
from time import monotonic, thread_time

from inferd.runtime.server import usage
from inferd.runtime.server.budget.growth import NOTICED
from inferd.runtime.server.budget.owner import MemoryOwner, replace
from inferd.runtime.server.budget.samples import Sample
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.leaks import Frames, OpenFiles
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.shared.log import log

# Seconds between samples: the least while a worker grows, and then twice as many each time.
SHORTEST, LONGEST = 0.02, 0.64
# Where a core is slow, samples come less often, so that they take no more of it than this.
CPU_SHARE = 0.1
# A device with little room also gets glances at what is left, before a leak of this many bytes a
# second could take it all.
FASTEST_LEAK, SHORTEST_GLANCE = 2**30, 0.08


class _Leaks:
    """The rules of `leaks`, for one process that has loaded."""

    def __init__(self, pid: int, sample: Sample) -> None:
        self._pid, self._sample, self._errors = pid, sample, 0
        self._frames = Frames(sample.size.private, usage.page_faults(pid))
        self._files = OpenFiles(usage.descriptors_of(pid)[1], usage.descriptor_limit(pid))

    def find(self, free: int) -> str | None:
        pid, size, workers = self._pid, self._sample.size, self._sample.process.workers
        sessions, found = sum(len(each.sessions) for each in workers), None
        if abs(size.private - self._frames.size) >= NOTICED:
            found = self._frames.on_change(size.private, usage.page_faults(pid), sessions)
        if not found and self._files.is_large(size.table):
            found = self._files.on_count(*usage.descriptors_of(pid), sessions)
        return found or self._out_of_memory(free)

    def _out_of_memory(self, free: int) -> str | None:
        """Where an allocation fails instead of calling the kernel's killer, growth just stops."""
        sample = self._sample
        pages = [each.page for each in sample.process.workers if each.page]
        before, self._errors = self._errors, sum(each.errors() for each in pages)
        if self._errors > before and any("MemoryError" in each.last_error() for each in pages):
            left = min(usage.address_room(self._pid, sample.size), free)
            if sample.growth and sample.growth.grown > left:  # so a fresh worker would do better
                return f"grew by {sample.growth.grown / 1e6:.0f} MB, and ran out of memory"
        return None


class Watch:
    """The server calls `wake` whenever an engine changes or a session opens."""

    def __init__(self, context: Context, engines: Mapping[str, Engine]) -> None:
        self.memory = MemoryOwner(context, engines, self.wake)
        self._loop, self._engines = context.loop, engines
        self._leaks: dict[Sample, _Leaks] = {}
        self._counted: dict[WorkerRecord, float] = {}  # of each one's CPU time
        self._cpu_seconds: dict[str, float] = defaultdict(float)
        self._interval, self._sampled, self._spare = SHORTEST, 0.0, 0
        self._costs = deque([0.0], maxlen=3)  # the CPU time of the latest samples
        self._timer = self._loop.call_later(0, self._tick)

    def wake(self) -> None:
        self._interval = self._shortest()
        self._timer.cancel()
        self._timer = self._loop.call_later(self._left(), self._tick)

    def cpu_seconds(self, engine: Engine) -> float:
        """Count that of all the workers that it has had, a dead one up to its last sample."""
        for worker in engine.workers:
            before = self._counted.get(worker, 0.0)
            self._counted[worker] = max(worker.cpu_seconds(), before)
            self._cpu_seconds[engine.name] += self._counted[worker] - before
        return self._cpu_seconds[engine.name]

    def _shortest(self) -> float:
        """Give the least interval. A single costly sample, which counts pages, changes nothing."""
        return min(max(min(self._costs) / CPU_SHARE, SHORTEST), LONGEST)

    def _left(self) -> float:
        return self._sampled + self._interval - monotonic()

    def _tick(self) -> None:
        started = thread_time()
        self._interval, self._sampled = min(2 * self._interval, LONGEST), monotonic()
        for engine in self._engines.values():
            self.cpu_seconds(engine)
        self._counted = {each: cpu for each, cpu in self._counted.items() if each.state != "gone"}
        for name in self._cpu_seconds.keys() - self._engines.keys():
            del self._cpu_seconds[name]
        under_way = self.memory.review(self._sampled, hard := self.memory.hard_rooms())
        samples = [*self.memory.samples.values()]
        self._find_leaks(samples, min(hard).free)
        self._costs.append(thread_time() - started)
        if under_way or any(each.is_growing(self._sampled) for each in samples):
            self._interval = self._shortest()
        self._spare = min(each.spare for each in hard)
        self._timer.cancel()
        if under_way or samples or any(each.admission.refusal for each in self._engines.values()):
            self._wait()

    def _wait(self) -> None:
        left = self._left()
        safe = max(self._spare / FASTEST_LEAK, SHORTEST_GLANCE)
        if safe < left:
            self._timer = self._loop.call_later(safe, self._glance)
        else:
            self._timer = self._loop.call_later(left, self._tick)

    def _glance(self) -> None:
        if min(each.spare for each in self.memory.hard_rooms()) < self._spare - 4 * NOTICED:
            self._tick()
        else:
            self._wait()

    def _find_leaks(self, samples: list[Sample], free: int) -> None:
        known, self._leaks = self._leaks, {}
        for sample in samples:
            process = sample.process
            if process.pid and sample.growth and any(w.state == "ready" for w in process.workers):
                leaks = self._leaks[sample] = known.get(sample) or _Leaks(process.pid, sample)
                if reason := leaks.find(free):
                    log.warning("%s %s; replacing it", process.workers[0], reason)
                    replace(process, reason)
