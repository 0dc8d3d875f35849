"""Finding out whether a model can answer, without knowing what its inputs mean.

A made-up input that fails seldom proves anything: sizes may have to agree, and numbers to be
indices. What proves a fault is the failure of an input that the model has answered before. So the
first one that it answers is remembered, be it made up or a caller's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from random import Random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.model import operators
from inferd.sdk import InvalidInput, LimitExceeded, PluginError
from inferd.sdk.plugin import DataInfo, Model, TensorSpec, decode

MAX_KEPT = 2**20  # bytes of a caller's request
MAX_MADE_UP = 2**24  # elements

_SIZES = (1, 32)  # of free axes but the first. They are small, since every start pays for them.
_FILLS = (1.0, 0.0, None)  # of real numbers. None is noise.

Maker = Callable[[], Sequence[Any]]


class Trial:
    """The check of one model. Its runs belong to no session, so they change nobody's state."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._searched = False
        self.answered: Maker | None = None  # makes inputs that the model has answered

    def remember(self, message: DataInfo) -> None:
        """Keep a request that was answered, for a model that nothing made up has suited."""
        if message.length <= MAX_KEPT:
            self.answered = partial(decode, bytes(message))

    def check(self) -> None:
        if self.answered:
            try:
                self._model.run(self.answered())
            except Exception as error:
                raise PluginError(
                    f"the model fails on an input that it once took: {error}"
                ) from None
        elif not self._searched:
            self._search()
            self._searched = True
            self._model.trim()  # an engine that nobody calls yet should not hold a run's memory

    def _search(self) -> None:
        errors = []
        for make in self._makers():
            try:
                self._model.run(make())
            except Exception as error:
                errors.append(error)
            else:
                self.answered = make
                return
        if errors and all(map(self._is_the_models_fault, errors)):
            raise PluginError(f"the model fails whatever its inputs hold: {errors[0]}")

    def _makers(self) -> Iterator[Maker]:
        specs = self._model.inputs
        if operators.find(self._model, operators.LOOPS):  # which may never end on such inputs
            return
        if any(spec.shape is None or spec.dtype == "object" for spec in specs):
            return
        for size in _SIZES if _has_free(specs, 1) else _SIZES[:1]:
            if sum(math.prod(_shape(spec, size)) for spec in specs) <= MAX_MADE_UP:
                for fill in _FILLS if any(map(_is_real, specs)) else _FILLS[:1]:
                    yield partial(_made_up, specs, size, fill)

    def _is_the_models_fault(self, error: Exception) -> bool:
        """Whether no caller could have done better: sizes are given, and values cannot matter."""
        model = self._model
        if not all(map(_is_real, model.inputs)) or operators.find(model, operators.STEERING):
            return False
        if isinstance(error, InvalidInput | LimitExceeded | MemoryError):
            return not (_has_free(model.inputs, 0) or operators.has_custom(model))
        return not _has_free(model.inputs, 1)  # the runtime itself does not blame the inputs


def _made_up(specs: Sequence[TensorSpec], size: int, fill: float | None) -> list[NDArray[Any]]:
    """Integers are 1, which as a size is not empty, and as a divisor ends no process."""
    arrays = []
    for spec in specs:
        shape, value = _shape(spec, size), fill if _is_real(spec) else 1
        if value is None:
            # numpy.random would stay in the worker for good, and bring OpenSSL with it.
            bits = np.frombuffer(Random(0).randbytes(math.prod(shape)), np.uint8)
            noise = bits.reshape(shape) / np.float32(256)
            arrays.append(np.asarray(noise * 100 if spec.scale else noise, spec.dtype))
        else:
            arrays.append(np.full(shape, value, spec.dtype))
    return arrays


def _shape(spec: TensorSpec, size: int) -> list[int]:
    return [(size if at else 1) if n is None else n for at, n in enumerate(spec.shape or ())]


def _has_free(specs: Sequence[TensorSpec], first_axis: int) -> bool:
    return any(None in (spec.shape or ())[first_axis:] for spec in specs)


def _is_real(spec: TensorSpec) -> bool:
    return np.dtype(spec.dtype).kind == "f" or bool(spec.scale)
