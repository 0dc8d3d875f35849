"""Checking a request's values against a model's inputs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.codec import form_of
from inferd.sdk.kinds import describe
from inferd.sdk.plugin import InvalidInput, TensorSpec


class Signature:
    """Refuses whatever does not fit. No array is cast or reshaped, but for byte order.

    The values come by position, or as one dict by name. `Kernel` explains the other arguments.
    """

    def __init__(
        self,
        specs: Sequence[TensorSpec],
        optional: Collection[str] = (),
        defaults: Sequence[TensorSpec] = (),
        lenient: bool = False,
    ) -> None:
        self._inputs, self._defaults, self._lenient = specs, defaults, lenient
        self._specs = [(spec, np.dtype(spec.dtype)) for spec in (*specs, *defaults)]
        self._optional = {*optional, *(spec.name for spec in defaults)}
        self._accepted: list[object] | None = None  # the forms of the latest arrays

    def check(self, values: Sequence[Any]) -> Sequence[NDArray[Any]]:
        """A value for each input, and then for each default if any of them is given."""
        try:
            if [*map(form_of, values)] == self._accepted:
                return values
        except AttributeError:
            pass
        if len(values) == 1 and isinstance(values[0], dict) and not self._is_map(values[0]):
            values = self._by_position(values[0])
        missing = self._inputs[len(values) :]
        if len(values) > len(self._specs) or any(s.name not in self._optional for s in missing):
            wanted = ", ".join(f"{spec.name!r} ({describe(spec)})" for spec in self._inputs)
            raise InvalidInput(
                f"the model takes {len(self._inputs)} inputs, {wanted}; given were {len(values)}"
            )
        specs = (
            self._specs[: len(self._inputs)] if len(values) <= len(self._inputs) else self._specs
        )
        padded = [*values, *[None] * (len(specs) - len(values))]
        arrays = [self._check(value, *spec) for value, spec in zip(padded, specs, strict=True)]
        self._accepted = [
            type(a) is np.ndarray and a.dtype != object and form_of(a) for a in arrays
        ]
        return arrays

    def _is_map(self, value: Mapping[Any, Any]) -> bool:
        """Whether a dict is the value of the only input."""
        if len(self._inputs) != 1 or self._inputs[0].dtype != "object":
            return False
        return self._inputs[0].name not in self._optional and self._optional.isdisjoint(value)

    def _by_position(self, named: Mapping[Any, Any]) -> list[Any]:
        names = [spec.name for spec, _ in self._specs]
        if not set(names) - self._optional <= set(named) <= set(names):
            may = [name for name in names if name in self._optional]
            raise InvalidInput(
                f"the model has the inputs {names}"
                + (f", of which {may} may be left out" if may else "")
                + f"; given were {list(named)}"
            )
        overriding = any(spec.name in named for spec in self._defaults)
        return [*map(named.get, names if overriding else names[: len(self._inputs)])]

    def _check(self, value: Any, spec: TensorSpec, dtype: np.dtype[Any]) -> Any:
        if dtype.kind == "O":  # no tensor, such as an ONNX sequence: the backend checks it
            return value
        if value is None and spec.name in self._optional:
            return None
        array = value
        if dtype.kind in "SU":
            array = _strings(value, spec)
        elif self._lenient and isinstance(value, list):
            try:
                array = np.array(value, dtype)
                if dtype.kind != "f" and not np.array_equal(array, value):
                    raise ValueError("the cast would change its values")
            except (TypeError, ValueError, OverflowError) as error:
                raise InvalidInput(
                    f"input {spec.name!r} is no {spec.dtype} array: {error}"
                ) from None
        if not isinstance(array, np.ndarray | np.generic):
            given = f"a {type(value).__name__}, not an array"
        else:
            array = np.asarray(array)
            native = array.dtype.newbyteorder("=")
            typed = native.kind in "SUO" if dtype.kind in "SU" else native == dtype
            if typed and (fits(array.shape, spec) or (self._lenient and not spec.shape)):
                return array.astype(native, copy=False)
            given = f"{array.dtype.name} of shape {array.shape}"
        raise InvalidInput(f"input {spec.name!r} must be {describe(spec)}; given was {given}")


def _strings(value: Any, spec: TensorSpec) -> Any:
    """Text or bytes in any container, as an array of the kind that the model takes."""
    kind = str if spec.dtype == "str" else bytes
    if isinstance(value, np.ndarray) and value.dtype.kind in ("biufc" + np.dtype(kind).kind):
        return value
    if not isinstance(value, np.ndarray | list | tuple | str | bytes):
        return value
    try:
        array = np.array(value, object)  # whose strings, unlike numpy's own, may end in zeros
        if set(map(type, array.flat)) - {kind}:
            for at, item in np.ndenumerate(array):
                if not isinstance(item, kind):
                    array[at] = kind(item, "utf-8")
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"input {spec.name!r} must hold strings in UTF-8: {error}") from None
    return array


def fits(shape: tuple[int, ...], spec: TensorSpec) -> bool:
    if spec.shape is None:
        return True
    return len(shape) == len(spec.shape) and all(
        wanted in (None, size) for size, wanted in zip(shape, spec.shape, strict=True)
    )
