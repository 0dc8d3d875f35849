"""The server's status report."""

import os
from typing import TYPE_CHECKING, Any

from inferd.ipc.loop import Timer
from inferd.ipc.messages import CountBuffers
from inferd.runtime import page
from inferd.runtime.clients import ClientRecord
from inferd.runtime.engine import Engine
from inferd.runtime.handle import WorkerHandle

if TYPE_CHECKING:
    from inferd.runtime.server import Server

COUNT_TIME = 0.2


class Reporter:
    """Only a client knows its own buffers, so a report first asks them all, and waits a little."""

    def __init__(self, server: "Server") -> None:
        self._server = server
        self._askers: list[tuple[ClientRecord, int]] = []
        self._awaited: set[ClientRecord] = set()
        self._timer: Timer | None = None

    def ask(self, asker: ClientRecord, question: int) -> None:
        self._askers.append((asker, question))
        for client in self._server.lobby.clients:
            if client.greeted and not client.counting:
                client.counting = True
                client.peer.send(CountBuffers())
                self._awaited.add(client)
        if self._timer is None:
            self._timer = self._server.loop.call_later(COUNT_TIME, self._answer)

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
        reports = {asker: _report(self._server, asker) for asker in dict(askers)}
        for asker, question in askers:
            asker.answer(question, reports[asker])


def _report(server: "Server", asker: ClientRecord) -> dict[str, Any]:
    """A user whom only an `allow` admits sees those engines, and its own clients."""
    who, config = asker.who, server.config
    engines = {
        name: _engine(engine)
        for name, engine in server.engines.items()
        if who.may_use(config, engine.config)
    }
    clients = [
        _client(client)
        for client in sorted(server.lobby.clients, key=lambda client: client.id)
        if who.is_member(config) or client.who.uid == who.uid
    ]
    holders = [*clients, *(worker for each in engines.values() for worker in each["workers"])]
    return {
        "healthy": not any(each["state"] in ("failed", "restarting") for each in engines.values()),
        "supervisor": {"pid": os.getppid()},
        "server": {"pid": os.getpid(), "restarts": server.restarts},
        "engines": engines,
        "clients": clients,
        "buffers": {
            "live": sum(holder["buffers"]["live"] for holder in holders),
            "bytes": sum(holder["buffers"]["bytes"] for holder in holders),
            "reserved": server.memory.reserved,
        },
    }


def _engine(engine: Engine) -> dict[str, Any]:
    pages = [worker.page for worker in engine.workers if worker.page is not None]
    totals = engine.tally.totals()
    buckets = page.buckets(totals[page.LATENCY :])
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
        "requests": totals[page.REQUESTS],
        "errors": totals[page.ERRORS],
        "request_error": next(filter(None, map(page.Page.last_error, pages)), None),
        "queued": sum(each.words[page.QUEUED] for each in pages),
        "latency": {
            "p50": page.percentile(buckets, 0.5),
            "p99": page.percentile(buckets, 0.99),
            "buckets": buckets,
        },
        "workers": [_worker(worker) for worker in engine.workers if worker.pid is not None],
    }


def _worker(worker: WorkerHandle) -> dict[str, Any]:
    words = worker.page.words if worker.page else [0] * page.LATENCY
    return {
        "pid": worker.pid,
        "state": worker.state,
        "sessions": len(worker.sessions),
        "requests": words[page.REQUESTS],
        "busy": bool(words[page.SESSION]),
        "buffers": {"live": words[page.RESULTS], "bytes": words[page.RESULT_BYTES]},
    }


def _client(client: ClientRecord) -> dict[str, Any]:
    return {
        "pid": client.who.pid,
        "uid": client.who.uid,
        "sessions": len(client.sessions),
        "buffers": {"live": client.buffers.live, "bytes": client.buffers.bytes},
        "reserved": client.reserved,
    }
