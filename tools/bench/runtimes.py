"""Models in the benchmark's own process. They have one thread, as an engine has by default."""

from pathlib import Path
from typing import Any

from inferd.plugins.onnx.session import library
from inferd.sdk import LoadFailed
from inferd.sdk.extras import require


def open_tflite(model: Path) -> Any:
    litert = require("ai_edge_litert.interpreter", "tflite")
    try:
        interpreter = litert.Interpreter(str(model), num_threads=1)
        interpreter.allocate_tensors()
    except (ValueError, RuntimeError) as error:
        raise LoadFailed(f"LiteRT cannot load {model}: {error}") from None
    return interpreter


def open_onnx(model: Path) -> Any:
    onnxruntime = library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)
