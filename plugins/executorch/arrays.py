"""The few operators that an exporter leaves around an NPU's part, in numpy.

With them, such a file needs neither ExecuTorch nor torch. An array here has its tensor's shape
whatever the order in memory, so that a change of that order alone is no work.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.executorch.reader import VIEW, Instruction, Method
from inferd.plugins.executorch.values import TYPES, Value
from inferd.sdk.kinds import Empty, Graph, Kernel, Layer, Node, Tensor

#: Reads the first array, and fills the second.
Step = Callable[[NDArray[Any], NDArray[Any]], object]

_QUANTISED = ("int8", "uint8", "int16", "uint16")  # float32 holds each of their values
_QUANTISERS = ("quantized_decomposed", "cortex_m")
_RESHAPES = {"aten::view_copy", "aten::squeeze_copy", "aten::unsqueeze_copy", "aten::alias_copy"}
_RESHAPES |= {"aten::clone", "dim_order_ops::_clone_dim_order", "dim_order_ops::_to_dim_order_copy"}


def step_for(node: Node) -> Step | None:
    """None if this use of the operator is beyond numpy, or its arguments make no sense."""
    assert isinstance(node, Instruction)
    if len(node.outputs) != 1 or not node.inputs or not (source := node.inputs[0]):
        return None
    (result,), operator = node.outputs, node.operator.partition(".")[0]
    ends = source, result
    if source.is_constant or not all(e.is_fixed and e.spec.dtype in TYPES.values() for e in ends):
        return None
    types = source.spec.dtype, result.spec.dtype
    numbers = (each.value for each in node.inputs[1:] if each and not each.is_tensor)  # no weights
    arguments = [each.tolist() for each in numbers if each is not None]
    if node.operator in (f"{each}::quantize_per_tensor.out" for each in _QUANTISERS):
        fits = types[0] == "float32" and types[1] in _QUANTISED and source.bounds == result.bounds
        return _quantiser(arguments, result) if fits else None
    if node.operator in (f"{each}::dequantize_per_tensor.out" for each in _QUANTISERS):
        fits = types[0] in _QUANTISED and types[1] == "float32" and source.bounds == result.bounds
        return _dequantiser(arguments) if fits else None
    if types[0] != types[1] or math.prod(source.bounds) != math.prod(result.bounds):
        return None
    if operator == "aten::permute_copy":
        return _permuter(arguments, source, result)
    if operator in _RESHAPES or (operator == VIEW and all(map(_is_contiguous, ends))):
        return lambda x, out: np.copyto(out, x.reshape(out.shape))
    return None


def _quantiser(arguments: Sequence[Any], result: Value) -> Step | None:
    """As ExecuTorch's kernel: by the reciprocal in float32, with halves to the even side."""
    limits = np.iinfo(result.spec.dtype)
    match arguments:
        case [float(scale), int(zero_point), int(least), int(most), *_] if (
            _is_scale(scale) and limits.min <= least <= most <= limits.max
        ):
            factor = np.float32(1) / np.float32(scale)
        case _:
            return None

    def quantise(x: NDArray[Any], out: NDArray[Any]) -> None:
        with np.errstate(over="ignore"):
            steps = np.multiply(x, factor, out=np.empty(x.shape, np.float32))
        np.rint(steps, out=steps)
        steps += np.float32(zero_point)
        np.fmax(steps, least, out=steps)  # which also turns a NaN into a number
        np.minimum(steps, most, out=out, casting="unsafe")

    return quantise


def _dequantiser(arguments: Sequence[Any]) -> Step | None:
    match arguments:
        case [float(scale), int(zero_point), *_] if _is_scale(scale):
            factor, offset = np.float32(scale), np.float32(zero_point)
            return lambda x, out: np.multiply(
                np.subtract(x, offset, out=out, dtype=np.float32), factor, out=out
            )
    return None


def _permuter(arguments: Sequence[Any], source: Value, result: Value) -> Step | None:
    rank = len(source.bounds)
    match arguments:
        case [list(given)] if rank and all(isinstance(each, int) for each in given):
            axes = [each % rank for each in given]
            shape = tuple(source.bounds[axis] for axis in axes)
            if sorted(axes) == list(range(rank)) and shape == result.bounds:
                return lambda x, out: np.copyto(out, x.transpose(axes))
    return None


def _is_scale(scale: float) -> bool:
    return 2.0**-126 <= scale < 2.0**127


def _is_contiguous(value: Value) -> bool:
    return list(value.order) == sorted(value.order)


class ArrayKernel(Kernel):
    def __init__(self, graph: Graph) -> None:
        assert isinstance(graph, Method)
        self._graph = graph
        self._steps = [
            (step, node.inputs[0], result, result in graph.outputs)
            for node in graph.nodes
            if (step := step_for(node))
            for result in node.outputs
        ]

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        arrays = self._arrays(inputs, empty)
        return [arrays[each] for each in self._graph.outputs]

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer]:
        arrays = self._arrays(inputs, np.empty)
        for node in self._graph.nodes:
            taken, made = (
                [(each.spec, arrays[each]) for each in side if each and each in arrays]
                for side in (node.inputs, node.outputs)
            )
            yield Layer(node.name, node.operator, "numpy", taken, made)

    def _arrays(self, inputs: Sequence[Any], empty: Empty) -> dict[Tensor | None, NDArray[Any]]:
        arrays: dict[Tensor | None, NDArray[Any]] = {}
        arrays.update(zip(self._graph.inputs, inputs, strict=True))
        for step, source, result, leaves in self._steps:
            arrays[result] = (empty if leaves else np.empty)(result.bounds, result.spec.dtype)
            step(arrays[source], arrays[result])
        return arrays
