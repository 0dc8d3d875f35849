"""Finding an engine by the algorithm type and version that its plugin declares.

The server imports no plugin, so it asks throw-away workers, one plugin at a time and only until the
wanted one turns up. What they find holds until the next reload. A failure may pass, so that plugin
is tried again whenever no other one fits.
"""

import signal
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from inferd.ipc import packets
from inferd.ipc.errors import EngineNotFound, RetCode
from inferd.ipc.messages import Algorithm
from inferd.runtime import control as c
from inferd.runtime.clients import SessionRecord
from inferd.runtime.engine import Engine

if TYPE_CHECKING:
    from inferd.runtime.server import Server

IMPORT_TIME = 20.0

_decoder = c.decoder(c.Surveyed | c.LoadError)

Finding = c.Surveyed | c.LoadError


class Survey:
    """One throw-away worker."""

    def __init__(self, engine: Engine, on_done: Callable[[Finding], None]) -> None:
        self._engine = engine
        self._on_done = on_done
        self._finding: Finding | None = None
        server = engine.server
        ours, theirs = packets.pair()
        self._peer = packets.Peer(server.loop, ours, _decoder, self._on_message, lambda _: None)
        child = server.spawn(self, engine.name, theirs.detach())
        limit = min(engine.config.load_timeout, IMPORT_TIME)
        self._timer = server.loop.call_later(limit, lambda: server.signal(child, signal.SIGKILL))

    def on_spawned(self, pid: int) -> None:
        self._peer.send(self._engine.load_order(survey=True))

    def on_exit(self, cause: str) -> None:
        self._peer.read()
        self._peer.close()
        self._timer.cancel()
        self._on_done(self._finding or c.LoadError(f"the process that imported it {cause}"))

    def _on_message(self, message: Finding, fds: Sequence[int]) -> None:
        self._finding = message


class Algorithms:
    def __init__(self, server: "Server") -> None:
        self._server = server
        self._findings: dict[tuple[str, int | None], Finding] = {}
        self._just_tried: set[tuple[str, int | None]] = set()  # for the sessions that wait
        self._waiting: list[SessionRecord] = []
        self._surveying = False

    def find(self, session: SessionRecord, wanted: Algorithm) -> Engine | None:
        """The first such engine. None means that the session is placed again later."""
        server, who = self._server, session.client.who
        versions, problems = [], []
        untried: list[Engine] = []
        failed: list[Engine] = []
        for engine in server.engines.values():
            plugin = _plugin_of(engine)
            if plugin[0] == "model" or not who.may_use(server.config, engine.config):
                continue
            finding = self._findings.get(plugin)
            if finding is None:
                untried.append(engine)
                break
            if isinstance(finding, c.LoadError):
                problems.append(f"; the plugin of {engine} is unknown: {finding.message}")
                failed += [] if plugin in self._just_tried else [engine]
            elif finding.algorithm_type == wanted.type:
                if finding.version == wanted.version:
                    return engine
                versions.append(finding.version)
        if untried or failed:
            self._waiting.append(session)
            self._survey((untried or failed)[0])
            return None
        missing = f"no engine has algorithm type {wanted.type}"
        if versions:
            raise EngineNotFound(f"{missing} in version {wanted.version}; there is {versions}")
        raise EngineNotFound(missing + "".join(problems), RetCode.ALGORITHM_ID_INVALID)

    def _survey(self, engine: Engine) -> None:
        def on_done(finding: Finding) -> None:
            self._findings[_plugin_of(engine)], self._surveying = finding, False
            self._just_tried.add(_plugin_of(engine))
            waiting, self._waiting = self._waiting, []
            for session in waiting:
                self._server.place(session)
            if not self._surveying:
                self._just_tried.clear()

        if not self._surveying:
            Survey(engine, on_done)
            self._surveying = True


def _plugin_of(engine: Engine) -> tuple[str, int | None]:
    return engine.config.plugin, engine.config.version
