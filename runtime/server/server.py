"""The server admits clients, keeps the engines, introduces the two, and announces deaths.

It runs no plugin code, maps no tensor and sees no request.
"""

from functools import partial
from pathlib import Path
from time import monotonic

from inferd.ipc import messages as m
from inferd.ipc.errors import (
    AccessDenied,
    EngineNotFound,
    InferdError,
    InvalidInput,
    LimitExceeded,
    LoadFailed,
    ServiceDead,
)
from inferd.ipc.loop import Loop
from inferd.ipc.packets import Peer
from inferd.runtime.config.settings import Config
from inferd.runtime.config.tables import suggest
from inferd.runtime.server import clocks
from inferd.runtime.server.algorithms import Algorithms
from inferd.runtime.server.clients import ClientRecord, SessionRecord
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.keeper import Keeper
from inferd.runtime.server.listener import Listener
from inferd.runtime.server.reload import Reloader
from inferd.runtime.server.shutdown import Shutdown
from inferd.runtime.server.status import Reporter
from inferd.runtime.server.watch import Watch
from inferd.runtime.shared import control as c
from inferd.runtime.shared.log import log


class Server:
    def __init__(self, loop: Loop, supervisor: Peer, boot: c.Boot) -> None:
        config = boot.accepted.config
        settings = Path(boot.folder), boot.source, config, Keeper(loop, boot)
        callbacks = self._place, self._on_engine_changed, self._keep, self._is_serving
        context = Context(loop, supervisor, *settings, *callbacks, boot.accepted.outdated)
        self._context = context
        self._engines = {name: Engine(context, name, config) for name in config.engines}
        self._listener = Listener(context, self._on_request, self._on_client_gone)
        self._reloader = Reloader(context, self._engines, self._adopt)
        self._algorithms = Algorithms(context, self._engines)
        self._watch = Watch(context, self._engines)
        context.ask_for_room = self._watch.memory.ask
        self._reporter = Reporter(context, self._engines, boot.restarts, self._watch)
        self._up = False
        self._caught_up_at = monotonic()  # every message that is yet to be read came after this
        self._shutdown: Shutdown | None = None
        self._listener.listen()
        for name, holding in boot.accepted.holdings.items():
            self._engines[name].files.take_over(holding)
        self._keep()
        for engine in self._engines.values():
            if engine.problem:
                log.error("%s is not healthy: %s", engine, engine.problem)
            if engine.config.preload:
                engine.start()
        self._on_engine_changed()

    def run(self) -> None:
        """Serve until the service has stopped and the last worker is gone."""
        loop = self._context.loop
        while self._shutdown is None or self._context.children:
            now = monotonic()
            if loop.poll():
                loop.run_timers()
            else:
                self._caught_up_at = now
                loop.turn()

    def on_supervisor(self, message: c.FromSupervisor) -> None:
        match message:
            case c.ReloadNow():  # its outcome goes only to the log
                done = partial(self._context.supervisor.send, message)
                self._reloader.request(m.Reload(0, False), lambda summary: done())
            case c.Spawned():
                self._context.children[message.child].on_spawned(message.pid)
            case c.Exited():
                self._context.children.pop(message.child).on_exit(message.cause)
            case c.TemplateIs():
                self._context.template = message.pid
            case c.Ping():
                self._context.supervisor.send(message)
                self._listener.check_socket()
            case c.Drain():
                self._shutdown = Shutdown(self._context, self._engines, message.reason)
                self._listener.is_open_to = self._shutdown.serves
                self._reloader.abandon(message.reason)
                self._shutdown.advance()

    def _adopt(self, config: Config, candidates: dict[str, Engine]) -> list[Engine]:
        """Switch to a new configuration, and return the engines that it has no place for."""
        old, engines = dict(self._engines), self._engines
        new = {name: candidates.get(name) or old[name] for name in config.engines}
        self._context.keeper.record(config, {n: each.files.version for n, each in new.items()})
        self._context.config = config
        engines.clear()
        engines.update(new)
        stale = [engine for name, engine in old.items() if engines.get(name) is not engine]
        for name, candidate in candidates.items():
            candidate.succeed(old.get(name))
        self._algorithms = Algorithms(self._context, engines)
        self._listener.review_access()
        return stale

    def _is_serving(self, engine: object) -> bool:
        return engine in self._engines.values()

    def _keep(self) -> None:
        """Have what is accepted outlive this server, and a restart too if the disk allows."""
        context = self._context
        holdings = {name: engine.files.holding for name, engine in self._engines.items()}
        try:
            context.keeper.record(context.config, {n: each.version for n, each in holdings.items()})
        except LoadFailed as error:
            log.warning("what serves now may not outlive a restart: %s", error)
        context.supervisor.send(c.Accepted(context.config, holdings, context.outdated))
        context.keeper.sweep()

    def _on_request(self, client: ClientRecord, message: m.ToServer) -> None:
        match message:
            case m.Open():
                self._open(client, message)
                self._watch.wake()
            case m.GetStatus():
                self._reporter.ask(client, message.id)
            case m.Reload() | m.Unload() if self._shutdown:
                client.refuse(message.id, ServiceDead("the service is stopping"))
            case m.Reload() if client.who.is_owner:
                self._reloader.request(message, partial(client.answer, message.id))
            case m.Unload() if client.who.is_owner:
                self._reloader.unload(message.engine, partial(client.answer, message.id))
            case m.Reload() | m.Unload():
                refusal = AccessDenied("only root and the service's user may reload or unload")
                client.refuse(message.id, refusal)
            case m.BufferCount():
                client.on_count(message)
                self._reporter.heard_from(client)

    def _on_client_gone(self, client: ClientRecord) -> None:
        self._reporter.heard_from(client)
        for session in tuple(client.sessions):
            if session.on_client_gone is not None:
                session.on_client_gone(session)
        for engine in self._engines.values():
            engine.waiting = [each for each in engine.waiting if each.client is not client]

    def _on_engine_changed(self) -> None:
        self._watch.wake()
        if self._shutdown:
            self._context.loop.post(self._shutdown.advance)
            return
        self._context.loop.post(self._reloader.advance)
        engines = self._engines.values()
        if not self._up and all(engine.settled for engine in engines if engine.config.preload):
            self._up = True
            self._context.supervisor.send(c.Up())

    def _place(self, session: SessionRecord) -> None:
        """Hand a session to its engine, if its client may have it."""
        client, shutdown = session.client, self._shutdown
        if client.peer.closed or (shutdown and not shutdown.serves(client.who)):
            return
        try:
            engine = self._engine_for(session)
        except InferdError as error:
            session.refuse(error)
        else:
            if engine is not None:
                engine.open(session)

    def _open(self, client: ClientRecord, request: m.Open) -> None:
        config, everyones = self._context.config, self._context.clients
        session = SessionRecord(next(self._context.ids), client, request)
        if request.clock is not None:
            stated = clocks.stated_offset(client.who.pid)
            session.clock_offset = clocks.offset(
                request.clock, self._caught_up_at, monotonic(), stated
            )
        if len(client.sessions) >= (most := config.max_client_sessions):
            session.refuse(
                LimitExceeded(f"this client has {most} sessions, its max_client_sessions")
            )
        elif sum(len(each.sessions) for each in everyones) >= (most := config.max_sessions):
            session.refuse(LimitExceeded(f"the service has {most} sessions, its max_sessions"))
        else:
            client.sessions.add(session)
            self._place(session)

    def _engine_for(self, session: SessionRecord) -> Engine | None:
        config, who, request = self._context.config, session.client.who, session.request
        if isinstance(request.engine, m.Algorithm):
            engine = self._algorithms.find(session, request.engine)
            if engine is None:
                return None
        elif (engine := self._engines.get(request.engine)) is None:
            known = (name for name, each in config.engines.items() if who.may_use(config, each))
            hint = suggest(request.engine, known)
            raise EngineNotFound(f"there is no engine {request.engine!r}; {hint}")
        if not who.may_use(config, engine.config):
            raise AccessDenied(f"user {who.uid} is not in the `allow` of {engine}")
        if request.channel not in engine.config.channels:
            raise InvalidInput(f"{engine} takes only the channel {engine.config.channels[0]!r}")
        return engine
