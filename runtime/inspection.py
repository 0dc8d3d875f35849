"""Importing a source of plugins in a process of its own, which may crash or hang."""

import os
import signal
import sys
from collections.abc import Sequence
from inspect import cleandoc

import msgspec
from msgspec import Struct

from inferd.ipc.errors import LoadFailed
from inferd.ipc.loop import Loop
from inferd.runtime.children import Child, describe_exit
from inferd.runtime.control import CONTROL_FD
from inferd.runtime.discovery import declared_in, describe, objection, run_init
from inferd.runtime.log import TRACE, log, start_logging
from inferd.runtime.sources import Source, entry_name
from inferd.sdk.kinds import Device
from inferd.sdk.plugin import Component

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


class Report(Struct):
    plugins: list[Found] = []
    problem: str | None = None  # with the whole source; it reads on from the source's name


def inspect(source: Source, plugin_path: Sequence[str], timeout: float = TIMEOUT) -> Report:
    log.log(TRACE, "trying %s in a process of its own", source.place)
    loop, codes, killed = Loop(), list[int](), list[bool]()

    def kill() -> None:
        if not codes:
            killed.append(True)
            child.signal(signal.SIGKILL)

    # A file and not a pipe, which a plugin's own children would keep open.
    with os.fdopen(os.memfd_create("inferd-inspection"), "r+b", buffering=0) as file:
        order = msgspec.json.encode((source, plugin_path))
        file.write(order)
        child = Child(loop, __name__, source.place, file.fileno(), codes.append)
        loop.call_later(timeout, kill)
        while not codes:
            loop.turn()
        loop.close()
        file.seek(len(order))
        answer = file.read()
    if killed:
        return Report(problem=f"hangs: it had not loaded after {timeout:g} s")
    if codes[0] or not answer:
        return Report(problem=f"crashes: its process {describe_exit(codes[0])}")
    return msgspec.json.decode(answer, type=Report)


def _examine(source: Source) -> Report:
    try:
        classes = declared_in(source)
    except LoadFailed as error:
        return Report(problem=str(error))
    plugins = []
    for cls in classes:
        name = str(cls.declaration.name)
        found = Found(kind=cls.kind, name=name, source=source.place)
        if source.may_hold(cls.kind, name):
            _fill_in(found, cls)
        elif source.is_file and cls.__module__.startswith("inferd_plugin_"):
            found.reason = "its file does not spell out its name, so no worker would find it"
        elif cls.__module__ == source.place:
            found.reason = f"it has no entry point named {entry_name(cls.kind, name)!r}"
        else:
            continue  # another source's, imported here
        plugins.append(found)
    return Report(plugins)


def _fill_in(found: Found, cls: type[Component]) -> None:
    if reason := objection(cls):
        found.reason = f"it {reason}"
        return
    found.version, found.algorithm_type = cls.declaration.version, cls.declaration.algorithm_type
    found.summary = cleandoc(cls.__doc__ or "").partition("\n")[0]
    try:
        found.libraries = run_init(cls)
        if cls.kind in ("backend", "layers"):
            found.devices = [str(each) for each in getattr(cls, "devices", ())]
        if issubclass(cls, Device):
            found.absence = cls().absence()
    except Exception as error:
        found.reason = describe(error)


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.dup2(2, 1)  # what a plugin prints is no part of a command's output
    start_logging(f"inspection {os.getpid()}")
    fd = int(os.environ.pop(CONTROL_FD))
    order = os.pread(fd, os.fstat(fd).st_size, 0)
    source, plugin_path = msgspec.json.decode(order, type=tuple[Source, list[str]])
    sys.path += plugin_path
    sys.dont_write_bytecode = True
    os.write(fd, msgspec.json.encode(_examine(source)))
    os._exit(0)  # a normal exit would wait for the plugin's threads


if __name__ == "__main__":
    main()
