"""The server: admits clients, keeps the engines, introduces the two, and announces deaths.

It runs no plugin code, maps no tensor and sees no request.
"""

import itertools
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from inferd.ipc import messages as m
from inferd.ipc.errors import AccessDenied, EngineNotFound, InferdError, InvalidInput, LimitExceeded
from inferd.ipc.loop import Loop
from inferd.ipc.packets import Peer
from inferd.runtime import control as c
from inferd.runtime.algorithms import Algorithms, Survey
from inferd.runtime.clients import ClientRecord, SessionRecord, SharedMemory
from inferd.runtime.config import Source
from inferd.runtime.engine import Engine
from inferd.runtime.handle import WorkerHandle
from inferd.runtime.lobby import Lobby
from inferd.runtime.log import start_logging
from inferd.runtime.reload import Reloader
from inferd.runtime.settings import Config
from inferd.runtime.snapshot import Snapshot
from inferd.runtime.status import Reporter
from inferd.runtime.tables import suggest


class Server:
    folder: Path
    source: Source
    config: Config
    restarts: int
    lobby: Lobby

    def __init__(self, control: socket.socket) -> None:
        self.loop = Loop()
        self.engines: dict[str, Engine] = {}
        self.workers: dict[int, WorkerHandle | Survey] = {}
        self.memory = SharedMemory()
        self.reloader = Reloader(self)
        self._algorithms = Algorithms(self)
        self._reporter = Reporter(self)
        self._kept: dict[str, Snapshot] = {}  # from the supervisor, until `Boot`
        self._ids = itertools.count(1)
        self._up = False
        self._stopping = False
        decoder = c.decoder(c.FromSupervisor)
        self._supervisor = Peer(self.loop, control, decoder, self._on_control, lambda _: sys.exit())

    def run(self) -> None:
        while self.workers or not self._stopping:
            self.loop.turn()

    def spawn(self, worker: WorkerHandle | Survey, label: str, control_fd: int) -> int:
        child = next(self._ids)
        self.workers[child] = worker
        self._supervisor.send(c.Spawn(child, label), control_fd)
        return child

    def signal(self, child: int, number: int) -> None:
        self._supervisor.send(c.Signal(child, number))

    def keep(self, engine: str, model: Snapshot) -> None:
        """Have a model outlive this server."""
        self._supervisor.send(c.Accepted(engine, model.sha256), os.dup(model.fd))

    def adopt(self, config: Config, candidates: dict[str, Engine]) -> list[Engine]:
        """Switch to a new configuration, and return the engines that it has no place for."""
        old, self.config = self.engines, config
        self.engines = {name: candidates.get(name) or old[name] for name in config.engines}
        stale = [engine for name, engine in old.items() if self.engines.get(name) is not engine]
        self._supervisor.send(c.Adopted(config, [engine.name for engine in stale]))
        for name, candidate in candidates.items():
            candidate.succeed(old.get(name))
        self._algorithms = Algorithms(self)
        self.lobby.review_access()
        return stale

    def on_request(self, client: ClientRecord, message: m.ToServer) -> None:
        match message:
            case m.Open():
                self._open(client, message)
            case m.GetStatus():
                self._reporter.ask(client, message.id)
            case m.Reload() if client.who.is_owner:
                self.reloader.request(message.check_only, partial(client.answer, message.id))
            case m.Reload():
                client.refuse(
                    message.id, AccessDenied("only root and the service's user may reload")
                )
            case m.BufferCount():
                client.buffers = message
                self._reporter.heard_from(client)

    def on_client_gone(self, client: ClientRecord) -> None:
        self._reporter.heard_from(client)
        for session in tuple(client.sessions):
            if session.worker is not None:
                session.worker.remove(session)
        for engine in self.engines.values():
            engine.waiting = [each for each in engine.waiting if each.client is not client]

    def on_engine_changed(self) -> None:
        self.loop.post(self.reloader.advance)
        engines = self.engines.values()
        if not self._up and all(engine.settled for engine in engines if engine.config.preload):
            self._up = True
            self._supervisor.send(c.Up())

    def place(self, session: SessionRecord) -> None:
        """Hand a session to its engine, if its client may have it."""
        if session.client.peer.closed or self._stopping:
            return
        try:
            engine = self._engine_for(session)
        except InferdError as error:
            session.refuse(error)
        else:
            if engine is not None:
                engine.open(session)

    def _open(self, client: ClientRecord, request: m.Open) -> None:
        config = self.config
        guest = not client.who.is_member(config)
        session = SessionRecord(next(self._ids), client, request, guest)
        everyones = sum(len(each.sessions) for each in self.lobby.clients)
        for count, limit, whose, setting in (
            (
                len(client.sessions),
                config.max_client_sessions,
                "this client",
                "max_client_sessions",
            ),
            (everyones, config.max_sessions, "the service", "max_sessions"),
        ):
            if count >= limit:
                session.refuse(LimitExceeded(f"{whose} has {limit} sessions, its {setting}"))
                return
        client.sessions.add(session)
        self.place(session)

    def _engine_for(self, session: SessionRecord) -> Engine | None:
        who, request = session.client.who, session.request
        if isinstance(request.engine, m.Algorithm):
            engine = self._algorithms.find(session, request.engine)
            if engine is None:
                return None
        elif (engine := self.engines.get(request.engine)) is None:
            known = (n for n, each in self.engines.items() if who.may_use(self.config, each.config))
            hint = suggest(request.engine, known)
            raise EngineNotFound(f"there is no engine {request.engine!r}; {hint}")
        if not who.may_use(self.config, engine.config):
            raise AccessDenied(f"user {who.uid} is not in the `allow` of {engine}")
        if request.channel not in engine.config.channels:
            raise InvalidInput(f"{engine} takes only the channel {engine.config.channels[0]!r}")
        return engine

    def _on_control(self, message: c.FromSupervisor, fds: Sequence[int]) -> None:
        match message:
            case c.Accepted():
                self._kept[message.engine] = Snapshot(fds[0], message.sha256)
            case c.ReloadNow():
                self.reloader.request(False, lambda outcome: None)  # which the log has
            case c.Boot():
                self._boot(message)
            case c.Spawned():
                self.workers[message.child].on_spawned(message.pid)
            case c.Exited():
                self.workers.pop(message.child).on_exit(message.cause)
            case c.Ping():
                self._supervisor.send(message)
                self.lobby.check_socket()
            case c.Drain():
                self._stopping = True
                self.lobby.stop_listening()
                self.reloader.abandon(message.reason)
                for engine in self.engines.values():
                    engine.retire(message.reason)

    def _boot(self, boot: c.Boot) -> None:
        self.folder, self.source = Path(boot.folder), boot.source
        self.config, self.restarts = boot.config, boot.restarts
        self.engines = {name: Engine(self, name, self.config) for name in self.config.engines}
        self.lobby = Lobby(self)
        self.lobby.listen()
        for engine in self.engines.values():
            engine.model = self._kept.pop(engine.name, None)
            if engine.config.preload:
                engine.start()
        self.on_engine_changed()


if __name__ == "__main__":
    start_logging("server")
    Server(socket.socket(fileno=int(os.environ[c.CONTROL_FD]))).run()
