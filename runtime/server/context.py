"""What the parts of the server share, and their line to the supervisor."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from inferd.ipc.loop import Loop
from inferd.ipc.packets import Peer
from inferd.runtime import control as c
from inferd.runtime.config.reading import ConfigSource
from inferd.runtime.config.settings import Config
from inferd.runtime.sealed import SealedFile
from inferd.runtime.server.clients import SessionRecord, SharedMemory


class Child(Protocol):
    def on_spawned(self, pid: int) -> None: ...

    def on_exit(self, cause: str) -> None: ...


@dataclass
class Context:
    loop: Loop
    supervisor: Peer
    folder: Path
    source: ConfigSource
    config: Config  # the accepted one
    place: Callable[[SessionRecord], None]  # finds a session its engine
    on_engine_changed: Callable[[], None]
    memory: SharedMemory = field(default_factory=SharedMemory)
    children: dict[int, Child] = field(default_factory=dict)
    ids: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def spawn(self, child: Child, module: str, label: str, fd: int) -> int:
        number = next(self.ids)
        self.children[number] = child
        self.supervisor.send(c.Spawn(number, module, label), fd)
        return number

    def signal(self, child: int, number: int) -> None:
        self.supervisor.send(c.Signal(child, number))

    def keep(self, engine: str, model: SealedFile) -> None:
        """Have a model outlive this server."""
        self.supervisor.send(c.Accepted(engine, model.sha256), os.dup(model.fd))
