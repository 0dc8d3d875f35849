"""A session's connection to one worker process. Only the thread that has the turn uses it."""

import select
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue
from typing import Literal

from msgspec import Struct
from msgspec.msgpack import Decoder

from inferd.ipc import messages as m
from inferd.ipc.block import Block, Forks, Lease, Spans
from inferd.ipc.channel import Channel, Link
from inferd.ipc.errors import InferdError, ProtocolError
from inferd.ipc.interrupts import Mailbox
from inferd.ipc.loop import Waker
from inferd.ipc.messages import MAX_TIDY, Ref
from inferd.ipc.segment import Segment
from inferd.ipc.spin import Spinner
from inferd.ipc.wire import Wire
from inferd.sdk._client.call import Call, Outcome, Result
from inferd.sdk._client.connection import Connection

_decoder = Decoder(m.FromWorker)

# Edge-triggered, because the I/O thread may have to wait for its turn before it can read.
_HANG_UP = select.EPOLLET | select.EPOLLRDHUP
_READABLE = _HANG_UP | select.EPOLLIN


#: While "sending", the worker may have the call or not. "answered" is for a caller that read it.
Step = Literal["unsent", "sending", "sent", "answered"]


class Ticket(Struct, eq=False):
    """A caller notes here how far it has come, so that the I/O thread can go on from there."""

    call: Call
    on_end: Callable[[Outcome], object] | None = None  # runs on the I/O thread
    on_chunk: Callable[[int, Result], object] | None = None  # as does this
    step: Step = "unsent"
    frees: Sequence[Lease] = ()  # of results, which ride on the call
    handed_over: bool = False  # to the I/O thread
    withdrawn: bool = False
    admission: SimpleQueue[InferdError | None] | None = None  # gets the rules' refusal, or None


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
        try:
            if opened.address:
                self._channel = connection.dial(opened)
        except InferdError:
            if not _has_hung_up(link_fd):  # if it has, the server is about to say why
                self._link.close()
                raise
        self._loop = connection.loop
        self.wire = Wire(self._link, self._channel.send, connection.ticker.poke)
        self._poll = self._channel.poller(waker.fd)
        self._spinner = Spinner()
        self._results: dict[int, Lease] = {}  # by their handles
        self._freed = Mailbox[Lease](connection.ticker.poke)
        self._events = _READABLE
        for fd in {link_fd, self._channel.fd}:
            self._loop.watch(fd, on_ready, _READABLE)

    # A caller does these itself. An exception may end each at any step.

    def send_now(self, ticket: Ticket) -> bool:
        """Send a request, unless that takes more than one message."""
        call, payload, handles = ticket.call, [], []
        if call.op is None:
            return False
        for block, start, length in call.data:
            if (segment := block.segment) is None:
                payload.append(self.wire.refer((block, start, length)))
            elif segment.id in self.wire.shared:
                payload.append(Ref(segment.id, block.offset + start, length))
            else:
                return False
        if self._freed:
            ticket.frees = self._riding_frees()
            handles = [lease.place for lease in ticket.frees]
        packet = m.pack(m.Call(call.id, call.op, call.deadline, call.option, payload, handles))
        try:
            ticket.step = "sending"
            self._channel.send(packet)
        except OSError:
            ticket.step = "unsent"
            return False
        ticket.step = "sent"
        if ticket.frees:
            self._forget(ticket.frees)
        return True

    def read_reply(self, ticket: Ticket, back_to_back: bool) -> Outcome | None:
        """Wait for the reply to the one call in flight. Anything else is left unread."""
        call = ticket.call
        try:
            if back_to_back:
                self._spinner.wait(self._poll, partial(self._poll, int(call.timeout * 1000)))
            else:
                self._poll(int(call.timeout * 1000))
        except OverflowError:  # a wait of weeks, or for good
            self._poll(-1)
        try:
            reply = _decoder.decode(self._channel.peek())
        except m.MALFORMED:
            return None
        if type(reply) is not m.Reply or reply.id != call.id:
            return None
        parts = reply.payload
        if len(parts) == 1 and type(parts[0]) is bytes and reply.failure is None:
            outcome: Outcome = parts[0]
        elif all(part.segment in self._link.segments for part in parts if type(part) is Ref):
            outcome = self.outcome(reply)
        else:
            return None
        ticket.step = "answered"
        self._channel.drop()
        return outcome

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

    # The I/O thread does the rest.

    @property
    def untidy(self) -> bool:
        return bool(self._freed or self.wire.outbox or self.wire.retired)

    @property
    def needs_own_message(self) -> bool:
        """Say whether something waits to be sent that cannot ride on a call."""
        return bool(self.wire.retired) or not all(map(self._can_ride, [*self._freed]))

    def take_over(self, ticket: Ticket) -> None:
        """Finish the step in which a caller was interrupted."""
        self._forget(ticket.frees)
        if ticket.step == "answered":
            self._channel.drop()
        elif ticket.step == "sending":
            ticket.step = "sent"
            self.wire.send(m.Recall(ticket.call.id, [lease.place for lease in ticket.frees]))

    def send(self, call: Call, data: Spans, superseded: int) -> None:
        assert call.op is not None
        payload, frees = list(map(self.wire.refer, data)), self._riding_frees()
        handles = [lease.place for lease in frees]
        head = call.id, call.op, call.deadline, call.option
        self.wire.send(m.Call(*head, payload, handles, superseded))
        self._forget(frees)
        self.wire.tidy()  # a stream with a new segment in each call retires them as fast

    def receive(self) -> m.Reply | m.Chunk | m.Bye | None:
        while packet := self._channel.receive():
            message: m.FromWorker = m.unpack(_decoder, packet)
            if not isinstance(message, m.Tidy):
                return message
            self.wire.forget(message.retire)
        if self._channel is not self._link and self._link.receive():
            raise ProtocolError("the worker sent a message on the link of a ZeroMQ session")
        return None

    def outcome(self, reply: m.Reply) -> Outcome:
        return self.result(reply) if reply.failure is None else reply.failure.exception()

    def result(self, message: m.Reply | m.Chunk) -> Result:
        parts = message.payload or [b""]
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
                self.wire.send(m.FreeNoReuse(handles[False]))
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
        if self._channel is not self._link:
            self._channel.close()
        return self._link

    def _riding_frees(self) -> list[Lease]:
        return [*filter(self._can_ride, [*self._freed][:MAX_TIDY])]

    def _forget(self, frees: Sequence[Lease]) -> None:
        for lease in frees:
            self._results.pop(lease.place, None)
            self._freed.pop(lease, None)

    def _can_ride(self, lease: Lease) -> bool:
        return lease.reusable and self._results.get(lease.place) is lease

    def _block(self, part: bytes | Ref) -> Block:
        if isinstance(part, bytes):
            return Block.copy_of(part)
        block = Block(*self.wire.resolve(part), part.offset)
        try:
            block = result = block.with_overlay()
        except OSError:  # so the worker gets its block back at once
            result = Block.copy_of(block.memory)
        lease = Lease(block, self._freed.put)
        lease.place, lease.forks = part.handle, Forks.finished
        self._results[part.handle] = lease
        return result


def _has_hung_up(fd: int) -> bool:
    poller = select.poll()
    poller.register(fd, select.POLLRDHUP)
    return bool(poller.poll(0))
