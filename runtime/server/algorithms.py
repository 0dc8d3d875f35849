"""Finding an engine by the algorithm type and version that its plugin declares.

The server imports no plugin. For engines that have not loaded yet it asks for inspections, one at a
time and only until the wanted plugin turns up. What they find holds until the next reload. A
failure may pass, so that plugin is tried again whenever no other one fits.
"""

import os
import signal
from collections.abc import Callable, Mapping

from inferd.ipc.errors import EngineNotFound, RetCode
from inferd.ipc.messages import Algorithm
from inferd.runtime.loader.inspection import MODULE, Findings, Found, Inspection, Order
from inferd.runtime.loader.sources import ALGORITHM
from inferd.runtime.server import descriptors
from inferd.runtime.server.clients import SessionRecord
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine

IMPORT_TIME = 20.0


class _Lookup:
    """A child of the supervisor inspects one engine's plugin."""

    def __init__(
        self, context: Context, engine: Engine, on_done: Callable[[Findings], None]
    ) -> None:
        self._on_done = on_done
        plugin_path = engine.files.setup.plugin_path
        self._inspection = Inspection(Order(plugin_path, None, *_plugin_of(engine)))
        child = context.spawn(self, MODULE, engine.name, os.dup(self._inspection.fd))
        limit = min(engine.config.load_timeout, IMPORT_TIME)

        def kill() -> None:
            self._inspection.hung_after = limit
            context.signal(child, signal.SIGKILL)

        self._timer = context.loop.call_later(limit, kill)

    def on_spawned(self, pid: int) -> None:
        pass

    def on_exit(self, cause: str) -> None:
        self._timer.cancel()
        self._on_done(self._inspection.finish(cause))


class Algorithms:
    def __init__(self, context: Context, engines: Mapping[str, Engine]) -> None:
        self._context, self._engines = context, engines
        self._findings: dict[tuple[str, int | None], Findings] = {}
        self._just_tried: set[tuple[str, int | None]] = set()  # for the sessions that wait
        self._waiting: list[SessionRecord] = []
        self._surveying = False

    def find(self, session: SessionRecord, wanted: Algorithm) -> Engine | None:
        """Find the first such engine. None means that the session is placed again later."""
        config, who = self._context.config, session.client.who
        versions, problems = [], []
        untried: list[Engine] = []
        failed: list[Engine] = []
        for engine in self._engines.values():
            plugin = _plugin_of(engine)
            if plugin[0] == "model" or not who.may_use(config, engine.config):
                continue
            finding = _accepted(engine) or self._findings.get(plugin)
            if finding is None:
                untried.append(engine)
                break
            if finding.problem is not None:
                problems.append(f"; the plugin of {engine} is unknown: {finding.problem}")
                failed += [] if plugin in self._just_tried else [engine]
            elif (found := finding.plugins[0]).algorithm_type == wanted.type:
                if found.version == wanted.version:
                    return engine
                versions.append(found.version)
        if untried or failed:
            if shortage := descriptors.shortage(descriptors.WORK):
                raise shortage
            self._waiting.append(session)
            self._survey((untried or failed)[0])
            return None
        missing = f"no engine has algorithm type {wanted.type}"
        if versions:
            raise EngineNotFound(f"{missing} in version {wanted.version}; there is {versions}")
        raise EngineNotFound(missing + "".join(problems), RetCode.ALGORITHM_ID_INVALID)

    def _survey(self, engine: Engine) -> None:
        def on_done(finding: Findings) -> None:
            self._findings[_plugin_of(engine)], self._surveying = finding, False
            self._just_tried.add(_plugin_of(engine))
            waiting, self._waiting = self._waiting, []
            for session in waiting:
                self._context.place(session)
            if not self._surveying:
                self._just_tried.clear()

        if not self._surveying:
            _Lookup(self._context, engine, on_done)
            self._surveying = True


def _accepted(engine: Engine) -> Findings | None:
    if engine.files.snapshot is None:
        return None
    found = Found(kind=ALGORITHM, name=engine.config.plugin, source="")
    found.algorithm_type, found.version = engine.files.snapshot.algorithm
    return Findings([found])


def _plugin_of(engine: Engine) -> tuple[str, int | None]:
    return engine.config.plugin, engine.config.version
