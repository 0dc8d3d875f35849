"""Where a worker's threads run, and how they rank there."""

import os
from collections.abc import Collection
from contextlib import suppress

from inferd.ipc.errors import InferdError
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.shared.tasks import threads_of

_NICEST = 19


def settle(engine: EngineConfig) -> None:
    """Apply an engine's settings to the calling thread, from which later ones inherit them."""
    try:
        if engine.cpus:
            os.sched_setaffinity(0, engine.cpus)
        if engine.nice is not None:
            os.setpriority(os.PRIO_PROCESS, 0, engine.nice)
        elif engine.importance == "background":
            os.setpriority(os.PRIO_PROCESS, 0, _NICEST)
            # Unlike the nicest thread, an idle one gives up its CPU the moment that another wakes.
            with suppress(OSError):  # some sandboxes have only the one policy
                os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    except OSError as error:
        raise InferdError(f"cannot set the engine's `cpus` and `nice`: {error.strerror}") from None


def confine(pid: int, cpus: Collection[int]) -> None:
    """Bring back the threads that a library has pinned elsewhere. A choice within `cpus` stays."""
    for task in threads_of(pid):
        with suppress(OSError):  # it has ended
            chosen = os.sched_getaffinity(int(task.name))
            if not chosen.issubset(cpus):
                os.sched_setaffinity(int(task.name), chosen.intersection(cpus) or cpus)
