"""Asking a throw-away process to import plugins, since that may crash or hang.

This is the side that asks, and the server imports it. The process is `inspector`.
"""

import os
import signal
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from inferd.ipc.loop import Loop
from inferd.runtime.loader.sources import Source
from inferd.runtime.shared.children import Child, describe_exit
from inferd.runtime.shared.log import TRACE, log

MODULE = "inferd.runtime.loader.inspector"
TIMEOUT = 10.0


class Found(Struct, kw_only=True):
    """One plugin."""

    kind: str
    name: str
    version: int | None = None
    algorithm_type: int | None = None
    source: str
    summary: str = ""
    libraries: dict[str, str] = {}
    devices: list[str] = []
    absence: str | None = None  # of a device
    reason: str | None = None  # why it is rejected


class Findings(Struct):
    plugins: list[Found] = []
    problem: str | None = None  # with the whole source; it reads on from the source's name


class Order(Struct):
    """Asks for all that `source` declares or, if that is None, for the algorithm `name`."""

    plugin_path: Sequence[str]
    source: Source | None = None
    name: str = ""
    version: int | None = None


class Inspection:
    """Holds the order and then the findings in a file, as a plugin's child may keep a pipe open."""

    def __init__(self, order: Order) -> None:
        self.fd = os.memfd_create("inferd-inspection")
        self.hung_after: float | None = None
        self._start = os.write(self.fd, msgspec.json.encode(order))

    def finish(self, cause: str) -> Findings:
        """`cause` says how the process has ended."""
        with os.fdopen(self.fd, "rb") as file:
            file.seek(self._start)
            answer = file.read()
        if self.hung_after is not None:
            return Findings(problem=f"hangs: it had not loaded after {self.hung_after:g} s")
        if cause != describe_exit(0) or not answer:
            return Findings(problem=f"crashes: its process {cause}")
        return msgspec.json.decode(answer, type=Findings)


def inspect(source: Source, plugin_path: Sequence[str], timeout: float = TIMEOUT) -> Findings:
    log.log(TRACE, "trying %s in a process of its own", source.place)
    loop, codes, inspection = Loop(), list[int](), Inspection(Order(plugin_path, source))

    def kill() -> None:
        if not codes:
            inspection.hung_after = timeout
            child.signal(signal.SIGKILL)

    child = Child(loop, MODULE, source.place, inspection.fd, codes.append)
    loop.call_later(timeout, kill)
    while not codes:
        loop.turn()
    loop.close()
    return inspection.finish(describe_exit(codes[0]))
