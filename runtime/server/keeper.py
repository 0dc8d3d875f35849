"""The server's use of the stores: it records what is accepted, and removes what nobody holds."""

import os
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from inferd.ipc.errors import LoadFailed
from inferd.ipc.loop import Loop
from inferd.runtime.config.settings import Config
from inferd.runtime.loader import sources
from inferd.runtime.shared import control as c
from inferd.runtime.store import record
from inferd.runtime.store.snapshot import Snapshot, Version
from inferd.runtime.store.store import Store

T = TypeVar("T")


class Keeper:
    def __init__(self, loop: Loop, boot: c.Boot) -> None:
        self.temporary, self._lasting = boot.temporary_store, boot.lasting_store
        writable = self._lasting is not None and os.access(self._lasting.root, os.W_OK)
        #: New versions go here.
        self.preferred = self._lasting if self._lasting and writable else self.temporary
        self._loop, self._source = loop, boot.source
        self._held: dict[object, str] = {}  # a version's name, by the engine or worker that uses it
        self._recorded: dict[str, Version] = {}
        with suppress(record.Damaged):
            if self._lasting and (found := record.read(self._lasting)):
                self._recorded = found.versions
        self._on_disk = _names(self._recorded)  # what the record may name after a cut

    def store_of(self, snapshot: Snapshot) -> Store:
        return self._lasting if snapshot.lasting and self._lasting else self.temporary

    def hold(self, holder: object, version: str) -> None:
        self._held[holder] = version

    def release(self, holder: object) -> None:
        version = self._held.pop(holder, None)
        if version and version not in self._held.values() and version not in self._on_disk:
            self.sweep()

    def sweep(self) -> None:
        for store in {self.preferred, self.temporary}:
            store.remove_all_but({*self._held.values(), *self._on_disk})

    def record(self, config: Config, versions: Mapping[str, Version | None]) -> None:
        """Make these outlive a power cut. A temporary version leaves the one before in place."""
        if not self.preferred.lasting:
            return
        lasting = {name: each for name, each in versions.items() if each and each.snapshot.lasting}
        known = self._recorded | lasting
        recorded = {name: known[name] for name, each in versions.items() if each and name in known}
        try:
            record.write(self.preferred, record.Record(self._source, config, recorded))
        except OSError as error:
            with suppress(record.Damaged):  # it may have failed after the renaming
                found = record.read(self.preferred)
                self._on_disk |= _names(found.versions if found else {})
            raise LoadFailed(f"cannot write to {self.preferred.root}: {error.strerror}") from None
        self._recorded, self._on_disk = recorded, _names(recorded)

    def has_changed(self, snapshot: Snapshot, plugin_path: tuple[str, ...]) -> bool:
        """Say whether a file differs, or a new one has a plugin that the engine has looked for."""
        try:
            added = (s for s in sources.files(plugin_path) if s.place not in snapshot.digests)
            offered = any(each.answers(snapshot.sought) for each in added)
            return offered or self.store_of(snapshot).differs(snapshot)
        except OSError:  # loading will say why
            return True

    def in_background(self, work: Callable[[], T], on_done: Callable[[T], None]) -> None:
        """Read files on a thread, because slow storage must not hold up the server."""

        def run() -> None:
            result = work()
            self._loop.post(lambda: on_done(result))

        threading.Thread(target=run, daemon=True).start()


@cache
def is_in_memory(store: Store) -> bool:
    with suppress(OSError):
        device = Path(store.root).stat().st_dev
        number = b"%d:%d" % (os.major(device), os.minor(device))
        for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
            if line.split()[2] == number:
                return line.partition(b" - ")[2].startswith((b"tmpfs ", b"ramfs "))
    return False


def _names(versions: Mapping[str, Version]) -> set[str]:
    return {each.snapshot.version for each in versions.values()}
