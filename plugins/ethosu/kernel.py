"""The custom operator `ethos-u`: copy the inputs into the arena, run, and copy the outputs out."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu import tracing
from inferd.plugins.ethosu.compiled import OPERATOR, Placed, Program
from inferd.plugins.ethosu.devices import EmulatedJob, Npu, loading
from inferd.sdk import InvalidInput
from inferd.sdk.kinds import Empty, Graph, Kernel, Layer, Layers, Node, Target, register_layers

_REGIONS = 4  # the operator's inputs that come before its tensors


@register_layers(name="ethos-u", api="1.0")
class EthosU(Layers):
    """Runs the parts of a model that Vela has compiled."""

    devices = ("ethos-u", "ethos-u-emulator")

    def load(self, node: Node, graph: Graph, target: Target) -> Kernel:
        assert isinstance(target.device, Npu)
        with loading():
            return _Kernel(node, graph, target.device)


class _Kernel(Kernel):
    def __init__(self, node: Node, graph: Graph, device: Npu) -> None:
        self._node, self._device, self._program = node, device, Program.of(node)
        parts = [each for each in graph.nodes if each.operator == OPERATOR]
        self._stream = parts.index(node)
        # Several parts may each write a piece of a join. A dump has it when the last is done.
        later = {tensor for part in parts[self._stream + 1 :] for tensor in part.outputs}
        placed = zip(node.outputs, self._program.outputs, strict=True)
        self._finished = [place for tensor, place in placed if tensor not in later]
        self._job = device.job(node, self._program)
        # Variables are kept here between runs, because sessions share the arena.
        self._variables = {
            tensor.spec: np.full(tensor.shape, tensor.spec.zero_point, tensor.spec.dtype)
            for tensor in self._program.inputs
            if tensor.variable
        }

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        program, arena = self._program, self._job.arena
        for tensor, given in zip(program.inputs, inputs[_REGIONS:], strict=True):
            value = self._variables[tensor.spec] if tensor.variable else given
            if value is None:
                raise InvalidInput(f"nothing in the model writes {tensor.spec.name!r}")
            if value.shape != tensor.shape:
                raise InvalidInput(
                    f"the model is compiled for {tensor.spec.name!r} of shape {tensor.shape}, "
                    f"not {value.shape}"
                )
            _view(tensor, arena)[...] = value
        self._job.run()
        for tensor in program.inputs:
            if tensor.variable:
                self._variables[tensor.spec][...] = _view(tensor, arena)
        results = [empty(tensor.shape, tensor.spec.dtype) for tensor in program.outputs]
        for tensor, result in zip(program.outputs, results, strict=True):
            result[...] = _view(tensor, arena)
        return results

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer] | None:
        """Repeats the run, an operation at a time. Hardware cannot be watched."""
        job, program, origin = self._job, self._program, self._device.origin
        if not isinstance(job, EmulatedJob):
            return None
        given = [(tensor.spec, _view(tensor, job.earlier).copy()) for tensor in program.inputs]
        results = [(tensor.spec, _view(tensor, job.arena).copy()) for tensor in self._finished]
        return tracing.layers(job.replay, self._node, given, results, origin, self._stream)


def _view(tensor: Placed, arena: NDArray[np.uint8]) -> NDArray[Any]:
    return np.ndarray(tensor.shape, tensor.spec.dtype, arena, tensor.offset)
