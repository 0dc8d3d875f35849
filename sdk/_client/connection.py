"""A client's I/O thread, and the lifeline that it keeps to the server."""

import itertools
import math
import os
import socket
import stat
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic
from typing import TYPE_CHECKING, Any, Protocol

from msgspec.msgpack import Decoder

from inferd.ipc import messages as m
from inferd.ipc import packets
from inferd.ipc.block import end_loan
from inferd.ipc.channel import Link
from inferd.ipc.errors import AccessDenied, Closed, DeadlineExceeded, InferdError, ServiceDead
from inferd.ipc.folder import SERVER_SOCKET
from inferd.ipc.interrupts import interruptible
from inferd.ipc.loop import Loop, Ticker, Timer
from inferd.sdk._client.call import Call
from inferd.sdk._client.callbacks import Callbacks, OnServiceDead, ServiceDeadEvent, log
from inferd.sdk._client.memory import Memory

if TYPE_CHECKING:
    from inferd.ipc.zeromq import Context, Dealer

TICK = 0.1  # frees are sent after a pause of this length in the calls that they ride on
IDLE_TICK = 2.0  # a stream that has paused for this long gives up its slot and its sockets
_FIRST_RETRY, _LAST_RETRY = 0.005, 0.5

_decoder = Decoder(m.FromServer)
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()


class SessionDriver(Protocol):
    """The I/O thread tells each session of these events."""

    on_dead: OnServiceDead | None

    def on_opened(self, opened: m.Opened, link_fd: int) -> None: ...
    def on_refused(self, id: int, error: InferdError) -> None: ...
    def on_lost(self, lost: m.Lost, announce: Callable[[OnServiceDead | None], None]) -> None: ...
    def on_server_dead(self, error: InferdError) -> None: ...
    def on_tick(self, since: float) -> bool: ...
    def on_idle_tick(self, since: float) -> bool: ...
    def on_fork(self) -> None: ...
    def abort(self) -> None: ...


Question = m.Open | m.GetStatus | m.Reload | m.Unload
Asker = SessionDriver | SimpleQueue[dict[str, Any] | InferdError]


class Connection:
    """`check_open`, `stalled`, `add`, `query` and `close` are for any thread."""

    def __init__(
        self, folders: list[Path], on_dead: OnServiceDead | None, quota: int, trace: bool
    ) -> None:
        self.loop = Loop()
        self.ticker = Ticker(self.loop, TICK, self._tick)
        self.idle_ticker = Ticker(self.loop, IDLE_TICK, self._idle_tick)
        self.memory = Memory(quota, trace, self.ticker.poke, self.idle_ticker.poke)
        self.callbacks = Callbacks()
        self.ids = itertools.count(1)
        self.forked = False
        self.folder = folders[0]
        self._folders = folders
        self._on_dead = on_dead
        self._publisher = Callbacks("inferd-futures")
        self._zmq_context: Context | None = None
        self._closed: str | None = None
        self._sessions: set[SessionDriver] = set()
        self._questions: dict[int, tuple[Question, Asker]] = {}
        self._reports: set[SimpleQueue[Any]] = set()  # that callers wait for
        self._hung_up: dict[Link, list[Call]] = {}
        self._peer: packets.Peer | None = None
        self._welcomed = False
        self._retry: Timer | None = None
        self._delay = _FIRST_RETRY
        self._trouble = "no answer"  # why there is no server, or will be none when this one goes
        _connections.add(self)
        self.loop.post(self._connect)
        self._thread = threading.Thread(target=self._run, name="inferd-io", daemon=True)
        self._thread.start()

    def check_open(self) -> None:
        if self._closed:
            raise Closed(self._closed)

    def absence(self, waited: float) -> ServiceDead | None:
        """Return the error for a wait that ran out, if that was for want of a server."""
        if self._welcomed:
            return None
        where = " or ".join(map(str, self._folders))
        return ServiceDead(f"no inferd service in {where} after {waited:g} s: {self._trouble}")

    def stalled(self) -> bool:
        """Say whether the I/O thread cannot run before the caller returns.

        A user's finalizer may run on that very thread, or as Python exits and has stopped it.
        """
        return sys.is_finalizing() or threading.current_thread() is self._thread

    def add(self, session: SessionDriver) -> None:
        self._sessions.add(session)  # first: `close` marks, and then looks at what there is
        self.check_open()

    def forget(self, session: SessionDriver) -> None:
        self._sessions.discard(session)
        self._drop_questions(session)

    @interruptible
    def query(self, question: m.GetStatus | m.Reload | m.Unload, timeout: float) -> dict[str, Any]:
        """Ask the server, and wait for its report."""
        answers = SimpleQueue[dict[str, Any] | InferdError]()
        try:
            self._reports.add(answers)
            self.check_open()
            self.loop.post(partial(self.ask, question, answers))
            answer = answers.get(timeout=min(timeout, threading.TIMEOUT_MAX / 2))
        except Empty:
            self.loop.post(partial(self._drop_questions, answers))
            late = DeadlineExceeded(f"the server did not answer in {timeout:g} s")
            raise self.absence(timeout) or late from None
        finally:
            self._reports.discard(answers)
        if isinstance(answer, InferdError):
            raise answer
        return answer

    def ask(self, question: Question, asker: Asker) -> None:
        self._questions[question.id] = (question, asker)
        if self._peer is None:
            self._delay = _FIRST_RETRY
            self.loop.post(self._connect)
        elif self._welcomed:
            self._send(question)

    def dial(self, opened: m.Opened) -> "Dealer":
        from inferd.ipc import zeromq  # a client that uses only the lane never loads libzmq

        self._zmq_context = self._zmq_context or zeromq.Context()
        address = opened.address
        if not os.path.exists(address):  # noqa: PTH110  (the folder is mounted elsewhere for us)
            address = str(self.folder / Path(address).name)
        return zeromq.Dealer(self._zmq_context, address, opened.token)

    def announce(self, callback: OnServiceDead | None, event: ServiceDeadEvent) -> None:
        if callback is not None:
            self.callbacks.run(callback, event)

    def publish(self, setter: Callable[[Any], object], outcome: object) -> None:
        """Call a setter of a `Future`, whose lock an interrupted thread may hold for good."""
        self._publisher.run(setter, outcome)
        self.ticker.poke()

    def hang_up(self, link: Link, lent: list[Call]) -> None:
        """Close a link. The loans of `lent` end when the worker has closed its end too."""
        with suppress(OSError):
            link.sock.shutdown(socket.SHUT_WR if lent else socket.SHUT_RDWR)
        if lent:
            self._hung_up[link] = lent
            self.loop.watch(link.fd, lambda: self._await_eof(link))
        else:
            link.close()

    @interruptible
    def close(self, wait: bool) -> None:
        """Sessions that are closing may finish. Without `wait`, this is safe in a finalizer."""
        self._closed = "this client is closed"
        for session in tuple(self._sessions):
            session.abort()
        for answers in tuple(self._reports):
            answers.put(Closed("this client was closed"))
        self.loop.post(lambda: None)
        if wait and not self.stalled():
            self._thread.join()
            self._publisher.join(TICK)
            self.callbacks.join(5.0)

    def _run(self) -> None:
        while self._sessions or not self._closed:
            try:
                self.loop.turn()
            except Exception:
                log.exception("error on the I/O thread")
        for link in tuple(self._hung_up):
            self._release(link)
        if self._peer is not None:
            self._peer.close()
        if self._zmq_context is not None:
            self._zmq_context.term()
        self.memory.close(self._closed)
        self.loop.close()
        self.callbacks.close()
        self._publisher.close()

    def _tick(self, at_once: bool = False) -> bool:
        since = math.inf if at_once else monotonic() - TICK
        untidy = [session.on_tick(since) for session in tuple(self._sessions)]
        return any([*untidy, self._publisher.bypass_if_stuck(), self.memory.pool.trim(monotonic())])

    def _idle_tick(self) -> bool:
        since = monotonic() - IDLE_TICK
        busy = [session.on_idle_tick(since) for session in tuple(self._sessions)]
        return self.memory.drop_idle_slots() or any(busy)

    def _await_eof(self, link: Link) -> None:
        with suppress(BlockingIOError, InferdError):
            data, fds = packets.receive(link.sock)
            packets.close_all(fds)
            if not data:
                self._release(link)

    def _release(self, link: Link) -> None:
        self.loop.unwatch(link.fd)
        link.close()
        for call in self._hung_up.pop(link):
            end_loan(call)

    def _send(self, question: Question) -> None:
        assert self._peer is not None
        if isinstance(question, m.Open):
            question.clock, question.unpadded_strings = monotonic(), True
        self._peer.send(question)

    def _drop_questions(self, asker: Asker) -> None:
        self._questions = {id: each for id, each in self._questions.items() if each[1] is not asker}

    def _connect(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        if self._peer is not None:
            return
        denied = None
        for folder in self._folders:
            try:
                sock = _dial(folder / SERVER_SOCKET)
            except PermissionError:
                denied = _denial(folder)
            except OSError as error:
                self._trouble = error.strerror or str(error)
            else:
                self.folder = folder
                self._peer = packets.Peer(self.loop, sock, _decoder, self._on_message, self._on_eof)
                self._peer.send(m.Hello(m.PROTOCOL))
                return
        if denied is not None:
            self._refuse_all(denied)
        self._connect_later()

    def _connect_later(self) -> None:
        self._retry = self.loop.call_later(self._delay, self._connect)
        self._delay = min(self._delay * 1.5, _LAST_RETRY)

    def _on_message(self, message: m.FromServer, fds: Sequence[int]) -> None:
        assert self._peer is not None
        match message:
            case m.Welcome():
                self._welcomed, self._delay = True, _FIRST_RETRY
                self._trouble = "the server has stopped or died, and its workers with it"
                for question, _ in self._questions.values():
                    self._send(question)
            case m.Refused(id=0):
                self._trouble, self._delay = message.failure.message, _LAST_RETRY
                self._refuse_all(message.failure.exception())
            case m.Refused():
                self._refuse(message.id, message.failure.exception())
            case m.Opened():
                _, asker = self._questions.pop(message.id, (None, None))
                if asker is None or isinstance(asker, SimpleQueue):
                    packets.close_all(fds)
                else:
                    asker.on_opened(message, fds[0])
            case m.Report():
                _, asker = self._questions.pop(message.id, (None, None))
                if isinstance(asker, SimpleQueue):
                    asker.put(message.body)
            case m.Lost():
                self._on_lost(message)
            case m.CountBuffers():
                self._tick(at_once=True)
                self._peer.send(self.memory.count())

    def _on_lost(self, lost: m.Lost) -> None:
        cause = f"the worker of engine {lost.engine!r} {lost.cause}"
        event, own = ServiceDeadEvent("worker", cause, lost.engine), [self._on_dead]

        def announce(of_session: OnServiceDead | None) -> None:
            """Each session that had no goodbye calls this. The client's callback runs once."""
            self.announce(own.pop() if own else None, event)
            self.announce(of_session, event)

        for session in tuple(self._sessions):
            session.on_lost(lost, announce)

    def _on_eof(self, error: InferdError | None) -> None:
        welcomed, self._welcomed, self._peer = self._welcomed, False, None
        self._connect_later()
        if not welcomed:
            return
        cause = self._trouble = str(error) if error else self._trouble
        for id, (_, asker) in tuple(self._questions.items()):
            if isinstance(asker, SimpleQueue):
                self._refuse(id, ServiceDead(cause))
        self._questions.clear()
        event, sessions = ServiceDeadEvent("server", cause), tuple(self._sessions)
        for session in sessions:
            session.on_server_dead(ServiceDead(cause))
        for callback in (self._on_dead, *(session.on_dead for session in sessions)):
            self.announce(callback, event)

    def _refuse(self, id: int, error: InferdError) -> None:
        _, asker = self._questions.pop(id, (None, None))
        if isinstance(asker, SimpleQueue):
            asker.put(error)
        elif asker is not None:
            asker.on_refused(id, error)

    def _refuse_all(self, error: InferdError) -> None:
        for id in tuple(self._questions):
            self._refuse(id, error)

    def _on_fork(self) -> None:
        self.forked = True
        self._closed = (
            f"this client belongs to process {os.getppid()}, which forked this one; "
            "make a new Client after a fork"
        )
        self.memory.close(self._closed)
        for session in self._sessions:
            session.on_fork()


def _dial(path: Path) -> socket.socket:
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        sock.connect(str(path))
    except OSError:
        sock.close()
        raise
    return sock


def _denial(folder: Path) -> AccessDenied:
    inside = folder / SERVER_SOCKET
    path = next(path for path in (inside, *inside.parents) if os.path.exists(path))  # noqa: PTH110
    found = path.stat()
    return AccessDenied(
        f"user {os.geteuid()} may not use {path}, which has owner {found.st_uid}, group "
        f"{found.st_gid} and mode {stat.S_IMODE(found.st_mode):04o}; the service's `group` and an "
        "engine's `allow` let more users in"
    )


def _disown_all() -> None:
    for connection in _connections:
        connection._on_fork()


os.register_at_fork(after_in_child=_disown_all)
