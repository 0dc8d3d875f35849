"""The link, and the interface of the channels that carry a session's messages."""

import select
import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec.msgpack import Decoder

from inferd.ipc import packets
from inferd.ipc.errors import ProtocolError
from inferd.ipc.interrupts import single_step
from inferd.ipc.messages import Share, pack, unpack
from inferd.ipc.packets import CUT, RECVMSG, SEND_FLAGS
from inferd.ipc.segment import Segment

_share = Decoder(Share)


class Channel(Protocol):
    """This is a client's end of a session's channel."""

    #: Becomes readable when `receive` has returned no bytes and now has more.
    fd: int

    def send(self, data: bytes) -> object:
        """Raises BlockingIOError if there is no room, and ConnectionError if the peer is gone."""

    def receive(self) -> bytes:
        """Return the next message, or no bytes."""

    def poller(self, fd: int) -> Callable[[int], list[Any]]:
        """Return a function that waits some milliseconds for a message or for `fd`."""

    def peek(self) -> bytes | memoryview:
        """Return the next packet, or no bytes. Whatever interrupts this, `receive` finds it."""

    def drop(self) -> None:
        """Forget the packet that `peek` has shown."""

    def close(self) -> None: ...


class Link:
    """A session's socket pair carries segments, and is itself the channel of a lane session.

    `adopt` turns a descriptor and a size into a segment, or raises.
    """

    def __init__(self, fd: int, adopt: Callable[[int, int], Segment]) -> None:
        self.fd = fd
        self.sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
        self.segments: dict[int, Segment] = {}  # the other side's, by its ids
        self.hung_up = False
        self._adopt = adopt
        self._peeked: list[Any] = []
        self._fetch = single_step(self._peeked, self.sock.recvmsg, *RECVMSG)

    def send(self, data: bytes) -> None:
        self.sock.send(data, SEND_FLAGS)

    def share(self, segment: Segment) -> None:
        packets.send(self.sock, pack(Share(segment.id, segment.size)), [segment.fd])

    def receive(self) -> bytes:
        """Return the next message, after taking in the segments that come before it."""
        while True:
            try:
                packet = self._peeked.pop() if self._peeked else self.sock.recvmsg(*RECVMSG)
            except BlockingIOError:
                return b""
            except ConnectionResetError:  # reported ahead of what the peer sent before it died
                continue
            if packet[0] and not (packet[1] or packet[2] & CUT):
                return packet[0]
            data, fds = packets.checked(*packet)
            if not data:
                self.hung_up = True
                return b""
            self._take_segment(data, fds)

    def poller(self, fd: int) -> Callable[[int], list[Any]]:
        poller = select.poll()
        poller.register(self.fd, select.POLLIN)
        poller.register(fd, select.POLLIN)
        return poller.poll

    def peek(self) -> bytes:
        try:
            self._fetch()
        except OSError:
            return b""
        data, rights, flags, _ = self._peeked[0]
        return b"" if rights or flags & CUT else data

    def drop(self) -> None:
        self._peeked.clear()

    def close(self) -> None:
        self.sock.close()

    def _take_segment(self, data: bytes, fds: Sequence[int]) -> None:
        try:
            share = unpack(_share, data)
            if len(fds) != 1 or share.segment in self.segments:
                raise ProtocolError("a segment is shared once, with one descriptor")
        except ProtocolError:
            packets.close_all(fds)
            raise
        self.segments[share.segment] = self._adopt(fds[0], share.size)
