"""LiteRT as two backends: with XNNPACK or the engine's delegate, and with its reference kernels.

LiteRT owns the memory of its tensors, so each input is copied in once and each output out once.
"""

import importlib
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput
from inferd.sdk.kinds import (
    Backend,
    Empty,
    Graph,
    Kernel,
    LoadFailed,
    Node,
    Target,
    TensorSpec,
    register_backend,
)

_COPIED_ANYWAY = 4096  # a smaller output travels inside its message


def _library() -> Any:
    """A board's vendor often supplies the older `tflite_runtime`, built for its delegate."""
    try:
        return importlib.import_module("ai_edge_litert.interpreter")
    except ImportError as error:
        with suppress(ImportError):
            return importlib.import_module("tflite_runtime.interpreter")
        raise LoadFailed(f"{error}; run: pip install 'inferd[tflite]'") from None


@register_backend(name="litert", api="1.0")
class LiteRt(Backend):
    """LiteRT with XNNPACK, or with the engine's delegate."""

    frameworks = ("tflite",)

    @classmethod
    def init(cls) -> Mapping[str, str]:
        package = _library().__package__
        return {package: getattr(sys.modules[package], "__version__", "unknown")}

    def score(self, node: Node, target: Target) -> int | None:
        if target.delegate and (not node.custom or node.operator == "ethos-u"):
            return 1000
        return 1 if node.custom else 100  # it has a few custom operators, and cannot list them

    def load(self, graph: Graph, target: Target) -> Kernel:
        delegates = []
        if target.delegate:
            delegates.append(_delegate(target.delegate, target.delegate_options))
        return _Interpreter(graph, num_threads=target.threads, experimental_delegates=delegates)


@register_backend(name="litert-reference", api="1.0")
class LiteRtReference(LiteRt):
    """LiteRT's reference kernels: slow, and the same on every CPU."""

    def score(self, node: Node, target: Target) -> int | None:
        return 0 if node.custom else 10

    def load(self, graph: Graph, target: Target) -> Kernel:
        resolver = _library().OpResolverType.BUILTIN_REF
        return _Interpreter(graph, num_threads=1, experimental_op_resolver_type=resolver)


def _delegate(library: str, options: Mapping[str, object]) -> Any:
    spelled = {k: str(v).lower() if isinstance(v, bool) else str(v) for k, v in options.items()}
    try:
        return _library().load_delegate(library, spelled)
    except (OSError, AttributeError, ValueError) as error:
        raise LoadFailed(f"cannot load the delegate {library}: {_one_line(error)}") from None


class _Interpreter(Kernel):
    def __init__(self, graph: Graph, **settings: Any) -> None:
        try:
            self._interpreter = _library().Interpreter(model_path=str(graph.path), **settings)
            self._interpreter.allocate_tensors()
            inputs = self._interpreter.get_input_details()
            outputs = self._interpreter.get_output_details()
        except (ValueError, RuntimeError) as error:
            raise LoadFailed(f"LiteRT says: {_one_line(error)}") from None
        self.inputs = [_spec(detail) for detail in inputs]
        self.outputs = [_spec(detail) for detail in outputs]
        self._indices = [detail["index"] for detail in inputs]
        self._shapes: list[tuple[int, ...]] | None = [tuple(each["shape"]) for each in inputs]
        self._results = [
            (
                each["index"],
                None if spec.dtype == "bytes" else self._interpreter.tensor(each["index"]),
            )
            for each, spec in zip(outputs, self.outputs, strict=True)
        ]
        self._variables = {t.index for node in graph.nodes for t in node.inputs if t and t.variable}

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        interpreter = self._interpreter
        shapes = [array.shape for array in inputs]
        if shapes != self._shapes:
            self._resize(shapes)
        for index, array in zip(self._indices, inputs, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [self._copy_out(index, view_of, empty) for index, view_of in self._results]

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        interpreter = self._interpreter
        if self._shapes is not None:  # allocating sets variables to zero
            self._state = {index: interpreter.get_tensor(index) for index in self._variables}
        self._shapes = None  # a resize that fails leaves no shape allocated
        try:
            for index, shape in zip(self._indices, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            for index, value in self._state.items():
                interpreter.set_tensor(index, value)
        except (ValueError, RuntimeError) as error:
            problem = _one_line(error)
            raise InvalidInput(f"the model cannot take the shapes {shapes}: {problem}") from None
        self._shapes = shapes

    def _copy_out(self, index: int, view_of: Any, empty: Empty) -> NDArray[Any]:
        if view_of is None:  # strings, which come as Python objects
            return np.array(self._interpreter.get_tensor(index), bytes)
        # LiteRT refuses to run while a view of its memory exists, as one would in a traceback.
        view: NDArray[Any] = view_of()
        if view.nbytes <= _COPIED_ANYWAY:
            return view.copy()
        shape, dtype = view.shape, view.dtype
        del view
        copy = empty(shape, dtype)
        copy[...] = view_of()
        return copy


def _spec(detail: dict[str, Any]) -> TensorSpec:
    scale, zero_point = detail["quantization"]
    shape = tuple(None if size < 0 else int(size) for size in detail["shape_signature"])
    dtype = np.dtype(detail["dtype"]).name
    return TensorSpec(detail["name"], dtype, shape, float(scale) or None, int(zero_point))


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
