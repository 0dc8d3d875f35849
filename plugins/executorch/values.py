"""The values of a method, as the tensors of a `Graph`. The slot numbers are those of program.fbs.

A number, or a list of numbers, becomes a constant array, so that any plugin can read an operator's
arguments.
"""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.executorch.files import Program
from inferd.plugins.formats.flat import Table, item
from inferd.sdk.kinds import Tensor, TensorSpec

_INT, _BOOL, _DOUBLE, _TENSOR, _TEXT, _INTS, _DOUBLES, _BOOLS, _TENSORS, _OPTIONALS = range(2, 12)
_TYPE, _, _SIZES, _ORDER, _, _BUFFER, _ALLOCATION, _, _DYNAMISM, _EXTRA = range(10)  # of a tensor
_KEY, _IS_EXTERNAL = 1, 2  # of a tensor's extra information

_NUMBERS = {_INT: ("int64", "q"), _BOOL: ("bool", "B"), _DOUBLE: ("float64", "Q")}  # Q: the bits
_VECTORS = {_TEXT: "uint8", _DOUBLES: "float64", _BOOLS: "bool"}

#: The types that numpy has, by ExecuTorch's number.
TYPES = dict(enumerate(["uint8", "int8", "int16", "int32", "int64", "float16", "float32"]))
TYPES |= {7: "float64", 11: "bool", 27: "uint16", 28: "uint32", 29: "uint64"}
_OTHER_TYPES = {15: "bfloat16", **dict.fromkeys(range(23, 27), "float8")}


@dataclass(eq=False)
class Value(Tensor):
    """A tensor, with what ExecuTorch knows of its place in memory."""

    is_tensor: bool = False  # and not a number or a list of them
    bounds: tuple[int, ...] = ()  # its shape, or the most that each free axis may have
    order: tuple[int, ...] = ()  # its axes as they lie in memory, the outermost first
    address: tuple[int, ...] | None = None  # if the exporter has planned one
    stored: slice | None = None  # where the file has a constant's bytes
    key: str | None = None  # the name of a constant in a `.ptd` file

    @property
    def value(self) -> NDArray[Any] | None:
        """A constant in its tensor's shape, whatever its order in memory."""
        if self.data is None or not self.order:
            return super().value
        stored = np.frombuffer(self.data, self.spec.dtype)
        shape = [self.bounds[axis] for axis in self.order]
        return stored.reshape(shape).transpose(np.argsort(self.order))

    @property
    def is_constant(self) -> bool:
        return self.data is not None or self.stored is not None or self.key is not None

    @property
    def is_fixed(self) -> bool:
        return self.spec.shape == self.bounds


def read(program: Program, tables: Sequence[Table]) -> list[Sequence[Value | None]]:
    """Each value as the tensors that it stands for: several for a list of them, None for none."""
    kinds = [each.number(0, "B") for each in tables]
    bodies = [each.table(1) for each in tables]
    single = [
        _single(program, index, kind, body) if body else None
        for index, (kind, body) in enumerate(zip(kinds, bodies, strict=True))
    ]
    values: list[Sequence[Value | None]] = []
    for index, (kind, body) in enumerate(zip(kinds, bodies, strict=True)):
        if body and kind in (_TENSORS, _OPTIONALS):
            members = body.integers(0)
            values.append([None if at == -1 else item(single, at, "value") for at in members])
        elif body and kind == _INTS:  # its items are the indices of other values
            numbers = [item(single, at, "value") for at in body.array(0, "<i8").tolist()]
            data = b"".join(each.data for each in numbers if each and each.data)
            if len(data) != 8 * len(numbers):
                raise ValueError(f"value {index} is a list of integers with something else in it")
            values.append([_literal(index, "int64", (len(numbers),), data)])
        else:
            values.append([single[index]])
    return values


def _single(program: Program, index: int, kind: int, body: Table) -> Value | None:
    if kind == _TENSOR:
        return _tensor(program, index, body)
    if kind in _NUMBERS:
        dtype, code = _NUMBERS[kind]
        return _literal(index, dtype, (), struct.pack(f"<{code}", body.number(0, code)))
    if kind in _VECTORS:
        array = body.array(0, _VECTORS[kind])
        return _literal(index, _VECTORS[kind], array.shape, array.tobytes())
    return None


def _literal(index: int, dtype: str, shape: tuple[int, ...], data: bytes) -> Value:
    spec = TensorSpec(f"value_{index}", dtype, shape)
    return Value(index, spec, memoryview(data), bounds=shape)


def _tensor(program: Program, index: int, table: Table) -> Value:
    kind, sizes, order = table.number(_TYPE, "b"), table.integers(_SIZES), tuple(table.raw(_ORDER))
    if min(sizes, default=0) < 0 or sorted(order) != list(range(len(sizes))):
        raise ValueError(f"value {index} has the sizes {sizes}, in the order {order}")
    shape: tuple[int | None, ...] = sizes
    if table.number(_DYNAMISM, "b"):  # the file does not say which of the axes are free
        shape = tuple(1 if size == 1 else None for size in sizes)
    dtype = TYPES.get(kind) or _OTHER_TYPES.get(kind, f"type {kind}")
    spec = TensorSpec(f"value_{index}", dtype, shape)
    value = Value(index, spec, is_tensor=True, bounds=sizes, order=order)
    extra = table.table(_EXTRA)
    if extra and extra.number(_IS_EXTERNAL, "b"):
        value.key = extra.text(_KEY)
    if allocation := table.table(_ALLOCATION):
        value.address = tuple(allocation.number(slot, "I") for slot in range(3))
        value.variable = bool(value.key or table.number(_BUFFER, "I"))  # it has first contents
    elif not value.key and (buffer := table.number(_BUFFER, "I")):
        element = np.dtype(dtype).itemsize if kind in TYPES else 2 if dtype == "bfloat16" else 1
        value.stored = program.constant(buffer, math.prod(sizes) * element)
        if kind in TYPES:
            value.data = program.data[value.stored]
    return value
