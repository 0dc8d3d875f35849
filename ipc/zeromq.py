"""The ZeroMQ channel: a client's DEALER and a worker's ROUTER.

ZMQ_FD signals a change, not a state, and any call on the socket can use the signal up. So after a
send, and after every wake-up, `receive` must be called until it returns None.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any, cast

import zmq
from msgspec.msgpack import Decoder
from zmq.backend import zmq_poll

from inferd.ipc.errors import LimitExceeded, ServiceDead
from inferd.ipc.messages import MAX_MESSAGE, unpack

# As plain integers: arithmetic on pyzmq's enums takes a microsecond.
_NOW = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_READABLE = int(zmq.POLLIN)

_HIGH_WATER = 256

# Past the Python wrapper, which has nothing to add for plain bytes.
_send = zmq.backend.Socket.send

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
    def __init__(
        self, context: Context, address: str, token: bytes, decoder: "Decoder[Any]"
    ) -> None:
        if not os.access(address, os.W_OK, effective_ids=True):  # libzmq would fail in silence
            raise ServiceDead(f"the worker's socket {address} is missing or closed to this user")
        self._decoder = decoder
        self._sock = _socket(context, zmq.DEALER)
        self._sock.routing_id = token
        self._sock.reconnect_ivl = -1
        self._sock.connect(f"ipc://{address}")
        self.fd = cast(int, self._sock.get(zmq.FD))
        self._itself = [(self._sock, _READABLE)]

    def send(self, data: bytes) -> None:
        try:
            _send(self._sock, data, _NOW)
        except zmq.Again:
            raise BlockingIOError from None

    def receive(self) -> Any:
        if not zmq_poll(self._itself, 0):
            return None
        return unpack(self._decoder, self._sock.recv(_NOW))

    def close(self) -> None:
        self._sock.close()


class Router:
    """The worker's end of all its ZeroMQ sessions, which it tells apart by their tokens."""

    def __init__(self) -> None:
        self._sock = _socket(zmq.Context(), zmq.ROUTER)
        self._sock.router_mandatory = True  # or a full peer's messages are dropped in silence
        self._sock.backlog = 4096  # a refused connection is not tried again
        self.fd = cast(int, self._sock.get(zmq.FD))
        self.unchecked = True  # whether messages may be waiting with no signal on `fd`
        self._itself = [(self._sock, _READABLE)]

    def bind(self, path: Path, only_users: Iterable[int] = ()) -> None:
        """Listen on one more path. A filter holds for this path and all that are bound later."""
        for uid in only_users:
            self._sock.set(zmq.IPC_FILTER_UID, uid)
        self._sock.bind(f"ipc://{path}")
        self.unchecked = True

    def send(self, token: bytes, data: bytes) -> None:
        self.unchecked = True
        try:
            _send(self._sock, token, _MORE)
        except zmq.Again:
            raise BlockingIOError from None
        except zmq.ZMQError as error:
            raise ConnectionError from error
        _send(self._sock, data, _NOW)

    def receive(self) -> tuple[bytes, bytes] | None:
        """A token and a message. One of several frames comes out empty, and so as malformed."""
        sock = self._sock
        self.unchecked = bool(zmq_poll(self._itself, 0))
        if not self.unchecked:
            return None
        token, data = sock.recv(_NOW), sock.recv(_NOW)
        while sock.get(zmq.RCVMORE):
            sock.recv(_NOW)
            data = b""
        return token, data
