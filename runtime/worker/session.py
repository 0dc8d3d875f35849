"""A session as its worker sees it: its queue, its pool, and the results that it has not freed.

Nothing that arrives here is trusted. A bad call fails; a bad message ends the session.
"""

import itertools
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

from msgspec import Struct
from msgspec.msgpack import Decoder

from inferd.ipc import errors
from inferd.ipc import messages as m
from inferd.ipc.block import Block, Span, Spans, bytes_of, never_reuse
from inferd.ipc.channel import Link
from inferd.ipc.datainfo import Borrowed, DataInfo, Inline, spans_of
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import MAX_INLINE, Call, Op, Ref, Reply
from inferd.ipc.pool import Pool
from inferd.ipc.segment import END_READING, START_READING, Segment
from inferd.ipc.window import MAX_CHUNKS
from inferd.ipc.wire import MAX_SEGMENTS, Wire
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.shared.control import Attach
from inferd.runtime.shared.page import Page
from inferd.runtime.worker.outflow import Outflow
from inferd.sdk.plugin import PluginSession, Response

_decode = Decoder(m.ToWorker).decode

REPLACING_TIME = 0.05  # for a latest-only client to send the request for which it cancelled one

Answer = Spans | bytes | InferdError


class _FromDevice(Borrowed):
    """An input that lies in DMA-BUFs."""

    __slots__ = ("_segments",)

    def __init__(self, spans: Spans, segments: set[Segment]) -> None:
        super().__init__(spans)
        self._segments = segments
        for segment in segments:
            segment.sync(START_READING)

    def revoke(self) -> None:
        super().revoke()
        while self._segments:
            with suppress(OSError):
                self._segments.pop().sync(END_READING)


class Job(Struct, eq=False):
    """A call that has been accepted."""

    session: "Session"
    call: Call
    input: Borrowed
    arrived: float
    cancelled: InferdError | None = None  # why, if that came after its start
    gave_up: bool = False  # its plugin knows that nobody waits, so its answer may be anything

    def objection(self) -> InferdError | None:
        """Why nobody waits for its answer, as far as the worker has read."""
        if self.cancelled is None and self.session.ended:
            self.cancelled = errors.Closed("the session has ended")
        elif self.cancelled is None and self.call.deadline <= monotonic():
            self.cancelled = errors.DeadlineExceeded("the deadline passed while the call ran")
        return self.cancelled

    def ask_if_cancelled(self) -> bool:
        """This is `request.cancelled`, for any thread."""
        if self.cancelled is None:
            self.session.events.look()
        if self.objection() is not None:
            self.gave_up = True
        return self.gave_up


class Events(Struct):
    """These are the calls that a session makes to its worker."""

    on_job: Callable[[Job], None]
    on_dump: Callable[["Session", m.Dump], None]
    on_late_cancel: Callable[["Session", int], None]  # of a call that has started
    on_dropped: Callable[["Session"], None]  # a call has left its queue
    on_ended: Callable[["Session"], None]
    on_segment: Callable[[Attach, int, int], Segment]  # maps a descriptor of a size, or raises
    poke: Callable[[], None]  # asks for a call of `tidy` soon
    look: Callable[[], None]  # reads what has arrived while a hook runs


class Session:
    """`transmit` is the send of a ZeroMQ session. Without it, the link is the channel."""

    def __init__(
        self,
        order: Attach,
        link_fd: int,
        transmit: Callable[[bytes], None] | None,
        pool: Pool,
        page: Page,
        max_in_flight: int,
        events: Events,
    ) -> None:
        self.id = order.session
        self.order = order
        self.public = PluginSession(order.session, order.uid, order.pid)
        self.public._unpadded_strings = order.request.unpadded_strings
        self.queue: deque[Job] = deque()
        self.running = 0
        self.streams: dict[int, Outflow] = {}  # of its running calls, by their ids
        # The ids of the latest streams that have ended, and whose callers have used a chunk.
        self.used_streams: deque[int] = deque(maxlen=max_in_flight)
        self.served = 0
        self.prepared = False
        self.ended = False  # no call is taken any more; the plugin may still hold some
        self.dismissed = False  # it has had the worker's goodbye
        self.newer_due = 0.0  # when a request that is to replace a cancelled one must have come
        self.fault: str | None = None
        self.lost_state = False  # its next request is to fail with `StateLost`
        self.lane = transmit is None
        self.pool = pool
        self.link = Link(link_fd, lambda fd, size: events.on_segment(order, fd, size))
        self.wire = Wire(self.link, transmit or self.link.send, events.poke)
        self._page, self._limit, self.events = page, max_in_flight, events
        self._results: dict[int, Span] = {}
        self._handles = itertools.count(1)
        self._latest_id = 0
        # A stream names the same memory in each call, and the codec remembers what lies there.
        self._latest_payload: list[bytes | Ref] | None = None
        self._latest_spans: Spans = ()

    def refusal(self, config: EngineConfig, act: str) -> str | None:
        """Why its client may not see inside the engine, if it may not."""
        if config.allow_dumps or self.order.uid in (0, os.geteuid()):
            return None
        return f"user {self.order.uid} may {act} only if the engine sets `allow_dumps`"

    def stage(self, response: Response) -> Spans | bytes:
        """Take a plugin's result over, copying what is not in the pool. Safe in any thread."""
        if not isinstance(response, Response):
            kind = type(response).__name__
            raise errors.PluginError(f"the plugin answered with {kind}, not a Response")
        result = response.result
        if type(result) is Inline and result.raw:
            return result.raw
        if type(result) is bytes and len(result) <= MAX_INLINE:
            return result
        try:
            spans = spans_of(result)
        except errors.InvalidInput as error:  # which the client would take for its own mistake
            text = f"the plugin's result cannot be sent: {error}; request.encode takes other values"
            raise errors.PluginError(text) from None
        inline = len(spans) == 1 and spans[0][2] <= MAX_INLINE
        staged = bytes_of(spans[0]) if inline else tuple(map(self._own, spans))
        if type(result) is DataInfo:
            result.free()
        return staged

    def reply(self, call_id: int, answer: Answer, kind: type[Reply | m.Chunk] = Reply) -> None:
        if self.ended:
            return
        wire = self.wire
        if type(answer) is bytes:
            wire.send(kind(call_id, [answer]))
        elif isinstance(answer, InferdError):
            wire.send(Reply(call_id, [], m.Failure.of(answer)))
        elif isinstance(answer, tuple):
            try:
                wire.send(kind(call_id, [self._hand_out(span) for span in answer]))
            except errors.LimitExceeded as error:
                self.end(str(error))
        # Each call in flight may be a stream with a whole window of chunks on their way.
        if wire.outbox and len(wire.outbox) > (MAX_CHUNKS + 4) * self._limit + 2 * MAX_SEGMENTS:
            self.end("its client does not read its replies")

    def send_chunk(self, call_id: int, chunk: Spans | bytes) -> None:
        self.reply(call_id, chunk, m.Chunk)

    def enqueue(self, job: Job) -> None:
        queue, call = self.queue, job.call
        if self.order.request.latest_only and call.op is Op.PROCESS:
            for older in [each for each in queue if each.call.op is Op.PROCESS]:
                self.drop(older, errors.Superseded("a newer request took this one's place"))
                self._page.count_superseded(1)
        room = self._limit - len(queue) - self.running
        if room <= 0 and (room < 0 or call.op is not Op.RELEASE):
            job.input.revoke()
            self.reply(call.id, errors.QueueFull(f"max_in_flight is {self._limit}"))
        elif not self.ended:
            queue.append(job)
            self._page.add_queued(1)

    def dequeue(self, job: Job) -> None:
        self.queue.remove(job)
        self._page.add_queued(-1)

    def drop(self, job: Job, error: InferdError) -> None:
        self.dequeue(job)
        job.input.revoke()
        self.reply(job.call.id, error)

    def stop_writing(self) -> None:
        """Shut the link after a goodbye, since only that wakes a client between two calls."""
        if not self.ended and self.wire.flush():
            with suppress(OSError):
                self.link.sock.shutdown(socket.SHUT_WR)

    def end(self, fault: str | None = None) -> None:
        if self.ended:
            return
        self.ended, self.fault = True, fault
        while self.queue:
            self.drop(self.queue[0], errors.Closed("the session has ended"))
        # The client may go on reading its results, and a plugin that holds a request may allocate.
        self._free(list(self._results), reusable=False)
        self.events.on_ended(self)

    def close(self) -> None:
        """Closing the link tells the client that none of its buffers is being read."""
        self._latest_spans = ()
        self.wire.close()
        self.link.close()
        self.pool.close()

    def on_link(self) -> bool:
        """Serve one message, and say whether there was one."""
        try:
            packet = self.link.receive()
        except InferdError as error:
            self.end(str(error))
            return False
        if not packet:
            if self.link.hung_up:
                self.end()
        elif self.lane:
            self.on_packet(packet)
        else:
            self.end("a ZeroMQ session sent a message on its link")
        return bool(packet)

    def on_packet(self, packet: bytes) -> None:
        try:
            message = _decode(packet)
            if type(message) is not Call:
                self._on_other(message)
                return
            message.deadline += self.order.clock_offset
            self._latest_id = message.id
            if message.free:
                self._free(message.free)
            if message.superseded:
                self._page.count_superseded(message.superseded)
            if message.payload == self._latest_payload:
                self.events.on_job(Job(self, message, Borrowed(self._latest_spans), monotonic()))
            elif given := self._resolve(message):
                self.events.on_job(Job(self, message, given, monotonic()))
        except m.MALFORMED as error:
            self.end(f"malformed message: {error}")
        except InferdError as error:
            self.end(str(error))

    def _on_other(self, message: m.ToWorker) -> None:
        match message:
            case m.Tidy():
                self._free(message.free)
                if message.retire:
                    self._latest_payload, self._latest_spans = None, ()
                    self.wire.forget(message.retire)
            case m.FreeNoReuse():
                self._free(message.free, reusable=False)
            case m.Recall() if message.id != self._latest_id:  # it was not sent
                self._free(message.free)
                self.reply(message.id, errors.Cancelled("the call was cancelled"))
            case m.Cancel() | m.Recall():
                self._cancel(message.id, isinstance(message, m.Recall) or message.abandoned)
            case m.Credit() if message.id in self.streams:
                self.streams[message.id].credit(message.taken)
            case m.Credit() if message.id not in self.used_streams:
                self.used_streams.append(message.id)
            case m.Dump():
                self.events.on_dump(self, message)

    def _cancel(self, call_id: int, abandoned: bool) -> None:
        if job := next((job for job in self.queue if job.call.id == call_id), None):
            if self.order.request.latest_only:
                self.newer_due = monotonic() + REPLACING_TIME
            self.drop(job, errors.Cancelled("the call was cancelled"))
            self.events.on_dropped(self)
        elif abandoned:
            self.events.on_late_cancel(self, call_id)

    def _resolve(self, call: Call) -> Borrowed | None:
        """The blocks have no segment, so a plugin that sends them on copies them."""
        spans: Spans = ()
        dma_bufs = set()
        try:
            for part in call.payload or [b""]:
                if isinstance(part, bytes):
                    memory = memoryview(part)
                else:
                    memory, segment = self.wire.resolve(part)
                    dma_bufs |= {segment} if segment.dma_buf else set()
                spans += ((Block(memory), 0, len(memory)),)
            if dma_bufs:
                return _FromDevice(spans, dma_bufs)
        except (errors.InvalidInput, OSError) as error:
            self.reply(call.id, errors.InvalidInput(str(error)))
            return None
        self._latest_payload, self._latest_spans = call.payload, spans
        return Borrowed(spans)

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
        self._page.add_results(1, span[2])
        return self.wire.refer(span, handle)

    def _free(self, handles: list[int], reusable: bool = True) -> None:
        for handle in handles:
            span = self._results.pop(handle, None)
            if span is None:
                raise errors.ProtocolError(f"result {handle} is not this session's to free")
            self._page.add_results(-1, -span[2])
            if not reusable:
                never_reuse(span[0])
