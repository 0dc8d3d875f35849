"""The `ethos-u` operators of a model that Vela has compiled.

Such an operator's first four inputs are its payload and its three memory regions: the constants,
the arena and the fast scratch. Its other inputs, and its outputs, lie inside the arena, often on
top of each other. All operators of a model share the three regions. An input that the commands do
not read, such as the size of a transposed convolution, has no place.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.plugins.tflite.types import PLAIN
from inferd.sdk import InvalidInput
from inferd.sdk.kinds import Graph, Node, Tensor, TensorSpec

OPERATOR = "ethos-u"

#: The numbers of the regions.
CONSTANTS, ARENA, FAST = range(3)

#: The memory that a job's inputs and outputs lie in, by region.
Regions = Mapping[int, NDArray[np.uint8]]


@dataclass(frozen=True)
class Placed:
    """A tensor in the NPU's memory."""

    tensor: Tensor
    shape: tuple[int, ...]
    offset: int
    size: int  # in bytes
    region: int = ARENA
    order: tuple[int, ...] = ()  # of its axes in memory, if not their own

    @property
    def spec(self) -> TensorSpec:
        return self.tensor.spec

    @property
    def variable(self) -> bool:
        """The NPU updates it, and expects it back in the next run."""
        return self.tensor.variable

    def view(self, regions: Regions) -> NDArray[Any]:
        shape = [self.shape[axis] for axis in self.order] or self.shape
        stored: NDArray[Any] = np.ndarray(shape, self.spec.dtype, regions[self.region], self.offset)
        return stored.transpose(np.argsort(self.order)) if self.order else stored


@dataclass(frozen=True)
class Program:
    """What the NPU runs as one job, such as an `ethos-u` operator."""

    payload: Payload
    payload_bytes: memoryview  # with the header, as Arm's bare-metal driver takes it
    constants: memoryview
    arena_size: int
    fast_size: int  # 0 if the arena serves as fast scratch too
    inputs: Sequence[Placed]
    outputs: Sequence[Placed]
    apart: Mapping[int, int] = field(default_factory=dict)  # the sizes of further regions

    @classmethod
    def of(cls, node: Node) -> "Program":
        tensors = [tensor for tensor in node.inputs if tensor is not None]
        if len(tensors) < max(len(node.inputs), 4) or tensors[0].data is None:
            raise InvalidInput("an ethos-u operator lacks its payload, constants or scratch")
        payload, constants, arena, fast, *inputs = tensors
        assert payload.data is not None
        if (parsed := Payload.parse(payload.data)).separate_ends:
            raise InvalidInput(
                "TFLite models compiled with --separate-io-regions are not supported"
            )
        return cls(
            parsed,
            payload.data,
            constants.data or memoryview(b""),
            math.prod(shape_of(arena)),
            0 if fast is arena else math.prod(shape_of(fast)),
            [place(tensor, node) for tensor in inputs if tensor.offset is not None],
            [place(tensor, node) for tensor in node.outputs],
        )


def programs(graph: Graph) -> list[Program]:
    """In the order in which they run. A model that is not compiled has none."""
    found = [Program.of(node) for node in graph.nodes if node.operator == OPERATOR]
    if len({program.arena_size for program in found}) > 1:
        raise InvalidInput("its ethos-u operators disagree on the size of their arena")
    return found


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Vela compiles a free dimension as 1."""
    return tuple(1 if size is None else size for size in tensor.spec.shape or ())


def place(tensor: Tensor, part: Node) -> Placed:
    """Where a tensor is in the arena of this `ethos-u` operator."""
    name, shape, arena = tensor.spec.name, shape_of(tensor), part.inputs[2]
    assert arena is not None
    if tensor.offset is None:
        raise InvalidInput(f"the model's OfflineMemoryAllocation has no offset for {name!r}")
    if tensor.spec.dtype not in PLAIN:
        raise InvalidInput(f"the NPU's tensor {name!r} has the type {tensor.spec.dtype}")
    offset, room = tensor.offset - (arena.offset or 0), math.prod(shape_of(arena))
    size = math.prod(shape) * np.dtype(tensor.spec.dtype).itemsize
    if not 0 <= offset <= room - size:
        raise InvalidInput(
            f"the tensor {name!r}, {size} bytes at {offset}, lies outside the arena of {room} bytes"
        )
    return Placed(tensor, shape, offset, size)
