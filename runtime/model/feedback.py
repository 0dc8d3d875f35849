"""State that the service carries: outputs that become inputs of the session's next request."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput, LoadFailed
from inferd.runtime.config.tables import suggest
from inferd.runtime.model.pipeline import Pipeline
from inferd.sdk.kinds import describe
from inferd.sdk.plugin import PluginSession, Request, TensorSpec


class FedBack:
    """A `Model` without the tensors that `pairs` names, each output with its input."""

    stateful = True

    def __init__(self, model: Pipeline, pairs: Mapping[str, str]) -> None:
        self.backend, self.plan, self.trim = model.backend, model.plan, model.trim
        self._model, self.observe = model, model.observe
        self._sources = [_position(name, model.outputs, "output") for name in pairs]
        targets = [_position(name, model.inputs, "input") for name in pairs.values()]
        self._specs = [model.inputs[at] for at in targets]
        for source, spec in zip(self._sources, self._specs, strict=True):
            if self._specs.count(spec) > 1:
                raise LoadFailed(f"feedback: two outputs would become the input {spec.name!r}")
            _check_pair(model.outputs[source], spec)
        given = [at for at in range(len(model.inputs)) if at not in targets]
        self._shown = [at for at in range(len(model.outputs)) if at not in self._sources]
        self.inputs: Sequence[TensorSpec] = [model.inputs[at] for at in given]
        self.outputs: Sequence[TensorSpec] = [model.outputs[at] for at in self._shown]
        self._signature = model.signature_of(self.inputs)
        self._order = [(given + targets).index(at) for at in range(len(model.inputs))]
        self._states: WeakKeyDictionary[PluginSession, list[NDArray[Any]]] = WeakKeyDictionary()
        self.plan.notes.extend(f"the output {a!r} is fed back to {b!r}" for a, b in pairs.items())

    def run(self, inputs: Sequence[Any], request: Request | None = None) -> list[NDArray[Any]]:
        arrays = self._signature.check(inputs)
        if request is not None and (state := self._states.get(request.session)):
            return self._step(arrays, state, request)
        return self._step(arrays, self._zeros(self._batch_size(arrays)), request)

    def forget(self, session: PluginSession) -> None:
        self._states.pop(session, None)
        self._model.forget(session)

    def _step(
        self, arrays: Sequence[Any], state: list[NDArray[Any]], request: Request | None
    ) -> list[NDArray[Any]]:
        count = len(self.inputs)
        values = [*arrays[:count], *state]
        results = self._model.run([*map(values.__getitem__, self._order), *arrays[count:]], request)
        following = [results[at].copy() for at in self._sources]  # out of the client's memory
        for spec, old, new in zip(self._specs, state, following, strict=True):
            if old.shape != new.shape:
                raise InvalidInput(
                    f"feedback: the state {spec.name!r} must keep its shape, and these inputs "
                    f"would change it from {old.shape} to {new.shape}"
                )
        if request is not None:
            self._states[request.session] = following
        return [*map(results.__getitem__, self._shown)]

    def _batch_size(self, arrays: Sequence[Any]) -> int:
        """What a state's free dimension is. Some models put time before the batch.

        The smallest size is tried first, because a batch of 1 would broadcast to a larger state.
        """
        free = any(None in (spec.shape or ()) for spec in self._specs)
        first = getattr(arrays[0], "shape", ()) if free and arrays else ()
        sizes = sorted({1, *(first[:-1][:2] or first)})
        for size in sizes if len(sizes) > 1 else ():
            with suppress(InvalidInput):
                self._step(arrays, self._zeros(size), None)
                return size
        return 1

    def _zeros(self, size: int) -> list[NDArray[Any]]:
        return [
            np.full([size if n is None else n for n in s.shape or ()], s.zero_point, s.dtype)
            for s in self._specs
        ]


def _position(name: str, specs: Sequence[TensorSpec], side: str) -> int:
    names = [spec.name for spec in specs]
    if name not in names:
        raise LoadFailed(f"feedback: it has no {side} {name!r}; {suggest(name, names)}")
    return names.index(name)


def _check_pair(output: TensorSpec, state: TensorSpec) -> None:
    made, taken = output.shape, state.shape
    if taken is None or taken.count(None) > 1 or np.dtype(state.dtype).kind not in "biufc":
        problem = "the input must hold numbers, with at most one free dimension, to start as zeros"
    elif output.dtype != state.dtype:
        problem = "their types differ"
    elif made is not None and (
        len(made) != len(taken)
        or any(a != b and None not in (a, b) for a, b in zip(made, taken, strict=True))
    ):
        problem = "their shapes differ"
    elif (output.scale, output.zero_point) != (state.scale, state.zero_point):
        problem = (
            f"their scales and zero points differ: {output.scale} and {output.zero_point}, "
            f"against {state.scale} and {state.zero_point}"
        )
    else:
        return
    raise LoadFailed(
        f"feedback: the output {output.name!r} ({describe(output)}) cannot become the input "
        f"{state.name!r} ({describe(state)}): {problem}"
    )
