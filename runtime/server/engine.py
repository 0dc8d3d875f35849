"""An engine moves its workers towards the wanted number, and gives them sessions."""

import math
from functools import partial
from time import monotonic

from inferd.ipc.errors import InferdError, LimitExceeded, LoadFailed
from inferd.ipc.messages import EngineInfo
from inferd.runtime.config.settings import Config, EngineConfig
from inferd.runtime.server import descriptors
from inferd.runtime.server.admission import Admission
from inferd.runtime.server.clients import SessionRecord
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine_files import EngineFiles, Undo
from inferd.runtime.server.engine_life import ACTIVE, EngineLife, LoadFailure, State
from inferd.runtime.server.sharing import process_for
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.shared.control import Leaving, Loaded
from inferd.runtime.shared.log import log
from inferd.runtime.shared.page import Tally
from inferd.runtime.store.snapshot import Snapshot

UNCACHE_AFTER = 1.0  # by when a service that is stopping has gone, and need not wait for the disk


class Engine:
    def __init__(self, context: Context, name: str, service: Config) -> None:
        self.name = name
        self.files = EngineFiles(context, name, service)
        self.life = EngineLife()
        self.workers: list[WorkerRecord] = []
        self.waiting: list[SessionRecord] = []  # for want of a worker that is loading or ready
        self.error: str | None = None  # the latest
        self.info: EngineInfo | None = None
        self.tally = Tally()
        self.admission = Admission(context, name, self._on_admission)
        self.may_share = True  # unless it is a candidate that will not be needed
        self._context = context
        self._undo: Undo | None = None  # while it tries its last good version, for want of room

    def __str__(self) -> str:
        return f"engine {self.name!r}"

    @property
    def config(self) -> EngineConfig:
        return self.files.setup.engine

    @property
    def is_candidate(self) -> bool:
        """Say whether a reload is only trying it, so that no client sees it."""
        return not self._context.is_serving(self)

    @property
    def state(self) -> str:
        if any(worker.state == "ready" for worker in self.workers):
            return "ready"
        if self.life.state is State.PARKED:
            return "failed"
        if self.life.state in (State.IDLE, State.PAUSED_IDLE, State.RETIRED):
            return "idle"
        stuck = any(worker.state == "stuck" for worker in self.workers)
        return "restarting" if stuck or self.life.state is State.RESTARTING else "loading"

    @property
    def problem(self) -> str | None:
        """Say why it is not healthy: it cannot answer, or not from the files that are meant."""
        if self.state in ("failed", "restarting"):
            return "; ".join(filter(None, dict.fromkeys([self.error, self.files.holding.outdated])))
        if missing := self.files.missing_model():
            return self._lack_of_room or f"the model {missing} is missing"
        return self._lack_of_room or self.files.holding.outdated

    @property
    def can_start(self) -> bool:
        """Say whether it has the room and the files to load, as far as is known."""
        return not self._lack_of_room and (not self.files.missing_model() or self.files.has_older)

    @property
    def may_turn_back(self) -> bool:
        """Say whether it is only trying its last good version."""
        return self._undo is not None

    @property
    def session_records(self) -> list[SessionRecord]:
        return [each for worker in self.workers for each in worker.sessions.values()] + self.waiting

    @property
    def sessions(self) -> int:
        return len(self.session_records)

    @property
    def settled(self) -> bool:
        """Say whether it has finished starting, for better or worse."""
        if self.state == "ready":
            return not any(worker.state == "loading" for worker in self.workers)
        return self.state in ("failed", "idle") or (bool(self.workers) and self.stopped)

    @property
    def stopped(self) -> bool:
        """Say whether no worker is left to wait for. One that is stuck may never exit."""
        return all(worker.state == "stuck" for worker in self.workers)

    @property
    def _lack_of_room(self) -> str | None:
        refusal = None if self.workers else self.admission.refusal
        return refusal and f"there is no room to load it: {refusal}"

    @property
    def _title(self) -> str:
        return f"the new version of {self}" if self.is_candidate else str(self)

    def start(self) -> None:
        self.life.on_wanted(monotonic())
        self._reconcile()

    def open(self, session: SessionRecord) -> None:
        self.waiting.append(session)
        self.start()

    def retire(self, reason: str) -> None:
        """Drain every worker, for good."""
        self.life.on_retired()
        self.stop(reason)
        self.files.release()
        for session in self.waiting:
            self._context.loop.post(partial(self._context.place, session))
        self.waiting.clear()

    def stop(self, reason: str) -> None:
        """Drain every worker. The next session starts them again."""
        self.life.on_unwanted()
        self._drain(reason)

    def pause(self, reason: str) -> None:
        """Drain every worker, and let sessions wait until `resume`."""
        self.life.on_paused()
        self._drain(reason)

    def resume(self) -> None:
        self.life.on_resumed()
        self._reconcile()

    def is_needed(self, old: "Engine | None") -> bool:
        """Say whether this candidate is to have workers once it has taken over from `old`."""
        return self.config.preload or (old is not None and old.state != "idle")

    def succeed(self, old: "Engine | None") -> None:
        """End the trial."""
        self.may_share = True
        if old is not None:
            old.tally.pages |= self.tally.pages
            self.tally = old.tally
        if self.is_needed(old):
            self.start()
        else:
            self.stop("it is not in use")

    def offer(self, snapshot: Snapshot) -> None:
        """A worker has loaded the originals. The first to do so decides what all of them serve."""
        if self.files.snapshot is None and self.life.state is not State.RETIRED:
            self.files.on_loaded(snapshot)
            if not self.is_candidate:
                self._context.on_accepted()
        accepted = self.files.snapshot
        for worker in tuple(self.workers):
            if worker.snapshot and not (accepted and accepted.copies == worker.snapshot.copies):
                worker.drain("another worker loaded a different file")

    def move_apart(self, reason: str) -> None:
        """Give it a process of its own, until its files change."""
        log.error("%s moves to a process of its own: %s", self, reason)
        self.files.holding.apart = reason
        if not self.is_candidate:
            self._context.on_accepted()

    def on_loaded(self, worker: WorkerRecord, loaded: Loaded) -> None:
        assert worker.page is not None
        self.tally.pages.add(worker.page)
        if worker.state == "ready":
            self.info = loaded.info
            log.info("%s is ready", worker)
            self.life.on_loaded()
            if self._undo:
                log.error("%s serves its last good version: %s", self, self.files.holding.outdated)
                self._context.on_accepted()
            self._end_trial()
            self._context.on_engine_changed()

    def on_unchanged(self) -> None:
        """A reload has found that its version, if it has one, is what is configured."""
        if not self.files.snapshot:  # so the estimate is of files that may have gone
            self.admission.expected = 0
        self._end_trial()
        self.files.on_unchanged()

    def on_leaving(self, notice: Leaving) -> None:
        if notice.idle:
            self.life.on_unwanted()
        else:
            self.tally.restarts += 1
            self.error = f"a worker was replaced: {notice.reason}"
            self.life.on_worker_lost()

    def on_stuck(self, worker: WorkerRecord) -> None:
        self.error = f"worker {worker.pid} was killed and is stuck in the kernel"
        log.error("%s is stuck in the kernel; its replacement waits for it", worker)
        self._context.on_engine_changed()

    def on_exit(self, worker: WorkerRecord, cause: str, in_request: bool) -> None:
        self.workers.remove(worker)
        if worker.page is not None:
            in_request = in_request or worker.page.counts().requests > 0
            self.tally.retire(worker.page)
        if not worker.life.asked_to_leave:
            self._after_death(worker, cause, in_request)
        elif self.life.state is State.IDLE:
            self._context.loop.call_later(UNCACHE_AFTER, self._uncache)
        self._reconcile()
        self._context.on_engine_changed()

    def _uncache(self) -> None:
        if self.life.state is State.IDLE and not self.workers:
            self.files.uncache()

    def _drain(self, reason: str) -> None:
        for worker in tuple(self.workers):
            worker.drain(reason)

    def _after_death(self, worker: WorkerRecord, cause: str, was_used: bool) -> None:
        now, life = monotonic(), self.life
        if worker.life.ready_since is not None:
            self.error = f"the worker {cause}"
            log.error("%s %s", worker, cause)
            life.on_death(now, now - worker.life.ready_since, was_used)
        else:
            failure = worker.load_error
            text = failure.message if failure else f"the worker {cause} while it loaded"
            repeated, self.error = life.last_load_failed and text == self.error, text
            reason = "for the same reason" if repeated else text
            log.error("%s cannot load: %s", self._title, reason)
            kind: LoadFailure = "error" if failure else "crash"
            life.on_load_failure(
                "timeout" if worker.life.hang else kind, now, self.state == "ready"
            )
            if not self.is_candidate and self._has_other_files(worker, text):
                life.on_other_files()
                self._context.on_accepted()
        if life.state is not State.PARKED:
            self.tally.restarts += 1
            self._context.loop.call_later(life.not_before - now, self._reconcile)
        elif not self.is_candidate:
            log.error("%s is parked as failed", self)

    def _has_other_files(self, failed: WorkerRecord, error: str) -> bool:
        if failed.load_error and failed.load_error.by_store and self.files.on_store_failed(error):
            return True
        if self._undo and self.life.state is State.PARKED and not self.workers:
            self.admission.rule_out()
            self._turn_back_if_stopped()
            return True
        if self.life.state is not State.PARKED or not self.files.on_load_failed(error):
            return False
        self.admission.expected = 0  # that was the size of the files that have failed
        self._end_trial()
        for worker in tuple(self.workers):
            if worker.state == "loading":
                worker.drain("it loads the files that have failed")
        return True

    def _on_files_checked(self) -> None:
        if not self.is_candidate:
            self._context.on_accepted()
        self._reconcile()
        self._context.on_engine_changed()

    def _on_admission(self) -> None:
        if self.admission.refusal is None or self._tries_a_smaller_version():
            self._reconcile()
        elif self._lack_of_room:
            self.error = self._lack_of_room
            log.error("%s cannot start: %s", self._title, self.error)
            self.life.on_unwanted()
            self._turn_back_if_stopped()
            while self.waiting:
                self.waiting.pop().refuse(LimitExceeded(f"{self} cannot start: {self.error}"))
        self._context.on_engine_changed()

    def _tries_a_smaller_version(self) -> bool:
        """After a restart, an update that does not fit must not keep the last good version out."""
        lack = self._lack_of_room
        if not lack or self.is_candidate or not (undo := self.files.try_last_good(lack)):
            return False
        if self.admission.turn_to(self.config, self.files.model_size()):
            self._undo = undo
            return True
        undo()
        return False

    def _turn_back_if_stopped(self) -> None:
        """The last good version has not loaded, so the shortage says nothing against the update."""
        if self._undo and not self.workers and self.life.state not in (*ACTIVE, State.RETIRED):
            self._undo()
            self._undo = None
            self.admission.turn_back()
            self._context.on_accepted()

    def _end_trial(self) -> None:
        self._undo = None
        self.admission.on_settled()

    def _reconcile(self) -> None:
        refusal = self._spawn()
        self._turn_back_if_stopped()
        if self.state == "failed":
            refusal = LoadFailed(f"{self} cannot load: {self.error}")
        open_workers = [each for each in self.workers if each.state in ("loading", "ready")]
        if self.life.last_load_failed:  # then a worker that is loading is a poor bet
            open_workers = [each for each in open_workers if each.state == "ready"] or open_workers
        while self.waiting and (open_workers or refusal):
            session = self.waiting.pop(0)
            if open_workers and self.state != "failed":
                min(open_workers, key=lambda worker: len(worker.sessions)).add(session)
            elif refusal:
                session.refuse(refusal)

    def _spawn(self) -> InferdError | None:
        """Start the workers that are missing. Say why, if that leaves the engine with none."""
        # A worker that is leaving counts until it is gone: it may hold a device, or the memory.
        context = self._context
        while self.life.may_spawn(monotonic()) and len(self.workers) < self.config.workers:
            if not self.files.is_checked(self._on_files_checked):
                break
            if not self.admission.is_granted(
                self.config, self.files.model_size(), self.is_candidate
            ):
                break
            limit = math.inf if self.is_candidate else context.config.max_workers
            shares = bool(self.config.process) and self.may_share and not self.files.holding.apart
            try:
                process = process_for(
                    context, self.config, shares, bool(self.files.snapshot), limit
                )
                if shortage := descriptors.shortage(descriptors.WORK):
                    raise shortage
                self.workers.append(WorkerRecord(context, self.files.order(), self, process))
            except (LimitExceeded, OSError) as error:
                if self.workers:
                    break
                self.life.on_unwanted()
                self.error = str(error)
                return LimitExceeded(f"{self} cannot start: {error}")
        return None
