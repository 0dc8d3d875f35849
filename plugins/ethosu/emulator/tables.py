"""Lookup tables: those of the NPU, and those that the emulator makes to save work."""

import numpy as np

from inferd.plugins.ethosu.emulator.arithmetic import Array, Function
from inferd.plugins.ethosu.emulator.operations import Scalar, Values


def look_up(index: Array, table: Array, dtype: str) -> Array:
    """A table starts with the entry for the lowest index."""
    if index.itemsize == 1:
        if index.dtype.kind == "i":
            table = np.concatenate([table[128:], table[:128]])
        return _by_byte(index, table)
    # 512 straight segments, each a start and a rise.
    index = index.astype(np.int64) + 32768
    start, rise = table.T.astype(np.int64).take(index >> 7, axis=1)
    fine = (start << 7) + rise * (index & 127)
    result: Array = fine if dtype == "int32" else np.clip(fine + 64 >> 7, -32768, 32767)
    return result.astype(dtype)


def _by_byte(index: Array, table: Array) -> Array:
    """Each byte's entry of 256."""
    if table.itemsize > 1:
        return table.take(index.view(np.uint8))
    return np.ndarray(index.shape, table.dtype, index.tobytes().translate(table.tobytes()))


def tabulated(function: Function, sources: list[Values], size: int) -> Function:
    """The same function of one or two bytes, by a table of all of its results if that pays."""
    varying = [at for at, each in enumerate(sources) if not isinstance(each, Scalar)]
    types = [np.dtype(sources[at].dtype) for at in varying]
    if {each.itemsize for each in types} != {1} or (len(varying) == 2 and size < 8192):
        return function
    every = np.indices((256,) * len(varying), np.uint8).reshape(len(varying), 1, 1, -1)
    given = {at: each.view(dtype) for at, each, dtype in zip(varying, every, types, strict=True)}
    table = function(
        *(
            np.array([[[each.value]]]) if isinstance(each, Scalar) else given[at]
            for at, each in enumerate(sources)
        )
    ).ravel()
    if len(varying) == 2:
        return lambda a, b: table.take(a.view(np.uint8) * np.uint16(256) + b.view(np.uint8))
    (at,) = varying
    if table.tobytes() == every.tobytes():
        return lambda *inputs: inputs[at].copy().view(table.dtype)
    return lambda *inputs: _by_byte(inputs[at], table)
