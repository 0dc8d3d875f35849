"""The custom operator SoftClip: y = limit * tanh(x / limit)."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.kinds import Empty, Graph, Kernel, Layers, LoadFailed, Node, Target, register_layers


@register_layers(name="SoftClip", api="1.0")
class SoftClip(Layers):
    """Bends values smoothly towards a limit."""

    def load(self, node: Node, graph: Graph, target: Target) -> Kernel:
        if [tensor and tensor.spec.dtype for tensor in node.inputs] != ["float32"]:
            raise LoadFailed(f"SoftClip takes one float32 tensor, and {node.name!r} gives others")
        if len(node.options) != 4:
            raise LoadFailed(f"the options of {node.name!r} must be its limit, as a float32")
        return SoftClipKernel(*struct.unpack("<f", node.options))


class SoftClipKernel(Kernel):
    def __init__(self, limit: float) -> None:
        self.limit = limit

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        (x,) = inputs
        y = np.tanh(x / self.limit, out=empty(x.shape, x.dtype))
        y *= self.limit
        return [y]
