"""An engine: moves its workers towards the wanted number, and gives them sessions."""

import os
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from msgspec.structs import replace

from inferd.ipc.errors import InferdError, LimitExceeded, LoadFailed
from inferd.ipc.loop import Timer
from inferd.ipc.messages import EngineInfo
from inferd.runtime import page
from inferd.runtime.backoff import Backoff, LoadFailure
from inferd.runtime.clients import SessionRecord
from inferd.runtime.control import Leaving, Load, Loaded
from inferd.runtime.handle import WorkerHandle
from inferd.runtime.log import log
from inferd.runtime.settings import Config
from inferd.runtime.snapshot import Snapshot, Stamp

if TYPE_CHECKING:
    from inferd.runtime.server import Server


class Engine:
    def __init__(
        self, server: "Server", name: str, service: Config, on_trial: bool = False
    ) -> None:
        self.server = server
        self.name = name
        self.service = service
        self.config = service.engines[name]
        self.workers: list[WorkerHandle] = []
        self.waiting: list[SessionRecord] = []  # for want of a worker that is loading or ready
        self.wanted = False
        self.retired = False
        self.error: str | None = None  # the latest
        self.on_trial = on_trial  # a reload's candidate, which no client sees yet
        self.model: Snapshot | None = None
        self.info: EngineInfo | None = None
        self.code: Stamp | None = None
        self.tally = page.Tally()
        self._ailing = False  # whether no worker has loaded since that error
        self._paused = False
        self._backoff = Backoff()
        self._delay: Timer | None = None

    def __str__(self) -> str:
        return f"engine {self.name!r}"

    @property
    def state(self) -> str:
        if any(worker.state == "ready" for worker in self.workers):
            return "ready"
        if self._backoff.parked_at is not None:
            return "failed"
        if not self.wanted:
            return "idle"
        return "restarting" if self._ailing else "loading"

    @property
    def sessions(self) -> int:
        return sum(len(worker.sessions) for worker in self.workers) + len(self.waiting)

    @property
    def settled(self) -> bool:
        """Whether it has finished starting, for better or worse."""
        loading = any(worker.state == "loading" for worker in self.workers)
        return self.state in ("failed", "idle") or (self.state == "ready" and not loading)

    def load_order(self, survey: bool = False) -> Load:
        server, service = self.server, replace(self.service, engines={})
        return Load(
            self.name, self.config, service, str(server.folder), server.source.folder, survey
        )

    def start(self) -> None:
        self.wanted = self._backoff.may_try(monotonic())
        self._reconcile()

    def open(self, session: SessionRecord) -> None:
        self.waiting.append(session)
        self.start()

    def retire(self, reason: str) -> None:
        """Drain every worker, for good."""
        self.retired = True
        self.stop(reason)
        if self.model is not None:
            os.close(self.model.fd)
            self.model = None
        for session in self.waiting:
            self.server.loop.post(partial(self.server.place, session))
        self.waiting.clear()

    def stop(self, reason: str) -> None:
        """Drain every worker. The next session starts them again."""
        self.wanted = False
        for worker in tuple(self.workers):
            worker.drain(reason)

    def pause(self, reason: str) -> None:
        """Drain every worker, and let sessions wait until `resume`."""
        self._paused = True
        for worker in tuple(self.workers):
            worker.drain(reason)

    def resume(self) -> None:
        self._paused = False
        self._reconcile()

    def is_needed(self, old: "Engine | None") -> bool:
        """Whether this candidate is to have workers once it has taken over from `old`."""
        return self.config.preload or (old is not None and old.state != "idle")

    def note_error(self, text: str) -> None:
        self.error, self._ailing = text, True

    def succeed(self, old: "Engine | None") -> None:
        """End the trial."""
        self.on_trial = False
        if old is not None:
            old.tally.pages |= self.tally.pages
            self.tally = old.tally
        if self.model is not None:
            self.server.keep(self.name, self.model)
        if self.is_needed(old):
            self.start()
        else:
            self.stop("it is not in use")

    def offer(self, model: Snapshot) -> bool:
        """A worker has loaded its own copy of the model file. Says whether that is the engine's."""
        if self.model is not None or self.retired:
            os.close(model.fd)
            return self.model is not None and self.model.sha256 == model.sha256
        self.model = model
        if not self.on_trial:
            self.server.keep(self.name, model)
        return True

    def on_ready(self, worker: WorkerHandle, loaded: Loaded) -> None:
        self.info, self.code, self._ailing = loaded.info, loaded.code, False
        log.info("worker %d of %s is ready", worker.pid, self)
        self._backoff.on_loaded()
        self.server.on_engine_changed()

    def on_leaving(self, notice: Leaving) -> None:
        if notice.idle:
            self.wanted = False
        else:
            self.tally.restarts += 1
            self.note_error(f"a worker was replaced: {notice.reason}")

    def on_exit(self, worker: WorkerHandle, cause: str, in_request: bool) -> None:
        self.workers.remove(worker)
        served = 0
        if worker.page is not None:
            served = worker.page.words[page.REQUESTS]
            self.tally.retire(worker.page)
        if not worker.asked_to_leave:
            delay = self._after_death(worker, cause, bool(served) or in_request)
            if delay is not None:
                self.tally.restarts += 1
            if delay and self._delay is None:
                self._delay = self.server.loop.call_later(delay, self._end_delay)
        self._reconcile()
        self.server.on_engine_changed()

    def _after_death(self, worker: WorkerHandle, cause: str, was_used: bool) -> float | None:
        now = monotonic()
        if worker.ready_since:
            self.note_error(f"the worker {cause}")
            log.error("worker %d of %s %s", worker.pid, self, cause)
            self.wanted = not self.retired
            return self._backoff.on_death(now - worker.ready_since, was_used)
        text = worker.load_error or f"the worker {cause} while it loaded"
        repeated = self._ailing and text == self.error
        self.note_error(text)
        log.error("%s cannot load: %s", self, "for the same reason" if repeated else text)
        kind: LoadFailure = "timeout" if worker.hang else "error" if worker.load_error else "crash"
        delay = self._backoff.on_load_failure(kind, now, can_park=self.state != "ready")
        if delay is None:
            log.error("%s is parked as failed", self)
            self.wanted = False
        return delay

    def _end_delay(self) -> None:
        self._delay = None
        self._reconcile()

    def _reconcile(self) -> None:
        if self.retired or self._paused:
            return
        refusal = self._spawn()
        if self.state == "failed":
            refusal = LoadFailed(f"{self} cannot load: {self.error}")
        open_workers = [each for each in self.workers if each.state in ("loading", "ready")]
        if self._backoff.troubled:  # then a worker that is loading is a poor bet
            open_workers = [each for each in open_workers if each.state == "ready"] or open_workers
        while self.waiting and (open_workers or refusal):
            session = self.waiting.pop(0)
            if open_workers and self.state != "failed":
                min(open_workers, key=lambda worker: len(worker.sessions)).add(session)
            elif refusal:
                session.refuse(refusal)

    def _spawn(self) -> InferdError | None:
        """Start the workers that are missing. Says why, if that leaves the engine with none."""
        # A worker that is leaving counts until it is gone: it may hold a device, or the memory.
        while self.wanted and self._delay is None and len(self.workers) < self.config.workers:
            limit = self.server.config.max_workers
            try:
                if len(self.server.workers) >= limit and not self.on_trial:
                    raise LimitExceeded(f"the service runs {limit} workers, its max_workers")
                self.workers.append(WorkerHandle(self))
            except (LimitExceeded, OSError) as error:
                if self.workers:
                    break
                self.wanted, self.error = False, str(error)
                return LimitExceeded(f"{self} cannot start: {error}")
        return None
