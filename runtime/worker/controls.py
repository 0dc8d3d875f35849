"""A session's calls other than requests: its beginning and end, its options and its reset."""

from collections.abc import Sequence

from inferd.ipc.datainfo import Data, DataInfo
from inferd.ipc.errors import InvalidInput
from inferd.ipc.messages import Op
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.shared.page import Page
from inferd.runtime.worker.session import Job, Session
from inferd.runtime.worker.watching import Watchers
from inferd.sdk.plugin import Model, Plugin, Response


class Controls:
    """`Hooks` runs these, and turns what they raise into a caller's error."""

    def __init__(
        self,
        plugin: Plugin,
        models: Sequence[Model],
        watchers: Watchers,
        config: EngineConfig,
        page: Page,
    ) -> None:
        self._plugin, self._models, self._watchers = plugin, models, watchers
        self._config, self._page = config, page
        self._prepared: set[Session] = set()

    def run(self, job: Job) -> Response:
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
            self.forget(session)
        elif call.op is Op.SET_OPTION:
            plugin.set_option(session.public, call.option, job.input)
        elif call.op is Op.GET_OPTION:
            result = plugin.get_option(session.public, call.option, job.input)
        elif call.op is Op.PROFILE:
            from inferd.runtime.worker.profiling import Profiler  # few workers ever need it

            profiler = Profiler.of(session, self._watchers, self._config, self._page)
            result = profiler.collect(operators=bool(call.option))
        else:
            self.release(session, job.input)
        return (
            result if isinstance(result, Response) else Response(b"" if result is None else result)
        )

    def release(self, session: Session, data: DataInfo) -> None:
        session.prepared = False
        self._prepared.remove(session)
        self._plugin.release(session.public, data, not self._prepared)

    def forget(self, session: Session) -> None:
        session.lost_state = False
        for model in self._models:
            model.forget(session.public)
