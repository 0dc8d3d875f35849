"""What the template imports for an engine, so that its workers share those modules.

Only inferd's own code and the runtimes are here. A user's plugin is never run in the template.
"""

import importlib
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inferd.runtime.config.settings import EngineConfig

_WORKER = ("inferd.runtime.worker.__main__", "inferd.runtime.worker.loading")
_ZEROMQ = ("inferd.runtime.worker.routing",)
_MODEL = (
    "hashlib",
    "inferd.runtime.model.opening",
    *(f"inferd.plugins.{name}" for name in ("model", "cpu", "onnx", "tflite.litert")),
)
_RUNTIMES = {".tflite": "ai_edge_litert.interpreter", ".onnx": "onnxruntime", ".ort": "onnxruntime"}


def modules_for(engine: EngineConfig) -> tuple[str, ...]:
    """None at all means that its workers start as fresh interpreters."""
    if not engine.template:
        return ()
    files = [file for file in (engine.model, *engine.models.values()) if file]
    modules = [*_WORKER, *(_ZEROMQ if "zmq" in engine.channels else ())]
    for file in files:
        modules += (*_MODEL, _RUNTIMES.get(Path(file).suffix.lower(), ""))
    return tuple(dict.fromkeys(filter(None, modules)))


def set_environment(threads: int) -> None:
    """Libraries read these when they load."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ[name] = str(threads)


def load(modules: Iterable[str]) -> None:
    for name in modules:
        with suppress(Exception):  # the worker meets the same error, and reports it
            importlib.import_module(name)
    with suppress(Exception):
        importlib.import_module("inferd.runtime.loader.sources").installed()  # which it remembers
