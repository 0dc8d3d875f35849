"""Applying a changed configuration, model or plugin under traffic.

Each changed engine gets a candidate, a second `Engine` that loads beside the first. They load one
at a time, and one that nobody needs yet gives its memory back before the next. Only when all have
loaded do they take over, and the old ones drain. Engines that are exclusive, or have no room
for two versions, come last, because trying one means stopping its old worker. If anything then
fails, that starts again from its old model.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from inferd.ipc import messages as m
from inferd.ipc.errors import ConfigError, EngineNotFound, InferdError, LimitExceeded, LoadFailed
from inferd.runtime.config import reading
from inferd.runtime.config.declarations import installed
from inferd.runtime.config.settings import Config
from inferd.runtime.config.tables import suggest
from inferd.runtime.server import descriptors
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.engine_life import ACTIVE
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.shared import sockets
from inferd.runtime.shared.log import log

Summary = dict[str, Any] | InferdError
Steps = Generator[Callable[[], bool], None, None]  # yields what it waits for
Adopt = Callable[[Config, dict[str, Engine]], list[Engine]]  # returns the engines left over


class Reloader:
    """Runs one reload at a time. The server calls `advance` whenever an engine changes."""

    def __init__(self, context: Context, engines: Mapping[str, Engine], adopt: Adopt) -> None:
        self._start = partial(Reload, context, engines, adopt)
        self._loop, self._engines = context.loop, engines
        self._queue: list[Reload] = []
        self._unloading: list[tuple[list[WorkerRecord], Callable[[Summary], None]]] = []

    def request(self, order: m.Reload, on_done: Callable[[Summary], None]) -> None:
        self._queue.append(self._start(order, on_done))
        self._loop.post(self.advance)

    def unload(self, name: str, on_done: Callable[[Summary], None]) -> None:
        """Let the engine's workers finish and leave. Its next call loads it again."""
        if (engine := self._engines.get(name)) is None:
            on_done(EngineNotFound(f"there is no engine {name!r}; {suggest(name, self._engines)}"))
            return
        log.info("unloading %s", engine)
        self._unloading.append(([*engine.workers], on_done))
        engine.stop("it was unloaded")
        if engine.waiting:
            engine.start()
        self._loop.post(self.advance)

    def advance(self) -> None:
        for workers, on_done in tuple(self._unloading):
            if all(each.state in ("gone", "stuck") for each in workers):
                self._unloading.remove((workers, on_done))
                on_done({"workers": len(workers)})
        while self._queue and self._queue[0].advance():
            self._queue.pop(0)

    def abandon(self, reason: str) -> None:
        for reload in self._queue:
            reload.abandon(reason)
        self._queue.clear()


class Reload:
    def __init__(
        self,
        context: Context,
        engines: Mapping[str, Engine],
        adopt: Adopt,
        order: m.Reload,
        on_done: Callable[[Summary], None],
    ) -> None:
        self._context, self._engines, self._adopt = context, engines, adopt
        self._check_only, self._force, self._only = order.check_only, order.force, order.engines
        self._on_done = on_done
        self._candidates: dict[str, Engine] = {}
        self._paused: list[Engine] = []
        self._parked: set[str] = set()  # as they were before any was paused
        self._failed: dict[str, str] = {}  # engines that did not work before either
        self._untried: list[str] = []
        self._read: Config | None = None  # the whole of what the source has now
        self._outdated: set[str] = set()  # engines whose files or settings are not the present ones
        self._steps = self._run()
        self._awaited: Callable[[], bool] = lambda: True

    def advance(self) -> bool:
        """Go on as far as possible, and say whether the reload is over."""
        try:
            while self._awaited():
                self._awaited = next(self._steps)
        except StopIteration:
            return True
        return False

    def abandon(self, reason: str) -> None:
        for candidate in self._candidates.values():
            candidate.retire(reason)
        for engine in self._paused:
            engine.resume()

    def _run(self) -> Steps:
        summary: Summary
        try:
            summary, leaving = yield from self._apply()
        except InferdError as error:
            log.error("the reload is refused: %s", error)
            summary, leaving = error, list(self._candidates.values())
        self._context.proposed = None
        if not self._check_only:
            self._note_outcome(summary)
        for engine in leaving:
            engine.retire("a reload")
        yield lambda: all(engine.stopped for engine in leaving)
        for engine in self._paused:
            engine.resume()
        self._on_done(summary)

    def _apply(self) -> Generator[Callable[[], bool], None, tuple[dict[str, Any], list[Engine]]]:
        """Return the summary, and the engines that are left over."""
        old, accepted = dict(self._engines), self._context.config
        if shortage := descriptors.shortage(descriptors.WORK):
            raise shortage
        new = self._read = reading.load(self._context.source)
        if reading.is_empty(new) and not reading.is_empty(accepted) and not self._force:
            raise ConfigError("the configuration is empty; --force removes every engine")
        if self._only:
            new = _with_engines(accepted, new, self._only)
        sockets.check_group(new.group)
        self._context.proposed = new
        yield from self._compare(new)
        changed = [name for name in new.engines if self._is_due(name)]
        yield from self._try(changed, new)
        summary = {
            "added": [name for name in changed if name not in old],
            "replaced": [n for n in self._candidates if n in old and n not in self._failed],
            "removed": [name for name in old if name not in new.engines],
            "unchanged": [name for name in new.engines if name not in changed],
            "untried": self._untried,
            "failed": self._failed,
        }
        if self._check_only:
            return summary, list(self._candidates.values())
        leaving, self._candidates = self._adopt(new, self._candidates), {}
        log.info("reloaded: %s", {key: names for key, names in summary.items() if names})
        if new.state_dir != accepted.state_dir:
            log.warning("the new state_dir is used from the next restart on")
        return summary, leaving

    def _note_outcome(self, summary: Summary) -> None:
        """What goes on serving after a refusal is older than what is configured."""
        context = self._context
        if isinstance(summary, ConfigError | LoadFailed):
            reason = f"a reload was refused: {summary}"
            if self._read != context.config:
                context.outdated = reason
            for name in self._outdated:
                if self._engines[name].files.version:
                    self._engines[name].files.holding.outdated = reason
        elif isinstance(summary, dict):
            if self._read == context.config:
                context.outdated = None
            for name in () if self._only else summary["unchanged"]:
                self._engines[name].on_unchanged()
            for name in self._outdated & self._failed.keys():
                self._engines[name].files.on_missed_update(self._failed[name])
        context.on_accepted()

    def _compare(self, new: Config) -> Steps:
        context, results = self._context, list[set[str]]()
        old = {n: each for n, each in self._engines.items() if n in (self._only or new.engines)}
        versions = {name: each.files.version for name, each in old.items() if name in new.engines}

        def changed_files() -> set[str]:
            differs = partial(context.keeper.has_changed, plugin_path=new.plugin_path)
            return {name for name, each in versions.items() if each and differs(each.snapshot)}

        def on_done(names: set[str]) -> None:
            results.append(names)
            context.on_engine_changed()

        for name, version in versions.items():
            # An engine that is loading for the first time may have read the earlier files.
            loading = old[name].workers and not old[name].files.snapshot
            other_reserve = version and version.setup != old[name].files.setup
            unsure = loading or old[name].may_turn_back
            if unsure or other_reserve or not _same_settings(old[name], new):
                self._outdated.add(name)
        context.keeper.in_background(changed_files, on_done)
        yield lambda: bool(results)
        self._outdated |= results[0]

    def _is_due(self, name: str) -> bool:
        """Say whether the engine gets a candidate."""
        if self._only:
            return name in self._only
        old = self._engines.get(name)
        if old is None or name in self._outdated or old.state in ("failed", "restarting"):
            return True
        return old.files.version is None and bool(old.config.model or old.config.models)

    def _try(self, names: list[str], new: Config) -> Steps:
        old = self._engines
        in_use = {name for name in names if name in old and old[name].sessions}
        self._parked = {name for name, each in old.items() if each.state == "failed"}
        owners = [
            old[name]
            for name in names
            if name in old and (old[name].config.exclusive or new.engines[name].exclusive)
        ]
        for name in names:
            if old.get(name) not in owners:
                try:
                    yield from self._load(name, new, name in in_use)
                except LimitExceeded as error:
                    if self._check_only:
                        raise LimitExceeded(f"{error}; a reload stops the old one first") from None
                    log.warning("%s; the old one stops first", error)
                    self._candidates.pop(name).retire("a reload")
                    owners.append(old[name])
        if self._check_only:
            self._untried = [each.name for each in owners if each.life.state in ACTIVE]
        # An idle one too, or a client could start it while its candidate has the device.
        self._paused = [engine for engine in owners if engine.name not in self._untried]
        for engine in self._paused:
            engine.pause("a reload")
        yield lambda: all(engine.stopped for engine in self._paused)
        for engine in self._paused:
            if engine.workers:
                raise LoadFailed(f"the device of {engine} is still held: {engine.error}")
            yield from self._load(engine.name, new, engine.name in in_use)

    def _load(self, name: str, new: Config, in_use: bool) -> Steps:
        old = self._engines.get(name)
        candidate = self._candidates[name] = Engine(self._context, name, new)
        unused = old and old.state == "idle" and not old.files.version
        unused = unused and old and old.config == candidate.config
        if unused and name in installed().declared.engines and not self._only:
            return  # nobody has asked for it, and its extra need not be installed
        if old is not None:
            candidate.files.replaces = old.files.holding
        if candidate.config.process and (self._check_only or not candidate.is_needed(old)):
            candidate.may_share = False
        candidate.admission.inherited = old.admission.expected if old and old.workers else 0
        candidate.start()
        yield lambda: candidate.settled
        refusal = None if candidate.workers else candidate.admission.refusal
        if refusal and old and old.workers:  # which a call may have started meanwhile
            raise LimitExceeded(f"there is no room for two versions of {candidate}: {refusal}")
        if candidate.state != "ready" and candidate.error:  # with none, `idle_unload` was quicker
            worked = old and old.files.version and name not in self._parked
            if old is None or worked or not _same_settings(old, new):
                raise LoadFailed(f"{candidate} cannot load: {candidate.error}")
            self._failed[name] = candidate.error
            candidate.files.take_over(old.files.holding)
        elif old and (old.sessions or in_use) and not self._force:
            _check_tensors(old, candidate)
        if self._check_only or not (candidate.may_share and candidate.is_needed(old)):
            candidate.stop("it was only tried")
            yield lambda: candidate.stopped


def _with_engines(accepted: Config, read: Config, names: Sequence[str]) -> Config:
    """Only the tables of these engines change."""
    engines = dict(accepted.engines)
    for name in dict.fromkeys(names):
        if name in read.engines:
            engines[name] = read.engines[name]
        elif engines.pop(name, None) is None:
            raise EngineNotFound(f"there is no engine {name!r}; {suggest(name, read.engines)}")
    return replace(accepted, engines=engines)


def _same_settings(old: Engine, new: Config) -> bool:
    """Besides an engine's own settings, its workers read these four of the service's."""
    shared = ("cache_dir", "drain_timeout", "group")
    same = all(getattr(old.files.service, key) == getattr(new, key) for key in shared)
    same = same and old.files.setup.plugin_path == new.plugin_path
    return same and old.config == new.engines[old.name]


def _check_tensors(old: Engine, new: Engine) -> None:
    if old.info is None or new.info is None:
        return
    for side in ("inputs", "outputs"):
        before, after = getattr(old.info, side), getattr(new.info, side)
        if before != after:
            raise ConfigError(
                f"{old} has open sessions, and its {side} would change from {before} to {after}; "
                "--force makes the change, and those sessions get StateLost"
            )
