"""The server's status report."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from inferd.ipc.loop import Timer
from inferd.runtime.server import usage
from inferd.runtime.server.clients import ClientRecord
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.watch import Watch
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.server.worker_life import ALIVE
from inferd.runtime.shared import page

COUNT_TIME = 0.2


class Reporter:
    """Only a client knows its own buffers, so a report first asks them all, and waits a little."""

    def __init__(
        self, context: Context, engines: Mapping[str, Engine], restarts: int, watch: Watch
    ) -> None:
        self._context, self._engines, self._watch = context, engines, watch
        self._restarts = restarts
        self._cpu_seconds = 0.0
        self._askers: list[tuple[ClientRecord, int]] = []
        self._awaited: set[ClientRecord] = set()
        self._timer: Timer | None = None

    def ask(self, asker: ClientRecord, question: int) -> None:
        self._askers.append((asker, question))
        for client in self._context.clients:
            if client.ask_for_count():
                self._awaited.add(client)
        if self._timer is None:
            self._timer = self._context.loop.call_later(COUNT_TIME, self._answer)

    def heard_from(self, client: ClientRecord) -> None:
        self._awaited.discard(client)
        if self._timer is not None and not self._awaited:
            self._answer()

    def _answer(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        askers, self._askers, self._timer = self._askers, [], None
        self._awaited.clear()
        engines = {name: _engine(each, self._watch) for name, each in self._engines.items()}
        totals = self._totals([worker for each in engines.values() for worker in each["workers"]])
        reports = {asker: self._report(asker, engines) | totals for asker in dict(askers)}
        for asker, question in askers:
            asker.answer(question, reports[asker])

    def _totals(self, workers: list[dict[str, Any]]) -> dict[str, Any]:
        context = self._context
        memory = [self._watch.memory.overhead(), context.memory.held]
        memory += [each["memory"] for each in workers]
        times = map(usage.cpu_seconds, {*context.own_pids, *(each["pid"] for each in workers)})
        # A process that has just ended is in neither list for a moment.
        reaped = usage.cpu_seconds_of_reaped(os.getppid())
        self._cpu_seconds = max(self._cpu_seconds, sum(times) + reaped)
        return {"memory": sum(memory), "cpu_seconds": self._cpu_seconds}

    def _report(self, asker: ClientRecord, everything: dict[str, Any]) -> dict[str, Any]:
        """A user whom only an `allow` admits sees those engines, and its own clients."""
        who, config = asker.who, self._context.config
        engines = {
            name: everything[name]
            for name, engine in self._engines.items()
            if who.may_use(config, engine.config)
        }
        clients = [
            _client(client)
            for client in sorted(self._context.clients, key=lambda client: client.id)
            if who.is_member(config) or client.who.uid == who.uid
        ]
        problem = self._context.outdated
        if problem and not who.is_member(config):
            problem = "the service has not taken its present configuration"
        holders = [*clients, *(worker for each in engines.values() for worker in each["workers"])]
        return {
            "healthy": not problem and all(each["healthy"] for each in engines.values()),
            "problem": problem,
            "supervisor": {"pid": os.getppid()},
            "server": {"pid": os.getpid(), "restarts": self._restarts},
            "template": {"pid": self._context.template},
            "budget": self._watch.memory.report(engines),
            "engines": engines,
            "clients": clients,
            "buffers": {
                "live": sum(holder["buffers"]["live"] for holder in holders),
                "bytes": sum(holder["buffers"]["bytes"] for holder in holders),
                "reserved": self._context.memory.reserved,
            },
        }


def _engine(engine: Engine, watch: Watch) -> dict[str, Any]:
    pages = [worker.page for worker in engine.workers if worker.page is not None]
    totals = engine.tally.totals()
    workers = [_worker(each, each.pid, watch) for each in engine.workers if each.pid is not None]
    stored, sealed = (sum(each.values()) for each in engine.files.sizes())
    digests = engine.files.snapshot.digests if engine.files.snapshot else {}
    problem = engine.problem
    return {
        "state": engine.state,
        "healthy": problem is None,
        "problem": problem,
        "can_start": engine.can_start,
        "plugin": engine.config.plugin,
        "version": engine.info and engine.info.version,
        "model": engine.config.model,
        "importance": engine.config.importance,
        "resource": engine.config.resource or None,
        "device": engine.config.device,
        "channels": engine.config.channels,
        "max_batch": engine.config.max_batch,
        "feedback": engine.config.feedback,
        "signature": engine.config.signature,
        "process": engine.config.process,
        "apart": engine.files.holding.apart,
        "backend": engine.info and (engine.info.backend or None),
        "sha256": digests.get(engine.config.model or ""),
        "models": {
            name: {"model": path, "sha256": digests.get(path)}
            for name, path in engine.config.models.items()
        },
        "files": digests,
        "memory": sealed + sum(worker["memory"] for worker in workers),
        "stored": stored,
        "sealed": sealed,
        "cpu_seconds": watch.cpu_seconds(engine),
        "sessions": engine.sessions,
        "restarts": engine.tally.restarts,
        "error": engine.error,
        "requests": totals.requests,
        "errors": totals.errors,
        "request_error": next(filter(None, map(page.Page.last_error, pages)), None),
        "queued": sum(each.queued() for each in pages),
        "superseded": totals.superseded,
        "streams": sum(each.streams() for each in pages),
        "latency": _times(totals.histogram),
        "first_chunk": _times(totals.first_chunk),
        "workers": workers,
    }


def _times(histogram: Sequence[int]) -> dict[str, Any]:
    buckets = page.buckets(histogram)
    p50, p99 = (page.percentile(buckets, share) for share in (0.5, 0.99))
    return {"p50": p50, "p99": p99, "buckets": buckets}


def _worker(worker: WorkerRecord, pid: int, watch: Watch) -> dict[str, Any]:
    live, size = worker.page.results() if worker.page else (0, 0)
    # One that is stuck in a driver may hold the lock on its mappings, and we would wait for it.
    own = round(usage.pages_of(pid).share * worker.share) if worker.life.state in ALIVE else 0
    return {
        "pid": pid,
        "memory": own + watch.memory.beside(worker),
        "cpu_seconds": worker.cpu_seconds(),
        "state": str(worker.state),
        "sessions": len(worker.sessions),
        "requests": worker.page.counts().requests if worker.page else 0,
        "busy": bool(worker.page and (worker.page.running().session or worker.page.streams())),
        "turns": worker.turns(),
        "buffers": {"live": live, "bytes": size},
    }


def _client(client: ClientRecord) -> dict[str, Any]:
    return {
        "pid": client.who.pid,
        "uid": client.who.uid,
        "sessions": len(client.sessions),
        "buffers": {"live": client.buffers.live, "bytes": client.buffers.bytes},
        "reserved": client.reserved,
    }
