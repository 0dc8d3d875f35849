"""Checking a request's values against a model's inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.codec import form_of
from inferd.sdk.plugin import InvalidInput, TensorSpec


class Signature:
    """Refuses whatever does not fit. Nothing is cast or reshaped, but for byte order."""

    def __init__(self, specs: Sequence[TensorSpec]) -> None:
        self._specs = [(spec, np.dtype(spec.dtype)) for spec in specs]
        self._accepted: list[object] | None = None  # the forms of the latest arrays

    def check(self, values: Sequence[Any]) -> Sequence[NDArray[Any]]:
        try:
            if [*map(form_of, values)] == self._accepted:
                return values
        except AttributeError:
            pass
        if len(values) != len(self._specs):
            wanted = ", ".join(f"{spec.name!r} ({describe(spec)})" for spec, _ in self._specs)
            raise InvalidInput(
                f"the model takes {len(self._specs)} inputs, {wanted}; given were {len(values)}"
            )
        arrays = [_check(value, *spec) for value, spec in zip(values, self._specs, strict=True)]
        self._accepted = [type(a) is np.ndarray and form_of(a) for a in arrays]
        return arrays


def describe(spec: TensorSpec) -> str:
    if spec.shape is None:
        return f"{spec.dtype} of any shape"
    return f"{spec.dtype} of shape {spec.shape}".replace("None", "any")


def _check(value: Any, spec: TensorSpec, dtype: np.dtype[Any]) -> Any:
    if dtype.kind == "O":  # no tensor, such as an ONNX sequence, and so for the backend to check
        return value
    if not isinstance(value, np.ndarray | np.generic):
        given = f"a {type(value).__name__}, not an array"
    else:
        array = np.asarray(value)
        text = dtype.kind in "SU" and array.dtype.kind == dtype.kind
        if (text or array.dtype.newbyteorder("=") == dtype) and fits(array.shape, spec):
            return array.astype(array.dtype.newbyteorder("="), copy=False)
        given = f"{array.dtype.name} of shape {array.shape}"
    raise InvalidInput(f"input {spec.name!r} must be {describe(spec)}; given was {given}")


def fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        wanted in (None, size) for size, wanted in zip(shape, spec.shape, strict=True)
    )
