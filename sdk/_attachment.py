"""A session's connection to one worker process."""

import select
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.msgpack import Decoder

from inferd.ipc.block import Spans
from inferd.ipc.channel import Channel, Link
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InferdError, ProtocolError
from inferd.ipc.loop import Waker, time_left
from inferd.ipc.messages import Call, FromWorker, Opened, Reply, Tidy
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
            if not _has_hung_up(link_fd):
                self.link.close()
                raise
            # The worker has gone, and its socket with it. The server is about to say why.
            self._channel, self.lane = self.link, True
        self.wire = Wire(self.link, self._channel.send, connection.ticker.poke)
        self.watched = False
        self._loop = connection.loop
        self._memory = connection.memory
        self._waker = waker
        self._spinner = Spinner() if poll else None
        self._until = 0.0
        self._fds = {self.link.fd, self._channel.fd}
        self._poller = select.poll()
        for fd in (*self._fds, waker.fd):
            self._poller.register(fd, select.POLLIN)

    def send(self, call: Pending) -> None:
        assert call.op is not None
        wire, staged = self.wire, call.staged
        payload = [wire.refer(staged[0])] if len(staged) == 1 else list(map(wire.refer, staged))
        freed = wire.take_freed() if wire.freed else []
        call.sent = True
        wire.send(Call(call.id, call.op, call.until, call.option, payload, freed))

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
        spans: Spans = ()
        for part in reply.payload:
            span = self.wire.resolve(part, True)
            self._memory.record(span[0], "result", origin)
            spans += (span,)
        return DataInfo(spans)

    def wait(self, until: float) -> bool:
        """Block until there may be a reply, and say whether the link has something to read."""
        self._until = until
        spinner = self._spinner
        link_ready = False
        for fd, _ in spinner.wait(self._poller.poll, self._sleep) if spinner else self._sleep():
            if fd == self.link.fd:
                link_ready = True
            elif fd == self._waker.fd:
                self._waker.clear()
        return link_ready

    def _sleep(self) -> list[tuple[int, int]]:
        return self._poller.poll(2 if self.wire.outbox else time_left(self._until) * 1000)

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


def _has_hung_up(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLHUP)
    return bool(poller.poll(0))


def _dial(connection: "Connection", opened: Opened) -> Channel:
    from inferd.ipc import zeromq  # a client that uses only the lane never loads libzmq

    if connection.zmq_context is None:
        connection.zmq_context = zeromq.Context()
    return zeromq.Dealer(connection.zmq_context, opened.address, opened.token, _decoder)
