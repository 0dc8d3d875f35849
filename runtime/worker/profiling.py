"""Timing a session's requests, in its worker. `runtime/shared/timings.py` has what is sent."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from inferd.ipc.errors import InvalidInput, LimitExceeded
from inferd.ipc.messages import pack, sendable
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.model.runs import PartRun
from inferd.runtime.model.surplus import trim_heap
from inferd.runtime.shared.log import log
from inferd.runtime.shared.memory import private_memory
from inferd.runtime.shared.page import Page
from inferd.runtime.shared.preload import inherited_for_others
from inferd.runtime.shared.timings import PartTimes, RequestTimes, Timings
from inferd.runtime.worker.session import Job, Session
from inferd.runtime.worker.watching import Watcher, Watchers
from inferd.sdk.kinds import OperatorTime, Profile
from inferd.sdk.plugin import Request

MAX_RECORDS = 100_000  # requests, runs of parts and others' calls, between two collections
MAX_OTHERS = 64  # calls before one request; the latest are kept


class Profiler(Watcher):
    """Times a session's requests. A worker has one at a time."""

    def __init__(self, session: Session, config: EngineConfig, page: Page) -> None:
        super().__init__(session)
        self._config, self._page, self._thread = config, page, threading.get_ident()
        self._open: dict[Request | None, RequestTimes] = {}
        self._running: Request | None = None  # for a plugin that runs a model without saying which
        self._others: deque[tuple[float, float]] = deque(maxlen=MAX_OTHERS)
        self._requests: list[RequestTimes] = []
        self._parts: dict[str, Profile] = {}
        self._names: dict[int, str] = {}  # by the identity of each part
        self._room, self._operators = MAX_RECORDS, False

    @classmethod
    def of(
        cls, session: Session, watchers: Watchers, config: EngineConfig, page: Page
    ) -> "Profiler":
        """The session's profiler, which starts now if it has none."""
        if isinstance(watcher := watchers.of(session), Profiler):
            return watcher
        if refusal := session.refusal(config, "profile"):
            raise InvalidInput(refusal)
        if watcher:
            raise InvalidInput("a session that has been dumped cannot be profiled")
        for other in watchers:
            if isinstance(other, Profiler) and other.session.prepared:
                raise LimitExceeded(f"process {other.session.order.pid} is profiling it already")
        return watchers.add(cls(session, config, page))

    def collect(self, operators: bool) -> bytes:
        """The requests since the last time. With `operators`, each part is profiled once."""
        memory = private_memory() - inherited_for_others(self._config)
        timings, full = Timings(self._requests, self._parts, memory), self._room < 0
        self._requests, self._room, self._operators = [], MAX_RECORDS, operators
        if full:
            raise LimitExceeded(f"a profile holds {MAX_RECORDS} records; send fewer requests")
        return pack(timings)

    def begin(self, request: Request, job: Job) -> Request:
        others, self._running = [*self._others], request
        self._others.clear()
        self._open[request] = RequestTimes(job.arrived, monotonic(), 0.0, [], others)
        return request

    def end(self, request: Request) -> None:
        now, times = monotonic(), self._open.pop(request, None)
        if times is None:  # it began before the profile did
            return
        self._room -= 1 + len(times.others)
        if self._room >= 0:
            shift = self.session.order.clock_offset
            runs = [PartTimes(run.part, run.start - shift, run.end - shift) for run in times.runs]
            others = [(start - shift, end - shift) for start, end in times.others]
            moments = times.arrived - shift, times.start - shift, now - shift
            self._requests.append(RequestTimes(*moments, runs, others))

    def on_hook(self, jobs: Sequence[Job], start: float) -> None:
        self._running = None
        if jobs[0].session is not self.session:
            self._others.append((start, monotonic()))

    def on_part(self, run: PartRun) -> None:
        request = run.request
        if request is None and threading.get_ident() == self._thread:
            request = self._running
        if (times := self._open.get(request)) is None:
            return
        if id(run.part) not in self._names:  # two models may have files of one name
            name = sendable(run.prefix + run.name)
            taken = name in self._names.values()
            self._names[id(run.part)] = f"{name}#{len(self._names)}" if taken else name
        name = self._names[id(run.part)]
        self._room -= 1
        if self._room >= 0:
            times.runs.append(PartTimes(name, run.start, run.end))
        if self._operators and name not in self._parts:
            with self._as_loading():
                self._parts[name] = _profile(run)
            trim_heap()

    @contextmanager
    def _as_loading(self) -> Iterator[None]:
        """Profiling loads the part again, so the watchdog must give it the time of a load."""
        done, until = threading.Event(), monotonic() + self._config.load_timeout

        def show_progress() -> None:
            while not done.wait(0.05) and monotonic() < until:
                self._page.show_progress()

        thread = threading.Thread(target=show_progress, name="inferd-profile")
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join()


def _profile(run: PartRun) -> Profile:
    """No failure here reaches the plugin."""
    try:
        found = run.part.estimate() or run.kernel.profile(run.taken) or Profile("")
        operators = [
            OperatorTime(sendable(each.name), sendable(each.operator), float(each.seconds))
            for each in found.operators
        ]
        return Profile(sendable(found.method), operators, bool(found.estimated))
    except Exception as error:
        log.warning("the operators of a part could not be timed", exc_info=error)
        return Profile(f"Timing its operators failed: {type(error).__name__}: {sendable(error)}")
