"""A session's driver: it owns the turn at the sockets, and carries out what the rules say.

Because of signals (see `inferd.ipc.interrupts`), callers never run the rules, and nobody waits for
a lock of the session. A caller leaves its call in the inbox, and the I/O thread does the rest.

Going through that thread costs two wake-ups. So while the rules have room, a caller that gets the
*turn* sends its call itself, and if no other is in flight reads the reply too. It notes each step
on a `Ticket`. On anything but its own reply, and on any exception, it hands over both the ticket
and the turn, and the I/O thread goes on from the step that was noted.
"""

import math
import os
from collections import deque
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from time import monotonic
from typing import Any, Protocol

from msgspec.structs import replace

from inferd.ipc import descriptors
from inferd.ipc import messages as m
from inferd.ipc.block import Spans, end_loan, lend
from inferd.ipc.errors import Closed, DeadlineExceeded, InferdError, ProtocolError
from inferd.ipc.interrupts import interrupted, interruptible
from inferd.ipc.loop import Timer, Waker
from inferd.ipc.spin import BACK_TO_BACK
from inferd.sdk._client import call as do
from inferd.sdk._client.call import PROCESS, Call, Outcome, Result, Stage
from inferd.sdk._client.callbacks import OnServiceDead
from inferd.sdk._client.connection import Connection
from inferd.sdk._client.link import Ticket, WorkerLink
from inferd.sdk._client.state import SessionRules, State


class Tap(Protocol):
    """A tap receives a session's dumps."""

    order: m.Dump

    @property
    def busy(self) -> bool: ...
    def route(self, destination: Any) -> None: ...
    def wait(self) -> None: ...
    def on_reply(self, outcome: Outcome) -> None: ...
    def on_detached(self) -> None: ...


class Driver:
    def __init__(
        self, connection: Connection, request: m.Open, data: Spans, on_dead: OnServiceDead | None
    ) -> None:
        self.connection = connection
        self.rules = SessionRules(str(request.engine), data, request.latest_only)
        self.on_dead = on_dead
        self.tap: Tap | None = None
        self._request = request
        self._turn: dict[int, Any] = {}  # key 0 has who holds it: a ticket, or this for the thread
        self._inbox: deque[Callable[[], object]] = deque()
        self._sent: deque[Ticket] = deque()  # by their callers, before all that is in the inbox
        self._listeners: dict[Call, Callable[[Outcome], object] | None] = {}  # until it ends
        self._readers: dict[Call, Callable[[int, Result], object]] = {}  # of streams, likewise
        self._endings: deque[Callable[[], object]] = deque()
        self._link: WorkerLink | None = None
        self._waker: Waker | None = None
        self._opening = 0  # the id of the latest `Open`
        self._alarm = math.inf
        self._timer: Timer | None = None
        # What the rules allow callers to do, as of the I/O thread's latest turn.
        self._room = 0
        self._alone: WorkerLink | None = None  # set if a caller may read its own reply
        self._listening = True
        self._wake_needed = False  # for a call in `_sent`, before any reply wakes the thread
        self._back_to_back = BACK_TO_BACK * request.poll
        self._poll_until = 0.0  # just after the start of the latest call

    # For callers, in any thread.

    @interruptible
    def call(
        self, op: m.Op | None, option: int | str, data: Spans, lent: Spans, timeout: float
    ) -> Result:
        now = monotonic()
        call = Call(next(self.rules.ids), op, option, data, lent, timeout, now + timeout)
        ticket = Ticket(call)
        try:
            if lent:
                lend(call, lent)
            outcome = None
            has_turn = self._turn.setdefault(0, ticket) is ticket
            if has_turn and (link := self._alone) and not self._inbox:
                if self._listening:
                    self._stop_listening(link)
                if op is PROCESS and link.send_now(ticket):
                    outcome = link.read_reply(ticket, now < self._poll_until)
                self._poll_until = now + self._back_to_back
            if outcome is None:
                outcome = self._wait_for(ticket)
            else:
                if lent:
                    end_loan(call)
                del self._turn[0]
                if self._inbox:
                    self._wake()
        except BaseException:
            ticket.withdrawn = ticket.handed_over = True  # before a second signal can come
            self._leave(ticket)
            raise
        if isinstance(outcome, InferdError):
            raise outcome.copy()  # or a cycle through this frame would keep its buffers alive
        return outcome

    @interruptible
    def submit(
        self,
        op: m.Op | None,
        option: int,
        data: Spans,
        lent: Spans,
        timeout: float,
        on_end: Callable[[Outcome], object],
        on_chunk: Callable[[int, Result], object] | None = None,
        on_ticket: Callable[[Ticket], object] | None = None,
    ) -> Ticket:
        """Start a call. If the rules refuse it, this raises their error.

        A signal can keep the result from the caller. `on_ticket` gets it before anything is sent.
        """
        deadline = monotonic() + timeout
        call = Call(next(self.rules.ids), op, option, data, lent, timeout, deadline)
        ticket = Ticket(call, on_end, on_chunk)
        if on_ticket is not None:
            on_ticket(ticket)
        try:
            lend(call, lent)
            if self._send_from_here(ticket):
                return ticket
            if not (interrupted(self) or self.connection.stalled()):
                ticket.admission = SimpleQueue()
            self._leave(ticket)
            self._check_open(call)
            refusal = ticket.admission.get() if ticket.admission else None
        except BaseException:
            ticket.withdrawn = ticket.handed_over = True
            self._leave(ticket)
            raise
        if refusal is not None:
            raise refusal.copy()
        return ticket

    def withdraw(self, ticket: Ticket) -> None:
        ticket.withdrawn = True
        self._leave(ticket)

    def credit(self, id: int, taken: int) -> None:
        """Say how many chunks of a stream its reader has taken, in all."""
        if self.rules.state is not State.CLOSED:
            self._post(lambda: self.rules.on_taken(id, taken, monotonic()))

    def close(self, data: Spans, timeout: float, on_end: Callable[[Outcome], object]) -> None:
        deadline = monotonic() + timeout
        release = Call(next(self.rules.ids), m.Op.RELEASE, 0, data, (), timeout, deadline)
        self._listeners[release] = on_end
        self._post(partial(self.rules.close, release))
        if self.rules.state is State.CLOSED and self.rules.release is not release:
            on_end(b"")  # there may be no thread left to do so

    def abort(self) -> None:
        """Close without waiting, unless the session is closing in good order."""
        self._post(lambda: None if self.rules.release else self.rules.abort())

    def tell(self, message: m.Message | None) -> None:
        """Send frees and `message` at once, and read what follows although no call is open."""
        self._post(partial(self._tell, message))

    def _send_from_here(self, ticket: Ticket) -> bool:
        if self._turn.setdefault(0, ticket) is not ticket or self._inbox:
            return False
        link = self._link
        if link is None or len(self._sent) >= self._room or not link.send_now(ticket):
            return False
        self._alone = None
        self._sent.append(ticket)
        if not self._listening or ticket.call.deadline < self._alarm or link.may_have_more():
            self._wake_needed = True  # if the turn is taken by then, its holder wakes it again
        del self._turn[0]
        if self._wake_needed or self._inbox:
            self._wake()
        return True

    def _wait_for(self, ticket: Ticket) -> Outcome:
        if self._turn.get(0) is not ticket and interrupted(self):
            raise InferdError("a signal handler cannot wait for the session it has interrupted")
        if self.connection.stalled():
            raise InferdError("a finalizer cannot wait on the client's own thread, or at exit")
        ending = SimpleQueue[Outcome]()
        ticket.on_end = ending.put
        self._leave(ticket)
        self._check_open(ticket.call)
        return ending.get()

    def _check_open(self, call: Call) -> None:
        """A session that is closed may have no thread left to end a call that was left to it."""
        closed = self.rules.state is State.CLOSED and call.stage is Stage.NEW
        if closed or self.connection.forked:
            self.connection.check_open()
            raise Closed(f"this session of engine {self.rules.engine!r} is closed")

    def _stop_listening(self, link: WorkerLink) -> None:
        self.connection.idle_ticker.poke()
        self._listening = False
        link.listen(False)

    def _leave(self, ticket: Ticket) -> None:
        ticket.handed_over = True
        if self.rules.state is State.CLOSED and ticket.call.stage is Stage.NEW:
            end_loan(ticket.call)
        else:
            self._post(partial(self._take, ticket))

    def _post(self, event: Callable[[], object]) -> None:
        self._inbox.append(event)
        self._wake()

    def _wake(self) -> None:
        self.connection.loop.post(self._serve)

    # For the connection, on the I/O thread.

    def on_opened(self, opened: m.Opened, link_fd: int) -> None:
        self._now(partial(self._attach, opened, link_fd))

    def on_refused(self, id: int, error: InferdError) -> None:
        self._now(lambda: self.rules.on_failure(error) if id == self._opening else None)

    def on_lost(self, lost: m.Lost, announce: Callable[[OnServiceDead | None], None]) -> None:
        if self._opening in lost.sessions:  # its link may still be in the inbox
            self._now(partial(self._on_lost, lost, announce))

    def on_server_dead(self, error: InferdError) -> None:
        self._now(self._read)
        self._now(partial(self.rules.on_server_dead, error))

    def on_tick(self, since: float) -> bool:
        """Send what no call has taken along, unless a stream's next call will take it all."""
        if self._link is None or not self._link.untidy:
            return False
        if self._poll_until < since or self._link.needs_own_message:
            self._now(partial(self._tell, None))
        return True

    def on_idle_tick(self, since: float) -> bool:
        """Take the sockets back from a caller that has gone quiet, or say to come again."""
        if not self._listening and self._poll_until < since:
            self._now(lambda: None)
        return not self._listening

    def on_fork(self) -> None:
        self._alone = self._link = None

    def _now(self, event: Callable[[], object]) -> None:
        self._inbox.append(event)
        self._serve()

    def _on_ready(self) -> None:
        self._now(self._read)

    def _serve(self) -> None:
        """Take the turn, or ask its holder for it, and let the rules see all that has happened."""
        holder = self._turn.setdefault(0, self)
        # Since that look, a call may have given up the turn and then been withdrawn.
        if holder is not self and not (holder.handed_over and holder in self._turn.values()):
            if self._waker is not None and self._alone is not None:
                self._waker.wake()
            return
        self._turn[0] = self
        try:
            self._catch_up(None if holder is self else holder)
        finally:
            del self._turn[0], holder  # whose memory must be free before its caller wakes
            while self._endings:  # only now, so that a caller that wakes finds the turn free
                self._endings.popleft()()

    def _catch_up(self, holder: Ticket | None) -> None:
        rules, self._wake_needed = self.rules, False
        while self._sent:
            self._take(self._sent.popleft())
        if holder is not None and holder.step != "unsent" and self._link is not None:
            self._link.take_over(holder)
            self._take(holder)
            self._act()
            self._read()  # before any free is sent: its caller may have begun on the same reply
        if self._waker is not None and self._alone is not None:
            self._waker.clear()
        self._act()
        while True:
            while self._inbox:
                self._inbox.popleft()()
                self._act()
            self._read()  # last, since any call on a ZeroMQ socket can use up its signal
            if not self._inbox:
                break
        link = self._link
        self._room = 0 if link is None or link.wire.outbox else rules.room
        quiet = self._room and not rules.calls and not (self.tap and self.tap.busy)
        self._alone, self._listening = link if quiet else None, True
        if link is not None:
            link.listen(True)
        if rules.state is State.CLOSED:
            self._on_closed()
        elif (deadline := rules.next_deadline) < self._alarm:
            self._set_alarm(deadline)

    def _take(self, ticket: Ticket) -> None:
        """Tell the rules of a ticket's call. A ticket may be left more than once."""
        call = ticket.call
        if ticket.step == "answered":
            end_loan(call)
            return
        if call.stage is Stage.NEW:
            self._listeners[call], refusal = ticket.on_end, None
            if ticket.on_chunk is not None:
                self._readers[call] = ticket.on_chunk
            if ticket.step == "sent":
                self.rules.on_sent(call)
            elif not ticket.withdrawn:
                refusal = self.rules.start(call)
            if ticket.admission is not None:
                self._endings.append(partial(ticket.admission.put, refusal))
        if ticket.withdrawn:
            self.rules.withdraw(call)

    def _read(self) -> None:
        link = self._link
        try:
            while link is not None and link is self._link:
                link.wire.flush()
                message = link.receive()
                if message is None:
                    return
                if isinstance(message, m.Bye):
                    self.rules.on_bye(message.reason)
                elif isinstance(message, m.Chunk):
                    self.rules.on_chunk(message.id, link.result(message), monotonic())
                elif message.id == 0 and self.tap is not None:
                    self.tap.on_reply(link.outcome(message))
                else:
                    self.rules.on_reply(message.id, link.outcome(message))
                self._act()
        except InferdError as error:
            self.rules.on_failure(error)
            self._act()

    def _act(self) -> None:
        connection, actions = self.connection, self.rules.actions
        while actions:
            match actions.popleft():
                case do.Return(call):
                    end_loan(call)
                case do.End(call, outcome):
                    if isinstance(outcome, DeadlineExceeded):
                        outcome = connection.absence(call.timeout) or outcome
                    self._readers.pop(call, None)
                    if on_end := self._listeners.pop(call, None):
                        self._endings.append(partial(on_end, outcome))
                case do.Deliver(call, number, chunk):
                    self._endings.append(partial(self._readers[call], number, chunk))
                case do.Credit(call, taken):
                    self._tell(m.Credit(call.id, taken))
                case do.Send(call, superseded):
                    self._send(call, superseded)
                case do.Cancel(call) if self._link is not None:
                    self._link.wire.send(m.Cancel(call.id, abandoned=call.ended))
                case do.HangUp(calls) if self._link is not None:
                    link, self._link = self._link, None
                    connection.hang_up(link.close(), calls)
                    if self.tap is not None:
                        self.tap.on_detached()
                case do.Open():
                    self._open()

    def _check_room(self) -> bool:
        try:
            descriptors.check_room(descriptors.FOR_A_SESSION, "a session")
        except InferdError as error:
            self.rules.on_failure(error)
            return False
        return True

    def _open(self) -> None:
        if self._check_room():
            self._opening = next(self.connection.ids)
            self.connection.ask(replace(self._request, id=self._opening), self)

    def _send(self, call: Call, superseded: int) -> None:
        try:
            if self._link is not None:
                data = self.connection.memory.stage(call.data, trust_named=True)
                lend(call, call.lent + data)  # which keeps a copy alive
                self._link.send(call, data, superseded)
        except InferdError as error:
            self.rules.on_reply(call.id, error)

    def _tell(self, message: m.Message | None) -> None:
        if self._link is not None:
            self._link.tidy()  # first, so that a worker which gets credit finds its memory free
            if message is not None:
                self._link.wire.send(message)

    def _attach(self, opened: m.Opened, link_fd: int) -> None:
        if self.rules.state is not State.OPENING or opened.id != self._opening:
            os.close(link_fd)
            return
        if not self._check_room():  # again, since other sessions may have opened meanwhile
            os.close(link_fd)
            return
        try:
            self._waker = self._waker or Waker()
            self._link = WorkerLink(self.connection, opened, link_fd, self._waker, self._on_ready)
        except InferdError as error:
            self.rules.on_failure(error)
            return
        if self.tap is not None:
            self._link.wire.send(self.tap.order)
        self.rules.on_opened(opened)

    def _on_lost(self, lost: m.Lost, announce: Callable[[OnServiceDead | None], None]) -> None:
        self._read()  # the replies that were finished, or a goodbye
        if self._link is None or self._link.id not in lost.sessions:
            return
        if lost.died:
            running = lost.running_call if lost.running_session == self._link.id else 0
            self.rules.on_worker_dead(lost.cause, running)
            announce(self.on_dead)
        else:
            self.rules.on_failure(ProtocolError(f"the worker dropped this session: {lost.cause}"))

    def _set_alarm(self, deadline: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._alarm = deadline
        if deadline < math.inf:
            self._timer = self.connection.loop.call_later(deadline - monotonic(), self._on_alarm)

    def _on_alarm(self) -> None:
        self._alarm = math.inf
        self._now(self._read)  # an answer that has come counts, however late it is read
        self._now(lambda: self.rules.on_time(monotonic()))

    def _on_closed(self) -> None:
        self._set_alarm(math.inf)
        if self._waker is not None:
            self._waker.close()
        self.connection.forget(self)
