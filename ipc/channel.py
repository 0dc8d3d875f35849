"""The link, and the interface of the channels that carry a session's messages."""

import socket
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec.msgpack import Decoder

from inferd.ipc import packets
from inferd.ipc.errors import ProtocolError
from inferd.ipc.messages import Share, pack, unpack
from inferd.ipc.segment import Segment

_share = Decoder(Share)


class Channel(Protocol):
    """One end of a session's channel. Neither call blocks."""

    @property
    def fd(self) -> int:
        """Becomes readable when `receive` has returned None and now has more."""

    def send(self, data: bytes) -> None:
        """Raises BlockingIOError if there is no room, and ConnectionError if the peer is gone."""

    def receive(self) -> Any:
        """The next message, or None."""

    def close(self) -> None: ...


class Link:
    """A session's socket pair. It carries segments, and is itself the channel of a lane session.

    `adopt` turns a descriptor and a size into a segment, or raises.
    """

    def __init__(
        self, fd: int, decoder: "Decoder[Any]", adopt: Callable[[int, int], Segment]
    ) -> None:
        self.fd = fd
        self.sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=fd)
        self.segments: dict[int, Segment] = {}  # the other side's, by its ids
        self.hung_up = False
        self._decoder = decoder
        self._adopt = adopt

    def send(self, data: bytes) -> None:
        self.sock.send(data, packets.SEND_FLAGS)

    def share(self, segment: Segment) -> None:
        packets.send(self.sock, pack(Share(segment.id, segment.size)), [segment.fd])

    def receive(self) -> Any:
        """The next message, after taking in the segments that come before it."""
        while True:
            try:
                data, fds = packets.receive(self.sock)
            except BlockingIOError:
                return None
            if fds:
                self._take_segment(data, fds)
            elif data:
                return unpack(self._decoder, data)
            else:
                self.hung_up = True
                return None

    def close(self) -> None:
        self.sock.close()
        self.segments.clear()

    def _take_segment(self, data: bytes, fds: Sequence[int]) -> None:
        try:
            share = unpack(_share, data)
            if len(fds) != 1 or share.segment in self.segments:
                raise ProtocolError("a segment is shared once, with one descriptor")
        except ProtocolError:
            packets.close_all(fds)
            raise
        self.segments[share.segment] = self._adopt(fds[0], share.size)
