"""A session that outlives its workers.

    detached --call--> opening --Opened--> replaying --prepared--> ready
        ^------------------ Lost, Bye, or the server's death -------'

Replaying sends `prepare` and then the options, one at a time. Calls wait until it is done. A
session that loses a ready worker opens again at once; otherwise it does so when a call needs it.
"""

import os
from collections import deque
from concurrent.futures import Future
from typing import TYPE_CHECKING

from msgspec.structs import replace

from inferd.ipc.block import Spans
from inferd.ipc.datainfo import DataInfo, spans_of
from inferd.ipc.errors import (
    Closed,
    InferdError,
    LimitExceeded,
    PluginError,
    ProtocolError,
    StateLost,
    WorkerDied,
)
from inferd.ipc.messages import EngineInfo, Lost, Op, Open, Opened
from inferd.sdk._attachment import Attachment
from inferd.sdk._callbacks import OnServiceDead
from inferd.sdk._exchange import Exchange
from inferd.sdk._memory import snapshot
from inferd.sdk._pending import Pending, ResultFuture

if TYPE_CHECKING:
    from inferd.sdk._connection import Connection

MAX_RESENDS = 5
MAX_OPTIONS = 1024

_NOTHING = spans_of(b"")
_FOREVER = float("inf")


class RecoveringExchange(Exchange):
    def __init__(
        self, connection: "Connection", request: Open, data: Spans, on_dead: OnServiceDead | None
    ) -> None:
        super().__init__(connection, str(request.engine))
        self.on_dead = on_dead
        self.prepared = b""  # what the plugin's `prepare` returned
        self._request = request
        self._data = tuple(map(snapshot, data))
        self._options: dict[int | str, Spans] = {}
        self._replay: deque[tuple[Op, int | str, Spans]] = deque()
        self._step: Pending | None = None  # the part of the replay that is in flight
        self._opening = 0  # the id of the `Open` whose answer is awaited

    def wait_ready(self, timeout: float) -> None:
        self.call(None, _NOTHING, timeout).free()

    def set_option(self, option: int | str, data: Spans, timeout: float) -> None:
        if option not in self._options and len(self._options) >= MAX_OPTIONS:
            raise LimitExceeded(f"a session can set at most {MAX_OPTIONS} different options")
        self.call(Op.SET_OPTION, tuple(map(snapshot, data)), timeout, option).free()

    def close(self, data: Spans, timeout: float) -> None:
        """Let the calls in flight finish, and release the session."""
        self._await_dumps()
        with self._lock:
            self._owed = None
            waiting = any(not call.ended for call in self._calls.values())
            # Waiting behind a call that the caller gave up on would undo its timeout.
            release = waiting or (self._ready is not None and (data[0][2] or not self._calls))
        try:
            if release:
                self.call(Op.RELEASE, data, timeout).free()
        except PluginError:
            raise
        except InferdError:
            pass  # the worker releases the session when the link closes, or has no session left
        finally:
            self.abort()
        self._await_dumps()

    def abort(self) -> None:
        """Close without waiting."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._fail_all(Closed(f"this session of engine {self.engine!r} was closed"))
            if self._timer is not None:
                self._timer.cancel()
            if self._reader is None:
                self._waker.close()
        self.connection.forget(self)

    # From the connection, on the I/O thread.

    def on_opened(self, opened: Opened, link_fd: int) -> None:
        with self._lock:
            if self._closed or opened.id != self._opening:
                os.close(link_fd)
                return
            self._check_tensors(opened.info)
            self._opening, self.opened, self.engine = 0, opened, opened.engine
            poll = self._request.poll
            try:
                self._attachment = Attachment(self.connection, opened, link_fd, self._waker, poll)
            except InferdError as error:
                self._fail_all(error)
                return
            if self.tap is not None:
                self._attachment.wire.send(self.tap.order)
            self._replay = deque((Op.SET_OPTION, *option) for option in self._options.items())
            self._replay.appendleft((Op.PREPARE, 0, self._data))
            self._watch()
            self._replay_next()

    def on_refused(self, id: int, error: InferdError) -> None:
        with self._lock:
            if id == self._opening:
                self._opening = 0
                self._fail_all(error)

    def on_lost(self, lost: Lost) -> bool:
        """Act on the end of a session, and say whether it was this one and came unannounced."""
        with self._lock:
            attachment = self._attachment
            if attachment is None or attachment.id not in lost.sessions:
                return False
            self._pump(attachment, True)
            if attachment is not self._attachment:
                return False
            if not lost.died:
                self._on_broken(ProtocolError(f"the worker dropped this session: {lost.cause}"))
                return True
            text = f"the worker of engine {self.engine!r} {lost.cause}"
            running = lost.running_call if lost.running_session == attachment.id else 0
            if self._step is not None and self._step.id == running:
                self._fail_all(WorkerDied(f"{text} while it prepared this session"))
            else:
                self._on_death(text, running)
            return True

    def on_server_dead(self, error: InferdError) -> None:
        with self._lock:
            if self._attachment is not None:
                self._pump(self._attachment, True)
            self._opening = 0
            in_use = self._ready is not None
            self._owe_if_unheard(str(error))
            self._fail_all(error)
            if in_use:
                self._need_worker()

    def _await_dumps(self) -> None:
        if self.tap is not None:
            self.tap.wait()

    def _need_worker(self) -> None:
        if self._attachment is None and not self._opening and not self._closed:
            self._opening = next(self.connection.ids)
            self.connection.open(self, replace(self._request, id=self._opening))

    def _check_tensors(self, new: EngineInfo) -> None:
        """A reload cannot refuse a change for the sake of a session that has no worker."""
        old = self.opened.info if self.opened else new
        if (old.inputs, old.outputs) == (new.inputs, new.outputs):
            return
        text = f"engine {self.engine!r} has other inputs or outputs now; the session lists them"
        if not self._calls:
            self._owed = StateLost(text)
        for call in tuple(self._calls.values()):
            if call.op is not None:
                self._finish(call, StateLost(text))

    def _on_death(self, text: str, running: int) -> None:
        in_use = self._ready is not None
        resend = not self._has_state()
        self._owe_if_unheard(text)
        for call in self._detach(confirmed=True):
            call.losses += 1
            if call.id == running:
                self._finish(call, WorkerDied(f"{text} while it ran this request"))
            elif not resend or self._is_lone_release(call):
                self._finish(call, WorkerDied(f"{text}; this request may have run"))
            elif call.losses > MAX_RESENDS:
                tries = f"this request has outlived {call.losses} workers, and may have run"
                self._finish(call, WorkerDied(f"{text}; {tries}"))
        if in_use or self._calls:
            self._need_worker()

    def _on_bye(self, reason: str) -> None:
        text = f"the worker of engine {self.engine!r} was replaced ({reason})"
        resend = not self._has_state()
        self._owe_if_unheard(text)
        for call in self._detach(confirmed=True):
            if not resend or self._is_lone_release(call):
                self._finish(call, _state_lost(text))
        if self._calls:
            self._need_worker()

    def _on_broken(self, error: InferdError) -> None:
        self._owe_if_unheard(str(error))
        self._fail_all(error)

    def _on_interrupted(self) -> None:
        if self._ready is not None and not self._has_state():
            self._detach(confirmed=False)
            if self._calls:
                self._need_worker()

    def _is_lone_release(self, call: Pending) -> bool:
        """Which is not worth a new worker. Behind other calls, it is what `close` waits for."""
        return call.op is Op.RELEASE and len(self._calls) == 1

    def _has_state(self) -> bool:
        return (
            self._ready is not None and self.opened is not None and not self.opened.info.stateless
        )

    def _owe_if_unheard(self, text: str) -> None:
        """State is being lost. If no caller is waiting to hear of it, the next one will."""
        if self._has_state() and all(call.ended for call in self._calls.values()):
            self._owed = _state_lost(text)

    def _fail_all(self, error: InferdError) -> None:
        for call in self._detach(confirmed=False, error=error):
            self._finish(call, _copy(error))

    def _detach(self, confirmed: bool, error: InferdError | None = None) -> list[Pending]:
        """Leave the worker, and return the calls that still need an ending or another worker.

        The calls that it has end with `error`, if there is one. Unless it is `confirmed` that the
        worker reads nothing more, those that have ended stay lent until its end of the link closes.
        """
        attachment, self._attachment, self._ready = self._attachment, None, None
        step, self._step = self._step, None
        lent = []
        if step is not None and self._calls.pop(step.id, None) is step and not confirmed:
            lent.append(step)
        for call in tuple(self._calls.values()):
            if call.sent and error is not None:
                call.end(_copy(error))
            if call.ended and call.sent and not confirmed:
                lent.append(self._calls.pop(call.id))
            elif call.ended:
                self._calls.pop(call.id).take_back()
            call.sent = False
        if attachment is not None:
            self.connection.hang_up(attachment.close(), lent)
            if self.tap is not None:
                self.tap.on_detached()
        self._wake_reader()
        return list(self._calls.values())

    def _on_option_set(self, call: Pending) -> None:
        if call is not self._step:
            self._options.pop(call.option, None)
            self._options[call.option] = call.lent

    def _replay_next(self) -> None:
        attachment = self._attachment
        if attachment is None:
            return
        if not self._replay:
            self._step, self._ready = None, attachment
            for call in tuple(self._calls.values()):
                if call.op is None:
                    self._finish(call, DataInfo(_NOTHING))
                elif self._ready is attachment and call.id in self._calls:
                    self._send(call)
            return
        op, option, spans = self._replay.popleft()
        try:
            staged = self.connection.memory.stage(spans, False)
        except InferdError as error:
            self._fail_all(error)
            return
        step = Pending(op, option, (), staged, _FOREVER, _FOREVER, next(self._ids))
        step.future = ResultFuture(self.connection.callbacks)
        step.future.when_done(lambda done: self._on_replayed(op, done))
        self._step = self._calls[step.id] = step
        self._send(step, attachment)

    def _on_replayed(self, op: Op, done: Future[DataInfo]) -> None:
        error = done.exception()
        if isinstance(error, InferdError):
            self._fail_all(error)
            return
        with done.result() as result:
            if op is Op.PREPARE:
                self.prepared = bytes(result)
        self._replay_next()


def _state_lost(text: str) -> StateLost:
    return StateLost(f"{text}, so this session's state is gone; the next call starts afresh")


def _copy(error: InferdError) -> InferdError:
    """An error for one caller alone: raising it writes the traceback into it."""
    copy = type(error)(str(error), error.code)
    copy.origin = error.origin
    return copy
