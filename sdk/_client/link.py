"""A session's connection to one worker process. Only the thread that has the turn uses it."""

import select
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from msgspec import DecodeError
from msgspec.msgpack import Decoder

from inferd.ipc import messages as m
from inferd.ipc.block import Block, Forks, Lease
from inferd.ipc.channel import Channel, Link
from inferd.ipc.errors import InferdError, ProtocolError
from inferd.ipc.loop import Waker
from inferd.ipc.messages import MAX_TIDY, Ref, pack
from inferd.ipc.segment import Segment
from inferd.ipc.spin import Spinner
from inferd.ipc.wire import Wire
from inferd.sdk._client.call import Call, Outcome
from inferd.sdk._client.connection import Connection

_decoder = Decoder(m.FromWorker)
_reply = Decoder(m.Reply).decode
_inline_reply = Decoder(tuple[Literal[2], int, tuple[bytes], None]).decode

# Edge-triggered, because the I/O thread may have to wait for its turn before it can read.
_HANG_UP = select.EPOLLET | select.EPOLLRDHUP
_READABLE = _HANG_UP | select.EPOLLIN


class WorkerLink:
    """`on_ready` runs on the I/O thread. `waker` ends a caller's wait for its reply."""

    def __init__(
        self,
        connection: Connection,
        opened: m.Opened,
        link_fd: int,
        waker: Waker,
        on_ready: Callable[[], object],
    ) -> None:
        self.id = opened.id
        self._link = Link(link_fd, Segment.adopt)
        self._channel: Channel = self._link
        self._close_channel: Callable[[], None] | None = None
        try:
            if opened.address:
                dealer = connection.dial(opened)
                self._channel, self._close_channel = dealer, dealer.close
        except InferdError:
            if not _has_hung_up(link_fd):  # if it has, the server is about to say why
                self._link.close()
                raise
        self._loop = connection.loop
        self.wire = Wire(self._link, self._channel.send, connection.ticker.poke)
        self._send, self._shared = self._channel.send, self.wire.shared
        self._peek, self._drop = self._channel.peek, self._channel.drop
        self._poll = self._channel.poller(waker.fd)
        self._spinner = Spinner()
        self._results: dict[int, Lease] = {}  # by their handles
        self._freed: dict[Lease, None] = defaultdict(connection.ticker.poke)  # a look-up adds one
        self._events = _READABLE
        for fd in {link_fd, self._channel.fd}:
            self._loop.watch(fd, on_ready, _READABLE)

    # A caller does these itself. An exception may end each at any step.

    def send_now(self, call: Call) -> bool:
        """Send a request, unless that takes more than one message."""
        payload: tuple[Any, ...] = ()
        for block, start, length in call.data:
            if (segment := block.segment) is None:
                payload += (block.memory[start : start + length],)
            elif segment.id in self._shared:
                payload += ((segment.id, block.offset + start, length, 0),)
            else:
                return False
        handles = self._frees_for(call) if self._freed else ()
        data = pack((1, call.id, 0, call.deadline, call.option, payload, handles))  # a `Call`
        try:
            call.sending = True
            self._send(data)
        except OSError:
            call.sending, call.frees = False, ()
            return False
        call.sent = True
        if handles:
            self.forget_frees(call)
        return True

    def read_reply(self, call: Call, back_to_back: bool) -> Outcome | None:
        """Wait for the reply to the one call in flight. Anything else is left unread."""
        try:
            if back_to_back:
                self._spinner.wait(self._poll, partial(self._poll, int(call.timeout * 1000)))
            else:
                self._poll(int(call.timeout * 1000))
        except OverflowError:  # a wait of weeks, or for good
            self._poll(-1)
        packet = self._peek()
        try:
            _, id, (outcome,), _ = _inline_reply(packet)
        except DecodeError:
            id, outcome = self._other_reply(packet)
        if id != call.id:
            return None
        call.answered = True
        self._drop()
        return outcome

    def _other_reply(self, packet: bytes | memoryview) -> tuple[int, Any]:
        with suppress(*m.MALFORMED):
            reply, known = _reply(packet), self._link.segments
            if reply.id and all(type(p) is Ref and p.segment in known for p in reply.payload):
                return reply.id, self.outcome(reply)
        return 0, None

    def listen(self, wanted: bool) -> None:
        """Say whether the I/O thread is to wake for messages. A hang-up always wakes it."""
        events = _READABLE if wanted else _HANG_UP
        if self.wire.outbox and self._channel is self._link:
            events |= select.EPOLLOUT
        if events != self._events:
            self._events = 0
            self._loop.modify(self._channel.fd, events)
            self._events = events

    def may_have_more(self) -> bool:
        """ZeroMQ's descriptor signals only a change, and sending can use the signal up."""
        return self._channel is not self._link and bool(self._poll(0))

    def forget_frees(self, call: Call) -> None:
        for lease in call.frees:
            self._results.pop(lease.place, None)
            self._freed.pop(lease, None)

    # The I/O thread does the rest.

    @property
    def untidy(self) -> bool:
        return bool(self._freed or self.wire.outbox or self.wire.retired)

    @property
    def needs_own_message(self) -> bool:
        """Whether something waits to be sent that cannot ride on a call."""
        return bool(self.wire.retired) or not all(map(self._can_ride, [*self._freed]))

    def take_over(self, call: Call) -> None:
        """Finish the step in which a caller was interrupted."""
        self.forget_frees(call)
        if call.answered:
            self._channel.drop()
        elif call.sending and not call.sent:
            call.sent = True
            self.wire.send(m.Recall(call.id, [lease.place for lease in call.frees]))

    def send(self, call: Call) -> None:
        assert call.op is not None
        payload = list(map(self.wire.refer, call.data))
        handles = self._frees_for(call)
        self.wire.send(m.Call(call.id, call.op, call.deadline, call.option, payload, handles))
        self.forget_frees(call)
        self.wire.tidy()  # a stream with a new segment in each call retires them as fast

    def receive(self) -> m.Reply | m.Bye | None:
        while packet := self._channel.receive():
            message: m.FromWorker = m.unpack(_decoder, packet)
            if not isinstance(message, m.Tidy):
                return message
            self.wire.forget(message.retire)
        if self._channel is not self._link and self._link.receive():
            raise ProtocolError("the worker sent a message on the link of a ZeroMQ session")
        return None

    def outcome(self, reply: m.Reply) -> Outcome:
        if reply.failure is not None:
            return reply.failure.exception()
        parts = reply.payload or [b""]
        if len(parts) == 1 and isinstance(parts[0], bytes):
            return parts[0]
        return tuple([(block, 0, len(block.memory)) for block in map(self._block, parts)])

    def tidy(self) -> None:
        """Send the frees that no call has taken along, and whatever else waits."""
        while self._freed:
            leases = [*self._freed][:MAX_TIDY]
            for lease in leases:
                del self._freed[lease]
            # A caller that was interrupted may have made a lease that another has replaced.
            leases = [each for each in leases if self._results.get(each.place) is each]
            handles: tuple[list[int], list[int]] = [], []
            for lease in leases:
                handles[lease.reusable].append(self._results.pop(lease.place).place)
            if handles[True]:
                self.wire.send(m.Tidy(handles[True], []))
            if handles[False]:
                self.wire.send(m.Forsake(handles[False]))
        self.wire.tidy()

    def close(self) -> Link:
        """Close all but the link, whose end-of-file will say that the worker has let go."""
        for fd in {self._link.fd, self._channel.fd}:
            self._loop.unwatch(fd)
        for segment in self._link.segments.values():
            if not segment.on_retire:  # results that are kept would each hold a descriptor
                segment.close_fd()
        self.wire.close()
        self._results.clear()
        if self._close_channel is not None:
            self._close_channel()
        return self._link

    def _frees_for(self, call: Call) -> list[int]:
        call.frees = [*filter(self._can_ride, [*self._freed][:MAX_TIDY])]
        return [lease.place for lease in call.frees]

    def _can_ride(self, lease: Lease) -> bool:
        return lease.reusable and self._results.get(lease.place) is lease

    def _block(self, part: bytes | Ref) -> Block:
        if isinstance(part, bytes):
            return Block(memoryview(part))
        block = Block(*self.wire.resolve(part), part.offset)
        lease = Lease(block, self._freed.__getitem__)
        lease.place, lease.forks = part.handle, Forks.finished
        self._results[part.handle] = lease
        return block


def _has_hung_up(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLRDHUP)
    return bool(poller.poll(0))
