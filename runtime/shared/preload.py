"""What the template imports for an engine, so that its workers share those modules.

Besides the worker's own code, these are the `imports` that installed packages declare. A name with
a colon is a function to call, such as a plugin's `init` hook.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from inferd.runtime.config.declarations import GROUP, installed
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.shared.memory import private_memory

_WORKER = ("inferd.runtime.worker.__main__", "inferd.runtime.worker.loading")
_HOST = ("inferd.runtime.worker.host",)
_ZEROMQ = ("inferd.runtime.worker.routing",)
_MODEL = ("inferd.runtime.model.opening",)

_costs: dict[str, int] = {}  # the private memory that each module has added to the template


def modules_for(engine: EngineConfig) -> tuple[str, ...]:
    """None at all means that its workers start as fresh interpreters."""
    if not engine.template:
        return ()
    modules = [*_WORKER, *(_ZEROMQ if "zmq" in engine.channels else ())]
    modules += _HOST if engine.process else ()
    used = [engine.plugin]
    if files := [file for file in (engine.model, *engine.models.values()) if file]:
        modules += (*_MODEL, *_built_in_backends())
        used += [*(Path(file).suffix.lower() for file in files), f"device.{engine.device}"]
    imports = installed().declared.imports
    return tuple(dict.fromkeys(modules + [name for key in used for name in imports.get(key, ())]))


def _built_in_backends() -> list[str]:
    """Every model asks every backend for its scores."""
    backends = (module for name, module in installed().entry_points if name.startswith("backend."))
    return [module for module in backends if module.startswith(f"{GROUP}.")]


def set_environment(threads: int) -> None:
    """Libraries read these when they load."""
    os.environ.update(installed().declared.environment)
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ[name] = str(threads)


def load(modules: Iterable[str]) -> None:
    for name in modules:
        before = private_memory()
        with suppress(Exception):  # the worker meets the same error, and reports it
            found = resolve_name(name)
            if callable(found):
                found()
        _costs[name] = private_memory() - before


def inherited_for_others(engine: EngineConfig) -> int:
    """Private memory that a worker has only because other engines use the same template."""
    own = modules_for(engine)
    return sum(cost for name, cost in _costs.items() if name not in own)
