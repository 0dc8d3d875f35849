"""The server's handle on one worker process."""

import os
import signal
import socket
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Literal

from inferd.ipc import packets
from inferd.ipc.errors import LimitExceeded
from inferd.ipc.loop import Timer
from inferd.ipc.messages import EngineInfo, Lost, Opened
from inferd.runtime import control as c
from inferd.runtime import page, sockets
from inferd.runtime.clients import ClientRecord, SessionRecord
from inferd.runtime.log import log
from inferd.runtime.snapshot import Snapshot
from inferd.runtime.watchdog import Watchdog, cpu_waits

if TYPE_CHECKING:
    from inferd.runtime.engine import Engine

STACK_DUMP_TIME = 0.1
STUCK_AFTER = 5.0

State = Literal["loading", "ready", "leaving", "killed", "stuck", "gone"]

_decoder = c.decoder(c.FromWorker)
_budget_decoder = c.decoder(c.Reserve)


class WorkerHandle:
    def __init__(self, engine: "Engine") -> None:
        self.engine = engine
        self.state: State = "loading"
        self.pid: int | None = None
        self.page: page.Page | None = None
        self.info: EngineInfo | None = None
        self.sessions: dict[int, SessionRecord] = {}
        self.load_error: str | None = None
        self.hang: str | None = None
        self.asked_to_leave = False
        self.ready_since = 0.0
        self._server = server = engine.server
        self._watchdog = Watchdog(engine.config.load_timeout)
        self._timer: Timer | None = None
        self._pinged = False
        self._outdated = False
        self._budget: packets.Peer | None = None
        ours, theirs = packets.pair()
        self._control = packets.Peer(server.loop, ours, _decoder, self._on_message, self._on_eof)
        self._child = server.spawn(self, engine.name, theirs.detach())

    def on_spawned(self, pid: int) -> None:
        # Plugin code runs only from here on, when the supervisor's death is sure to kill it.
        self.pid = pid
        model = self.engine.model
        self._control.send(self.engine.load_order(), *([os.dup(model.fd)] if model else []))
        self._keep_watching()

    def add(self, session: SessionRecord) -> None:
        session.worker = self
        self.sessions[session.id] = session
        if self.state == "ready":
            self._introduce_in_turn(session)

    def remove(self, session: SessionRecord) -> None:
        """The client is gone."""
        if session.token:
            self._control.send(c.Detach(session.id))
        else:
            self._forget(session)

    def drain(self, reason: str) -> None:
        if self.state == "loading":
            self.asked_to_leave = True
            self._kill()
        elif self.state == "ready":
            self._control.send(c.Drain(reason))
            self._leave()

    def on_exit(self, cause: str) -> None:
        while self._control.read():
            pass
        self.state = "gone"
        self._control.close()
        if self._budget is not None:
            self._budget.close()
        if self.pid is not None:
            sockets.remove_worker_sockets(self._server.folder, self.pid)
        self._hand_back_waiting()
        cause = f"{self.hang} and {cause}" if self.hang else cause
        blamed = self._announce(cause)
        self.engine.on_exit(self, cause, blamed)
        self.page = None

    def _on_message(self, message: c.FromWorker, fds: Sequence[int]) -> None:
        match message:
            case c.Accepted():
                self._outdated = not self.engine.offer(Snapshot(fds[0], message.sha256))
            case c.Loaded():
                self._on_loaded(message, fds)
            case c.LoadError():
                self.load_error = message.message
            case c.Attached() if message.session in self.sessions:
                self._on_attached(self.sessions[message.session], message.address)
            case c.Detached() if message.session in self.sessions:
                self._on_detached(self.sessions[message.session], message.fault)
            case c.Leaving() if self.state == "ready":
                log.info("worker %d of %s is leaving: %s", self.pid, self.engine, message.reason)
                self.engine.on_leaving(message)
                self._leave()

    def _on_eof(self, error: object) -> None:
        # The exit follows at once, unless the plugin has closed the socket.
        self._server.loop.call_later(1.0, self._kill)

    def _on_loaded(self, loaded: c.Loaded, fds: Sequence[int]) -> None:
        self.info, self.page = loaded.info, page.Page.adopt(fds[0])
        sock = socket.socket(fileno=fds[1])
        loop = self._server.loop
        self._budget = packets.Peer(loop, sock, _budget_decoder, self._on_reserve, lambda _: None)
        self.engine.tally.pages.add(self.page)
        if self._outdated:
            self.drain("another worker loaded a different file")
        if self.state != "loading":
            return
        self.state, self.ready_since = "ready", monotonic()
        self._watchdog = Watchdog(self.engine.config.hang_timeout)
        self._stop_watching()
        for session in tuple(self.sessions.values()):
            self._introduce_in_turn(session)
        self.engine.on_ready(self, loaded)

    def _introduce_in_turn(self, session: SessionRecord) -> None:
        hold = session.client.hold(self.engine.name)
        if hold:
            self._server.loop.call_later(hold, partial(self._introduce, session))
        else:
            self._introduce(session)

    def _introduce(self, session: SessionRecord) -> None:
        if session.worker is not self:
            return
        try:
            session.link, theirs = packets.pair()
        except OSError as error:
            self._forget(session)
            session.refuse(LimitExceeded(f"the server cannot make a link: {error} (ulimit -n)"))
            return
        session.token = os.urandom(16).hex().encode()
        client, who = session.client.id, session.client.who
        attach = c.Attach(
            session.id, client, who.uid, who.pid, session.guest, session.token, session.request
        )
        self._control.send(attach, theirs.detach())
        self._keep_watching()

    def _on_attached(self, session: SessionRecord, address: str) -> None:
        assert self.info is not None and session.link is not None
        config = self.engine.config
        opened = Opened(
            session.request.id,
            self.engine.name,
            address,
            session.token,
            config.max_in_flight,
            config.trust_named_segments,
            self.info,
        )
        session.client.peer.send(opened, session.link.detach())
        session.link, session.introduced = None, True

    def _on_detached(self, session: SessionRecord, fault: str | None) -> None:
        self._forget(session)
        if not session.introduced:
            session.refuse(LimitExceeded(f"the worker cannot take this session: {fault}"))
        elif fault is not None:
            session.client.peer.send(Lost([session.request.id], self.engine.name, fault, False))

    def _on_reserve(self, request: c.Reserve, fds: Sequence[int]) -> None:
        assert self._budget is not None
        session, refusal = self.sessions.get(request.session), "the session is closed"
        server = self._server
        verdict = (
            server.memory.reserve(session, request.size, server.config) if session else refusal
        )
        if request.size > 0:
            self._budget.send(c.Verdict(verdict))

    def _forget(self, session: SessionRecord) -> None:
        self._server.memory.reserve(session, -session.reserved, self._server.config)
        session.drop_link()
        session.worker, session.token = None, b""
        session.client.sessions.discard(session)
        del self.sessions[session.id]

    def _leave(self) -> None:
        self.state, self.asked_to_leave = "leaving", True
        self._hand_back_waiting()
        self._keep_watching()

    def _hand_back_waiting(self) -> None:
        """Sessions whose clients have not met this worker go to another, and never know."""
        for session in tuple(self.sessions.values()):
            if not session.introduced:
                self._forget(session)
                if not session.client.peer.closed:
                    session.client.sessions.add(session)
                    self._server.loop.post(partial(self._server.place, session))

    def _announce(self, cause: str) -> bool:
        """Tell each client, and say whether the death came in a request."""
        words = self.page.words if self.page else None
        # When an asynchronous plugin has forgotten a request, the one that is running is innocent.
        forgot = self.hang and words and words[page.OLDEST_SESSION]
        whose, which = (
            (page.OLDEST_SESSION, page.OLDEST_CALL) if forgot else (page.SESSION, page.CALL)
        )
        culprit = self.sessions.get(words[whose]) if words else None
        by_client: dict[ClientRecord, list[int]] = defaultdict(list)
        for session in tuple(self.sessions.values()):
            by_client[session.client].append(session.request.id)
            self._forget(session)
        for client, sessions in by_client.items():
            lost = Lost(sessions, self.engine.name, cause, died=True)
            if words and culprit and culprit.client is client:
                lost.running_session, lost.running_call = culprit.request.id, words[which]
                client.blame(self.engine.name, first_request=not words[page.SESSION_SERVED])
            client.peer.send(lost)
        return culprit is not None

    def _keep_watching(self) -> None:
        if self._timer is None:
            self._timer = self._server.loop.call_later(self._watchdog.interval, self._sample)

    def _stop_watching(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _sample(self) -> None:
        self._timer = None
        if self.state in ("killed", "stuck", "gone") or self.pid is None:
            return
        if self.state == "ready" and not self.sessions:
            self._watchdog = Watchdog(self._watchdog.limit)
            return
        self._keep_watching()
        if self._watchdog.moved(self.page.words[page.PROGRESS] if self.page else 0):
            self._pinged = False
        elif self.page and not self._pinged:
            self._pinged = True  # a worker that is merely idle shows progress when it reads this
            self._control.send(c.Ping())
        elif self._watchdog.hung(monotonic(), cpu_waits(self.pid)):
            setting = "hang_timeout" if self.page else "load_timeout"
            self.hang = f"hung for {self._watchdog.limit:g} s ({setting})"
            log.error("worker %d of %s %s; its stack follows", self.pid, self.engine, self.hang)
            self._stop_watching()
            self._server.signal(self._child, signal.SIGUSR1)
            self._server.loop.call_later(STACK_DUMP_TIME, self._kill)

    def _kill(self) -> None:
        if self.state not in ("killed", "stuck", "gone"):
            self.state = "killed"
            self._server.signal(self._child, signal.SIGKILL)
            self._server.loop.call_later(STUCK_AFTER, self._check_gone)

    def _check_gone(self) -> None:
        if self.state == "killed":
            self.state = "stuck"
            self.engine.note_error(f"worker {self.pid} was killed and is stuck in the kernel")
            log.error("%s: %s; its replacement waits for it", self.engine, self.engine.error)
