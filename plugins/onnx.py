"""ONNX models, and ONNX Runtime, which reads its inputs where they are."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins import onnx_file
from inferd.sdk import InvalidInput, LimitExceeded
from inferd.sdk.kinds import (
    Backend,
    Empty,
    Framework,
    Graph,
    Kernel,
    Layer,
    LoadFailed,
    Node,
    Target,
    TensorSpec,
    register_backend,
    register_framework,
)

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}


@register_framework(name="onnx", api="1.0")
class Onnx(Framework):
    """Reads ONNX models, each of which goes to one backend whole."""

    def read(self, path: Path) -> Graph:
        """Only the operators. The backend describes the tensors."""
        with _reading():
            messages = onnx_file.nodes(memoryview(onnx_file.mapped(path)))
            nodes = [onnx_file.describe(index, each) for index, each in enumerate(messages)]
        return Graph("onnx", path, nodes, (), ())

    def gather(self, path: Path, source: Path) -> Iterable[bytes | memoryview] | None:
        with _reading():
            pieces = onnx_file.with_weights(path, source)
        fits = pieces and sum(map(len, pieces)) <= onnx_file.MAX_SIZE
        return onnx_file.chunks(pieces) if pieces and fits else None


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, RecursionError):
        raise LoadFailed("it is not an ONNX model, or it is damaged or cut short") from None


def _library() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        import onnxruntime
    except ImportError as error:
        raise LoadFailed(f"{error}; run: pip install 'inferd[onnx]'") from None
    return onnxruntime


@register_backend(name="onnxruntime", api="1.0")
class OnnxRuntime(Backend):
    """ONNX Runtime on the CPU."""

    frameworks = ("onnx",)

    @classmethod
    def init(cls) -> Mapping[str, str]:
        return {"onnxruntime": _library().__version__}

    def score(self, node: Node, target: Target) -> int | None:
        return 100

    def load(self, graph: Graph, target: Target) -> Kernel:
        if target.delegate:
            raise LoadFailed("a `delegate` is for TFLite models")
        return _Session(graph, target)


def _open(model: bytes | Path, target: Target, optimise: bool) -> Any:
    onnxruntime = _library()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = target.threads  # a stated number keeps threads unpinned
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    folder = "session.model_external_initializers_file_folder_path"
    options.add_session_config_entry(folder, str(target.source.parent))
    options.log_severity_level = 4  # errors reach the caller instead
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no common base
        raise LoadFailed(f"ONNX Runtime says: {error}") from None


def _fed(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(names, map(_native, inputs), strict=True))


def _native(value: Any) -> Any:
    """ONNX Runtime would end a numpy string at its first zero, and takes no note of byte order."""
    if type(value) is not np.ndarray:
        return list(map(_native, value)) if type(value) is list else value
    if value.dtype.kind == "U":
        return value.astype(object)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


class _Session(Kernel):
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        # ONNX Runtime keeps the bytes that it is given, but only with them takes a weights folder.
        with _reading():
            split = onnx_file.with_weights(graph.path, target.source) is not None
        self._session = _open(
            graph.path.read_bytes() if split else graph.path, target, optimise=True
        )
        self.inputs = [_spec(each) for each in self._session.get_inputs()]
        self.outputs = [_spec(each) for each in self._session.get_outputs()]
        self._names = [spec.name for spec in self.inputs]
        self._output_names = [spec.name for spec in self.outputs]
        self._numbers_in, self._numbers_out = (
            all(spec.dtype not in ("str", "object") for spec in side)
            for side in (self.inputs, self.outputs)
        )
        errors = _library().capi.onnxruntime_pybind11_state
        self._refusals = errors.InvalidArgument, errors.Fail, errors.RuntimeException, RuntimeError

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        try:
            names = self._names
            fed = dict(zip(names, inputs)) if self._numbers_in else _fed(names, inputs)  # noqa: B905
            outputs: list[NDArray[Any]] = self._session.run(self._output_names, fed)
        except self._refusals as error:  # the model has loaded, and has no state to blame
            text = " ".join(str(error).split())
            if "Failed to allocate memory" in text or "bad_alloc" in text:
                raise LimitExceeded(f"the worker has no memory for these inputs: {text}") from None
            raise InvalidInput(f"the model cannot run on these inputs: {text}") from None
        return outputs if self._numbers_out else list(map(_portable, outputs))

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer]:
        """From a second run, with no operators fused and with every tensor as an output."""
        model = self._graph.path.read_bytes()
        ends = [
            (onnx_file.names(each, onnx_file.INPUT), onnx_file.names(each, onnx_file.OUTPUT))
            for each in onnx_file.nodes(memoryview(model))
        ]
        shown = {spec.name for spec in self.outputs or ()}
        hidden = [name for _, made in ends for name in made if name not in shown]
        second = _open(onnx_file.with_outputs(model, hidden), self._target, optimise=False)
        names = [each.name for each in second.get_outputs() if _is_array(each.type)]
        results = map(_portable, second.run(names, _fed(self._names, inputs)))
        values = {
            name: (TensorSpec(name, value.dtype.name, value.shape), value)
            for name, value in zip([*self._names, *names], [*inputs, *results], strict=True)
            if isinstance(value, np.ndarray)
        }
        for node, sides in zip(self._graph.nodes, ends, strict=True):
            taken, made = ([values[name] for name in side if name in values] for side in sides)
            yield Layer(node.name, node.operator, "onnxruntime-unoptimised", taken, made)


def _portable(output: Any) -> Any:
    """Strings come as Python objects. Sequences and maps go on as lists and dicts."""
    return (
        output.astype(str) if isinstance(output, np.ndarray) and output.dtype == object else output
    )


def _dtype(kind: str) -> str:
    """Of a tensor's elements. Empty for a sequence or a map."""
    element = kind.removeprefix("tensor(")[:-1] if kind.startswith("tensor(") else ""
    return _DTYPES.get(element, element)


def _is_array(kind: str) -> bool:
    """Other libraries add types such as bfloat16 to numpy, and ONNX Runtime cannot fill those."""
    element = np.sctypeDict.get(_dtype(kind), object)
    return issubclass(element, np.number | np.bool_ | np.character)


def _spec(argument: Any) -> TensorSpec:
    dtype = _dtype(argument.type)
    if not dtype:
        return TensorSpec(argument.name, "object", None)
    if dtype not in np.sctypeDict:
        raise LoadFailed(f"tensor {argument.name!r} has the type {dtype}, which numpy lacks")
    # ONNX Runtime shows a scalar and a tensor of unknown rank alike, and checks both itself.
    shape = tuple(size if isinstance(size, int) else None for size in argument.shape) or None
    return TensorSpec(argument.name, dtype, shape)
