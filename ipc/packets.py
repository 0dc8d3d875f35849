"""Messages with descriptors, over Unix SOCK_SEQPACKET sockets."""

import errno
import os
import select
import socket
from array import array
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from msgspec.msgpack import Decoder

from inferd.ipc.errors import InferdError, LimitExceeded, ProtocolError
from inferd.ipc.loop import Loop
from inferd.ipc.messages import MAX_MESSAGE, Message, pack, unpack

MAX_BACKLOG = 4096  # messages that an untrusted peer may leave unread

# As plain integers: arithmetic on the socket module's enums takes a microsecond.
SEND_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)
_RECEIVE_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC)
_TRUNCATED = int(socket.MSG_TRUNC)
_FDS_TRUNCATED = int(socket.MSG_CTRUNC)
CUT = _TRUNCATED | _FDS_TRUNCATED
_FD_SPACE = socket.CMSG_LEN(3 * 4)  # a worker's page and account, and a spilled message
RECVMSG = (MAX_MESSAGE, _FD_SPACE, _RECEIVE_FLAGS)  # its arguments

_SPILLED = pack(None)  # stands for a long message, which is in the last descriptor


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def send(sock: socket.socket, data: bytes, fds: Sequence[int] = ()) -> None:
    """Send a packet, or raise BlockingIOError."""
    rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", fds))] if fds else []
    try:
        sock.sendmsg([data], rights, SEND_FLAGS)
    except OSError as error:
        if error.errno == errno.ETOOMANYREFS:  # too many descriptors in flight, for now
            raise BlockingIOError from error
        raise


def receive(sock: socket.socket) -> tuple[bytes, Sequence[int]]:
    """Return the next packet and its descriptors, or no bytes at end-of-file. It never blocks."""
    try:
        return checked(*sock.recvmsg(*RECVMSG))
    except ConnectionResetError:
        # Reported once, ahead of the packets that the peer sent before it died.
        return receive(sock)


def checked(data: bytes, rights: list[Any], flags: int, sender: Any) -> tuple[bytes, Sequence[int]]:
    fds: Sequence[int] = array("i", rights[0][2]) if rights else ()
    if data and not flags & CUT:
        return data, fds
    close_all(fds)
    if flags & _TRUNCATED:
        raise ProtocolError(f"a message is longer than the limit of {MAX_MESSAGE} bytes")
    if flags & _FDS_TRUNCATED:
        raise LimitExceeded(
            f"process {os.getpid()} could not take a message's descriptors: there are more than "
            "three, or it has reached its limit on open files (ulimit -n)"
        )
    return b"", ()


def read_spilled(data: bytes, fds: Sequence[int]) -> tuple[bytes, Sequence[int]]:
    """Fetch a message that was too long for a packet; pass any other through."""
    if data != _SPILLED or not fds:
        return data, fds
    with os.fdopen(fds[-1], "rb") as file:
        file.seek(0)
        return file.read(), fds[:-1]


class Peer:
    """A peer is a connection that a loop serves, and that never makes it wait.

    `on_message` gets each message with its descriptors, and owns them. `on_close` is called once,
    unless we close first: with the error, if the other side broke a rule. A peer that is not
    `trusted` may send neither descriptors nor long messages, and must keep reading.
    """

    def __init__(
        self,
        loop: Loop,
        sock: socket.socket,
        decoder: "Decoder[Any]",
        on_message: Callable[[Any, Sequence[int]], None],
        on_close: Callable[[InferdError | None], None],
        trusted: bool = True,
    ) -> None:
        self._loop = loop
        self._sock = sock
        self._decoder = decoder
        self._on_message = on_message
        self._on_close = on_close
        self._trusted = trusted
        self._outbox: deque[tuple[bytes, Sequence[int]]] = deque()
        self.closed = False
        loop.watch(sock.fileno(), self._on_ready)

    def send(self, message: Message, *fds: int) -> None:
        """Send a message in its turn. The descriptors are ours to close from here on."""
        if self.closed:
            close_all(fds)
            return
        data = pack(message)
        if len(data) > MAX_MESSAGE:
            spill = os.memfd_create("inferd-message")
            with os.fdopen(spill, "wb", closefd=False) as file:
                file.write(data)
            data, fds = _SPILLED, (*fds, spill)
        self._outbox.append((data, fds))
        if len(self._outbox) == 1:
            self._flush()
            if self._outbox:
                self._loop.modify(self._sock.fileno(), select.EPOLLIN | select.EPOLLOUT)
        elif not self._trusted and (len(self._outbox) > MAX_BACKLOG or data is _SPILLED):
            self._loop.post(lambda: self._end(LimitExceeded("it does not read its messages")))

    def read(self) -> bool:
        """Serve one message, and say whether there was one."""
        if self.closed:
            return False
        try:
            data, fds = receive(self._sock)
            if fds and not self._trusted:
                close_all(fds)
                raise ProtocolError("this connection takes no descriptors")
            if not data:
                self._end(None)
                return False
            data, fds = read_spilled(data, fds)
            message = unpack(self._decoder, data)
        except BlockingIOError:
            return False
        except InferdError as error:
            self._end(error)
            return False
        self._on_message(message, fds)
        return True

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        self._loop.unwatch(self._sock.fileno())
        with suppress(OSError):  # a forked child's copy must not keep the connection open
            self._sock.shutdown(socket.SHUT_RDWR)
        self._sock.close()
        while self._outbox:
            close_all(self._outbox.popleft()[1])

    def _end(self, error: InferdError | None) -> None:
        if not self.closed:
            self._on_close(error)
            self.close()

    def _on_ready(self) -> None:
        if self._outbox:
            self._flush()
            if not self._outbox:
                self._loop.modify(self._sock.fileno(), select.EPOLLIN)
        self.read()

    def _flush(self) -> None:
        while self._outbox:
            data, fds = self._outbox[0]
            try:
                send(self._sock, data, fds)
            except BlockingIOError:
                return
            except ConnectionError:
                pass  # the reading side is about to find end-of-file
            self._outbox.popleft()
            close_all(fds)
