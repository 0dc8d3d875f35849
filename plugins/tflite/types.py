"""TFLite's types of tensor, as numpy's. Each is exact, or refused by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput
from inferd.sdk.kinds import Graph, LoadFailed, Tensor, TensorSpec

PLAIN = {"bool", "bytes", "float16", "float32", "float64", "complex64", "complex128"}
PLAIN |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}

#: Two to a byte in the model, and one to a byte for clients. Each with its range.
PACKED = {"int4": (-8, 7), "uint4": (0, 15)}


def check(graph: Graph) -> None:
    for tensor in (*graph.inputs, *graph.outputs):
        if (dtype := tensor.spec.dtype) not in PLAIN and dtype not in PACKED:
            raise LoadFailed(f"tensor {tensor.spec.name!r} has the type {dtype}, which numpy lacks")
    for node in graph.nodes:
        state = node.inputs[-1] if node.operator == "SVDF" and node.inputs else None
        if state and state.spec.dtype == "int8":  # LiteRT would write 16 bits for each element
            raise LoadFailed(f"SVDF {node.name!r} has a state of int8, and LiteRT needs int16")


def spec(detail: dict[str, Any], tensor: Tensor) -> TensorSpec:
    """LiteRT shows a scalar and a tensor of unknown rank alike."""
    scale, zero_point = detail["quantization"]
    sizes = tuple(None if size < 0 else int(size) for size in detail["shape_signature"])
    shape = sizes if sizes or tensor.spec.shape is not None else None
    dtype = np.dtype(detail["dtype"]).name
    return TensorSpec(detail["name"], dtype, shape, float(scale) or None, int(zero_point))


def check_ranges(packed: Sequence[tuple[int, TensorSpec]], inputs: Sequence[Any]) -> None:
    """LiteRT would keep the low bits of any value."""
    for position, each in packed:
        low, high = PACKED[each.dtype]
        if ((inputs[position] < low) | (inputs[position] > high)).any():
            raise InvalidInput(f"input {each.name!r} is {each.dtype}, from {low} to {high}")


def unpacked(view: NDArray[Any]) -> NDArray[Any]:
    """LiteRT's view has the tensor's shape, and so runs on past its bytes."""
    pairs = view.reshape(-1)[: (view.size + 1) // 2]
    halves: NDArray[Any] = np.stack([pairs << 4 >> 4, pairs >> 4], axis=1)
    return halves.reshape(-1)[: view.size].reshape(view.shape)
