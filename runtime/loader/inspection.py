"""Importing plugins in a process of its own, which may crash or hang. `inspector` is that."""

import os
import signal
from collections.abc import Sequence

import msgspec
from msgspec import Struct

from inferd.ipc.loop import Loop
from inferd.runtime.children import Child, describe_exit
from inferd.runtime.loader.sources import Source
from inferd.runtime.log import TRACE, log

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
    """For all that a source declares, or with no source for the algorithm that has a name."""

    plugin_path: Sequence[str]
    source: Source | None = None
    name: str = ""
    version: int | None = None


class Inspection:
    """A file with the order, and then the findings. A plugin's children would keep a pipe open."""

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
