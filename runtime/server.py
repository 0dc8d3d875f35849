"""The server: admits clients, keeps the engines, introduces the two, and announces deaths.

It runs no plugin code, maps no tensor and sees no request.
"""

import itertools
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

from inferd.ipc import messages as m
from inferd.ipc.errors import AccessDenied, EngineNotFound, InferdError, InvalidInput, LimitExceeded
from inferd.ipc.loop import Loop
from inferd.ipc.packets import Peer
from inferd.runtime import control as c
from inferd.runtime.clients import ClientRecord, SessionRecord, SharedMemory
from inferd.runtime.config import Source
from inferd.runtime.engine import Engine
from inferd.runtime.handle import WorkerHandle
from inferd.runtime.lobby import Lobby
from inferd.runtime.log import start_logging
from inferd.runtime.settings import Config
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
        self.workers: dict[int, WorkerHandle] = {}
        self.memory = SharedMemory()
        self._reporter = Reporter(self)
        self._ids = itertools.count(1)
        self._up = False
        self._stopping = False
        decoder = c.decoder(c.FromSupervisor)
        self._supervisor = Peer(self.loop, control, decoder, self._on_control, lambda _: sys.exit())

    def run(self) -> None:
        while self.workers or not self._stopping:
            self.loop.turn()

    def spawn(self, worker: WorkerHandle, control_fd: int) -> int:
        child = next(self._ids)
        self.workers[child] = worker
        self._supervisor.send(c.Spawn(child, worker.engine.name), control_fd)
        return child

    def signal(self, child: int, number: int) -> None:
        self._supervisor.send(c.Signal(child, number))

    def on_request(self, client: ClientRecord, message: m.ToServer) -> None:
        match message:
            case m.Open():
                self._open(client, message)
            case m.GetStatus():
                self._reporter.ask(client, message.id)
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
        preloading = any(
            engine.config.preload and engine.state in ("loading", "restarting")
            for engine in self.engines.values()
        )
        if not self._up and not preloading:
            self._up = True
            self._supervisor.send(c.Up())

    def place(self, session: SessionRecord) -> None:
        """Hand a session to its engine, if its client may have it."""
        if session.client.peer.closed:
            return
        try:
            engine = self._engine_for(session.client, session.request)
        except InferdError as error:
            session.refuse(error)
        else:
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

    def _engine_for(self, client: ClientRecord, request: m.Open) -> Engine:
        who, engine = client.who, self.engines.get(request.engine)
        if engine is None:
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
                for engine in self.engines.values():
                    engine.retire(message.reason)

    def _boot(self, boot: c.Boot) -> None:
        self.folder, self.source = Path(boot.folder), boot.source
        self.config, self.restarts = boot.config, boot.restarts
        self.engines = {name: Engine(self, name, self.config) for name in self.config.engines}
        self.lobby = Lobby(self)
        self.lobby.listen()
        for engine in self.engines.values():
            if engine.config.preload:
                engine.start()
        self.on_engine_changed()


if __name__ == "__main__":
    start_logging("server")
    Server(socket.socket(fileno=int(os.environ[c.CONTROL_FD]))).run()
