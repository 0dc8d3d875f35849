"""The service's sealed files: one copy of each content, for as long as anyone holds it."""

import os
from collections.abc import Iterable, Mapping

from inferd.ipc.packets import Peer
from inferd.runtime.config.settings import Config
from inferd.runtime.shared import control as c
from inferd.runtime.store.snapshot import Snapshot


class Store:
    """`files` has descriptors by SHA-256. At first they are those that the supervisor has kept."""

    def __init__(self, supervisor: Peer, files: dict[str, int]) -> None:
        self.files = files
        self._supervisor = supervisor
        self._kept = set(files)
        self._holders: dict[object, set[str]] = {}

    def add(self, sha256: str, fd: int) -> None:
        if self.files.setdefault(sha256, fd) != fd:
            os.close(fd)

    def hold(self, holder: object, digests: Iterable[str]) -> None:
        self._holders.setdefault(holder, set()).update(digests)

    def release(self, holder: object) -> None:
        self._holders.pop(holder, None)
        for sha256 in set(self.files).difference(*self._holders.values()):
            os.close(self.files.pop(sha256))

    def keep(self, config: Config, snapshots: Mapping[str, Snapshot]) -> None:
        """Have these outlive this server. The last message makes the whole change at once."""
        wanted = {sha256 for each in snapshots.values() for sha256 in each.copies.values()}
        for sha256 in wanted - self._kept:
            self._supervisor.send(c.Accepted(sha256), os.dup(self.files[sha256]))
        self._supervisor.send(c.Adopted(config, [*self._kept - wanted], dict(snapshots)))
        self._kept = wanted
