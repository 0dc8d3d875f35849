"""The operators that run on an Ethos-U: TFLite's `ethos-u`, and ExecuTorch's `EthosUBackend`.

Vela plans a TFLite model for one arena, in which every tensor stays from its first write to its
last read. So what the NPU has written is left there, and only what comes from outside is copied
in. A part's list of outputs is not to be trusted: several parts may fill a join that only the
first one names. A result is therefore copied out again after the last part that precedes its
reader.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.device import tracing
from inferd.plugins.ethosu.device.compiled import OPERATOR, Placed, Program, place
from inferd.plugins.ethosu.device.devices import EmulatedJob, Job, Npu, loading
from inferd.sdk import InvalidInput
from inferd.sdk.kinds import (
    Empty,
    Graph,
    Kernel,
    Layer,
    Layers,
    LoadFailed,
    Node,
    Target,
    Tensor,
    register_layers,
)


@register_layers(name="ethos-u", api="1.0")
class EthosU(Layers):
    """Runs the parts of a model that Vela has compiled."""

    devices = ("ethos-u", "ethos-u-emulator")

    def load(self, node: Node, graph: Graph, target: Target) -> Kernel:
        assert isinstance(target.device, Npu)
        with loading():
            return Part(node, graph, target.device)


@register_layers(name="EthosUBackend", api="1.0")
class EthosUBackend(Layers):
    """Runs the parts of a `.pte` file that are delegated to an Ethos-U."""

    devices = EthosU.devices

    def load(self, node: Node, graph: Graph, target: Target) -> Kernel:
        assert isinstance(target.device, Npu)
        if node not in target.device.programs:
            raise LoadFailed(f"its operator {node.operator} is not one of ExecuTorch's delegates")
        with loading():
            return DelegatedPart(node, graph, target.device)


class DelegatedPart(Kernel):
    def __init__(self, node: Node, graph: Graph, device: Npu) -> None:
        self._node, self._program, self._job = node, device.programs[node], device.job(node, graph)
        self._inputs = [each.view(self._job.regions) for each in self._program.inputs]
        self._outputs = [each.view(self._job.regions) for each in self._program.outputs]

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        for view, value in zip(self._inputs, inputs[1:], strict=True):  # after the part's own data
            view[...] = value
        self._job.run()
        results = [empty(view.shape, view.dtype) for view in self._outputs]
        for view, result in zip(self._outputs, results, strict=True):
            # The NPU's true is any byte but zero, and numpy's is one.
            result[...] = view.view(np.uint8) if view.dtype == bool else view
        return results

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer] | None:
        return _layers(self._job, self._node, self._program.inputs, self._program.outputs)


class Part(Kernel):
    def __init__(self, node: Node, graph: Graph, device: Npu) -> None:
        self._node, self._device, self._program = node, device, Program.of(node)
        parts = [each for each in graph.nodes if each.operator == OPERATOR]
        self._stream = parts.index(node)
        finishers = _finishers(graph)
        self._incoming = [
            (node.inputs.index(each.tensor), each)
            for each in self._program.inputs
            if each.variable or each.tensor not in finishers
        ]
        self._early = {tensor for tensor in node.outputs if finishers[tensor] is not node}
        self._finished = [place(t, node) for t, last in finishers.items() if last is node]
        self._late = [each for each in self._finished if each.tensor not in node.outputs]
        self._job = device.job(node, graph)
        self.reset()

    def reset(self) -> bool:
        """Variables are kept here between runs, because sessions share the arena."""
        self._variables = {
            tensor: np.full(tensor.shape, tensor.spec.zero_point, tensor.spec.dtype)
            for tensor in self._program.inputs
            if tensor.variable
        }
        return True

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        program, regions, unfinished = self._program, self._job.regions, self._device.unfinished
        for position, tensor in self._incoming:
            value = self._variables[tensor] if tensor.variable else inputs[position]
            if value is None:
                raise InvalidInput(f"nothing in the model writes {tensor.spec.name!r}")
            if value.shape != tensor.shape:
                raise InvalidInput(
                    f"the model is compiled for {tensor.spec.name!r} of shape {tensor.shape}, "
                    f"not {value.shape}"
                )
            tensor.view(regions)[...] = value
        self._job.run()
        for tensor, kept in self._variables.items():
            kept[...] = tensor.view(regions)
        results = [empty(tensor.shape, tensor.spec.dtype) for tensor in program.outputs]
        for tensor, result in zip(program.outputs, results, strict=True):
            result[...] = tensor.view(regions)
            if tensor.tensor in self._early:
                unfinished[tensor.tensor] = result
        for tensor in self._late:
            if (earlier := unfinished.pop(tensor.tensor, None)) is not None:
                earlier[...] = tensor.view(regions)
        return results

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer] | None:
        ends = self._program.inputs, self._finished
        return _layers(self._job, self._node, *ends, self._device.origin, self._stream)


def _layers(
    job: Job,
    node: Node,
    inputs: Sequence[Placed],
    outputs: Sequence[Placed],
    origin: tracing.Origin | None = None,
    stream: int = 0,
) -> Iterator[Layer] | None:
    """Repeats the run, an operation at a time. Hardware cannot be watched."""
    if not isinstance(job, EmulatedJob):
        return None
    given = [(tensor.spec, tensor.view(job.earlier).copy()) for tensor in inputs]
    results = [(tensor.spec, tensor.view(job.regions).copy()) for tensor in outputs]
    return tracing.layers(job.replay, node, given, results, origin, stream)


def _finishers(graph: Graph) -> dict[Tensor, Node]:
    """For each tensor that the NPU writes, the part after which it is certain to be whole."""
    finishers: dict[Tensor, Node] = {}
    unread: set[Tensor | None] = set()
    leaving = {t for node in graph.nodes if node.operator != OPERATOR for t in node.inputs}
    leaving.update(graph.outputs)
    for node in graph.nodes:
        if node.operator == OPERATOR:
            unread.update(leaving.intersection(node.outputs))
            finishers |= dict.fromkeys([*node.outputs, *filter(None, unread)], node)
        else:
            unread.difference_update(node.inputs)
    return finishers
