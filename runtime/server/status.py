"""The server's status report."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from inferd.ipc.loop import Timer
from inferd.ipc.messages import CountBuffers
from inferd.runtime import page
from inferd.runtime.server.clients import ClientRecord
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.worker import WorkerRecord

COUNT_TIME = 0.2


class Reporter:
    """Only a client knows its own buffers, so a report first asks them all, and waits a little."""

    def __init__(
        self,
        context: Context,
        engines: Mapping[str, Engine],
        clients: Collection[ClientRecord],
        restarts: int,
    ) -> None:
        self._context, self._engines, self._clients = context, engines, clients
        self._restarts = restarts
        self._askers: list[tuple[ClientRecord, int]] = []
        self._awaited: set[ClientRecord] = set()
        self._timer: Timer | None = None

    def ask(self, asker: ClientRecord, question: int) -> None:
        self._askers.append((asker, question))
        for client in self._clients:
            if client.greeted and not client.counting:
                client.counting = True
                client.peer.send(CountBuffers())
                self._awaited.add(client)
        if self._timer is None:
            self._timer = self._context.loop.call_later(COUNT_TIME, self._answer)

    def heard_from(self, client: ClientRecord) -> None:
        client.counting = False
        self._awaited.discard(client)
        if self._timer is not None and not self._awaited:
            self._answer()

    def _answer(self) -> None:
        assert self._timer is not None
        self._timer.cancel()
        askers, self._askers, self._timer = self._askers, [], None
        self._awaited.clear()
        reports = {asker: self._report(asker) for asker in dict(askers)}
        for asker, question in askers:
            asker.answer(question, reports[asker])

    def _report(self, asker: ClientRecord) -> dict[str, Any]:
        """A user whom only an `allow` admits sees those engines, and its own clients."""
        who, config = asker.who, self._context.config
        engines = {
            name: _engine(engine)
            for name, engine in self._engines.items()
            if who.may_use(config, engine.config)
        }
        clients = [
            _client(client)
            for client in sorted(self._clients, key=lambda client: client.id)
            if who.is_member(config) or client.who.uid == who.uid
        ]
        holders = [*clients, *(worker for each in engines.values() for worker in each["workers"])]
        return {
            "healthy": not any(
                each["state"] in ("failed", "restarting") for each in engines.values()
            ),
            "supervisor": {"pid": os.getppid()},
            "server": {"pid": os.getpid(), "restarts": self._restarts},
            "engines": engines,
            "clients": clients,
            "buffers": {
                "live": sum(holder["buffers"]["live"] for holder in holders),
                "bytes": sum(holder["buffers"]["bytes"] for holder in holders),
                "reserved": self._context.memory.reserved,
            },
        }


def _engine(engine: Engine) -> dict[str, Any]:
    pages = [worker.page for worker in engine.workers if worker.page is not None]
    totals = engine.tally.totals()
    buckets = page.buckets(totals.histogram)
    return {
        "state": engine.state,
        "plugin": engine.config.plugin,
        "model": engine.config.model,
        "device": engine.config.device,
        "channels": engine.config.channels,
        "backend": engine.info and (engine.info.backend or None),
        "sha256": engine.model and engine.model.sha256,
        "sessions": engine.sessions,
        "restarts": engine.tally.restarts,
        "error": engine.error,
        "requests": totals.requests,
        "errors": totals.errors,
        "request_error": next(filter(None, map(page.Page.last_error, pages)), None),
        "queued": sum(each.queued() for each in pages),
        "latency": {
            "p50": page.percentile(buckets, 0.5),
            "p99": page.percentile(buckets, 0.99),
            "buckets": buckets,
        },
        "workers": [_worker(worker) for worker in engine.workers if worker.pid is not None],
    }


def _worker(worker: WorkerRecord) -> dict[str, Any]:
    live, size = worker.page.results() if worker.page else (0, 0)
    return {
        "pid": worker.pid,
        "state": str(worker.state),
        "sessions": len(worker.sessions),
        "requests": worker.page.counts().requests if worker.page else 0,
        "busy": bool(worker.page and worker.page.running().session),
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
