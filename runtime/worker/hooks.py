"""The one place that calls a plugin's hooks. It keeps the status page true while they run."""

from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from inferd.ipc.datainfo import Borrowed, Data, DataInfo, spans_of
from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded, PluginError
from inferd.ipc.loop import Loop
from inferd.ipc.messages import EngineInfo, Op, sendable
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.model.surplus import LONG_CALL, Surplus
from inferd.runtime.shared.log import log
from inferd.runtime.shared.page import Page
from inferd.runtime.worker.session import Answer, Job, Session
from inferd.sdk.plugin import Model, Plugin, Request, Response


class LoadedPlugin(NamedTuple):
    plugin: Plugin
    info: EngineInfo
    models: Sequence[Model]  # those that it has opened


class Hooks:
    """`on_answered` hears of each answer of an asynchronous plugin."""

    def __init__(
        self,
        loaded: LoadedPlugin,
        config: EngineConfig,
        page: Page,
        loop: Loop,
        on_answered: Callable[[Session], None],
    ) -> None:
        plugin, self._models = loaded.plugin, loaded.models
        self.held: dict[Job, None] = {}  # by an asynchronous plugin, oldest first
        self.concurrency = max(plugin.concurrency, 1)
        self._plugin, self._page, self._loop, self._on_answered = plugin, page, loop, on_answered
        self._asynchronous = loaded.info.asynchronous
        self._prepared: set[Session] = set()
        self._config = config
        self._surplus = Surplus([model.trim for model in loaded.models], loop.call_later)

    def run(self, job: Job) -> None:
        session, call = job.session, job.call
        self._page.begin(call.id, session.served, session.id)
        if call.op or not session.prepared:
            self._answer_other(job)
            return
        # This repeats `_request_of` and `_answer_of`, to spare every request two calls.
        operation = call.option if type(call.option) is int else 0
        request = Request(call.id, operation, job.input, session.public, session.pool)
        if session.watcher:
            request = session.watcher.begin(request, job)
        if self._asynchronous:
            self._begin(job, request)
            return
        try:
            answer = session.stage(self._plugin.sync_process(request))
        except Exception as error:
            answer = _failure(error)
        self._finish(job, request, answer)

    def run_batch(self, jobs: Sequence[Job]) -> None:
        """If the batch as a whole fails, each request runs alone and gets its own outcome."""
        requests = [_request_of(job) for job in jobs]
        responses: Sequence[Response | Exception] = ()
        self._page.begin_batch()
        try:
            responses = list(self._plugin.batch_process(requests))
        except Exception as error:
            log.debug("a batch of %d failed, so each runs alone: %s", len(jobs), error)
        if len(responses) != len(jobs):
            for job in jobs:
                self.run(job)
            return
        for job, request, response in zip(jobs, requests, responses, strict=True):
            self._finish(job, request, _answer_of(job, response))

    def release(self, session: Session) -> None:
        """For a session that ended without saying so."""
        self._page.begin(0, session.served, session.id)
        try:
            self._release(session, Borrowed(spans_of(b"")))
        except Exception as error:
            _failure(error)
        self._show_held()

    def unload(self) -> None:
        self._plugin.unload()

    def _show_held(self) -> None:
        if self.held:
            oldest = next(iter(self.held))
            self._page.hold(oldest.session.id, oldest.call.id, oldest.session.served)
        else:
            self._page.rest()

    def _answer_other(self, job: Job) -> None:
        try:
            answer = job.session.stage(self._run_other(job))
        except Exception as error:
            answer = _failure(error)
        job.input.revoke()
        job.session.reply(job.call.id, answer)
        self._show_held()

    def _run_other(self, job: Job) -> Response:
        plugin, session, call = self._plugin, job.session, job.call
        if (call.op is Op.PREPARE) == session.prepared:
            raise InvalidInput("a session is prepared first, and once")
        result: Data | Response | None = None
        if call.op is Op.PREPARE:
            result = plugin.prepare(session.public, job.input)
            session.prepared = True
            self._prepared.add(session)
        elif call.op is Op.RESET:
            plugin.reset(session.public)
            for model in self._models:
                model.forget(session.public)
        elif call.op is Op.SET_OPTION:
            plugin.set_option(session.public, call.option, job.input)
        elif call.op is Op.GET_OPTION:
            result = plugin.get_option(session.public, call.option, job.input)
        elif call.op is Op.PROFILE:
            from inferd.runtime.worker.profiling import Profiler  # few workers ever need it

            profiler = Profiler.of(session, self._config, self, self._models, self._page)
            result = profiler.collect(operators=bool(call.option))
        else:
            self._release(session, job.input)
        return (
            result if isinstance(result, Response) else Response(b"" if result is None else result)
        )

    def _release(self, session: Session, data: DataInfo) -> None:
        session.prepared = False
        self._prepared.remove(session)
        if session.watcher:
            session.watcher.stop()
        self._plugin.release(session.public, data, not self._prepared)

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
        if session.watcher:
            session.watcher.end(request)
        job.input.revoke()  # first, since the reply lets a device write to a DMA-BUF again
        session.reply(request.id, answer)
        session.served += 1
        self._page.count_request(took := monotonic() - job.arrived)
        if took > LONG_CALL:
            self._surplus.on_long_call(took)
        if isinstance(answer, InferdError):
            self._page.count_error(str(answer))


def _request_of(job: Job) -> Request:
    operation = job.call.option if type(job.call.option) is int else 0
    return Request(job.call.id, operation, job.input, job.session.public, job.session.pool)


def _answer_of(job: Job, response: Response | BaseException) -> Answer:
    try:
        if isinstance(response, BaseException):
            return _failure(response)
        return job.session.stage(response)
    except Exception as error:
        return _failure(error)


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
