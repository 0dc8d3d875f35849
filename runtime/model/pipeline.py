"""Running a model's parts in turn."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any, Literal
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.ipc.errors import LoadFailed, PluginError
from inferd.ipc.strings import padded
from inferd.runtime.model.choice import LAYERS
from inferd.runtime.model.runs import Audience, Part, PartRun
from inferd.runtime.model.signature import Signature, fits
from inferd.sdk.kinds import Empty, Graph, Kernel, Tensor, describe
from inferd.sdk.plugin import Plan, PluginSession, Request, TensorSpec


class _Step:
    """A part, with what its kernel takes and gives."""

    def __init__(self, part: Part, model: Graph) -> None:
        node = part.graph.nodes[0] if part.backend == LAYERS else None
        self.part = part
        self.name = node.operator if node else part.backend
        self.inputs: Sequence[Tensor | None] = node.inputs if node else part.graph.inputs
        self.outputs = node.outputs if node else part.graph.outputs
        self.is_last_stop = any(tensor in model.outputs for tensor in self.outputs)
        # A file's sizes hold only if no input is free, or if it marks the free ones throughout.
        fixed = all(t.spec.shape is not None and None not in t.spec.shape for t in model.inputs)
        self._promised = [
            spec
            if node and spec.shape and (fixed or None in spec.shape)
            else TensorSpec(spec.name, spec.dtype, None)
            for spec in (tensor.spec for tensor in self.outputs)
        ]

    def check(self, results: Sequence[Any]) -> None:
        """The next part would take a wrong shape as a new size, and compute on."""
        if not isinstance(results, list | tuple) or len(results) != len(self._promised):
            raise PluginError(f"{self.name} must return a list of {len(self._promised)} arrays")
        for result, spec in zip(results, self._promised, strict=True):
            if not isinstance(result, np.ndarray | np.generic):
                given = f"a {type(result).__name__}"
            elif _dtype_of(padded(result)) != spec.dtype or not fits(result.shape, spec):
                given = f"{result.dtype.name} of shape {result.shape}"
            else:
                continue
            raise PluginError(f"{self.name} gave {given} for {spec.name!r}, not {describe(spec)}")


def _dtype_of(array: NDArray[Any] | np.generic) -> str:
    return {"S": "bytes", "U": "str"}.get(array.dtype.kind, array.dtype.name)


def _named(specs: Sequence[TensorSpec], names: Sequence[str]) -> Sequence[TensorSpec]:
    """Clients go by names, which a model that was stripped for size has lost."""
    if len(names) == len(specs):
        specs = [replace(spec, name=name) for spec, name in zip(specs, names, strict=True)]
    uses = Counter(spec.name for spec in specs)
    return [
        spec if uses[spec.name] == 1 else replace(spec, name=f"{spec.name}#{position}")
        for position, spec in enumerate(specs)
    ]


class Pipeline:
    """The `Model` that plugins get.

    `state` is None for a model that has none. One that keeps it has kernels for each session.
    `prefix` goes before the names in a dump.
    """

    def __init__(
        self,
        graph: Graph,
        parts: Sequence[Part],
        plan: Plan,
        state: Literal["keep", "reset"] | None,
        empty: Empty | None,
        prefix: str,
        audience: Audience | None,
    ) -> None:
        self.plan, self.stateful, self._prefix = plan, state == "keep", prefix
        self._graph, self._empty, self._whole = graph, empty, parts[0].whole
        self._steps = [_Step(part, graph) for part in parts]
        self.backend = "+".join(dict.fromkeys(step.name for step in self._steps))
        self._unused: list[Kernel] | None = self._load()
        self._audience = audience
        self._shared = [] if state else self._unused
        self._spent: list[Kernel] = []  # those of the latest run, if each run starts afresh
        self._sessions: WeakKeyDictionary[PluginSession, list[Kernel]] = WeakKeyDictionary()
        own = self._unused[0] if self._whole else Kernel()
        self.inputs = _named(own.inputs or [t.spec for t in graph.inputs], graph.input_names)
        self.outputs = _named(own.outputs or [t.spec for t in graph.outputs], graph.output_names)
        self.signature_of = partial(
            Signature, optional=own.optional, defaults=own.defaults, lenient=own.lenient
        )
        read = [] if self._whole else [*graph.outputs, *(t for s in self._steps for t in s.inputs)]
        try:
            self._signature = self.signature_of(self.inputs)
            self._constants = {t: t.value for t in read if t and t.data is not None}
        except (TypeError, ValueError) as error:
            raise LoadFailed(f"one of its tensors cannot be a numpy array: {error}") from None

    def run(self, inputs: Sequence[Any], request: Request | None = None) -> list[NDArray[Any]]:
        arrays = self._signature.check(inputs)
        kernels = self._shared or self._kernels_of(request)
        handing_out = self._empty or (np.empty if request is None else request.empty)
        if self._whole:
            return list(self._run_step(0, kernels[0], arrays, handing_out, request))
        values: dict[Tensor | None, Any] = {None: None}
        values.update(self._constants.items())
        values.update(zip(self._graph.inputs, arrays, strict=True))
        for at, (step, kernel) in enumerate(zip(self._steps, kernels, strict=True)):
            taken = [values.get(tensor) for tensor in step.inputs]
            empty = handing_out if step.is_last_stop else self._empty or np.empty
            gave = self._run_step(at, kernel, taken, empty, request)
            values.update(zip(step.outputs, gave, strict=True))
            for tensor in step.part.spent:
                del values[tensor]
        return [values[tensor] for tensor in self._graph.outputs]

    def forget(self, session: PluginSession) -> None:
        """Kernels that can be reset serve the next request that needs new ones."""
        kernels = self._sessions.pop(session, None)
        if kernels and not self._unused and all(kernel.reset() for kernel in kernels):
            self._unused = kernels

    def trim(self) -> None:
        for kernels in (self._unused or (), self._spent, *self._sessions.values()):
            for kernel in kernels:
                kernel.trim()

    def _run_step(
        self, at: int, kernel: Kernel, taken: Sequence[Any], empty: Empty, request: Request | None
    ) -> Sequence[NDArray[Any]]:
        step, start = self._steps[at], monotonic()
        gave = kernel.run(taken, empty)
        if not self._whole:
            step.check(gave)
            gave = [np.asarray(padded(each)) for each in gave]
        if self._audience:
            end = monotonic()
            if self._whole:
                name, ins, outs = step.name, [*zip(self.inputs, taken, strict=False)], self.outputs
            else:
                name, outs = f"{at}:{step.name}", [tensor.spec for tensor in step.outputs]
                pairs = zip(step.inputs, taken, strict=True)
                ins = [(tensor.spec, each) for tensor, each in pairs if tensor and each is not None]
            names, made = (self._prefix, name, step.name), [*zip(outs, gave, strict=False)]
            run = PartRun(request, step.part, *names, kernel, taken, ins, made, start, end)
            self._audience.on_part(run)
        return gave

    def _load(self) -> list[Kernel]:
        return [step.part.load() for step in self._steps]

    def _kernels_of(self, request: Request | None) -> list[Kernel]:
        if not self.stateful:
            self._spent, self._unused = self._unused or self._renewed(self._spent), None
            return self._spent
        if request is not None and request.session in self._sessions:
            return self._sessions[request.session]
        kernels, self._unused = self._unused or self._load(), None
        if request is not None:
            self._sessions[request.session] = kernels
        return kernels

    def _renewed(self, kernels: Sequence[Kernel]) -> list[Kernel]:
        pairs = zip(self._steps, kernels, strict=True)
        return [kernel if kernel.reset() else step.part.load() for step, kernel in pairs]
