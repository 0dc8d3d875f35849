"""What follows from the engines' `resource` settings."""

import os
from collections.abc import Mapping

from inferd.runtime.config.declarations import device_of, installed
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.config.tables import check_name


def settle(engines: Mapping[str, EngineConfig]) -> None:
    """Give engines their devices' resources, and say which background engines keep their CPU.

    One that held a resource while it waited for a CPU would hold up a more important one. Without
    privileges a process cannot take back a share that it has given up, so it keeps it throughout.
    """
    defaults = installed().declared.resources
    for name, engine in engines.items():
        if engine.resource is None:
            engine.resource = defaults.get(device_of(engine))
        elif engine.resource:
            check_name(engine.resource, f"engines.{name}.resource:")
    background = [each for each in engines.values() if each.importance == "background"]
    needed = {each.resource for each in engines.values() if each.importance != "background"}
    in_the_way = [each for each in background if each.resource and each.resource in needed]
    processes = {each.process for each in in_the_way if each.process}  # each has one GIL
    for engine in background:
        if engine.nice is None and (engine in in_the_way or engine.process in processes):
            engine.nice = os.getpriority(os.PRIO_PROCESS, 0)
