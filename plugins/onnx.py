"""ONNX models, through ONNX Runtime, which reads its inputs where they are."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.tensors import Signature
from inferd.sdk import LoadFailed
from inferd.sdk.plugin import InvalidInput, Request, TensorSpec

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


class OnnxModel:
    backend = "onnxruntime"

    def __init__(self, accepted: Path, path: Path, threads: int) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        try:
            import onnxruntime
        except ImportError as error:
            raise LoadFailed(f"{error}; run: pip install 'inferd[onnx]'") from None
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads  # a stated number also keeps threads unpinned
        options.inter_op_num_threads = 1
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        folder = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(folder, str(path.parent))
        options.log_severity_level = 4  # errors reach the caller instead
        try:
            self._session = onnxruntime.InferenceSession(
                accepted.read_bytes(), options, ["CPUExecutionProvider"]
            )
        except Exception as error:  # its errors have no common base
            raise LoadFailed(f"ONNX Runtime cannot load {path}: {error}") from None
        self.inputs: Sequence[TensorSpec] = [_spec(each) for each in self._session.get_inputs()]
        self.outputs: Sequence[TensorSpec] = [_spec(each) for each in self._session.get_outputs()]
        self._signature = Signature(self.inputs)
        self._names = [spec.name for spec in self.inputs]
        self._bad_argument = onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument

    def run(self, inputs: Sequence[Any], request: Request | None = None) -> list[NDArray[Any]]:
        feed = dict(zip(self._names, self._signature.check(inputs), strict=True))
        try:
            outputs = self._session.run(None, feed)
        except self._bad_argument as error:
            raise InvalidInput(str(error)) from None
        return [_portable(output) for output in outputs]


def _portable(output: Any) -> Any:
    """Strings come as Python objects. Sequences and maps go on as lists and dicts."""
    return (
        output.astype(str) if isinstance(output, np.ndarray) and output.dtype == object else output
    )


def _spec(argument: Any) -> TensorSpec:
    kind: str = argument.type
    if not kind.startswith("tensor("):
        return TensorSpec(argument.name, "object", None)
    element = kind.removeprefix("tensor(").removesuffix(")")
    dtype = _DTYPES.get(element, element)
    if dtype not in np.sctypeDict:
        raise LoadFailed(f"tensor {argument.name!r} has the type {element}, which numpy lacks")
    # ONNX Runtime shows a scalar and a tensor of unknown rank alike, and checks both itself.
    shape = tuple(size if isinstance(size, int) else None for size in argument.shape) or None
    return TensorSpec(argument.name, dtype, shape)
