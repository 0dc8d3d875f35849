"""Which files an engine's next worker loads: the originals, or the version that was accepted.

After a restart, the last good version is only a reserve. It comes into use if the originals are
the same, or if they do not load. No version is used before its digests have been checked.
"""

import os
from binascii import crc32
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from inferd.runtime.config import repository
from inferd.runtime.config.declarations import installed
from inferd.runtime.config.settings import Config
from inferd.runtime.server.context import Context
from inferd.runtime.server.keeper import is_in_memory
from inferd.runtime.shared import control as c
from inferd.runtime.shared.log import log
from inferd.runtime.store.snapshot import Setup, Snapshot, Version

Undo = Callable[[], None]

_INSTALLED_AT = Path(__file__).stat().st_mtime_ns


def _installation() -> int:
    """Identify the installed code. After an upgrade, the same model may need other files."""
    return crc32(repr((_INSTALLED_AT, installed().entry_points)).encode())


class EngineFiles:
    def __init__(self, context: Context, name: str, service: Config) -> None:
        self.service = service
        places = service.plugin_path, context.source.folder
        self.setup = Setup(service.engines[name], *places, _installation())
        self.holding = c.Holding()
        self.replaces = c.Holding()  # of the engine that this one is to replace
        self._context, self._keeper, self._name = context, context.keeper, name
        self._configured = self.setup
        self._store = context.keeper.preferred  # for a new version
        self._checking: Version | None = None

    @property
    def version(self) -> Version | None:
        return self.holding.version

    @property
    def snapshot(self) -> Snapshot | None:
        """This is what its workers start from, once there is such a thing."""
        return self.version.snapshot if self.version and self.holding.in_use else None

    @property
    def has_older(self) -> bool:
        """Say whether there is a version to turn to, if the originals do not load."""
        return bool(self.version or self._earlier_model())

    def missing_model(self) -> str | None:
        """Name a model that its next worker would look for in vain."""
        engine = self.setup.engine
        models = [] if self.snapshot else [engine.model, *engine.models.values()]
        return next((each for each in models if each and not os.access(each, os.F_OK)), None)

    def model_size(self) -> int:
        """Give the size of the file `model` that its next worker would load, or 0."""
        if model := self.setup.engine.model:
            path = Path(model)
            if snapshot := self.snapshot:
                path = self._keeper.store_of(snapshot).place(snapshot.version, model)
            with suppress(OSError):
                return path.stat().st_size
        return 0

    def sizes(self) -> tuple[dict[str, int], dict[str, int]]:
        """Give the sizes of its stored files by digest: of all, and of those in memory."""
        if (version := self.version) is None:
            return {}, {}
        store = self._keeper.store_of(version.snapshot)
        sizes = store.sizes(version.snapshot)
        return sizes, sizes if is_in_memory(store) else {}

    def take_over(self, holding: c.Holding) -> None:
        """Go on where an earlier run, server or engine has left off."""
        self.holding = holding
        if holding.version is not None:
            self._keeper.hold(self, holding.version.snapshot.version)
            if holding.in_use:
                self._use(holding.version)

    def release(self) -> None:
        self.holding = c.Holding()
        self._keeper.release(self)

    def order(self) -> c.Load:
        """Say what a new worker is to load."""
        setup, snapshot = self.setup, self.snapshot
        service = replace(self.service, engines={}, plugin_path=setup.plugin_path)
        store = self._keeper.store_of(snapshot) if snapshot else self._store
        places = str(self._context.folder), setup.base, store
        version = snapshot or os.urandom(6).hex()
        last = self.version or self.replaces.version
        former = last.snapshot if last and not snapshot else None
        return c.Load(self._name, setup.engine, service, *places, version, former)

    def is_checked(self, on_checked: Callable[[], None]) -> bool:
        """Say whether a worker may start. If not, `on_checked` is called when that has changed."""
        if (version := self.version) is None:
            return True
        snapshot, store = version.snapshot, self._keeper.store_of(version.snapshot)
        if (stamp := store.stamp(snapshot)) == self.holding.stamp:
            return True
        may_be_current = not self.holding.in_use and version.setup == self.setup

        def check() -> tuple[str | None, bool]:
            plugin_path = version.setup.plugin_path
            current = may_be_current and not self._keeper.has_changed(snapshot, plugin_path)
            return store.damaged(snapshot), current

        if self._checking is not version:
            self._checking = version
            self._keeper.in_background(check, partial(self._on_checked, stamp, on_checked))
        return False

    def on_loaded(self, snapshot: Snapshot) -> None:
        """Accept what a worker has loaded from the originals."""
        stamp = self._keeper.store_of(snapshot).stamp(snapshot)
        self.take_over(c.Holding(Version(self.setup, snapshot), True, stamp, self.holding.outdated))
        old = self.replaces.version
        if old and (old.setup, old.snapshot.digests) == (self.setup, snapshot.digests):
            self.holding.apart = self.replaces.apart

    def uncache(self) -> None:
        """Give the pages of its stored files back to the kernel."""
        if snapshot := self.snapshot:
            uncache = partial(self._keeper.store_of(snapshot).uncache, snapshot)
            self._keeper.in_background(uncache, lambda _: None)

    def on_unchanged(self) -> None:
        """A reload has found that its version is what is configured."""
        self.holding.in_use, self.holding.outdated = self.version is not None, None
        self._configured = self.setup

    def on_missed_update(self, error: str) -> None:
        """Its present files do not load, so any version that it has is older than is configured."""
        if self.version is not None:
            self.holding.outdated = f"its present files do not load: {error}"

    def on_store_failed(self, error: str) -> bool:
        """Say whether there is another store to try, since a full disk must not stop a device."""
        if self._store == self._keeper.temporary:
            return False
        log.warning("engine %r will not keep these files over a restart: %s", self._name, error)
        self._store = self._keeper.temporary
        return True

    def on_load_failed(self, error: str) -> bool:
        """Turn to the last good version, or to a repository's earlier one. Say whether it did."""
        if older := self._turn_to_older(error):
            log.error("engine %r cannot load its present files, and turns to %s", self._name, older)
        return older is not None

    def try_last_good(self, error: str) -> Undo | None:
        """Turn to the version that is in reserve, if there is one, and give the way back."""
        setup, holding, outdated = self.setup, self.holding, self.holding.outdated
        if not (self.version and self._turn_to_older(error)):
            return None
        own_reason = holding.outdated

        def undo() -> None:
            self.setup, holding.in_use = setup, False
            if holding.outdated == own_reason:  # or a reload has been refused meanwhile
                holding.outdated = outdated

        return undo

    def _turn_to_older(self, error: str) -> str | None:
        if self.holding.in_use:
            return None
        if self.version is not None:
            self._use(self.version)
            older = "its last good version"
        elif model := self._earlier_model():
            self.setup = replace(self.setup, engine=replace(self.setup.engine, model=model))
            older = model
        else:
            return None
        self.holding.outdated = self.holding.outdated or f"its present files do not load: {error}"
        return older

    def _earlier_model(self) -> str | None:
        folders = [*self.service.model_path, *self._context.source.models]
        return repository.earlier(folders, self._name, self.setup.engine.model)

    def _use(self, version: Version) -> None:
        """An old version brings its settings with it, except for who gets in, and how."""
        now = self._configured.engine
        engine = replace(
            version.setup.engine,
            allow=now.allow,
            allow_dumps=now.allow_dumps,
            channels=now.channels,
        )
        self.setup, self.holding.in_use = replace(version.setup, engine=engine), True

    def _on_checked(
        self, stamp: int, then: Callable[[], None], result: tuple[str | None, bool]
    ) -> None:
        (damaged, current), checked, self._checking = result, self._checking, None
        if checked is self.version:
            if damaged:
                problem = f"the stored copy of {damaged} is damaged"
                log.error("engine %r turns to its present files, as %s", self._name, problem)
                self.release()
                self.setup = self._configured
            else:
                self.holding.stamp, self.holding.in_use = stamp, self.holding.in_use or current
        then()
