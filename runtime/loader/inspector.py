"""The throw-away process of an inspection."""

import os
import sys
from inspect import cleandoc

import msgspec

from inferd.ipc.errors import LoadFailed
from inferd.runtime.config.declarations import installed
from inferd.runtime.loader.inspection import Findings, Found, Order
from inferd.runtime.loader.registry import Registry, declared_in, describe, objection, run_init
from inferd.runtime.loader.sources import Source, entry_name
from inferd.runtime.shared.control import CONTROL_FD
from inferd.runtime.shared.log import start_logging
from inferd.sdk.kinds import Device
from inferd.sdk.plugin import Component, Plugin


def _examine(source: Source) -> Findings:
    try:
        classes = declared_in(source)
    except LoadFailed as error:
        return Findings(problem=str(error))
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
    return Findings(plugins)


def _look_up(order: Order) -> Findings:
    try:
        declared = Registry(order.plugin_path).plugin(Plugin, order.name, order.version).declaration
    except LoadFailed as error:
        return Findings(problem=str(error))
    found = Found(kind=Plugin.kind, name=order.name, source="", version=declared.version)
    found.algorithm_type = declared.algorithm_type
    return Findings([found])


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
    os.environ.update(installed().declared.environment)
    os.dup2(2, 1)  # what a plugin prints is no part of a command's output
    start_logging(f"inspection {os.getpid()}")
    fd = int(os.environ.pop(CONTROL_FD))
    data = os.pread(fd, os.fstat(fd).st_size, 0)
    order = msgspec.json.decode(data, type=Order)
    sys.path += order.plugin_path
    sys.dont_write_bytecode = True
    os.write(fd, msgspec.json.encode(_examine(order.source) if order.source else _look_up(order)))
    os._exit(0)  # a normal exit would wait for the plugin's threads


if __name__ == "__main__":
    main()
