"""A session's connection to one worker process."""

import select
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec.msgpack import Decoder

from inferd.ipc.channel import Channel, Link
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InferdError, ProtocolError
from inferd.ipc.loop import LONGEST_SLEEP, Waker
from inferd.ipc.messages import Call, FromWorker, Opened, Ref, Reply, Tidy
from inferd.ipc.segment import Segment
from inferd.ipc.spin import Spinner
from inferd.ipc.wire import Wire
from inferd.sdk._pending import Outcome, Pending

if TYPE_CHECKING:
    from inferd.sdk._connection import Connection

_decoder = Decoder(FromWorker)


class Attachment:
    """Everything but `wait` needs the session's lock."""

    def __init__(
        self, connection: "Connection", opened: Opened, link_fd: int, waker: Waker, poll: bool
    ) -> None:
        self.id = opened.id
        self.link = Link(link_fd, _decoder, Segment.adopt)
        self.lane = not opened.address
        try:
            self._channel: Channel = self.link if self.lane else _dial(connection, opened)
        except InferdError:
            self.link.close()
            raise
        self.wire = Wire(self.link, self._channel.send, connection.ticker.poke)
        self.watched = False
        self._loop = connection.loop
        self._memory = connection.memory
        self._waker = waker
        self._spinner = Spinner() if self.lane and poll else None
        self._fds = {self.link.fd, self._channel.fd}
        self._poller = select.poll()
        for fd in (*self._fds, waker.fd):
            self._poller.register(fd, select.POLLIN)

    def send(self, call: Pending) -> None:
        assert call.op is not None
        wire = self.wire
        payload = [wire.refer(span) for span in call.staged]
        call.sent = True
        wire.send(Call(call.id, call.op, call.until, call.option, payload, wire.take_freed()))

    def receive(self, check_link: bool) -> Any:
        """The next reply or goodbye, or None. The lane's link is always checked."""
        if check_link and not self.lane and self.link.receive() is not None:
            raise ProtocolError("the worker sent a message on the link of a ZeroMQ session")
        while type(message := self._channel.receive()) is Tidy:
            self.wire.forget(message.retire)
        return message

    def outcome(self, reply: Reply, origin: str | None) -> Outcome:
        if reply.failure is not None:
            return reply.failure.exception()
        wire = self.wire
        spans = tuple(
            [
                wire.resolve(part, partial(wire.free, part.handle) if type(part) is Ref else None)
                for part in reply.payload or [b""]
            ]
        )
        for block, _, _ in spans:
            self._memory.record(block, "result", origin)
        return DataInfo(spans)

    def wait(self, until: float) -> bool:
        """Block until there may be a reply, and say whether the link has something to read."""
        spinner, poll, began = self._spinner, self._poller.poll, monotonic()
        events = spinner and spinner.spin(poll, began)
        if not events:
            longest = 0.002 if self.wire.outbox else LONGEST_SLEEP
            events = poll(min(max(until - monotonic(), 0), longest) * 1000)
        if spinner:
            spinner.learn(monotonic() - began)
        link_ready = False
        for fd, _ in events:
            if fd == self.link.fd:
                link_ready = True
            elif fd == self._waker.fd:
                self._waker.clear()
        return link_ready

    def watch(self, callback: Callable[[], None]) -> None:
        """Have the I/O thread read."""
        if not self.watched and not self.link.hung_up:
            self.watched = True
            for fd in self._fds:
                self._loop.watch(fd, callback)

    def unwatch(self) -> None:
        if self.watched:
            self.watched = False
            for fd in self._fds:
                self._loop.unwatch(fd)

    def close(self) -> Link:
        """Close all but the link, whose end-of-file will say that the worker has let go."""
        self.unwatch()
        self.wire.close()
        if not self.lane:
            self._channel.close()
        return self.link


def _dial(connection: "Connection", opened: Opened) -> Channel:
    from inferd.ipc import zeromq  # a client that uses only the lane never loads libzmq

    if connection.zmq_context is None:
        connection.zmq_context = zeromq.Context()
    return zeromq.Dealer(connection.zmq_context, opened.address, opened.token, _decoder)
