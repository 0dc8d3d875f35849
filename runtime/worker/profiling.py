"""Timing a session's requests, in its worker. `runtime/timings.py` has what is sent.

A worker that is not profiled must not even ask whether it is. So for as long as a profile lasts,
timed versions stand in for the kernels of the models, and for the methods that run calls.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from time import monotonic
from typing import Any, ClassVar

from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput, LimitExceeded
from inferd.ipc.messages import Dump, pack, sendable
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.model.pipeline import Part
from inferd.runtime.model.surplus import trim_heap
from inferd.runtime.shared.log import log
from inferd.runtime.shared.memory import private_memory
from inferd.runtime.shared.page import Page
from inferd.runtime.shared.preload import inherited_for_others
from inferd.runtime.shared.timings import PartRun, RequestTimes, Timings
from inferd.runtime.worker.session import Job, Session
from inferd.sdk.kinds import Empty, Kernel, OperatorTime, Profile
from inferd.sdk.plugin import Request

MAX_RECORDS = 100_000  # requests, runs of parts and others' calls, between two collections
MAX_OTHERS = 64  # calls before one request; the latest are kept

_RUNNERS = ("run", "run_batch")  # the methods of `Hooks` that run calls


class _Timed(Kernel):
    def __init__(self, kernel: Kernel, on_run: Callable[[Sequence[Any], float, float], None]):
        self._kernel, self._on_run = kernel, on_run

    def run(self, inputs: Sequence[Any], empty: Empty) -> Sequence[NDArray[Any]]:
        start = monotonic()
        results = self._kernel.run(inputs, empty)
        self._on_run(inputs, start, monotonic())
        return results


class Profiler:
    """Watches a session's requests. A worker has one at a time."""

    behind = False
    _active: ClassVar["Profiler | None"] = None

    def __init__(
        self, session: Session, config: EngineConfig, hooks: Any, models: Sequence[Any], page: Page
    ) -> None:
        self._session, self._config, self._page = session, config, page
        self._hooks, self._models, self._thread = hooks, models, threading.get_ident()
        self._open: dict[Request | None, RequestTimes] = {}
        self._running: Request | None = None  # for a plugin that runs a model without saying which
        self._others: deque[tuple[float, float]] = deque(maxlen=MAX_OTHERS)
        self._requests: list[RequestTimes] = []
        self._parts: dict[str, Profile] = {}
        self._names: dict[int, str] = {}  # by the identity of each part
        self._room, self._operators = MAX_RECORDS, False
        for model in models:
            model.observe(self._observe)
        for name in _RUNNERS:
            setattr(hooks, name, partial(self._time_call, getattr(hooks, name)))

    @classmethod
    def of(cls, session: Session, config: EngineConfig, *others: Any) -> "Profiler":
        """The session's, which starts now if it has none."""
        if isinstance(session.watcher, Profiler):
            return session.watcher
        if refusal := session.refusal(config, "profile"):
            raise InvalidInput(refusal)
        if session.watcher:
            raise InvalidInput("a session that has been dumped cannot be profiled")
        if cls._active:
            raise LimitExceeded(f"process {cls._active._session.order.pid} is profiling it already")
        session.watcher = cls._active = profiler = cls(session, config, *others)
        return profiler

    def collect(self, operators: bool) -> bytes:
        """The requests since the last time. With `operators`, each part is profiled once."""
        memory = private_memory() - inherited_for_others(self._config)
        timings, full = Timings(self._requests, self._parts, memory), self._room < 0
        self._requests, self._room, self._operators = [], MAX_RECORDS, operators
        if full:
            raise LimitExceeded(f"a profile holds {MAX_RECORDS} records; send fewer requests")
        return pack(timings)

    def follow(self, order: Dump) -> None:
        if order.id:
            self._session.end("a session that is being profiled cannot be dumped")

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
            shift = self._session.order.clock_offset
            runs = [PartRun(run.part, run.start - shift, run.end - shift) for run in times.runs]
            others = [(start - shift, end - shift) for start, end in times.others]
            moments = times.arrived - shift, times.start - shift, now - shift
            self._requests.append(RequestTimes(*moments, runs, others))

    def stop(self) -> None:
        self._session.watcher = Profiler._active = None
        for model in self._models:
            model.observe(None)
        for name in _RUNNERS:
            delattr(self._hooks, name)

    def _time_call(self, run: Callable[[Any], None], work: Job | Sequence[Job]) -> None:
        start = monotonic()
        run(work)
        self._running = None
        if not isinstance(work, Job) or work.session is not self._session:
            while self._others and self._others[-1][0] >= start:  # the calls inside a batch
                self._others.pop()
            self._others.append((start, monotonic()))

    def _observe(self, request: Request | None, name: str, part: Part, kernel: Kernel) -> Kernel:
        if request is None and threading.get_ident() == self._thread:
            request = self._running
        if (times := self._open.get(request)) is None:
            return kernel
        if id(part) not in self._names:  # two models may have files of one name
            taken = sendable(name) in self._names.values()
            self._names[id(part)] = sendable(f"{name}#{len(self._names)}" if taken else name)
        return _Timed(kernel, partial(self._on_run, times, part, kernel))

    def _on_run(
        self,
        times: RequestTimes,
        part: Part,
        kernel: Kernel,
        inputs: Sequence[Any],
        start: float,
        end: float,
    ) -> None:
        name = self._names[id(part)]
        self._room -= 1
        if self._room >= 0:
            times.runs.append(PartRun(name, start, end))
        if self._operators and name not in self._parts:
            with self._as_loading():
                self._parts[name] = _profile(part, kernel, inputs)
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


def _profile(part: Part, kernel: Kernel, inputs: Sequence[Any]) -> Profile:
    """No failure here reaches the plugin."""
    try:
        found = part.estimate() or kernel.profile(inputs) or Profile("")
        operators = [
            OperatorTime(sendable(each.name), sendable(each.operator), float(each.seconds))
            for each in found.operators
        ]
        return Profile(sendable(found.method), operators, bool(found.estimated))
    except Exception as error:
        log.warning("the operators of a part could not be timed", exc_info=error)
        return Profile(f"Timing its operators failed: {type(error).__name__}: {sendable(error)}")
