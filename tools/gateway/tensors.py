"""The protocol's tensors, as JSON and as bytes, to and from arrays."""

import math
import struct
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput, PluginError, TensorSpec
from inferd.tools.gateway import lists
from inferd.tools.gateway.lists import MAX_VALUES

MAX_OBJECTS = 2**18  # strings and other values that are Python objects at one time
MAX_TEXT = 64 * 2**20  # bytes of a BYTES tensor, in which numpy pads each element to the longest

_NUMERIC = {
    "bool": "BOOL",
    **{f"{sign}int{n}": f"{sign.upper()}INT{n}" for sign in ("u", "") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"FP{n}" for n in (16, 32, 64)},
}
_LENGTH = struct.Struct("<I")


@lru_cache(64)  # numpy works a type's name out anew each time
def datatype(dtype: str | np.dtype[Any]) -> str:
    kind = np.dtype(dtype)
    if kind.kind in "SUO":
        return "BYTES"
    if kind.name not in _NUMERIC:
        raise InvalidInput(f"the protocol has no datatype for {kind.name}")
    return _NUMERIC[kind.name]


def dtype_for(name: str) -> np.dtype[Any]:
    dtypes = {"BYTES": "bytes", **{value: key for key, value in _NUMERIC.items()}}
    if name not in dtypes:
        raise InvalidInput(f"the protocol has no datatype {name!r}")
    return np.dtype(dtypes[name])


def dimensions(spec: TensorSpec) -> list[int]:
    """The protocol cannot say that a rank is unknown."""
    return [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]


def from_json(text: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Read a list that is flat, or nested as the shape says."""
    if text[0] != ord("["):
        raise InvalidInput("its data must be a list")
    if dtype.kind in "SUO":
        return _text([each.encode() for each in _strings(text, shape)], dtype).reshape(shape)
    try:
        return lists.read(text, shape, dtype)
    except ArithmeticError:
        raise InvalidInput(f"a value is out of range for {datatype(dtype)}") from None


def _strings(text: memoryview, shape: tuple[int, ...]) -> list[str]:
    if sum(map(bytes(text).count, b",[{")) > MAX_OBJECTS:
        raise InvalidInput(f"JSON holds at most {MAX_OBJECTS} strings and commas; send binary data")
    data = msgspec.json.decode(text)
    if data and isinstance(data[0], list):
        for size in shape[1:]:
            if not all(isinstance(row, list) and len(row) == size for row in data):
                raise InvalidInput(f"its data is neither flat nor nested as {list(shape)}")
            data = [value for row in data for value in row]
    if len(data) != math.prod(shape):
        raise InvalidInput(f"shape {list(shape)} takes {math.prod(shape)} values, not {len(data)}")
    return msgspec.convert(data, list[str])


def from_binary(raw: memoryview, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    count = math.prod(shape)
    if dtype.kind in "SUO":
        return _text(_split(raw, count), dtype).reshape(shape)
    if len(raw) != count * dtype.itemsize:
        raise InvalidInput(
            f"{datatype(dtype)} of shape {list(shape)} takes {count * dtype.itemsize} bytes, "
            f"not {len(raw)}"
        )
    if dtype.kind == "b":
        return np.frombuffer(raw, np.uint8).astype(bool).reshape(shape)
    return np.frombuffer(raw, dtype.newbyteorder("<")).reshape(shape)


def as_tensor(value: Any) -> NDArray[Any]:
    """An engine's output. One that is no tensor, such as a map, becomes one element of JSON."""
    if isinstance(value, np.ndarray | np.generic | int | float):
        return np.asarray(value)
    if not isinstance(value, str | bytes):
        value = msgspec.json.encode(value, enc_hook=_plain)
    return np.array([value], object)


def to_json(array: NDArray[Any]) -> Iterable[bytes | memoryview]:
    """Its flat list, without the brackets."""
    if array.size > MAX_VALUES:
        raise InvalidInput(f"JSON holds at most {MAX_VALUES} values; ask for it as binary data")
    if array.dtype.kind not in "SO":
        return lists.write(array)
    try:
        text = [each.decode() if isinstance(each, bytes) else each for each in array.flat]
    except UnicodeDecodeError:
        raise InvalidInput("it is not UTF-8 text; ask for it as binary data") from None
    return lists.write(np.array(text, object))


def to_binary(array: NDArray[Any]) -> bytes | memoryview:
    if array.dtype.kind not in "SUO":
        little = array.astype(array.dtype.newbyteorder("<"), copy=False)
        return little.ravel().view(np.uint8).data
    values = (each.encode() if isinstance(each, str) else each for each in array.ravel().tolist())
    return b"".join(_LENGTH.pack(len(value)) + value for value in values)


def _split(raw: memoryview, count: int) -> list[bytes]:
    if count > MAX_OBJECTS:
        raise InvalidInput(f"a BYTES tensor has at most {MAX_OBJECTS} elements")
    values: list[bytes] = []
    end = 0
    while len(values) < count and end + _LENGTH.size <= len(raw):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(raw, end)[0]
        values.append(bytes(raw[start:end]))
    if len(values) != count or end != len(raw):
        raise InvalidInput(f"its {len(raw)} bytes are not {count} elements, each after its length")
    return values


def _text(values: Sequence[bytes], dtype: np.dtype[Any]) -> NDArray[Any]:
    if any(value.endswith(b"\0") for value in values):
        raise InvalidInput("an element ends in a zero byte, which an array of strings would drop")
    return np.array([each.decode() for each in values] if dtype.kind == "U" else values, object)


def padded(strings: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Give numpy's own type to what `from_json` or `from_binary` has read, as plugins expect."""
    unicode = dtype.kind == "U"
    if strings.size * max(map(len, strings.flat), default=0) * (4 if unicode else 1) > MAX_TEXT:
        raise InvalidInput(f"padded to the longest, its elements take more than {MAX_TEXT} bytes")
    return strings.astype(str if unicode else bytes)


def _plain(value: object) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise PluginError(f"the protocol cannot carry an output's {type(value).__name__}")
    return value.tolist()
