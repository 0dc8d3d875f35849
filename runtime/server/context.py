"""What the parts of the server share, and their line to the supervisor."""

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from inferd.ipc.loop import Loop
from inferd.ipc.packets import Peer
from inferd.runtime.config.reading import ConfigSource
from inferd.runtime.config.settings import Config, EngineConfig
from inferd.runtime.server.blame import Suspicions
from inferd.runtime.server.clients import ClientRecord, SessionRecord, SharedMemory
from inferd.runtime.server.keeper import Keeper
from inferd.runtime.server.resources import Resources
from inferd.runtime.shared import control as c

OnRoom = Callable[[str | None], None]  # gets the reason for a refusal


class AskForRoom(Protocol):
    def __call__(
        self,
        engine: str,
        config: EngineConfig,
        size: int,
        then: OnRoom,
        patience: float = ...,
        insists: bool = ...,
    ) -> bool:
        """Say whether there is room for `size` more bytes. If not, `then` hears later."""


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
    keeper: Keeper
    place: Callable[[SessionRecord], None]  # finds a session its engine
    on_engine_changed: Callable[[], None]
    on_accepted: Callable[[], None]  # what later servers start from has changed
    is_serving: Callable[[object], bool]  # says whether clients can reach an engine
    outdated: str | None = None  # why `config` is not what its source has now
    proposed: Config | None = None  # what a reload is trying
    ask_for_room: AskForRoom = field(init=False)
    template: int | None = None  # its pid
    clients: set[ClientRecord] = field(default_factory=set)
    memory: SharedMemory = field(init=False)
    resources: Resources = field(default_factory=Resources)
    children: dict[int, Child] = field(default_factory=dict)
    suspicions: dict[str, Suspicions[tuple[str, str]]] = field(default_factory=dict)  # by process
    ids: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))

    def __post_init__(self) -> None:
        self.memory = SharedMemory(self.clients)

    @property
    def own_pids(self) -> list[int]:
        """These are the service's processes that are no workers."""
        return [pid for pid in (os.getppid(), os.getpid(), self.template) if pid]

    def spawn(
        self,
        child: Child,
        module: str,
        label: str,
        fd: int,
        preload: tuple[str, ...] = (),
        is_shared: bool = False,
    ) -> int:
        number = next(self.ids)
        self.children[number] = child
        self.supervisor.send(c.Spawn(number, module, label, preload, is_shared), fd)
        return number

    def signal(self, child: int, number: int) -> None:
        self.supervisor.send(c.Signal(child, number))
