"""The ZeroMQ channel: a client's DEALER and a worker's ROUTER.

ZMQ_FD signals a change, not a state, and any call on the socket can use the signal up. So after a
send, and after every wake-up, `receive` must be called until it returns no bytes.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, cast

import zmq
from msgspec import DecodeError, Raw
from msgspec.msgpack import Decoder
from zmq.backend import zmq_poll

from inferd.ipc.errors import LimitExceeded, ServiceDead
from inferd.ipc.messages import MAX_MESSAGE

# As plain integers: arithmetic on pyzmq's enums takes a microsecond.
_NOW = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_READABLE = int(zmq.POLLIN)

_HIGH_WATER = 256

# Past the Python wrapper, which has nothing to add for plain bytes.
_send = zmq.backend.Socket.send
_any_value = Decoder(Raw)

Context = zmq.Context[zmq.Socket[bytes]]


def _socket(context: Context, kind: int) -> zmq.Socket[bytes]:
    try:
        sock = context.socket(kind)
    except zmq.ZMQError as error:
        raise LimitExceeded(f"cannot open a ZeroMQ socket: {error} (ulimit -n)") from None
    sock.linger = 0
    sock.maxmsgsize = MAX_MESSAGE
    sock.sndhwm = sock.rcvhwm = _HIGH_WATER
    return sock


class Dealer:
    def __init__(self, context: Context, address: str, token: bytes) -> None:
        if not os.access(address, os.W_OK, effective_ids=True):  # libzmq would fail in silence
            raise ServiceDead(f"the worker's socket {address} is missing or closed to this user")
        self._sock = _socket(context, zmq.DEALER)
        self._sock.routing_id = token
        self._sock.reconnect_ivl = -1
        try:
            self._sock.connect(f"ipc://{address}")
        except zmq.ZMQError as error:
            self._sock.close()
            raise LimitExceeded(f"cannot connect to {address}: {error}") from None
        self.fd = cast(int, self._sock.get(zmq.FD))
        self._itself = [(self._sock, _READABLE)]
        # pyzmq runs signal handlers after it has taken a message, and `recv` would lose that. In
        # a buffer it is safe. The first byte, which no message has zero, shows that there is one.
        self._buffer = memoryview(bytearray(MAX_MESSAGE))
        self._length = 0

    def send(self, data: bytes) -> None:
        try:
            _send(self._sock, data, _NOW)
        except zmq.Again:
            raise BlockingIOError from None

    def receive(self) -> bytes:
        if self._buffer[0]:
            packet = bytes(self._buffer[: self._length or _length_of_first(self._buffer)])
            self.drop()
            return packet
        return self._sock.recv(_NOW) if zmq_poll(self._itself, 0) else b""

    def poller(self, fd: int) -> Callable[[int], list[Any]]:
        return partial(zmq_poll, [*self._itself, (fd, _READABLE)])

    def peek(self) -> memoryview:
        try:
            self._length = self._sock.recv_into(self._buffer, flags=_NOW)
        except zmq.Again:
            self._length = 0
        return self._buffer[: self._length]

    def drop(self) -> None:
        self._buffer[0] = self._length = 0

    def close(self) -> None:
        self._sock.close()


class Router:
    """This is the worker's end of all its ZeroMQ sessions, which their tokens tell apart.

    While messages may be waiting with no signal on `fd`, `unread` has the function to read one.
    """

    def __init__(
        self, receivers: Mapping[bytes, Callable[[bytes], None]], unread: set[Callable[[], None]]
    ) -> None:
        self._sock = _socket(zmq.Context.instance(), zmq.ROUTER)
        self._sock.router_mandatory = True  # or a full peer's messages are dropped in silence
        self._sock.backlog = 4096  # a refused connection is not tried again
        self.fd = cast(int, self._sock.get(zmq.FD))
        self._receivers = receivers
        self._receive = partial(self._sock.recv, _NOW)
        self.check_later = partial(unread.add, self._check)
        self._itself = [(self._sock, _READABLE)]
        self._sender = b""

    def bind(self, path: Path, only_users: Iterable[int] = ()) -> None:
        """Listen on one more path. A filter holds for this path and all that are bound later."""
        for uid in only_users:
            self._sock.set(zmq.IPC_FILTER_UID, uid)
        self._sock.bind(f"ipc://{path}")
        self.check_later()

    def send(self, token: bytes, data: bytes) -> None:
        try:
            _send(self._sock, token, _MORE)
            _send(self._sock, data, _NOW)
        except zmq.Again:
            raise BlockingIOError from None
        except zmq.ZMQError as error:
            raise ConnectionError from error
        finally:
            self.check_later()

    def on_signal(self) -> None:
        try:
            token = self._sender = self._receive()
        except zmq.Again:
            return
        self.check_later()
        self._receivers.get(token, _ignore)(self._receive())

    def close(self) -> None:
        self._sock.close()

    def _check(self) -> None:
        if not zmq_poll(self._itself, 0):
            return
        if not self._sock.get(zmq.RCVMORE):
            self.on_signal()
            return
        while self._sock.get(zmq.RCVMORE):
            self._receive()
        self.check_later()
        self._receivers.get(self._sender, _ignore)(b"")  # a message of several frames is malformed


def _length_of_first(buffer: memoryview) -> int:
    """Return where a message ends. msgspec says so only as it refuses the bytes that follow."""
    try:
        _any_value.decode(buffer)
    except DecodeError as error:
        if found := re.search(r"trailing characters \(byte (\d+)\)", str(error)):
            return int(found[1])
    return len(buffer)


def _ignore(data: bytes) -> None:
    """The message's session has ended, and has been told."""
