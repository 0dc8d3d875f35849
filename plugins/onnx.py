"""ONNX models, and ONNX Runtime, which reads its inputs where they are."""

import mmap
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput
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

# Field numbers of onnx.proto.
_GRAPH = 7  # of a model
_NODE, _GRAPH_OUTPUT = 1, 12  # of a graph
_INPUT, _OUTPUT, _NAME, _OPERATOR, _DOMAIN = 1, 2, 3, 4, 7  # of a node
_VALUE_NAME = 1  # of a graph's output


@register_framework(name="onnx", api="1.0")
class Onnx(Framework):
    """Reads ONNX models, each of which goes to one backend whole."""

    def read(self, path: Path) -> Graph:
        """Only the operators. The backend describes the tensors."""
        try:
            with path.open("rb") as file:
                data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
            nodes = [_node(index, message) for index, message in enumerate(_nodes(data))]
        except (ValueError, LookupError):
            raise LoadFailed("it is not an ONNX model, or it is damaged or cut short") from None
        return Graph("onnx", path, nodes, (), ())


def _nodes(model: memoryview) -> list[memoryview]:
    return [value for number, value in _fields(dict(_fields(model))[_GRAPH]) if number == _NODE]


def _names(node: memoryview, field: int) -> list[str]:
    """Those of its inputs or outputs. An optional one that is left out has none."""
    return [str(value, "utf-8") for number, value in _fields(node) if number == field and value]


def _node(index: int, message: memoryview) -> Node:
    fields = dict(reversed(list(_fields(message))))  # the first of a repeated field
    output, name, operator, domain = (
        str(fields.get(number, b""), "utf-8", "replace")
        for number in (_OUTPUT, _NAME, _OPERATOR, _DOMAIN)
    )
    if domain not in ("", "ai.onnx"):
        operator = f"{domain}.{operator}"
    return Node(index, name or output, operator)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The strings and nested messages of a protobuf message, with their field numbers."""
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if key & 7 == 0:
            _, at = _varint(message, at)
        elif key & 7 == 2:
            size, start = _varint(message, at)
            at = start + size
            yield key >> 3, message[start:at]
        else:
            at += {1: 8, 5: 4}[key & 7]
        if key < 8 or at > len(message):
            raise ValueError("not a field")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("not a number")


def _field(number: int, value: bytes) -> bytes:
    size, length = len(value), bytearray()
    while size >= 0x80:
        length.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([number << 3 | 2, *length, size]) + value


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


def _open(model: bytes, target: Target, optimise: bool) -> Any:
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
    """ONNX Runtime would end each string of a numpy string array at the first zero byte."""
    fed = (each.astype(object) if each.dtype.kind == "U" else each for each in inputs)
    return dict(zip(names, fed, strict=True))


class _Session(Kernel):
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._session = _open(graph.path.read_bytes(), target, optimise=True)
        self.inputs = [_spec(each) for each in self._session.get_inputs()]
        self.outputs = [_spec(each) for each in self._session.get_outputs()]
        self._names = [spec.name for spec in self.inputs]
        self._bad_argument = _library().capi.onnxruntime_pybind11_state.InvalidArgument

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        try:
            outputs = self._session.run(None, _fed(self._names, inputs))
        except self._bad_argument as error:
            raise InvalidInput(str(error)) from None
        return [_portable(output) for output in outputs]

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer]:
        """From a second run, with no operators fused and with every tensor as an output."""
        model = self._graph.path.read_bytes()
        ends = [(_names(each, _INPUT), _names(each, _OUTPUT)) for each in _nodes(memoryview(model))]
        shown = {spec.name for spec in self.outputs or ()}
        hidden = [name.encode() for _, made in ends for name in made if name not in shown]
        added = b"".join(_field(_GRAPH_OUTPUT, _field(_VALUE_NAME, name)) for name in hidden)
        # Protobuf merges a message that comes twice.
        second = _open(model + _field(_GRAPH, added), self._target, optimise=False)
        names = [each.name for each in second.get_outputs() if _is_array(each.type)]
        results = map(_portable, second.run(names, _fed(self._names, inputs)))
        values = {
            name: (TensorSpec(name, value.dtype.name, value.shape), value)
            for name, value in zip([*self._names, *names], [*inputs, *results], strict=True)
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
