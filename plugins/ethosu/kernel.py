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
        self._stream = [each for each in graph.nodes if each.operator == OPERATOR].index(node)
        self._job = device.job(node, self._program)
        # Variables are kept here between runs, because sessions share the arena.
        self._state = self._earlier = {
            at: np.full(each.shape, each.spec.zero_point, each.spec.dtype)
            for at, each in enumerate(self._program.inputs)
            if each.variable
        }

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        self._fill(inputs, self._state)
        self._job.run()
        state = {at: self._view(self._program.inputs[at]).copy() for at in self._state}
        self._earlier, self._state = self._state, state
        results = []
        for tensor in self._program.outputs:
            results.append(empty(tensor.shape, tensor.spec.dtype))
            results[-1][...] = self._view(tensor)
        return results

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer] | None:
        """Repeats the run, an operation at a time. Hardware cannot be watched."""
        if not isinstance(self._job, EmulatedJob):
            return None
        self._fill(inputs, self._earlier)
        program, origin = self._program, self._device.origin
        given = [(tensor.spec, self._view(tensor).copy()) for tensor in program.inputs]
        results = [(tensor.spec, self._view(tensor)) for tensor in program.outputs]
        return tracing.layers(self._job, self._node, given, results, origin, self._stream)

    def _fill(self, inputs: Sequence[Any], state: dict[int, NDArray[Any]]) -> None:
        for at, tensor in enumerate(self._program.inputs):
            value = state.get(at, inputs[_REGIONS + at])
            if value is None:
                raise InvalidInput(f"nothing in the model writes {tensor.spec.name!r}")
            if value.shape != tensor.shape:
                raise InvalidInput(
                    f"the model is compiled for {tensor.spec.name!r} of shape {tensor.shape}, "
                    f"not {value.shape}"
                )
            self._view(tensor)[...] = value

    def _view(self, tensor: Placed) -> NDArray[Any]:
        return np.ndarray(tensor.shape, tensor.spec.dtype, self._job.arena, tensor.offset)
