"""One run of one part of a model, as those who watch it see it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.ipc.strings import padded
from inferd.sdk.kinds import Graph, Kernel, Profile, Tensor
from inferd.sdk.plugin import Layer, Request, TensorSpec

Values = Sequence[tuple[TensorSpec, NDArray[Any]]]


@dataclass
class Part:
    backend: str
    graph: Graph
    load: Callable[[], Kernel]
    whole: bool = False
    spent: Sequence[Tensor] = ()  # inputs that no later part needs
    estimate: Callable[[], Profile | None] = lambda: None


class PartRun(NamedTuple):
    """Its arrays are only lent."""

    request: Request | None
    part: Part
    prefix: str  # of the names in its model
    name: str  # in a profile
    kernels: str  # in a dump
    kernel: Kernel
    taken: Sequence[Any]  # as the kernel got them
    inputs: Values
    outputs: Values
    start: float
    end: float

    def layers(self) -> Iterator[Layer]:
        """A generator, so that a failure in it is the dump's and not the request's."""
        layers, nodes = self.kernel.layers(self.taken), self.part.graph.nodes
        if layers is None and nodes:
            operator = "+".join(dict.fromkeys(node.operator for node in nodes))
            layers = [Layer(nodes[-1].name, operator, self.kernels, self.inputs, self.outputs)]
        yield from map(self._prefixed, layers or ())

    def _prefixed(self, layer: Layer) -> Layer:
        inputs, outputs = (
            [(replace(spec, name=self.prefix + spec.name), padded(v)) for spec, v in side]
            for side in (layer.inputs, layer.outputs)
        )
        name, part_of = self.prefix + layer.name, layer.part_of and self.prefix + layer.part_of
        return replace(layer, name=name, part_of=part_of, inputs=inputs, outputs=outputs)


class Audience(Protocol):
    """Whom a model tells of its runs. It is false while nobody watches."""

    def __bool__(self) -> bool: ...

    def on_part(self, run: PartRun) -> None: ...
