"""Calling a plugin's hooks, and keeping the status page true while they run."""

from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from inferd.ipc.datainfo import Borrowed, Data, DataInfo, spans_of
from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded, PluginError
from inferd.ipc.messages import Op, sendable
from inferd.runtime.log import log
from inferd.runtime.page import CALL, OLDEST_CALL, OLDEST_SESSION, PROGRESS, SESSION, SESSION_SERVED
from inferd.runtime.seat import Job, Outcome, Seat
from inferd.sdk.plugin import Plugin, Request, Response

if TYPE_CHECKING:
    from inferd.runtime.host import Host

_PROCESS = Op.PROCESS


class Dispatcher:
    def __init__(self, host: "Host", plugin: Plugin, asynchronous: bool) -> None:
        self.plugin = plugin
        self.held: dict[Job, None] = {}  # by an asynchronous plugin, oldest first
        self._host = host
        self._page = host.page
        self._words = host.page.words
        self._asynchronous = asynchronous

    def run(self, job: Job) -> None:
        seat, call = job.seat, job.call
        self._mark(seat, call.id)
        try:
            if call.op is not _PROCESS or not seat.prepared:
                outcome: Outcome = seat.stage(self._run_hook(job))
            else:
                operation = call.option if type(call.option) is int else 0
                request = Request(call.id, operation, job.input, seat.session, seat.pool)
                if self._asynchronous:
                    self._begin(job, request)
                    return
                outcome = seat.stage(_result_of(seat.processor.sync_process(request)))
        except Exception as error:
            outcome = _failure(error)
        self._finish(job, outcome)
        self._unmark()

    def release(self, seat: Seat) -> None:
        """For a session that ended without saying so."""
        self._mark(seat, 0)
        try:
            self._release(seat, Borrowed(spans_of(b"")))
        except Exception as error:
            _failure(error)
        self._unmark()

    def show_progress(self) -> None:
        """While the plugin holds requests, only its answer to the oldest counts as progress."""
        if not self.held:
            self._words[PROGRESS] += 1

    def _mark(self, seat: Seat, call_id: int) -> None:
        words = self._words
        words[CALL], words[SESSION_SERVED], words[SESSION] = call_id, seat.served, seat.id

    def _unmark(self) -> None:
        if self.held:
            oldest = next(iter(self.held))
            self._mark(oldest.seat, oldest.call.id)
            self._words[OLDEST_CALL], self._words[OLDEST_SESSION] = oldest.call.id, oldest.seat.id
        else:
            self._words[SESSION] = self._words[OLDEST_SESSION] = 0
            self._words[PROGRESS] += 1

    def _run_hook(self, job: Job) -> Data:
        plugin, seat, call, session = self.plugin, job.seat, job.call, job.seat.session
        if (call.op is Op.PREPARE) == seat.prepared:
            raise InvalidInput("a session is prepared first, and once")
        result: Data | Response | None = None
        if call.op is Op.PREPARE:
            result = plugin.prepare(session, job.input)
            seat.prepared = True
        elif call.op is Op.SET_OPTION:
            plugin.set_option(session, call.option, job.input)
        elif call.op is Op.GET_OPTION:
            result = plugin.get_option(session, call.option, job.input)
        else:
            self._release(seat, job.input)
        return b"" if result is None else result.result if isinstance(result, Response) else result

    def _release(self, seat: Seat, data: DataInfo) -> None:
        seat.prepared = False
        last = not any(each.prepared for each in self._host.seats.values())
        self.plugin.release(seat.session, data, last)

    def _begin(self, job: Job, request: Request) -> None:
        seat, once = job.seat, [None]

        def callback(answer: Response | BaseException) -> None:
            try:
                once.pop()
            except IndexError:
                log.error("the plugin answered request %d twice", job.call.id)
                return
            try:
                if isinstance(answer, BaseException):
                    outcome: Outcome = _failure(answer)
                else:
                    outcome = seat.stage(_result_of(answer))
            except Exception as error:
                outcome = _failure(error)
            job.input.revoke()
            self._host.loop.post(partial(self._on_answer, job, outcome))

        self.held[job] = None
        seat.running += 1
        try:
            seat.processor.async_process(request, callback)
        except Exception as error:
            callback(error)
        self._unmark()

    def _on_answer(self, job: Job, outcome: Outcome) -> None:
        if job is next(iter(self.held)):
            self._words[PROGRESS] += 1
        del self.held[job]
        job.seat.running -= 1
        self._finish(job, outcome)
        self._unmark()
        self._host.on_answered(job.seat)

    def _finish(self, job: Job, outcome: Outcome) -> None:
        seat = job.seat
        job.input.revoke()
        seat.reply(job.call.id, outcome)
        if job.call.op is _PROCESS:
            seat.served += 1
            self._page.count_request(monotonic() - job.arrived)
            if isinstance(outcome, InferdError):
                self._page.count_error(str(outcome))


def _result_of(response: object) -> Data:
    if not isinstance(response, Response):
        raise PluginError(f"the plugin answered with {type(response).__name__}, not a Response")
    return response.result


def _failure(error: BaseException) -> InferdError:
    """What the caller is told. It holds no traceback, and so none of the plugin's arrays."""
    name = type(error).__name__
    if isinstance(error, InferdError):
        # Any other kind is about something that the plugin called, and not about this session.
        kind = next((k for k in (InvalidInput, LimitExceeded) if isinstance(error, k)), PluginError)
        failure: InferdError = kind(sendable(error), error.code)
    else:
        log.error("the plugin raised", exc_info=error)
        failure = PluginError(f"{name}: {sendable(error)}")
    failure.origin = name
    return failure
