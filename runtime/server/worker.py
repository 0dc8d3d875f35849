"""The server's record of one engine in a worker's process, and its line to it."""

import os
import socket
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Protocol

from inferd.ipc import packets
from inferd.ipc.errors import LimitExceeded
from inferd.ipc.loop import Timer
from inferd.ipc.messages import EngineInfo, Lost, Opened
from inferd.runtime.server import descriptors
from inferd.runtime.server.admission import Admission
from inferd.runtime.server.clients import ClientRecord, SessionRecord
from inferd.runtime.server.context import Context
from inferd.runtime.server.worker_life import Do, RecordLife
from inferd.runtime.shared import control as c
from inferd.runtime.shared.cpus import confine
from inferd.runtime.shared.log import log
from inferd.runtime.shared.page import Page, Running
from inferd.runtime.shared.watchdog import WaitMeter
from inferd.runtime.store.snapshot import Snapshot

_decoder = c.decoder(c.FromWorker)
_budget_decoder = c.decoder(c.Reserve)


class Owner(Protocol):
    """A record knows this much of its `Engine`, and so does whoever has only the record."""

    admission: Admission
    workers: list["WorkerRecord"]

    @property
    def sessions(self) -> int: ...
    @property
    def is_candidate(self) -> bool: ...
    def stop(self, reason: str) -> None: ...
    def offer(self, snapshot: Snapshot) -> None: ...
    def on_loaded(self, worker: "WorkerRecord", loaded: c.Loaded) -> None: ...
    def on_leaving(self, notice: c.Leaving) -> None: ...
    def on_stuck(self, worker: "WorkerRecord") -> None: ...
    def on_exit(self, worker: "WorkerRecord", cause: str, in_request: bool) -> None: ...
    def move_apart(self, reason: str) -> None: ...


class Host(Protocol):
    """A record knows this much of its `Process`."""

    pid: int | None
    name: str | None
    is_trial: bool

    def add(self, worker: "WorkerRecord", control: socket.socket) -> None: ...
    def kill(self, why: str | None, *suspects: "WorkerRecord") -> None: ...
    def share_of(self, worker: "WorkerRecord") -> float: ...
    def cpu_seconds_of(self, worker: "WorkerRecord") -> float: ...
    def on_change(self) -> None: ...
    def on_hang(self, worker: "WorkerRecord") -> None: ...


class WorkerRecord:
    def __init__(self, context: Context, order: c.Load, engine: Owner, process: Host) -> None:
        self.life = RecordLife(order.engine.load_timeout, order.engine.hang_timeout)
        self.number, self.process = next(context.ids), process
        self.page: Page | None = None
        self.info: EngineInfo | None = None
        self.sessions: dict[int, SessionRecord] = {}
        self.size_after_trim: int | None = None
        self.load_error: c.LoadError | None = None
        self.snapshot = order.version if isinstance(order.version, Snapshot) else None
        self._context, self.order, self.engine = context, order, engine
        self._timer: tuple[float | None, Timer | None] = None, None
        self._meter = 0, WaitMeter()  # with the progress since which it has measured
        self._budget: packets.Peer | None = None
        ours, theirs = packets.pair()
        self._control = packets.Peer(context.loop, ours, _decoder, self._on_message, self._on_eof)
        self.version = order.name, self.snapshot.version if self.snapshot else str(order.version)
        process.add(self, theirs)
        context.keeper.hold(self, self.version[1])
        self._stamp = self._stamp_of_copies()

    def __str__(self) -> str:
        return f"worker {self.pid} of engine {self.order.name!r}"

    @property
    def state(self) -> str:
        return self.life.state

    @property
    def pid(self) -> int | None:
        return self.process.pid

    @property
    def share(self) -> float:
        """This part of the process's memory is taken to be its own."""
        return self.process.share_of(self)

    def cpu_seconds(self) -> float:
        return self.process.cpu_seconds_of(self)

    def turns(self) -> dict[str, Any] | None:
        return self._context.resources.report(self)

    def start(self) -> None:
        self._control.send(self.order)
        self.life.on_work(monotonic())
        self._act()

    def add(self, session: SessionRecord) -> None:
        self.sessions[session.id], session.on_client_gone = session, self._remove
        if self.state == "ready":
            self._introduce_after_delay(session)

    def drain(self, reason: str) -> None:
        action = self.life.on_unwanted(monotonic(), is_alone=self.process.name is None)
        if action is Do.DRAIN:
            self._control.send(c.Drain(reason))
            self._hand_back_waiting()
            self.process.on_change()
        self._act(action)

    def trim(self) -> None:
        self.size_after_trim = None
        self._control.send(c.Trim())

    def on_killed(self) -> None:
        self.life.on_kill_order(monotonic())
        self._act()

    def on_exit(self, cause: str, at_fault: bool) -> None:
        """Unless it is `at_fault`, the call that it was running may be sent again too."""
        while self._control.read():
            pass
        self._context.resources.vacate(self)
        if not at_fault:
            self.life.hang = None
        self.life.on_exit()
        self._act()
        self._control.close()
        self._context.keeper.release(self)
        if self._budget is not None:
            self._budget.close()
        self._hand_back_waiting()
        self.engine.on_exit(self, cause, self._announce(cause, at_fault))
        self.page = None

    def _act(self, action: Do | None = None) -> None:
        """Do what the rules have said, and wake them when they want."""
        match action:
            case Do.PING:
                self._control.send(c.Ping())
            case Do.DUMP_STACK:
                log.error("%s %s; its stack follows", self, self.life.hang)
                self.process.on_hang(self)
            case Do.KILL:
                self.process.kill(None, self)
            case Do.REPORT_STUCK:
                self._context.resources.vacate(self)
                self.engine.on_stuck(self)
        (set_for, timer), wake_at = self._timer, self.life.wake_at
        if wake_at != set_for:
            if timer is not None:
                timer.cancel()
            later = self._context.loop.call_later
            self._timer = wake_at, later(wake_at - monotonic(), self._on_time) if wake_at else None

    def _on_time(self) -> None:
        self._confine()
        progress = self.page.progress() if self.page else 0
        if progress != self._meter[0]:
            self._meter = progress, WaitMeter()
        waits = partial(self._meter[1].read, self.pid, monotonic())
        calls = self.page.calls_at_once() if self.page else 1
        self._act(self.life.on_time(monotonic(), bool(self.sessions), progress, waits, calls))

    def _confine(self) -> None:
        if self.order.engine.cpus and self.pid:
            confine(self.pid, self.order.engine.cpus)

    def _seat(self) -> bool:
        """Say whether the worker has its place at its resource, or needs none."""
        context, resource = self._context, self.order.engine.resource
        if resource and self.pid:
            try:
                table = context.resources.seat(self, resource, self.pid, context.folder)
                fds = os.dup(table.fd), os.dup(table.bell.fileno())
            except OSError as error:
                self.process.kill(f"got no seat at the resource {resource!r} ({error})")
                return False
            self._control.send(c.Seated(table.number), *fds)
        return True

    def _on_message(self, message: c.FromWorker, fds: Sequence[int]) -> None:
        if isinstance(message, c.Loaded) and descriptors.shortage(descriptors.LOADING):
            packets.close_all(fds)
            self.process.kill("found the server near its limit on open files (ulimit -n)")
            return
        if isinstance(message, c.Loaded | c.LoadError) and self._stamp != self._stamp_of_copies():
            packets.close_all(fds)
            self.process.kill("may have read stored files that were being damaged")
            return
        match message:
            case c.Loaded():
                self._on_loaded(message, fds)
            case c.Trimmed():
                self.size_after_trim = message.private
            case c.LoadError():
                self.load_error = message
            case c.Attached() if message.session in self.sessions:
                self._on_attached(self.sessions[message.session], message.address)
            case c.Detached() if message.session in self.sessions:
                self._on_detached(self.sessions[message.session], message.fault)
            case c.Leaving() if self.life.on_leaving(monotonic()):
                log.info("%s is leaving: %s", self, message.reason)
                self.engine.on_leaving(message)
                self._hand_back_waiting()
        self._act()

    def _stamp_of_copies(self) -> int | None:
        """The engine checks them before a worker starts, but not while it loads."""
        store, version = self.order.store, self.order.version
        return store.stamp(version) if isinstance(version, Snapshot) else None

    def _on_eof(self, error: object) -> None:
        if self.process.name is None:  # a shared one goes on, and says when the thread has ended
            self.life.on_eof(monotonic())
            self._act()

    def _on_loaded(self, loaded: c.Loaded, fds: Sequence[int]) -> None:
        self._confine()
        self.info, self.page = loaded.info, Page.adopt(fds[0])
        loop, sock = self._context.loop, socket.socket(fileno=fds[1])
        self._budget = packets.Peer(loop, sock, _budget_decoder, self._on_reserve, lambda _: None)
        if loaded.snapshot:
            self.snapshot = loaded.snapshot
            self.engine.offer(loaded.snapshot)
        self.process.on_change()
        if self.process.is_trial:
            self.drain("its files have passed their trial")
        elif self._seat() and self.life.on_loaded(monotonic()):
            for session in tuple(self.sessions.values()):
                self._introduce_after_delay(session)
        self.engine.on_loaded(self, loaded)

    def _remove(self, session: SessionRecord) -> None:
        if session.token:
            self._control.send(c.Detach(session.id))
        else:
            self._forget(session)

    def _introduce_after_delay(self, session: SessionRecord) -> None:
        if delay := session.client.delay(self.order.name):
            self._context.loop.call_later(delay, partial(self._introduce, session))
        else:
            self._introduce(session)

    def _introduce(self, session: SessionRecord) -> None:
        if session.id not in self.sessions:
            return
        if shortage := descriptors.shortage(descriptors.WORK):
            self._forget(session)
            session.refuse(shortage)
            return
        session.link, theirs = packets.pair()
        session.token = os.urandom(16).hex().encode()
        client, who = session.client, session.client.who
        guest = not who.is_member(self.order.service)
        attach = c.Attach(
            *(session.id, client.id, who.uid, who.pid, guest, session.token),
            session.request,
            session.clock_offset,
            after_death=client.lost_sessions[self.order.name] > 0,
        )
        self._control.send(attach, theirs.detach())
        self.life.on_work(monotonic())
        self._act()

    def _on_attached(self, session: SessionRecord, address: str) -> None:
        assert self.info is not None and session.link is not None
        self._confine()
        config = self.order.engine
        opened = Opened(
            session.request.id,
            self.order.name,
            address,
            session.token,
            config.max_in_flight,
            config.trust_named_segments,
            self.info,
        )
        session.client.peer.send(opened, session.link.detach())
        session.link, session.introduced = None, True
        session.client.lost_sessions -= Counter([self.order.name])

    def _on_detached(self, session: SessionRecord, fault: str | None) -> None:
        self._forget(session)
        if not session.introduced:
            session.refuse(LimitExceeded(f"the worker cannot take this session: {fault}"))
        elif fault is not None:
            session.client.peer.send(Lost([session.request.id], self.order.name, fault, False))

    def _on_reserve(self, request: c.Reserve, fds: Sequence[int]) -> None:
        context, order, size = self._context, self.order, request.size
        session = self.sessions.get(request.session)

        def answer(shortage: str | None = None) -> None:
            refusal = shortage and f"there is no room for a result: {shortage}. Free results"
            if session is None or session.id not in self.sessions:
                refusal = "the session is closed"
            elif refusal is None:
                refusal = context.memory.reserve(session, size, context.config)
            if size > 0 and self._budget is not None:
                self._budget.send(c.Reserved(refusal))

        within = session and size > 0 and not context.memory.refusal(session, size, context.config)
        if not within or context.ask_for_room(order.name, order.engine, size, answer):
            answer()

    def _forget(self, session: SessionRecord) -> None:
        session.client.keep(session.reserved)
        self._context.memory.reserve(session, -session.reserved, self._context.config)
        session.drop_link()
        session.on_client_gone, session.token = None, b""
        session.client.sessions.discard(session)
        del self.sessions[session.id]

    def _hand_back_waiting(self) -> None:
        """Sessions whose clients have not met this worker go to another, and never know."""
        for session in tuple(self.sessions.values()):
            if not session.introduced:
                self._forget(session)
                if not session.client.peer.closed:
                    session.client.sessions.add(session)
                    self._context.loop.post(partial(self._context.place, session))

    def _announce(self, cause: str, at_fault: bool) -> bool:
        """Tell each client, and say whether the death came in a request."""
        running = self.page.running(bool(self.life.hang)) if self.page else Running(0, 0, 0)
        culprit = self.sessions.get(running.session)
        by_client: dict[ClientRecord, list[int]] = defaultdict(list)
        for session in tuple(self.sessions.values()):
            by_client[session.client].append(session.request.id)
            self._forget(session)
        for client, sessions in by_client.items():
            lost = Lost(sessions, self.order.name, cause, died=True)
            if at_fault and culprit and culprit.client is client:
                lost.running_session, lost.running_call = culprit.request.id, running.call
                client.blame(self.order.name, first_request=not running.served)
            client.lost_sessions[self.order.name] += len(sessions)
            client.peer.send(lost)
        return culprit is not None
