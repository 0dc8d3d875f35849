"""What the template imports for an engine, so that its workers share those modules.

Only inferd's own code and the runtimes are here. A user's plugin is never run in the template.
A name with a colon is a built-in plugin's `init` hook, which imports its library.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name

from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.shared.memory import private_memory

_WORKER = ("inferd.runtime.worker.__main__", "inferd.runtime.worker.loading")
_ZEROMQ = ("inferd.runtime.worker.routing",)
_MODEL = (
    "hashlib",
    "inferd.runtime.model.opening",
    *(f"inferd.plugins.{name}" for name in ("model.plugin", "cpu", "onnx.plugin")),
    *(f"inferd.plugins.tflite.{name}" for name in ("framework", "litert")),
)
_LITERT = "inferd.plugins.tflite.litert:LiteRt.init"
_ONNX = "inferd.plugins.onnx.plugin:OnnxRuntime.init"
_RUNTIMES = {".tflite": _LITERT, ".json": _LITERT, ".onnx": _ONNX, ".ort": _ONNX}
_VISION = ("inferd.plugins.vision.plugin:ImageClassification.init",)
_BUILT_IN = {  # by the name of a plugin or a device
    "image-classification": _VISION,
    "object-detection": _VISION,
    "keyword-spotting": ("inferd.plugins.kws.plugin",),
    "ethos-u": ("inferd.plugins.ethosu.device",),
    "ethos-u-emulator": ("inferd.plugins.ethosu.device",),
}

_costs: dict[str, int] = {}  # the private memory that each module has added to the template


def modules_for(engine: EngineConfig) -> tuple[str, ...]:
    """None at all means that its workers start as fresh interpreters."""
    if not engine.template:
        return ()
    files = [file for file in (engine.model, *engine.models.values()) if file]
    modules = [*_WORKER, *(_ZEROMQ if "zmq" in engine.channels else ())]
    for file in files:
        modules += (*_MODEL, _RUNTIMES.get(Path(file).suffix.lower(), ""))
    modules += (*_BUILT_IN.get(engine.plugin, ()), *_BUILT_IN.get(engine.device, ()))
    return tuple(dict.fromkeys(filter(None, modules)))


def set_environment(threads: int) -> None:
    """Libraries read these when they load."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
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
    with suppress(Exception):
        resolve_name("inferd.runtime.loader.sources:installed")()  # which it remembers


def inherited_for_others(engine: EngineConfig) -> int:
    """Private memory that a worker has only because other engines use the same template."""
    own = modules_for(engine)
    return sum(cost for name, cost in _costs.items() if name not in own)
