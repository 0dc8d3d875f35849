"""A session's calls in flight, and who reads their replies.

One lock guards the sockets, and nobody waits while holding it. Any thread sends. A lone
synchronous caller is the reader: it sleeps on the sockets itself, which saves waking a second
thread, and settles whatever arrives. With no such caller the I/O thread reads. Handing the sockets
back to it costs system calls, so that waits until a call needs it or the session has gone quiet.
"""

import itertools
import math
import threading
from concurrent.futures import Future
from time import monotonic
from typing import TYPE_CHECKING

from inferd.ipc.block import Spans, lend
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import Cancelled, Closed, DeadlineExceeded, InferdError, QueueFull
from inferd.ipc.loop import Timer, Waker
from inferd.ipc.messages import Bye, Cancel, Message, Op, Opened
from inferd.sdk._attachment import Attachment
from inferd.sdk._memory import caller
from inferd.sdk._pending import Pending, ResultFuture

if TYPE_CHECKING:
    from inferd.sdk._connection import Connection
    from inferd.sdk.dump._tap import Tap

_PROCESS, _SET_OPTION = Op.PROCESS, Op.SET_OPTION


class Exchange:
    """Subclasses decide what happens when there is no worker to send to."""

    def __init__(self, connection: "Connection", engine: str) -> None:
        self.connection = connection
        self.engine = engine
        self.opened: Opened | None = None  # the latest introduction
        self.tap: Tap | None = None  # once the session has asked for dumps
        self._lock = threading.RLock()
        self._calls: dict[int, Pending] = {}  # until they are answered, even if they have ended
        self._ids = itertools.count(1)
        self._attachment: Attachment | None = None
        self._ready: Attachment | None = None  # the same, once the session is prepared on it
        self._owed: InferdError | None = None  # what the next call must be told
        self._closed = False
        self._reader: Pending | None = None
        self._waker = Waker()
        self._busy = False  # whether there was a call since the last tick
        self._alarm = math.inf
        self._timer: Timer | None = None

    def call(self, op: Op | None, spans: Spans, timeout: float, option: int | str = 0) -> DataInfo:
        call = self._pending(op, spans, timeout, option)
        try:
            with self._lock:
                attachment = self._ready if self._reader is None else None
                if attachment is not None:
                    self._reader = call
                    if attachment.watched:
                        attachment.unwatch()
                self._start(call)
            while attachment and not call.ended and self._ready is attachment:
                if attachment.link.hung_up:
                    break
                link_ready = attachment.wait(call.until)
                with self._lock:
                    self._pump(attachment, link_ready, call)
                    if not call.ended and monotonic() >= call.until:
                        self._expire(call)
            if self._reader is call:  # not in a `finally`, which a signal could cut short
                self._stop_reading()
        except BaseException as error:
            self._give_up(call, interrupted=not isinstance(error, InferdError))
            raise
        return call.outcome if type(call.outcome) is DataInfo else self._wait_for(call)

    def submit(
        self, spans: Spans, timeout: float, operation: int, future: ResultFuture
    ) -> ResultFuture:
        call = self._pending(_PROCESS, spans, timeout, operation)
        try:
            with self._lock:
                call.future = future
                self._start(call)
                if not call.ended:
                    self._hand_over(call, future)
        except BaseException as error:
            self._give_up(call, interrupted=not isinstance(error, InferdError))
            raise
        return future

    def tell(self, message: Message | None) -> None:
        """Send frees and `message` at once, and read what follows although no call is open."""
        with self._lock:
            attachment = self._attachment
            if attachment is not None:
                if message is not None:
                    attachment.wire.send(message)
                attachment.wire.tidy()
                self._watch()
                self._pump(attachment, False)

    def tick(self) -> bool:
        """Housekeeping, on the I/O thread. Says whether more is to come."""
        with self._lock:
            attachment = self._attachment
            if attachment is None:
                return False
            busy, self._busy = self._busy, False
            flushed = attachment.wire.tidy()
            if not busy:
                self._watch()
            self._pump(attachment, False)
            return busy or not flushed or self._reader is not None

    # What subclasses supply. All are called with the lock held.

    def _need_worker(self) -> None:
        raise NotImplementedError

    def _on_bye(self, reason: str) -> None:
        raise NotImplementedError

    def _on_broken(self, error: InferdError) -> None:
        raise NotImplementedError

    def _on_interrupted(self) -> None:
        """A signal's exception may have come between a message and the record of it."""
        raise NotImplementedError

    def _on_option_set(self, call: Pending) -> None:
        raise NotImplementedError

    def _pending(self, op: Op | None, spans: Spans, timeout: float, option: int | str) -> Pending:
        connection, opened = self.connection, self.opened
        connection.check_open()  # before the lock, which a fork may have copied while it was held
        memory = connection.memory
        staged = memory.stage(spans, opened is not None and opened.trust_named_segments)
        call = Pending(op, option, spans, staged, timeout, monotonic() + timeout)
        if memory.trace:
            call.origin = caller()
        return call

    def _start(self, call: Pending) -> None:
        if self._closed:
            raise Closed(f"this session of engine {self.engine!r} is closed")
        if self._owed is not None:
            owed, self._owed = self._owed, None
            raise owed
        opened = self.opened
        if opened and len(self._calls) >= opened.max_in_flight and call.op is not Op.RELEASE:
            raise QueueFull(
                f"this session has {len(self._calls)} calls in flight, "
                f"which is the max_in_flight of engine {self.engine!r}"
            )
        call.id = next(self._ids)
        lend(call, call.lent)
        self._calls[call.id] = call
        self._send(call)
        self._busy = True
        self.connection.ticker.poke()

    def _send(self, call: Pending, attachment: Attachment | None = None) -> None:
        attachment = attachment or self._ready
        if attachment is None:
            self._need_worker()
            return
        try:
            attachment.send(call)
        except InferdError as error:
            self._finish(call, error)
        if not attachment.lane:
            self._pump(attachment, False)

    def _stop_reading(self) -> None:
        with self._lock:
            self._reader = None
            if self._closed:
                self._waker.close()
            elif self._calls:
                self._watch()

    def _wait_for(self, call: Pending) -> DataInfo:
        future = ResultFuture(self.connection.callbacks)
        with self._lock:
            outcome, call.outcome = call.outcome, None
            if outcome is None:
                self._hand_over(call, future)
        try:
            if isinstance(outcome, InferdError):
                raise outcome
            return outcome or future.result()
        finally:
            if outcome is None:
                future.cancel()  # does nothing, unless the wait was interrupted
            # A cycle from the error through this frame would keep the caller's buffers alive.
            del outcome, future

    def _hand_over(self, call: Pending, future: ResultFuture) -> None:
        """Make the I/O thread responsible for a call's reply and deadline."""

        def on_done(done: Future[DataInfo]) -> None:
            if done.cancelled():
                done.set_running_or_notify_cancel()  # which `concurrent.futures.wait` needs
                self._withdraw(call)

        call.future = future
        future.when_done(on_done)
        if call.until < self._alarm:
            self._alarm = call.until
            self.connection.loop.post(self._on_alarm)
        self._watch()

    def _watch(self) -> None:
        attachment = self._attachment
        if attachment is not None and self._reader is None and not attachment.watched:
            attachment.watch(self._on_readable)
            self._pump(attachment, False)

    def _on_readable(self) -> None:
        with self._lock:
            if self._attachment is not None:
                self._pump(self._attachment, True)

    def _pump(self, attachment: Attachment, check_link: bool, mine: Pending | None = None) -> None:
        """Settle the replies that have arrived, or those up to `mine`."""
        try:
            while attachment is self._attachment:
                if attachment.wire.outbox:
                    attachment.wire.flush()
                message = attachment.receive(check_link)
                if message is None:
                    if attachment.link.hung_up:
                        attachment.unwatch()  # the server is about to say why
                        self._wake_reader()
                    return
                if type(message) is Bye:
                    self._on_bye(message.reason)
                    return
                check_link = False
                call = self._calls.get(message.id)
                if call is None:
                    if message.id == 0 and self.tap is not None:
                        self.tap.on_reply(attachment.outcome(message, "a dump"))
                        continue
                    raise InferdError(f"the worker answered call {message.id}, which is not open")
                self._finish(call, attachment.outcome(message, call.origin), mine)
                if call is mine:
                    return
        except InferdError as error:
            self._on_broken(error)

    def _finish(
        self, call: Pending, outcome: DataInfo | InferdError, mine: Pending | None = None
    ) -> None:
        if call.op is _SET_OPTION and type(outcome) is DataInfo:
            self._on_option_set(call)  # here and not in its caller, or a death could come between
        self._calls.pop(call.id, None)
        call.take_back()
        call.end(outcome)
        if call is self._reader and call is not mine:
            self._waker.wake()

    def _wake_reader(self) -> None:
        if self._reader is not None:
            self._waker.wake()

    def _abandon(self, call: Pending, error: InferdError) -> None:
        """End a call for its caller. If a worker has it, the loan goes on until the answer."""
        attachment = self._attachment
        if not call.sent or attachment is None:
            self._finish(call, error)
            return
        call.end(error)
        attachment.wire.send(Cancel(call.id))
        self._pump(attachment, False)

    def _withdraw(self, call: Pending) -> None:
        with self._lock:
            if call.id in self._calls and not call.ended:
                self._abandon(call, Cancelled("the call was cancelled"))

    def _give_up(self, call: Pending, interrupted: bool) -> None:
        with self._lock:
            if call.id not in self._calls and not call.ended:
                call.take_back()
            self._withdraw(call)
            if interrupted:
                self._on_interrupted()
            if self._reader is call:
                self._stop_reading()
        self.connection.ticker.poke()  # so that the I/O thread takes the sockets back

    def _expire(self, call: Pending) -> None:
        error = DeadlineExceeded(f"engine {self.engine!r} did not answer in {call.timeout:g} s")
        self._abandon(call, self.connection.absence(call.timeout) or error)

    def _on_alarm(self) -> None:
        with self._lock:
            now = monotonic()
            for call in tuple(self._calls.values()):
                if call.future is not None and call.until <= now:
                    self._expire(call)
            waiting = (call.until for call in self._calls.values() if call.future is not None)
            self._alarm = min(waiting, default=math.inf)
            if self._timer is not None:
                self._timer.cancel()
            if self._alarm < math.inf:
                self._timer = self.connection.loop.call_later(self._alarm - now, self._on_alarm)
