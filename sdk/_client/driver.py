"""A session's driver: it owns the turn at the sockets, and carries out what the rules say.

Python raises a signal's exception in the main thread at almost any step, and runs its handler
there too. So callers never run the rules, and nobody ever waits for a lock of the session. A caller
leaves its call in the inbox, and the I/O thread, which gets no signals, does the rest.

Going through that thread costs two wake-ups. So while the rules have room, a caller that gets the
*turn* sends its call itself, and if no other is in flight reads the reply too. It notes each step
in its `Call`. On anything but its own reply, and on any exception, it hands over both the call and
the turn, and the I/O thread goes on from the step that was noted.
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
from inferd.ipc.loop import Timer, Waker
from inferd.ipc.spin import BACK_TO_BACK
from inferd.sdk._client.call import Call, Outcome, Result
from inferd.sdk._client.callbacks import OnServiceDead, interrupted
from inferd.sdk._client.connection import Connection
from inferd.sdk._client.link import WorkerLink
from inferd.sdk._client.state import Do, SessionRules, State

_PROCESS = m.Op.PROCESS


class Tap(Protocol):
    """Receives a session's dumps."""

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
        self._ids = self.rules.ids
        self._turn: dict[int, Any] = {}  # key 0 has who holds it: a call, or this for the thread
        self._inbox: deque[Callable[[], object]] = deque()
        self._sent: deque[Call] = deque()  # by their callers, before all that is in the inbox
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
        self._unheard = False  # a call in `_sent` needs the I/O thread before any reply wakes it
        self._back_to_back = BACK_TO_BACK * request.poll
        self._poll_until = 0.0  # just after the start of the latest call

    # For callers, in any thread.

    def call(
        self, op: m.Op | None, option: int | str, data: Spans, lent: Spans, timeout: float
    ) -> Result:
        now = monotonic()
        call = Call(next(self._ids), op, option, data, lent, timeout, now + timeout)
        try:
            if lent:
                lend(call, lent)
            outcome = None
            if self._turn.setdefault(0, call) is call and (link := self._alone) and not self._inbox:
                if self._listening:
                    self._stop_listening(link)
                if op is _PROCESS and link.send_now(call):
                    outcome = link.read_reply(call, now < self._poll_until)
                self._poll_until = now + self._back_to_back
            if outcome is None:
                outcome = self._wait_for(call)
            else:
                if lent:
                    end_loan(call)
                del self._turn[0]
                if self._inbox:
                    self._wake()
        except BaseException:
            call.withdrawn = call.handed_over = True
            self._leave(call)
            raise
        if isinstance(outcome, InferdError):
            raise outcome.copy()  # or a cycle through this frame would keep its buffers alive
        return outcome

    def submit(
        self, option: int, data: Spans, lent: Spans, timeout: float, on_end: Callable[..., object]
    ) -> Call:
        """Start a request. One that the rules refuse raises here, and not through `on_end`."""
        deadline = monotonic() + timeout
        call = Call(next(self._ids), _PROCESS, option, data, lent, timeout, deadline, on_end)
        try:
            lend(call, lent)
            if self._send_from_here(call):
                return call
            if interrupted(self) or self.connection.stalled():
                self._leave(call)
                self._check_open(call)
                return call
            call.admitted = admitted = SimpleQueue[InferdError | None]()
            self._leave(call)
            self._check_open(call)
            refusal = admitted.get()
        except BaseException:
            call.withdrawn = call.handed_over = True
            self._leave(call)
            raise
        if refusal is not None:
            raise refusal.copy()
        return call

    def withdraw(self, call: Call) -> None:
        call.withdrawn = True
        self._leave(call)

    def close(self, data: Spans, timeout: float, on_end: Callable[[Outcome], object]) -> None:
        release = Call(next(self._ids), m.Op.RELEASE, 0, data, (), timeout, monotonic() + timeout)
        release.on_end = on_end
        self._post(partial(self.rules.close, release))
        if self.rules.state is State.CLOSED and self.rules.release is not release:
            on_end(b"")  # there may be no thread left to do so

    def abort(self) -> None:
        """Close without waiting, unless the session is closing in good order."""
        self._post(lambda: None if self.rules.release else self.rules.abort())

    def tell(self, message: m.Message | None) -> None:
        """Send frees and `message` at once, and read what follows although no call is open."""
        self._post(partial(self._tell, message))

    def _send_from_here(self, call: Call) -> bool:
        if self._turn.setdefault(0, call) is not call or self._inbox:
            return False
        link = self._link
        if link is None or len(self._sent) >= self._room or not link.send_now(call):
            return False
        self._alone = None
        self._sent.append(call)
        if not self._listening or call.deadline < self._alarm or link.may_have_more():
            self._unheard = True  # if the thread finds the turn taken, its holder wakes it again
        del self._turn[0]
        if self._unheard or self._inbox:
            self._wake()
        return True

    def _wait_for(self, call: Call) -> Outcome:
        if self._turn.get(0) is not call and interrupted(self):
            raise InferdError("a signal handler cannot wait for the session it has interrupted")
        if self.connection.stalled():
            raise InferdError("a finalizer cannot wait on the client's own thread, or at exit")
        ending = SimpleQueue[Outcome]()
        call.on_end = ending.put
        self._leave(call)
        self._check_open(call)
        return ending.get()

    def _check_open(self, call: Call) -> None:
        """After leaving a call: a session that is closed may have no thread left to end it."""
        closed = self.rules.state is State.CLOSED and not call.known
        if closed or self.connection.forked:
            self.connection.check_open()
            raise Closed(f"this session of engine {self.rules.engine!r} is closed")

    def _stop_listening(self, link: WorkerLink) -> None:
        self.connection.idle_ticker.poke()
        self._listening = False
        link.listen(False)

    def _leave(self, call: Call) -> None:
        call.handed_over = True
        if self.rules.state is State.CLOSED and not call.known:
            end_loan(call)
        else:
            self._post(partial(self._take, call))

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
            del self._turn[0]
            while self._endings:  # only now, so that a caller that wakes finds the turn free
                self._endings.popleft()()

    def _catch_up(self, holder: Call | None) -> None:
        rules, self._unheard = self.rules, False
        while self._sent:
            self._take(self._sent.popleft())
        if holder is not None and holder.sending and self._link is not None:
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

    def _take(self, call: Call) -> None:
        """A call may be left more than once."""
        if call.answered or (call.withdrawn and not (call.known or call.sent)):
            end_loan(call)
            return
        if not call.known:
            call.known = True
            self.rules.start(call)
            if call.admitted is not None:
                refusal = self.rules.actions.pop()[2] if call.ended else None
                self._endings.append(partial(call.admitted.put, refusal))
        if call.withdrawn:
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
                case Do.RETURN, call:
                    connection.end_loan(call)
                case Do.END, call, outcome:
                    if isinstance(outcome, DeadlineExceeded):
                        outcome = connection.absence(call.timeout) or outcome
                    on_end, call.on_end = call.on_end, None
                    if on_end is not None:
                        self._endings.append(partial(on_end, outcome))
                case Do.SEND, call:
                    self._send(call)
                case Do.CANCEL, call if self._link is not None:
                    self._link.wire.send(m.Cancel(call.id))
                case Do.HANG_UP, calls if self._link is not None:
                    link, self._link = self._link, None
                    connection.hang_up(link.close(), calls)
                    if self.tap is not None:
                        self.tap.on_detached()
                case (Do.OPEN,):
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

    def _send(self, call: Call) -> None:
        try:
            if self._link is not None:
                call.data = self.connection.memory.stage(call.data, trust_named=True)
                self._link.send(call)
        except InferdError as error:
            self.rules.on_reply(call.id, error)

    def _tell(self, message: m.Message | None) -> None:
        if self._link is not None:
            if message is not None:
                self._link.wire.send(message)
            self._link.tidy()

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
        self._now(lambda: self.rules.on_time(monotonic()))

    def _on_closed(self) -> None:
        self._set_alarm(math.inf)
        if self._waker is not None:
            self._waker.close()
        self.connection.forget(self)
