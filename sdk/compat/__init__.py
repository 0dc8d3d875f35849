"""LiteRT's `Interpreter` and ONNX Runtime's `InferenceSession`, on the engine that serves the file.

They import neither runtime. What they cannot do raises `NotImplementedError`.
"""

from inferd.sdk.compat._interpreter import Interpreter
from inferd.sdk.compat._session import InferenceSession

__all__ = ["InferenceSession", "Interpreter"]
