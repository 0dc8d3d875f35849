"""TFLite models, through LiteRT.

LiteRT owns the memory of its tensors, so each input is copied in once and each output out once.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.tensors import Signature
from inferd.sdk import LoadFailed
from inferd.sdk.plugin import InvalidInput, Request, TensorSpec

_COPIED_ANYWAY = 4096  # a smaller output travels inside its message


class LiteRtModel:
    backend = "litert"

    def __init__(self, accepted: Path, path: Path, threads: int) -> None:
        try:
            from ai_edge_litert.interpreter import Interpreter
        except ImportError as error:
            raise LoadFailed(f"{error}; run: pip install 'inferd[tflite]'") from None
        try:
            self._interpreter = Interpreter(model_path=str(accepted), num_threads=threads)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise LoadFailed(f"LiteRT cannot load {path}: {error}") from None
        inputs = self._interpreter.get_input_details()
        outputs = self._interpreter.get_output_details()
        self.inputs: Sequence[TensorSpec] = [_spec(detail) for detail in inputs]
        self.outputs: Sequence[TensorSpec] = [_spec(detail) for detail in outputs]
        self._signature = Signature(self.inputs)
        self._indices = [detail["index"] for detail in inputs]
        self._shapes: list[tuple[int, ...]] | None = [tuple(each["shape"]) for each in inputs]
        self._views = [self._interpreter.tensor(detail["index"]) for detail in outputs]

    def run(self, inputs: Sequence[Any], request: Request | None = None) -> list[NDArray[Any]]:
        arrays, interpreter = self._signature.check(inputs), self._interpreter
        shapes = [array.shape for array in arrays]
        if shapes != self._shapes:
            self._resize(shapes)
        for index, array in zip(self._indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [self._copy_out(index, request) for index in range(len(self._views))]

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        self._shapes = None  # a resize that fails leaves no shape allocated
        try:
            for index, shape in zip(self._indices, shapes, strict=True):
                self._interpreter.resize_tensor_input(index, shape)
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise InvalidInput(f"the model cannot take the shapes {shapes}: {error}") from None
        self._shapes = shapes

    def _copy_out(self, index: int, request: Request | None) -> NDArray[Any]:
        # LiteRT refuses to run while a view of its memory exists, as one would in a traceback.
        view: NDArray[Any] = self._views[index]()
        if request is None or view.nbytes <= _COPIED_ANYWAY:
            return view.copy()
        shape, dtype = view.shape, view.dtype
        del view
        copy = request.empty(shape, dtype)
        copy[...] = self._views[index]()
        return copy


def _spec(detail: dict[str, Any]) -> TensorSpec:
    scale, zero_point = detail["quantization"]
    shape = tuple(None if size < 0 else int(size) for size in detail["shape_signature"])
    dtype = np.dtype(detail["dtype"]).name
    return TensorSpec(detail["name"], dtype, shape, float(scale) or None, int(zero_point))
