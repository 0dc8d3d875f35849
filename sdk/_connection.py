"""A client's I/O thread, and the lifeline that it keeps to the server."""

import itertools
import logging
import os
import socket
import stat
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.msgpack import Decoder

from inferd.ipc import messages as m
from inferd.ipc import packets
from inferd.ipc.block import Block
from inferd.ipc.channel import Link
from inferd.ipc.errors import AccessDenied, Closed, DeadlineExceeded, InferdError, ServiceDead
from inferd.ipc.folder import SERVER_SOCKET
from inferd.ipc.loop import Loop, Ticker, Timer
from inferd.sdk._callbacks import Callbacks, OnServiceDead, ServiceDeadEvent
from inferd.sdk._memory import Memory
from inferd.sdk._pending import Pending
from inferd.sdk._recovery import RecoveringExchange

if TYPE_CHECKING:
    from inferd.ipc.zeromq import Context

log = logging.getLogger("inferd.client")

TICK = 0.1  # the longest that a free waits before it is sent
_FIRST_RETRY, _LAST_RETRY = 0.005, 0.5

_decoder = Decoder(m.FromServer)
_connections: "weakref.WeakSet[Connection]" = weakref.WeakSet()
_forking = threading.local()

Asker = RecoveringExchange | Future[dict[str, Any]]


class Connection:
    """Methods with no underscore may be called from any thread."""

    def __init__(
        self, folders: list[Path], on_dead: OnServiceDead | None, quota: int, trace: bool
    ) -> None:
        self.loop = Loop()
        self.ticker = Ticker(self.loop, TICK, self._tick)
        self.memory = Memory(quota, trace, self.ticker.poke)
        self.callbacks = Callbacks()
        self.ids = itertools.count(1)
        self.zmq_context: Context | None = None
        self.forked = False
        self.folder = folders[0]
        self._folders = folders
        self._on_dead = on_dead
        self._lock = threading.Lock()  # orders new sessions and questions against closing
        self._closed: str | None = None
        self._running = True
        self._exchanges: set[RecoveringExchange] = set()
        self._questions: dict[int, tuple[m.Message, Asker]] = {}
        self._hung_up: dict[Link, list[Pending]] = {}
        self._inherited: dict[int, list[Block]] = {}  # by a pipe whose other end a child holds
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
        """The error for a wait that ran out, if that was for want of a server."""
        if self._welcomed:
            return None
        where = " or ".join(map(str, self._folders))
        return ServiceDead(f"no inferd service in {where} after {waited:g} s: {self._trouble}")

    def add(self, exchange: RecoveringExchange) -> None:
        with self._lock:
            self.check_open()
            self._exchanges.add(exchange)

    def forget(self, exchange: RecoveringExchange) -> None:
        self._exchanges.discard(exchange)
        self.loop.post(lambda: self._drop_questions(exchange))

    def open(self, exchange: RecoveringExchange, request: m.Open) -> None:
        self.loop.post(lambda: self._ask(request.id, request, exchange))

    def query(self, question: m.GetStatus | m.Reload, timeout: float) -> dict[str, Any]:
        """Ask the server, and wait for its report."""
        self.check_open()
        answer: Future[dict[str, Any]] = Future()
        with self._lock:
            self.check_open()
            self.loop.post(lambda: self._ask(question.id, question, answer))
        try:
            return answer.result(min(timeout, threading.TIMEOUT_MAX))
        except TimeoutError:
            self.loop.post(lambda: self._drop_questions(answer))
            late = DeadlineExceeded(f"the server did not answer in {timeout:g} s")
            raise self.absence(timeout) or late from None

    def hang_up(self, link: Link, lent: list[Pending]) -> None:
        """Close a link. The loans of `lent` end when the worker has closed its end too."""
        with suppress(OSError):
            link.sock.shutdown(socket.SHUT_WR if lent else socket.SHUT_RDWR)
        if lent:
            self._hung_up[link] = lent
            self.loop.watch(link.fd, lambda: self._await_eof(link))
        else:
            link.close()

    def close(self, wait: bool) -> None:
        """Without `wait`, this is safe in a finalizer."""
        if self.forked:
            return
        self.loop.post(self._stop)
        if wait:
            self._thread.join()
            self.callbacks.join(5.0)

    def _run(self) -> None:
        while self._running:
            try:
                self.loop.turn()
            except Exception:
                log.exception("error on the I/O thread")
        for link in tuple(self._hung_up):
            self._release(link)
        with self._lock:
            packets.close_all(self._inherited)
            self._inherited.clear()
        if self._peer is not None:
            self._peer.close()
        if self.zmq_context is not None:
            self.zmq_context.term()
        self.memory.pool.close()
        self.loop.close()
        self.callbacks.close()

    def _stop(self) -> None:
        with self._lock:
            self._closed = "this client is closed"
        for exchange in tuple(self._exchanges):
            exchange.abort()
        self.loop.post(self._finish_stopping)  # after every question that got in before the lock

    def _finish_stopping(self) -> None:
        self._refuse_all(Closed("this client was closed"))
        self._running = False

    def _tick(self) -> bool:
        more = self.memory.pool.trim(monotonic())
        for exchange in tuple(self._exchanges):
            more |= exchange.tick()
        return more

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
            call.take_back()

    def _ask(self, id: int, question: m.Message, asker: Asker) -> None:
        self._questions[id] = (question, asker)
        if self._peer is None:
            self._delay = _FIRST_RETRY
            self._connect()
        elif self._welcomed:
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
                    self._peer.send(question)
            case m.Refused(id=0):
                self._trouble, self._delay = message.failure.message, _LAST_RETRY
                self._refuse_all(message.failure.exception())
            case m.Refused():
                self._refuse(message.id, message.failure.exception())
            case m.Opened():
                _, exchange = self._questions.pop(message.id, (None, None))
                if isinstance(exchange, RecoveringExchange):
                    exchange.on_opened(message, fds[0])
                else:
                    packets.close_all(fds)
            case m.Report():
                _, answer = self._questions.pop(message.id, (None, None))
                if isinstance(answer, Future):
                    answer.set_result(message.body)
            case m.Lost():
                hit = [each for each in tuple(self._exchanges) if each.on_lost(message)]
                if message.died and hit:
                    cause = f"the worker of engine {message.engine!r} {message.cause}"
                    self._announce(ServiceDeadEvent("worker", cause, message.engine), hit)
            case m.CountBuffers():
                self._tick()
                self._peer.send(self.memory.count())

    def _on_eof(self, error: InferdError | None) -> None:
        welcomed, self._welcomed, self._peer = self._welcomed, False, None
        self._connect_later()
        if not welcomed:
            return
        cause = self._trouble = str(error) if error else self._trouble
        for id, (_, asker) in tuple(self._questions.items()):
            if isinstance(asker, Future):
                self._refuse(id, ServiceDead(cause))
        self._questions.clear()
        exchanges = list(self._exchanges)
        for exchange in exchanges:
            exchange.on_server_dead(ServiceDead(cause))
        self._announce(ServiceDeadEvent("server", cause), exchanges)

    def _announce(self, event: ServiceDeadEvent, exchanges: list[RecoveringExchange]) -> None:
        for callback in (self._on_dead, *(exchange.on_dead for exchange in exchanges)):
            if callback is not None:
                self.callbacks.run(callback, event)

    def _refuse(self, id: int, error: InferdError) -> None:
        _, asker = self._questions.pop(id, (None, None))
        if isinstance(asker, Future):
            asker.set_exception(error)
        elif asker is not None:
            asker.on_refused(id, error)

    def _refuse_all(self, error: InferdError) -> None:
        for id in tuple(self._questions):
            self._refuse(id, error)

    def _before_fork(self) -> list[int]:
        """A child can read the arrays that it inherits, so they are not reused until it has gone.

        It is gone when it has closed the descriptors that this returns.
        """
        if self._closed or not (blocks := self.memory.shared_blocks()):
            return []
        with self._lock:
            if self._closed:
                return []
            readable, writable = os.pipe()
            self._inherited[readable] = blocks
            self.loop.watch(readable, lambda: self._on_child_gone(readable))
        return [writable]

    def _on_child_gone(self, pipe: int) -> None:
        self.loop.unwatch(pipe)
        del self._inherited[pipe]
        os.close(pipe)

    def _after_fork(self) -> None:
        self.forked = True
        self._closed = (
            f"this client belongs to process {os.getppid()}, which forked this one; "
            "make a new Client after a fork"
        )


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


def _keep_inherited() -> None:
    _forking.pipes = []
    for connection in tuple(_connections):
        _forking.pipes += connection._before_fork()


def _disown_all() -> None:
    for connection in _connections:
        connection._after_fork()


os.register_at_fork(
    before=_keep_inherited,
    after_in_parent=lambda: packets.close_all(_forking.pipes),
    after_in_child=_disown_all,
)
