"""The rules of a client's session: events and the time go in, and actions come out.

    DETACHED --a call--> OPENING --opened--> PREPARING --prepared--> READY
        ^----------- a goodbye, a death, a refusal or a broken link ---'      any --> CLOSED

Preparing sends `prepare` and then the options, one at a time, while calls wait. A session that
loses a ready worker to a death opens again at once; otherwise it does so when a call needs it.

A stream is a call whose deadline starts anew with each chunk, and stands still while its reader
holds the worker back. Once it has had a chunk, it is never sent again.
"""

import itertools
import math
from collections import deque
from enum import Enum, auto

from inferd.ipc import errors
from inferd.ipc.block import Spans, bytes_of
from inferd.ipc.errors import InferdError, StateLost, WorkerDied
from inferd.ipc.messages import Op, Opened
from inferd.ipc.window import Window
from inferd.sdk._client import call as do
from inferd.sdk._client.call import Call, Outcome, Result, Stage

MAX_RESENDS = 5


class State(Enum):
    DETACHED = auto()
    OPENING = auto()
    PREPARING = auto()
    READY = auto()
    CLOSED = auto()


class SessionRules:
    """The driver carries out and removes `actions`, in order."""

    def __init__(self, engine: str, data: Spans, latest_only: bool) -> None:
        self.state = State.DETACHED
        self.engine = engine
        self.opened: Opened | None = None  # the latest introduction
        self.prepared = b""  # what the plugin's `prepare` returned
        self.options: dict[int | str, Spans] = {}
        self.calls: dict[int, Call] = {}  # until they are answered, even if they have ended
        self.actions: deque[do.Action] = deque()
        self.ids = itertools.count(1)
        self.release: Call | None = None  # once the session is closing
        self._unreported_loss: InferdError | None = None  # of state; the next call reports it
        self._data = data
        self._latest_only = latest_only
        self._superseded = 0  # requests that no worker has been told of
        self._steps: deque[Call] = deque()  # of preparing. The first has been sent.

    @property
    def room(self) -> int:
        """This many more calls can go straight to the worker. Tell `on_sent` of each."""
        if self.state is not State.READY or self._unreported_loss or self.release:
            return 0
        assert self.opened is not None
        return max((1 if self._holds_back else self.opened.max_in_flight) - len(self.calls), 0)

    @property
    def _holds_back(self) -> bool:
        """A busy worker reads nothing, so it could not drop old frames. It gets one at a time."""
        return self._latest_only and not (self.opened and self.opened.info.asynchronous)

    @property
    def _has_state(self) -> bool:
        return self.state is State.READY and not (self.opened and self.opened.info.stateless)

    @property
    def next_deadline(self) -> float:
        return min((c.deadline for c in self.calls.values() if not c.ended), default=math.inf)

    def start(self, call: Call) -> InferdError | None:
        """Take a call in. One that is refused ends at once, and its error is also returned."""
        refusal: InferdError | None = None
        if self.state is State.CLOSED or self.release:
            refusal = errors.Closed(f"this session of engine {self.engine!r} is closed")
        elif self._unreported_loss:
            call.loss, self._unreported_loss = self._unreported_loss, None
            refusal = call.loss.copy()
        elif self._holds_back and call.op is Op.PROCESS:
            pass  # it takes the place of any that waits
        elif self.opened and len(self.calls) >= self.opened.max_in_flight:
            count = f"this session has {len(self.calls)} calls in flight"
            limit = f"the max_in_flight of engine {self.engine!r}"
            refusal = errors.QueueFull(f"{count}, which is {limit}")
        if refusal is None:
            self._accept(call)
        else:
            self._finish(call, refusal)
        return refusal

    def on_sent(self, call: Call) -> None:
        """Take in a call that its caller has sent, as `room` allowed."""
        self.calls[call.id], call.stage = call, Stage.SENT

    def close(self, release: Call) -> None:
        """Cancel the streams, let other calls finish, and end `release` once all is closed."""
        if self.state is State.CLOSED or self.release:
            self._finish(release, b"")
            return
        for call in tuple(self.calls.values()):
            if call.op is Op.STREAM and not call.ended:
                self._give_up(call, self._closed())
        self.release, self._unreported_loss = release, None
        waiting = any(call.op is not None and not call.ended for call in self.calls.values())
        # Waiting behind a call that the caller gave up on would undo its timeout.
        if waiting or (self.state is State.READY and (release.data[0][2] or not self.calls)):
            self._accept(release)
        else:
            self._finish(release, b"")

    def abort(self) -> None:
        if self.state is not State.CLOSED:
            self._fail_all(self._closed(), State.CLOSED)

    def withdraw(self, call: Call) -> None:
        """The call's caller no longer listens, and may have missed its ending."""
        if not call.ended:
            self._give_up(call, errors.Cancelled("the call was cancelled"))
        elif call.loss and not self.release:
            self._unreported_loss = call.loss
        elif call.op is Op.PROCESS and call.stage is Stage.DONE and self._has_state:
            self.actions.append(do.Cancel(call))  # so that the worker takes it out of the state

    def on_time(self, now: float) -> None:
        for call in tuple(self.calls.values()):
            if call.deadline <= now and not call.ended:
                missed = "sent no further chunk" if call.window else "did not answer"
                late = f"engine {self.engine!r} {missed} in {call.timeout:g} s"
                self._give_up(call, errors.DeadlineExceeded(late))

    def on_opened(self, opened: Opened) -> None:
        old, new = (self.opened or opened).info, opened.info
        self.state, self.opened, self.engine = State.PREPARING, opened, opened.engine
        steps = [(Op.SET_OPTION, option, data) for option, data in self.options.items()]
        for op, option, data in [(Op.PREPARE, 0, self._data), *steps]:
            self._steps.append(Call(next(self.ids), op, option, data, (), math.inf, math.inf))
        self._send(self._steps[0])
        # A reload cannot refuse a change of tensors for the sake of a session that has no worker.
        if (old.inputs, old.outputs) != (new.inputs, new.outputs):
            text = "has other inputs or outputs now; the session lists them"
            self._report(loss := StateLost(f"engine {self.engine!r} {text}"))
            for call in tuple(self.calls.values()):
                self._finish(call, loss.copy())

    def on_reply(self, id: int, outcome: Outcome) -> None:
        if self._steps and self._steps[0].id == id:
            self._on_step(outcome)
        elif (call := self.calls.get(id)) is None or not call.sent:
            text = f"the worker answered call {id}, which is not open"
            self.on_failure(errors.ProtocolError(text))
        else:
            if call.op is Op.SET_OPTION and not isinstance(outcome, InferdError):
                self.options.pop(call.option, None)
                self.options[call.option] = call.lent
            dropped = call.stage is Stage.OVERTAKEN and isinstance(outcome, errors.Cancelled)
            self._finish(call, self._supersede() if dropped else outcome)
            self._advance()

    def on_chunk(self, id: int, chunk: Result, now: float) -> None:
        call = self.calls.get(id)
        if call is None or not call.sent or call.op is not Op.STREAM:
            text = f"the worker sent a chunk for call {id}, which is no open stream"
            self.on_failure(errors.ProtocolError(text))
        elif not call.ended:
            window = call.window = call.window or Window()
            window.on_sent(chunk)
            call.deadline = math.inf if window.full else now + call.timeout
            self.actions.append(do.Deliver(call, window.sent, chunk))

    def on_taken(self, id: int, taken: int, now: float) -> None:
        """A stream's reader has taken this many chunks, in all."""
        call = self.calls.get(id)
        if call and not call.ended and (window := call.window) and taken > window.taken:
            was_full = window.full
            window.on_taken(taken)
            if was_full and not window.full:
                call.deadline = now + call.timeout
            self.actions.append(do.Credit(call, taken))

    def on_bye(self, reason: str) -> None:
        """The worker leaves in good order, and has started no call that is unanswered."""
        text = f"the worker of engine {self.engine!r} was replaced ({reason})"
        stateful = self._lose_state(text)
        for call in self._detach():
            if stateful or self._is_lone_release(call):
                self._finish(call, _state_lost(text))
            elif call.window:
                self._finish(call, WorkerDied(f"{text} in the middle of this stream"))
        self._open_if(bool(self.calls))

    def on_worker_dead(self, cause: str, running: int) -> None:
        text = f"the worker of engine {self.engine!r} {cause}"
        if self._steps and self._steps[0].id == running:
            self.on_failure(WorkerDied(f"{text} while it prepared this session"))
            return
        in_use, stateful = self.state is State.READY, self._lose_state(text)
        for call in self._detach():
            call.deaths += 1
            if call.window:
                self._finish(call, WorkerDied(f"{text} in the middle of this stream"))
            elif call.id == running:
                self._finish(call, WorkerDied(f"{text} while it ran this request"))
            elif stateful or self._is_lone_release(call):
                self._finish(call, WorkerDied(f"{text}; this request may have run"))
            elif call.deaths > MAX_RESENDS:
                tries = f"this request has outlived {call.deaths} workers, and may have run"
                self._finish(call, WorkerDied(f"{text}; {tries}"))
        self._open_if(in_use or bool(self.calls))

    def on_server_dead(self, error: InferdError) -> None:
        in_use = self.state is State.READY
        self.on_failure(error)
        self._open_if(in_use)

    def on_failure(self, error: InferdError) -> None:
        """The server has refused the session, or it cannot go on with this worker."""
        if self.state is not State.CLOSED:
            self._lose_state(str(error))
            self._fail_all(error, State.DETACHED)

    def _accept(self, call: Call) -> None:
        self.calls[call.id], call.stage = call, Stage.WAITING
        self._open_if(True)
        if self._holds_back:
            self._advance()
        elif self.state is State.READY:
            self._send(call)

    def _advance(self, everything: bool = False) -> None:
        """Send the calls that wait. Without `everything`, only held requests can be waiting."""
        if not (everything or self._holds_back):
            return
        requests = [call for call in self.calls.values() if call.op is Op.PROCESS]
        if self._holds_back:
            for older in requests[:-1]:
                if not older.sent:
                    self._finish(older, self._supersede())
                elif older.stage is Stage.SENT:
                    older.stage = Stage.OVERTAKEN
                    self.actions.append(do.Cancel(older))
        for call in tuple(self.calls.values()) if self.state is State.READY else ():
            if not call.sent:
                if self._holds_back and call.op is Op.PROCESS and any(c.sent for c in requests):
                    return
                self._send(call)

    def _send(self, call: Call) -> None:
        call.stage = Stage.SENT
        self.actions.append(do.Send(call, self._superseded))
        self._superseded = 0

    def _supersede(self) -> InferdError:
        self._superseded += 1
        return errors.Superseded("a newer request took this one's place")

    def _closed(self) -> InferdError:
        return errors.Closed(f"this session of engine {self.engine!r} was closed")

    def _open_if(self, needed: bool) -> None:
        if needed and self.state is State.DETACHED:
            self.state = State.OPENING
            self.actions.append(do.Open())

    def _on_step(self, outcome: Outcome) -> None:
        step = self._steps.popleft()
        self.actions.append(do.Return(step))
        if isinstance(outcome, InferdError):
            self.on_failure(outcome)
            return
        if step.op is Op.PREPARE:
            self.prepared = outcome if isinstance(outcome, bytes) else bytes_of(outcome[0])
        if self._steps:
            self._send(self._steps[0])
            return
        self.state = State.READY
        for call in [call for call in self.calls.values() if call.op is None]:
            self._finish(call, b"")
        self._advance(everything=True)

    def _end(self, call: Call, outcome: Outcome, then: Stage) -> None:
        ended, call.stage = call.ended, then
        if not ended:
            if call is self.release:
                self.abort()
            self.actions.append(do.End(call, outcome))

    def _finish(self, call: Call, outcome: Outcome) -> None:
        """End a call that no worker has."""
        if call.stage is not Stage.DONE:
            self.calls.pop(call.id, None)
            self.actions.append(do.Return(call))
            self._end(call, outcome, Stage.DONE)

    def _give_up(self, call: Call, error: InferdError) -> None:
        """End a call early. If the worker has it, the loan goes on until the worker answers."""
        if call.sent:
            self.actions.append(do.Cancel(call))
            self._end(call, error, Stage.ABANDONED)
        else:
            self._finish(call, error)
            self._advance()

    def _is_lone_release(self, call: Call) -> bool:
        """No worker is started for a release alone. Behind other calls, `close` waits for it."""
        return call is self.release and len(self.calls) == 1

    def _lose_state(self, text: str) -> bool:
        """Note that the worker is going, and say whether the session had state there."""
        if stateful := self._has_state:
            self._report(_state_lost(text))
        return stateful

    def _report(self, loss: InferdError) -> None:
        """The calls that are about to fail report a loss. If there is none, the next call does."""
        failing = [call for call in self.calls.values() if not call.ended]
        for call in failing:
            call.loss = loss
        self._unreported_loss = None if failing else loss

    def _fail_all(self, error: InferdError, then: State) -> None:
        """Leave a worker that may still be reading, so that what it was sent stays lent."""
        calls = list(self.calls.values())
        self.calls.clear()
        self._hang_up([call for call in (*self._steps, *calls) if call.sent], then)
        for call in calls:
            if not call.sent:
                self.actions.append(do.Return(call))
            self._end(call, error.copy(), Stage.DONE)

    def _detach(self) -> list[Call]:
        """Leave a worker that reads no more. Return the calls that have yet to end."""
        steps = list(self._steps)
        self._hang_up([], State.DETACHED)
        self.actions.extend(map(do.Return, steps))
        for call in tuple(self.calls.values()):
            if call.ended:
                self._finish(call, b"")
            else:
                call.stage = Stage.WAITING
        return list(self.calls.values())

    def _hang_up(self, lent: list[Call], then: State) -> None:
        if self.state in (State.PREPARING, State.READY):
            self.actions.append(do.HangUp(lent))
        self.state = then
        self._steps.clear()


def _state_lost(text: str) -> StateLost:
    return StateLost(f"{text}, so this session's state is gone; the next call starts afresh")
