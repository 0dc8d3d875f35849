"""State that the service carries: outputs that become inputs of the session's next request."""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import InvalidInput, LoadFailed
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.config.tables import suggest
from inferd.runtime.model.pipeline import Pipeline
from inferd.sdk.kinds import describe
from inferd.sdk.plugin import PluginSession, Request, TensorSpec


@dataclass
class _State:
    """One session's state. An empty one stands for zeros."""

    requests: deque[int]  # the ids of the latest that have advanced it
    now: Sequence[NDArray[Any]] = ()
    before: Sequence[NDArray[Any]] | None = None  # as the latest request found it, if known

    def advance(self, request_id: int, following: Sequence[NDArray[Any]]) -> None:
        if not self.requests or self.requests[-1] != request_id:  # a plugin may run it twice
            self.requests.append(request_id)
            self.before = self.now
        self.now = following


class FedBack:
    """A `Model` without the outputs and inputs that the engine's `feedback` pairs."""

    stateful = True

    def __init__(self, model: Pipeline, engine: EngineConfig) -> None:
        self.backend, self.plan, self.trim = model.backend, model.plan, model.trim
        self._model, pairs = model, engine.feedback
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
        self._states: WeakKeyDictionary[PluginSession, _State] = WeakKeyDictionary()
        self._most_in_flight = engine.max_in_flight
        self.plan.notes.extend(f"the output {a!r} is fed back to {b!r}" for a, b in pairs.items())

    def run(self, inputs: Sequence[Any], request: Request | None = None) -> list[NDArray[Any]]:
        arrays = self._signature.check(inputs)
        if request is not None and (state := self._states.get(request.session)) and state.now:
            return self._step(arrays, state.now, request)
        return self._step(arrays, self._zeros(self._batch_size(arrays)), request)

    def forget(self, session: PluginSession) -> None:
        self._states.pop(session, None)
        self._model.forget(session)

    def undo(self, session: PluginSession, request_id: int) -> bool:
        """Take back a request whose caller has not got its answer.

        False means that this is too late, because later requests have built on it.
        """
        state = self._states.get(session)
        if state is None or request_id not in state.requests:
            return True
        # A stream stands here twice if another request has run between two of its chunks.
        is_built_on = state.requests.index(request_id) < len(state.requests) - 1
        if state.before is None or is_built_on or self._model.stateful:
            return False
        state.requests.pop()
        state.now, state.before = state.before, None
        return True

    def _step(
        self, arrays: Sequence[Any], state: Sequence[NDArray[Any]], request: Request | None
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
            if request.session not in self._states:
                self._states[request.session] = _State(deque(maxlen=self._most_in_flight))
            self._states[request.session].advance(request.id, following)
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
