"""The server's record of its clients and their sessions."""

import os
import socket
import struct
from array import array
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple, Self

from inferd.ipc.errors import InferdError
from inferd.ipc.messages import BufferCount, CountBuffers, Failure, Open, Refused, Report
from inferd.ipc.packets import Peer
from inferd.runtime.config.settings import Config, EngineConfig
from inferd.runtime.server import descriptors

_SO_PEERGROUPS = 59  # asm-generic/socket.h, since Linux 4.13

FORGIVEN_AFTER = 10.0


class Credentials(NamedTuple):
    """The kernel says who is at the other end of a socket."""

    pid: int
    uid: int
    groups: frozenset[int]

    @classmethod
    def of(cls, sock: socket.socket) -> Self:
        raw = sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, gid = struct.unpack("iII", raw)
        try:
            others = array("I", sock.getsockopt(socket.SOL_SOCKET, _SO_PEERGROUPS, 1024))
        except OSError:  # more than the 256 groups that Python can ask for
            others = array("I")
        return cls(pid, uid, frozenset([gid, *others]))

    @property
    def is_owner(self) -> bool:
        return self.uid in (0, os.geteuid())

    def is_member(self, config: Config) -> bool:
        """Say whether every engine is open to this user."""
        return self.is_owner or config.group in self.groups

    def may_use(self, config: Config, engine: EngineConfig) -> bool:
        return self.is_member(config) or self.uid in engine.allow


@dataclass(eq=False)
class ClientRecord:
    id: int
    who: Credentials
    peer: Peer = field(init=False)
    pidfd: int | None = None
    greeted: bool = False
    sessions: set["SessionRecord"] = field(default_factory=set)
    reserved: int = 0  # bytes of workers' segments
    kept: int = 0  # bytes of results that it holds from sessions that have ended
    may_keep: int = 0  # the most that this can be, until it has counted them
    buffers: BufferCount = field(default_factory=lambda: BufferCount(0, 0))
    counting: bool = False  # asked for a `BufferCount` that has not come
    lost_sessions: Counter[str] = field(default_factory=Counter)  # not yet reopened, by engine
    crashes: dict[str, tuple[int, float]] = field(default_factory=dict)

    def refuse(self, question: int, error: InferdError) -> None:
        self.peer.send(Refused(question, Failure.of(error)))

    def answer(self, question: int, outcome: dict[str, Any] | InferdError) -> None:
        if isinstance(outcome, InferdError):
            self.refuse(question, outcome)
        elif shortage := descriptors.shortage(descriptors.LOADING):  # a long one takes a file
            self.refuse(question, shortage)
        else:
            self.peer.send(Report(question, outcome))

    def keep(self, size: int) -> None:
        """A session has ended, and its results stay readable for as long as the client likes."""
        self.may_keep += size
        self.count_what_is_kept()

    def count_what_is_kept(self) -> None:
        if self.may_keep:
            self.ask_for_count()

    def ask_for_count(self) -> bool:
        """Say whether it is asked now. One that owes an answer, as if it is stopped, is not."""
        if self.counting or not self.greeted or self.peer.closed:
            return False
        self.counting = True
        self.peer.send(CountBuffers())
        return True

    def on_count(self, count: BufferCount) -> None:
        """It counts the results of its open sessions too, which `reserved` already covers."""
        self.buffers, self.counting = count, False
        self.may_keep = min(self.may_keep, count.results)
        self.kept = min(self.may_keep, max(count.results - self.reserved, 0))

    def blame(self, engine: str, first_request: bool) -> None:
        """A worker died in a request of this client."""
        streak = self.crashes.get(engine, (0, 0.0))[0] + 1 if first_request else 1
        self.crashes[engine] = (min(streak, 7), monotonic())

    def delay(self, engine: str) -> float:
        """Say how long this client waits for a new worker, so that others are served first.

        A client whose input kills workers thus slows down itself, and not the engine.
        """
        streak, when = self.crashes.get(engine, (0, 0.0))
        if not streak or monotonic() - when > FORGIVEN_AFTER:
            self.crashes.pop(engine, None)
            return 0.0
        return 0.02 * float(2 ** (streak - 1))


@dataclass(eq=False)
class SessionRecord:
    """A session is recorded from the client's request until its worker lets it go."""

    id: int
    client: ClientRecord
    request: Open
    on_client_gone: Callable[["SessionRecord"], None] | None = None  # once it has a worker
    link: socket.socket | None = None  # the client's end, while the worker takes in its own
    token: bytes = b""
    introduced: bool = False
    reserved: int = 0
    clock_offset: float = 0.0  # what to add to its client's times

    def drop_link(self) -> None:
        if self.link is not None:
            self.link.close()
            self.link = None

    def refuse(self, error: InferdError) -> None:
        self.client.sessions.discard(self)
        self.client.refuse(self.request.id, error)


class SharedMemory:
    """This counts the bytes of results. `reserved` are those of the segments that workers hold."""

    def __init__(self, clients: Collection[ClientRecord]) -> None:
        self.reserved, self._clients = 0, clients

    @property
    def held(self) -> int:
        return self.reserved + sum(each.kept for each in self._clients)

    def refusal(self, session: SessionRecord, size: int, config: Config) -> str | None:
        client = session.client
        for held, limit, whose, setting in (
            (client.reserved + client.kept, config.client_memory, "this client's", "client_memory"),
            (self.held, config.shared_memory, "all clients'", "shared_memory"),
        ):
            if size > 0 and limit is not None and held + size > limit:
                return (
                    f"{size} more bytes of shared memory do not fit: {whose} results hold {held} "
                    f"of {limit}. Free results, or raise {setting}"
                )
        return None

    def reserve(self, session: SessionRecord, size: int, config: Config) -> str | None:
        """Add `size`, which may be negative, or say why not."""
        if refusal := self.refusal(session, size, config):
            return refusal
        session.reserved += size
        session.client.reserved += size
        self.reserved += size
        return None
