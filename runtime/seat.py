"""A session as its worker sees it: its queue, its pool, and the results that it has not freed.

Nothing that arrives here is trusted. A bad call fails; a bad message ends the session.
"""

import itertools
import os
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.msgpack import Decoder

from inferd.ipc import errors
from inferd.ipc.block import Span, Spans
from inferd.ipc.channel import Link
from inferd.ipc.datainfo import Borrowed, Data, DataInfo, spans_of
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import (
    MAX_INLINE,
    Call,
    Cancel,
    Dump,
    Failure,
    Op,
    Ref,
    Reply,
    Tidy,
    ToWorker,
    unpack,
)
from inferd.ipc.pool import Pool
from inferd.ipc.segment import Segment
from inferd.ipc.wire import MAX_SEGMENTS, Wire
from inferd.runtime import page
from inferd.runtime.budget import SessionBudget
from inferd.runtime.control import Attach
from inferd.sdk.plugin import Plugin, PluginSession

if TYPE_CHECKING:
    from inferd.runtime.dump import Dumper
    from inferd.runtime.host import Host

MAX_CLIENT_SEGMENTS = 4 * MAX_SEGMENTS  # that one client may have mapped in one worker

_decoder: "Decoder[Any]" = Decoder(ToWorker)
_PROCESS = Op.PROCESS

Outcome = Spans | bytes | InferdError


class Job(Struct, eq=False):
    """A call that has been accepted."""

    seat: "Seat"
    call: Call
    input: Borrowed
    arrived: float


class Seat:
    def __init__(self, host: "Host", order: Attach, link_fd: int) -> None:
        self.id = order.session
        self.order = order
        self.session = PluginSession(order.session, order.uid, order.pid)
        self.queue: deque[Job] = deque()
        self.running = 0
        self.served = 0
        self.prepared = False
        self.ended = False  # no call is taken any more; the plugin may still hold some
        self.fault: str | None = None
        self.processor: Plugin | Dumper = host.plugin
        self.behind = False  # its queue waits until its client has taken more of a dump
        self.lane = order.request.channel == "lane"
        self.priority = order.request.priority
        self.polls = order.request.poll
        self.pool = Pool(SessionBudget(host.account, self.id), host.ticker.poke)
        self.link = Link(link_fd, _decoder, self._adopt)
        self._host = host
        self._words = host.page.words
        self._limit = host.config.max_in_flight
        self._results: dict[int, Span] = {}
        self._abandoned: list[Span] = []
        self._handles = itertools.count(1)
        self.address = ""
        transmit: Callable[[bytes], None] = self.link.send
        if not self.lane:
            self.address, transmit = host.route().add(order.token, order.guest, self._on_frame)
        self.wire = Wire(self.link, transmit, host.ticker.poke)
        host.loop.watch(link_fd, self._on_link)

    def stage(self, result: Data) -> Spans | bytes:
        """Take a plugin's result over, copying what is not in the pool. Safe in any thread."""
        if type(result) is bytes and len(result) <= MAX_INLINE:
            return result
        try:
            spans = spans_of(result)
        except errors.InvalidInput as error:  # which the client would take for its own mistake
            text = f"the plugin's result cannot be sent: {error}; request.encode takes other values"
            raise errors.PluginError(text) from None
        inline = len(spans) == 1 and spans[0][2] <= MAX_INLINE
        staged = _copy_of(spans[0]) if inline else tuple(map(self._own, spans))
        if type(result) is DataInfo:
            result.free()
        return staged

    def reply(self, call_id: int, outcome: Outcome) -> None:
        if self.ended:
            return
        wire = self.wire
        if isinstance(outcome, bytes):
            wire.send(Reply(call_id, [outcome]))
        elif isinstance(outcome, InferdError):
            wire.send(Reply(call_id, [], Failure.of(outcome)))
        else:
            try:
                wire.send(Reply(call_id, [self._hand_out(span) for span in outcome]))
            except errors.LimitExceeded as error:
                self.end(str(error))
        if wire.outbox and len(wire.outbox) > 4 * self._limit + 2 * MAX_SEGMENTS:
            self.end("its client does not read its replies")

    def drop(self, job: Job, error: InferdError) -> None:
        """End a job that has not started."""
        self.queue.remove(job)
        self._words[page.QUEUED] -= 1
        self.reply(job.call.id, error)

    def end(self, fault: str | None = None) -> None:
        if self.ended:
            return
        self.ended, self.fault = True, fault
        self._words[page.QUEUED] -= len(self.queue)
        self.queue.clear()
        # The client may go on reading its results, and a plugin that holds a request may allocate.
        self._abandoned = list(self._results.values())
        self._free(list(self._results))
        self._host.loop.unwatch(self.link.fd)
        self._host.on_ended(self)

    def close(self) -> None:
        """Closing the link tells the client that none of its buffers is being read."""
        self.wire.close()
        self.link.close()
        self.pool.close()
        self._abandoned.clear()

    def _own(self, span: Span) -> Span:
        block, start, length = span
        if self.pool.owns(block):
            return span
        copy = self.pool.block(length)
        copy.memory[:] = block.memory[start : start + length]
        return copy, 0, length

    def _hand_out(self, span: Span) -> bytes | Ref:
        handle = next(self._handles)
        self._results[handle] = span
        self._words[page.RESULTS] += 1
        self._words[page.RESULT_BYTES] += span[2]
        return self.wire.refer(span, handle)

    def _free(self, handles: list[int]) -> None:
        for handle in handles:
            span = self._results.pop(handle, None)
            if span is None:
                raise errors.ProtocolError(f"result {handle} is not this session's to free")
            self._words[page.RESULTS] -= 1
            self._words[page.RESULT_BYTES] -= span[2]

    def _adopt(self, fd: int, size: int) -> Segment:
        mine = (
            seat for seat in self._host.seats.values() if seat.order.client == self.order.client
        )
        if sum(len(seat.link.segments) for seat in mine) >= MAX_CLIENT_SEGMENTS:
            os.close(fd)
            raise errors.LimitExceeded(
                f"a client can share at most {MAX_CLIENT_SEGMENTS} segments with one worker"
            )
        segment = Segment.adopt(fd, size, self._host.config.trust_named_segments)
        segment.close_fd()
        return segment

    def _on_link(self) -> None:
        try:
            message = self.link.receive()
            if message is not None:
                if not self.lane:
                    raise errors.ProtocolError("a ZeroMQ session sent a message on its link")
                self._on_message(message)
            elif self.link.hung_up:
                self.end()
        except InferdError as error:
            self.end(str(error))

    def _on_frame(self, data: bytes) -> None:
        try:
            self._on_message(unpack(_decoder, data))
        except InferdError as error:
            self.end(str(error))

    def _on_message(self, message: ToWorker) -> None:
        if type(message) is Call:
            if message.free:
                self._free(message.free)
            if self._host.accepting:
                self._accept(message)
            else:
                self._host.turn_away(self)
        elif type(message) is Tidy:
            self._free(message.free)
            self.wire.forget(message.retire)
        elif type(message) is Cancel:
            for job in [job for job in self.queue if job.call.id == message.id]:
                self.drop(job, errors.Cancelled("the call was cancelled"))
        elif type(message) is Dump:
            self._host.dump(self, message)

    def _accept(self, call: Call) -> None:
        spans: Spans = ()
        try:
            for part in call.payload or [b""]:
                spans += (self.wire.resolve(part),)
        except errors.InvalidInput as error:
            self.reply(call.id, error)
            return
        job = Job(self, call, Borrowed(spans), monotonic())
        if self._host.idle and not self.queue and not self.behind and job.arrived < call.deadline:
            self._host.run_now(job)
        else:
            self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        queue, call = self.queue, job.call
        if queue and self.order.request.latest_only and call.op is _PROCESS:
            for older in [each for each in queue if each.call.op is _PROCESS]:
                self.drop(older, errors.Superseded("a newer request took this one's place"))
        room = self._limit - len(queue) - self.running
        if room <= 0 and (room < 0 or call.op is not Op.RELEASE):
            self.reply(call.id, errors.QueueFull(f"max_in_flight is {self._limit}"))
        elif not self.ended:
            queue.append(job)
            self._words[page.QUEUED] += 1
            self._host.scheduler.add(self, self.priority)


def _copy_of(span: Span) -> bytes:
    block, start, length = span
    return bytes(block.memory[start : start + length])
