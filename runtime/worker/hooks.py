"""Running a plugin's hooks, and keeping the status page true meanwhile."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from inferd.ipc.block import Spans
from inferd.ipc.datainfo import Borrowed, spans_of
from inferd.ipc.errors import Cancelled, InferdError, PluginError, StateLost
from inferd.ipc.loop import Loop
from inferd.ipc.messages import EngineInfo, Op
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.model.surplus import LONG_CALL, Surplus
from inferd.runtime.shared.log import log
from inferd.runtime.shared.page import Page
from inferd.runtime.worker.checks import Checks
from inferd.runtime.worker.controls import Controls
from inferd.runtime.worker.failures import check, failure_of
from inferd.runtime.worker.lookout import Lookout
from inferd.runtime.worker.session import Answer, Job, Session
from inferd.runtime.worker.streams import Stream
from inferd.runtime.worker.watching import Watchers
from inferd.sdk.plugin import Model, Plugin, Request, Response

if TYPE_CHECKING:
    from inferd.runtime.worker.turns import Turns

A = TypeVar("A")
R = TypeVar("R")

_END = Response()  # of a stream
_BUILT_ON = (
    "a request that was cancelled or timed out had already changed this session's state, so that "
    "state is gone; the next call starts afresh"
)


class LoadedPlugin(NamedTuple):
    plugin: Plugin
    info: EngineInfo
    models: Sequence[Model]  # it grows whenever the plugin opens one
    watchers: Watchers  # to whom those report

    @property
    def streams(self) -> bool:
        return type(self.plugin).stream_process is not Plugin.stream_process


class Hooks:
    """`on_answered` hears of each late answer, and `on_unfit` why the plugin cannot go on.

    `on_stream` hears whenever a stream may have gained or lost a `step` to take.
    """

    def __init__(
        self,
        loaded: LoadedPlugin,
        config: EngineConfig,
        page: Page,
        loop: Loop,
        lookout: Lookout,
        on_answered: Callable[[Session], None],
        on_unfit: Callable[[str], None],
        on_stream: Callable[[Stream], None],
    ) -> None:
        self._plugin, info, self._models, self._watchers = loaded
        self.held: dict[Job, None] = {}  # by an asynchronous plugin, oldest first
        self.concurrency = max(self._plugin.concurrency, 1)
        self.streams: dict[Job, Stream] = {}
        self.max_streams = max(self._plugin.max_streams, 1) if loaded.streams else 0
        self.calling: Sequence[Job] = ()  # those for which a hook runs with the lookout open
        self._alone: list[Job] = []  # of a batch that has failed, and yet to run
        self._config, self._page, self._loop, self._lookout = config, page, loop, lookout
        self._on_answered, self._on_unfit, self._on_stream = on_answered, on_unfit, on_stream
        self._asynchronous = info.asynchronous
        self._controls = Controls(self._plugin, self._models, self._watchers, config, page)
        self._surplus = Surplus(self._trim_models, loop.call_later)
        self._checks = Checks()
        self.turns: Turns | None = None

    @property
    def started(self) -> tuple[Job, ...]:
        """The requests that the plugin has, and has yet to answer."""
        return *self.calling, *self._alone, *self.held, *self.streams

    def run(self, job: Job) -> None:
        session, call, start = job.session, job.call, monotonic()
        self._page.begin(call.id, session.served, session.id)
        if (call.op and call.op is not Op.STREAM) or not session.prepared:
            self._answer_other(job)
        else:
            self._process(job)
        if self._watchers.sessions:
            self._tell_watchers([job], start)

    def run_batch(self, jobs: Sequence[Job]) -> None:
        """If the batch as a whole fails, each request runs alone and gets its own outcome."""
        requests = [_request_of(job) for job in jobs]
        responses: Sequence[Response | Exception] = ()
        start = monotonic()
        self._page.begin_batch(len(jobs))
        try:
            responses = self._call(jobs, lambda each: [*self._plugin.batch_process(each)], requests)
        except Exception as error:
            log.debug("a batch of %d failed, so each runs alone: %s", len(jobs), error)
        self._tell_watchers(jobs, start)
        if len(responses) != len(jobs):
            self._alone = [*jobs]
            while self._alone:
                self.run(self._alone.pop(0))
            return
        for job, request, response in zip(jobs, requests, responses, strict=True):
            self._finish(job, request, _answer_of(job, response))

    def step(self, stream: Stream) -> None:
        """Send a stream's next chunk, or else end it."""
        job, session, start = stream.job, stream.job.session, monotonic()
        self._page.begin(job.call.id, session.served, session.id)
        ending: Answer | None = None
        try:
            if job.objection() is not None:
                job.gave_up, ending = True, b""
            elif (response := self._call((job,), self._next_response, stream)) is _END:
                ending = b""
            else:
                self._send_chunk(stream, session.stage(response))
        except Exception as error:
            ending = failure_of(error)
        if ending is not None:
            self._end_stream(stream, ending)
        self._on_stream(stream)
        self._show_held()
        self._tell_watchers([job], start)

    def cancel(self, session: Session, request_id: int) -> None:
        """Act on the cancel of a request that has started, or has even been answered."""
        for job in self.started:
            if job.session is session and job.call.id == request_id:
                job.cancelled = job.cancelled or Cancelled("the call was cancelled")
                if job in self.streams:
                    self._on_stream(self.streams[job])
                if job not in self.held:  # it will be undone as it ends, before another starts
                    return
        self._undo(session, request_id)

    def release(self, session: Session) -> None:
        """Run the plugin's `release` for a session that has ended without that call."""
        self._page.begin(0, session.served, session.id)
        try:
            self._controls.release(session, Borrowed(spans_of(b"")))
        except Exception as error:
            failure_of(error)
        self._show_held()

    def trim(self) -> None:
        self._surplus.give_back()

    def end_turn(self) -> None:
        """Free the engine's resource, unless the plugin still holds a request.

        This comes before a reply if it can, since the client that wakes may take the worker's CPU.
        """
        if self.turns is not None and not self.held:
            self.turns.end()

    def unload(self) -> None:
        self._plugin.unload()

    def _undo(self, session: Session, request_id: int) -> None:
        """Keep a request that has failed for its caller out of the state that the service carries.

        A plugin with a state of its own would fall out of step with its models, so it is left.
        """
        if request_id in session.used_streams:
            return
        fed = (each for each in self._models if hasattr(each, "undo") and self._plugin.stateless)
        if not all([each.undo(session.public, request_id) for each in fed]):  # noqa: C419
            session.lost_state = True

    def _process(self, job: Job) -> None:
        session, request = job.session, _request_of(job)
        if watcher := self._watchers.of(session):
            request = watcher.begin(request, job)
        if session.lost_state:
            self._controls.forget(session)
            self._finish(job, request, StateLost(_BUILT_ON))
        elif job.call.op and self.max_streams:
            self._begin_stream(job, request)
        elif self._asynchronous:
            self._begin(job, request)
        else:
            answer: Answer
            try:
                answer = session.stage(self._call((job,), self._plugin.sync_process, request))
            except Exception as error:
                answer = failure_of(error)
            self._finish(job, request, answer)

    def _call(self, jobs: Sequence[Job], hook: Callable[[A], R], argument: A) -> R:
        """Run the plugin's code, which meanwhile may ask whether its requests are cancelled."""
        self.calling = jobs
        self._lookout.open()
        try:
            return hook(argument)
        finally:
            self._lookout.close()
            self.calling = ()

    def _begin_stream(self, job: Job, request: Request) -> None:
        timeout = self._config.reader_timeout
        self.streams[job] = stream = Stream(job, request, self._loop, timeout, self._on_stream)
        job.session.running += 1
        self._page.add_streams(1)
        self._show_held()
        self._on_stream(stream)

    def _next_response(self, stream: Stream) -> Response:
        if stream.responses is None:
            stream.responses = iter(self._plugin.stream_process(stream.request))
        return next(stream.responses, _END)

    def _send_chunk(self, stream: Stream, chunk: Spans | bytes) -> None:
        if stream.job.gave_up:  # so it may be cut short
            return
        if not stream.sent:
            self._page.count_first_chunk(monotonic() - stream.job.arrived)
        self.end_turn()
        stream.send(chunk)

    def _end_stream(self, stream: Stream, ending: Answer) -> None:
        job = stream.job
        try:
            if close := getattr(stream.responses, "close", None):
                close()
        except Exception as error:
            failure_of(error)  # which logs it: the stream has its ending already
        if stream.is_used(ending):
            job.session.used_streams.append(job.call.id)
        stream.close()
        del self.streams[job]
        job.session.running -= 1
        self._page.add_streams(-1)
        self._finish(job, stream.request, ending)
        self._on_answered(job.session)

    def _tell_watchers(self, jobs: Sequence[Job], start: float) -> None:
        for watcher in self._watchers:
            watcher.on_hook(jobs, start)

    def _trim_models(self) -> None:
        for model in self._models:
            model.trim()

    def _show_held(self) -> None:
        if self.held:
            oldest = next(iter(self.held))
            self._page.hold(oldest.session.id, oldest.call.id, oldest.session.served)
        else:
            self._page.rest()

    def _answer_other(self, job: Job) -> None:
        answer: Answer
        try:
            answer = job.session.stage(self._controls.run(job))
        except Exception as error:
            answer = failure_of(error)
        job.input.revoke()
        job.session.reply(job.call.id, answer)
        self._show_held()

    def _begin(self, job: Job, request: Request) -> None:
        once = [None]

        def callback(response: Response | BaseException) -> None:
            try:
                once.pop()
            except IndexError:
                log.error("the plugin answered request %d twice", job.call.id)
                return
            answer = _answer_of(job, response)
            job.input.revoke()
            self._loop.post(partial(self._on_answer, job, request, answer))

        self.held[job] = None
        job.session.running += 1
        try:
            self._plugin.async_process(request, callback)
        except Exception as error:
            callback(error)
        self._show_held()

    def _on_answer(self, job: Job, request: Request, answer: Answer) -> None:
        if job is next(iter(self.held)):  # or answers to others could hide a forgotten request
            self._page.show_progress()
        del self.held[job]
        job.session.running -= 1
        self._finish(job, request, answer)
        self._show_held()
        self._on_answered(job.session)

    def _finish(self, job: Job, request: Request, answer: Answer) -> None:
        session = job.session
        if watcher := self._watchers.of(session):
            watcher.end(request)
        if job.cancelled is not None:
            self._undo(session, request.id)
            answer = job.cancelled if job.gave_up else answer
        if isinstance(answer, InferdError):
            answer = answer if job.gave_up else self._on_failure(job, answer)
        elif job.call.op and not self.max_streams:  # a stream of one chunk
            self._page.count_first_chunk(monotonic() - job.arrived)
            session.send_chunk(request.id, answer)
            answer = b""
        job.input.revoke()  # first, since the reply lets a device write to a DMA-BUF again
        if self.turns is not None and self._config.max_batch == 1:
            self.end_turn()
        session.reply(request.id, answer)
        session.served += 1
        self._page.count_request(took := monotonic() - job.arrived)
        if took > LONG_CALL:
            self._surplus.on_long_call(took)

    def _on_failure(self, job: Job, error: InferdError) -> InferdError:
        """Return what the caller is told. If the plugin fails its check, it takes the blame."""
        self._undo(job.session, job.call.id)
        delay = self._checks.on_failure(monotonic())
        if delay == 0:
            self._check()
        elif delay is not None:
            self._loop.call_later(delay, self._on_check_due)
        if problem := self._checks.problem:
            error = PluginError(f"{error}; its worker is being replaced, since {problem}")
        self._page.count_error(str(error))
        return error

    def _on_check_due(self) -> None:
        if self.turns is None:
            self._check_between_calls()
        else:
            self.turns.chore = self._check_between_calls

    def _check_between_calls(self) -> None:
        self._page.begin_batch(1)
        self._check()
        self._show_held()

    def _check(self) -> None:
        start, problem = monotonic(), check(self._plugin)
        self._checks.on_checked(start, monotonic(), problem)
        if problem:
            self._on_unfit(problem)


def _request_of(job: Job) -> Request:
    operation = job.call.option if type(job.call.option) is int else 0
    session = job.session
    return Request(job.call.id, operation, job.input, session.public, session.pool, False, job)


def _answer_of(job: Job, response: Response | BaseException) -> Answer:
    try:
        if isinstance(response, BaseException):
            return failure_of(response)
        return job.session.stage(response)
    except Exception as error:
        return failure_of(error)
