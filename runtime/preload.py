"""What the template imports for an engine, so that its workers share those modules.

Only inferd's own code and the runtimes are here. A user's plugin is never run in the template.
"""

from pathlib import Path

from inferd.runtime.config.settings import EngineConfig

_WORKER = ("inferd.runtime.worker.__main__", "inferd.runtime.worker.loading", "importlib.metadata")
_ZEROMQ = ("inferd.runtime.worker.routing",)
_MODEL = ("inferd.runtime.model.opening", "inferd.plugins.model", "inferd.plugins.cpu", "hashlib")
_ONNX = ("inferd.plugins.onnx", "onnxruntime")
_RUNTIMES = {
    ".tflite": ("inferd.plugins.tflite.litert", "ai_edge_litert.interpreter"),
    ".onnx": _ONNX,
    ".ort": _ONNX,
}


def modules_for(engine: EngineConfig) -> tuple[str, ...]:
    """None at all means that its workers start as fresh interpreters."""
    files = [file for file in (engine.model, *engine.models.values()) if file]
    modules = [*_WORKER, *(_ZEROMQ if "zmq" in engine.channels else ())]
    for file in files:
        modules += (*_MODEL, *_RUNTIMES.get(Path(file).suffix.lower(), ()))
    return tuple(dict.fromkeys(modules))
