"""The rules of a client's session: events and the time go in, and actions come out.

    DETACHED --a call--> OPENING --opened--> PREPARING --prepared--> READY
        ^----------- a goodbye, a death, a refusal or a broken link ---'      any --> CLOSED

Preparing sends `prepare` and then the options, one at a time, while calls wait. A session that
loses a ready worker to a death opens again at once; otherwise it does so when a call needs it.
"""

import itertools
import math
from collections import deque
from enum import Enum, auto
from typing import Any

from inferd.ipc import errors
from inferd.ipc.block import Spans, bytes_of
from inferd.ipc.errors import InferdError, StateLost, WorkerDied
from inferd.ipc.messages import Op, Opened
from inferd.sdk._client.call import Call, Outcome

MAX_RESENDS = 5


class State(Enum):
    DETACHED = auto()
    OPENING = auto()
    PREPARING = auto()
    READY = auto()
    CLOSED = auto()


class Do(Enum):
    """The first item of an action. The rest are named here."""

    OPEN = auto()  # ask the server for a worker
    SEND = auto()  # call
    CANCEL = auto()  # call
    END = auto()  # call, outcome: tell its caller
    RETURN = auto()  # call: its loan is over
    HANG_UP = auto()  # calls: close the link. Their loans are over once the worker has too.


class SessionRules:
    """The driver carries out and removes `actions`, in order."""

    def __init__(self, engine: str, data: Spans, latest_only: bool) -> None:
        self.state = State.DETACHED
        self.engine = engine
        self.opened: Opened | None = None  # the latest introduction
        self.prepared = b""  # what the plugin's `prepare` returned
        self.options: dict[int | str, Spans] = {}
        self.calls: dict[int, Call] = {}  # until they are answered, even if they have ended
        self.actions: deque[tuple[Any, ...]] = deque()
        self.ids = itertools.count(1)
        self.untold: InferdError | None = None  # a loss of state that the next call must hear of
        self.release: Call | None = None  # once the session is closing
        self._data = data
        self._latest_only = latest_only
        self._steps: deque[Call] = deque()  # of preparing. The first has been sent.

    @property
    def room(self) -> int:
        """How many more calls can go straight to the worker. Tell `start` of them afterwards."""
        if self.state is not State.READY or self.untold or self.release or not self.opened:
            return 0
        return max((1 if self._holds_back else self.opened.max_in_flight) - len(self.calls), 0)

    @property
    def _holds_back(self) -> bool:
        """A busy worker reads nothing, so it could not drop old frames. It gets one at a time."""
        return self._latest_only and not (self.opened and self.opened.info.asynchronous)

    @property
    def next_deadline(self) -> float:
        return min((c.deadline for c in self.calls.values() if not c.ended), default=math.inf)

    def start(self, call: Call) -> None:
        if call.sent:
            self.calls[call.id] = call
        elif self.state is State.CLOSED or self.release:
            self._finish(call, errors.Closed(f"this session of engine {self.engine!r} is closed"))
        elif self.untold:
            call.news, self.untold = self.untold, None
            self._finish(call, call.news.copy())
        elif self._holds_back and call.op is Op.PROCESS:
            self._accept(call)
        elif self.opened and len(self.calls) >= self.opened.max_in_flight:
            count = f"this session has {len(self.calls)} calls in flight"
            limit = f"the max_in_flight of engine {self.engine!r}"
            self._finish(call, errors.QueueFull(f"{count}, which is {limit}"))
        else:
            self._accept(call)

    def close(self, release: Call) -> None:
        """Let the calls in flight finish, and end `release` once the session is closed."""
        if self.state is State.CLOSED or self.release:
            self._finish(release, b"")
            return
        self.release, self.untold = release, None
        waiting = any(call.op is not None and not call.ended for call in self.calls.values())
        # Waiting behind a call that the caller gave up on would undo its timeout.
        if waiting or (self.state is State.READY and (release.data[0][2] or not self.calls)):
            self._accept(release)
        else:
            self._finish(release, b"")

    def abort(self) -> None:
        if self.state is not State.CLOSED:
            error = errors.Closed(f"this session of engine {self.engine!r} was closed")
            self._fail_all(error, State.CLOSED)

    def withdraw(self, call: Call) -> None:
        """Its caller no longer listens, and may have missed its ending."""
        if not call.ended:
            self._give_up(call, errors.Cancelled("the call was cancelled"))
        elif call.news and not self.release:
            self.untold = call.news

    def on_time(self, now: float) -> None:
        for call in tuple(self.calls.values()):
            if call.deadline <= now and not call.ended:
                late = f"engine {self.engine!r} did not answer in {call.timeout:g} s"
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
            self._tell(news := StateLost(f"engine {self.engine!r} {text}"))
            for call in tuple(self.calls.values()):
                self._finish(call, news.copy())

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
            dropped = call.overtaken and isinstance(outcome, errors.Cancelled)
            self._finish(call, _superseded() if dropped else outcome)
            self._advance()

    def on_bye(self, reason: str) -> None:
        """The worker leaves in good order, and has started no call that is unanswered."""
        text = f"the worker of engine {self.engine!r} was replaced ({reason})"
        stateful = self._lose_state(text)
        for call in self._detach(confirmed=True):
            if stateful or self._is_lone_release(call):
                self._finish(call, _state_lost(text))
        self._open_if(bool(self.calls))

    def on_worker_dead(self, cause: str, running: int) -> None:
        text = f"the worker of engine {self.engine!r} {cause}"
        if self._steps and self._steps[0].id == running:
            self.on_failure(WorkerDied(f"{text} while it prepared this session"))
            return
        in_use, stateful = self.state is State.READY, self._lose_state(text)
        for call in self._detach(confirmed=True):
            call.losses += 1
            if call.id == running:
                self._finish(call, WorkerDied(f"{text} while it ran this request"))
            elif stateful or self._is_lone_release(call):
                self._finish(call, WorkerDied(f"{text}; this request may have run"))
            elif call.losses > MAX_RESENDS:
                tries = f"this request has outlived {call.losses} workers, and may have run"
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
        self.calls[call.id] = call
        self._open_if(True)
        if self._holds_back:
            self._advance()
        elif self.state is State.READY:
            self._send(call)

    def _advance(self, everything: bool = False) -> None:
        """Send in order what is unsent. Unless `everything` is, only a held request can be."""
        if not (everything or self._holds_back):
            return
        requests = [call for call in self.calls.values() if call.op is Op.PROCESS]
        if self._holds_back:
            for older in requests[:-1]:
                if not older.sent:
                    self._finish(older, _superseded())
                elif not (older.overtaken or older.ended):
                    older.overtaken = True
                    self.actions.append((Do.CANCEL, older))
        for call in tuple(self.calls.values()) if self.state is State.READY else ():
            if not call.sent:
                if self._holds_back and call.op is Op.PROCESS and any(c.sent for c in requests):
                    return
                self._send(call)

    def _send(self, call: Call) -> None:
        call.sent = True
        self.actions.append((Do.SEND, call))

    def _open_if(self, needed: bool) -> None:
        if needed and self.state is State.DETACHED:
            self.state = State.OPENING
            self.actions.append((Do.OPEN,))

    def _on_step(self, outcome: Outcome) -> None:
        step = self._steps.popleft()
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

    def _end(self, call: Call, outcome: Outcome) -> None:
        if not call.ended:
            call.ended = True
            if call is self.release:
                self.abort()
            self.actions.append((Do.END, call, outcome))

    def _finish(self, call: Call, outcome: Outcome) -> None:
        """End a call that no worker has."""
        if self.calls.pop(call.id, None) or not call.ended:
            self.actions.append((Do.RETURN, call))
            self._end(call, outcome)

    def _give_up(self, call: Call, error: InferdError) -> None:
        """If the worker has the call, the loan goes on until it answers."""
        if call.sent:
            self.actions.append((Do.CANCEL, call))
            self._end(call, error)
        else:
            self._finish(call, error)
            self._advance()

    def _is_lone_release(self, call: Call) -> bool:
        """Which is not worth a new worker. Behind other calls, it is what `close` waits for."""
        return call is self.release and len(self.calls) == 1

    def _lose_state(self, text: str) -> bool:
        """The worker is going. Says whether that costs this session anything."""
        stateful = self.state is State.READY and not (self.opened and self.opened.info.stateless)
        if stateful:
            self._tell(_state_lost(text))
        return stateful

    def _tell(self, news: InferdError) -> None:
        """The calls that are about to fail bear the news. With none, the next call does."""
        listeners = [call for call in self.calls.values() if not call.ended]
        for call in listeners:
            call.news = news
        self.untold = None if listeners else news

    def _fail_all(self, error: InferdError, then: State) -> None:
        unended = [call for call in self.calls.values() if not call.ended]
        self._detach(confirmed=False, then=then)
        for call in unended:
            (self._finish if call.id in self.calls else self._end)(call, error.copy())

    def _detach(self, confirmed: bool, then: State = State.DETACHED) -> list[Call]:
        """Leave the worker, and return the calls that need an ending or another worker.

        Unless it is `confirmed` that the worker reads nothing more, what it was sent stays lent.
        """
        attached, self.state = self.state in (State.PREPARING, State.READY), then
        lent = [] if confirmed else [c for c in (*self._steps, *self.calls.values()) if c.sent]
        self._steps.clear()
        if attached:
            self.actions.append((Do.HANG_UP, lent))
        for call in tuple(self.calls.values()):
            if call.sent and not confirmed:
                del self.calls[call.id]
            elif call.ended:
                self._finish(call, b"")
            call.sent = call.overtaken = False
        return list(self.calls.values())


def _superseded() -> InferdError:
    return errors.Superseded("a newer request took this one's place")


def _state_lost(text: str) -> StateLost:
    return StateLost(f"{text}, so this session's state is gone; the next call starts afresh")
