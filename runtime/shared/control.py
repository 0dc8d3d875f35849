"""What the service's own processes say to each other. None of it is a public interface."""

import re
import select
import socket
import sys
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.msgpack import Decoder

from inferd.ipc import packets
from inferd.ipc.messages import EngineInfo, Message, Open, unpack
from inferd.runtime.config.reading import ConfigSource
from inferd.runtime.config.settings import Config, EngineConfig
from inferd.runtime.config.tables import convert_size
from inferd.runtime.store.snapshot import Snapshot, Version
from inferd.runtime.store.store import Store

CONTROL_FD = "INFERD_CONTROL_FD"


def decoder(kinds: Any) -> "Decoder[Any]":
    return Decoder(kinds, dec_hook=convert_size)


def await_message(sock: socket.socket, expected: "Decoder[Any]") -> tuple[Any, Sequence[int]]:
    """Wait in a process that has no loop yet. It exits if the other side has gone."""
    waiter = select.poll()  # the descriptor's number may be too high for select(2)
    waiter.register(sock, select.POLLIN)
    waiter.poll()
    data, fds = packets.read_spilled(*packets.receive(sock))
    if not data:
        sys.exit()
    return unpack(expected, data), fds


class Ping(Message, tag=True):
    pass


class Drain(Message, tag=True):
    """Finish what has been accepted, then exit."""

    reason: str


# Between supervisor and server.


class Holding(Struct):
    """An engine holds the last version that has loaded, be it in use or in reserve."""

    version: Version | None = None
    in_use: bool = False  # whether its workers start from that
    stamp: int | None = None  # of the copies, when their digests were last known to be right
    outdated: str | None = None  # why it serves older files than are configured
    apart: str | None = None  # why this version may not share its `process`


class Accepted(Message, tag=True):
    """A server starts from this, and sends each change to the supervisor for the next one."""

    config: Config
    holdings: dict[str, Holding] = field(default_factory=dict)  # by engine
    outdated: str | None = None  # why this is not the configuration that its source has now


class Boot(Message, tag=True):
    folder: str
    source: ConfigSource
    accepted: Accepted
    lasting_store: Store | None
    temporary_store: Store
    restarts: int = 0


class Up(Message, tag=True):
    """Clients can connect, and preloaded engines can answer or have failed."""


class ReloadNow(Message, tag=True):
    """The server sends it back once the reload is over, or else the next server gets it."""

    number: int


class Spawn(Message, tag=True):
    """It carries the one descriptor that the child gets: for a worker, its control socket."""

    child: int
    module: str
    label: str
    preload: tuple[str, ...] = ()  # modules to share through the template; none means exec
    is_shared: bool = False  # whether it hosts several engines


class Spawned(Message, tag=True):
    child: int
    pid: int


class Signal(Message, tag=True):
    child: int
    number: int


class Exited(Message, tag=True):
    child: int
    cause: str  # reads on from "the worker ..."


class TemplateIs(Message, tag=True):
    pid: int | None


ToSupervisor = Up | Accepted | ReloadNow | Spawn | Signal | Ping
FromSupervisor = Boot | ReloadNow | Spawned | Exited | TemplateIs | Ping | Drain


# Between server and shared worker. Each engine in it then has a control socket as below.


class Share(Message, tag=True):
    """It comes first, in place of `Load`, and carries a file for the stack of a crash."""


class Host(Message, tag=True):
    """It carries the control socket of one more engine."""

    worker: int


class Ended(Message, tag=True):
    """That engine's thread has closed everything, and given its memory back."""

    worker: int


def thread_label(worker: int, engine: str) -> str:
    """Name an engine's thread, for the kernel and in stacks."""
    return f"{worker}:{engine}"


def workers_in(stack: str) -> set[int]:
    return set(map(int, re.findall(r", line \d+ in (\d+):", stack)))


# Between server and worker.


class Load(Message, tag=True):
    name: str
    engine: EngineConfig
    service: Config  # without its engines
    folder: str  # of the sockets
    base: str  # of relative paths
    store: Store
    version: Snapshot | str  # the accepted one, or the name of the one to make
    former: Snapshot | None = None  # of the last good version, when a new one is loaded


class Loaded(Message, tag=True):
    """It carries the worker's status page, and the server's end of its budget socket."""

    info: EngineInfo
    snapshot: Snapshot | None  # if the worker was given none


class LoadError(Message, tag=True):
    message: str
    by_store: bool = False  # the files may be good


class Seated(Message, tag=True):
    """It carries the table of the engine's resource, and the seat's bell."""

    number: int


class Attach(Message, tag=True):
    """It carries the worker's end of the link."""

    session: int
    client: int
    uid: int
    pid: int
    guest: bool  # admitted by the engine's `allow` alone
    token: bytes
    request: Open
    clock_offset: float  # what to add to its deadlines
    after_death: bool  # it may send again what a dead worker had


class Attached(Message, tag=True):
    session: int
    address: str


class Detach(Message, tag=True):
    """The session's client is gone."""

    session: int


class Detached(Message, tag=True):
    session: int
    fault: str | None  # why the worker dropped it


class Trim(Message, tag=True):
    """The worker is to give back what its runtimes do not need now."""


class Trimmed(Message, tag=True):
    private: int  # the memory that it has kept


class Leaving(Message, tag=True):
    """The worker will exit of its own accord."""

    reason: str
    idle: bool


ToWorker = Trim | Load | Seated | Attach | Detach | Ping | Drain
FromWorker = Trimmed | Loaded | LoadError | Attached | Detached | Leaving


class Reserve(Message, tag=True):
    """It changes a session's shared memory. The server answers an increase with `Reserved`."""

    session: int
    size: int


class Reserved(Message, tag=True):
    refusal: str | None
