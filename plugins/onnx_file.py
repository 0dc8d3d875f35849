"""Reading and amending an ONNX file, with no library. The field numbers are those of onnx.proto.

Reading what is no protobuf message raises `ValueError` or `LookupError`.
"""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed, Node

INPUT, OUTPUT, _NAME, _OPERATOR, _DOMAIN = 1, 2, 3, 4, 7  # of a node
_GRAPH = 7  # of a model
_NODE, _INITIALISER, _GRAPH_INPUT, _GRAPH_OUTPUT = 1, 5, 11, 12  # of a graph
_VALUE_NAME, _VALUE_TYPE = 1, 2  # of a graph's input or output
_TENSOR_TYPE, _OPTIONAL_TYPE = 1, 9  # of a type
_ELEMENT, _SHAPE = 1, 2  # of those two
_DIMS, _DATA_TYPE, _TENSOR_NAME, _RAW_DATA = 1, 2, 8, 9  # of a tensor
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
_KEY, _VALUE = 1, 2  # of an entry of external data

# The fields of each message that lead to tensors.
_WAYS = {
    "model": {_GRAPH: "graph", 25: "function"},
    "graph": {_NODE: "node", 5: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}

# The bits of an element, by the number of its type. Strings are never kept outside.
_BITS = [
    0,
    32,
    8,
    8,
    16,
    16,
    32,
    64,
    0,
    8,
    16,
    64,
    32,
    64,
    64,
    128,
    16,
    8,
    8,
    8,
    8,
    4,
    4,
    4,
    8,
    2,
    2,
]

_FLOAT = 1

MAX_SIZE = 2**31 - 1  # of a protobuf message
_CHUNK = 2**20
_LARGE = 2**14  # bytes of a tensor that is worth reading in place


@dataclass
class Outside:
    """A tensor's bytes in another file."""

    file: Path
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length


Piece = bytes | memoryview | Outside


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def nodes(model: memoryview) -> list[memoryview]:
    return [value for number, value, _ in _fields(_parts(model)[_GRAPH]) if number == _NODE]


def scalars(model: memoryview) -> set[str]:
    """The inputs and outputs that have a shape with no dimensions, as opposed to no shape."""
    found = set()
    for number, value, _ in _fields(_parts(model)[_GRAPH]):
        if number in (_GRAPH_INPUT, _GRAPH_OUTPUT):
            kind = _parts(_parts(value).get(_VALUE_TYPE))
            if _OPTIONAL_TYPE in kind:
                kind = _parts(_parts(kind[_OPTIONAL_TYPE]).get(_ELEMENT))
            if not _parts(kind.get(_TENSOR_TYPE)).get(_SHAPE, b"none"):
                found.update(_texts(value, [_VALUE_NAME]))
    return found


def without_weights(model: memoryview, location: str) -> bytes | None:
    """A model that refers to this one, as the file `location`, for its large tensors."""
    start, moved = _address(model), []

    def outside(tensor: memoryview) -> list[bytes | memoryview]:
        if len(raw := _parts(tensor).get(_RAW_DATA, b"")) < _LARGE:
            return [tensor]
        moved.append(offset := _address(raw) - start)
        entries = {"location": location, "offset": offset, "length": len(raw)}
        return [
            *(whole for at, _, whole in _fields(tensor) if at not in (_RAW_DATA, _DATA_LOCATION)),
            *(
                _field(_EXTERNAL_DATA, _field(_KEY, k.encode()) + _field(_VALUE, str(v).encode()))
                for k, v in entries.items()
            ),
            bytes([_DATA_LOCATION << 3, 1]),
        ]

    pieces = _amended(model, _GRAPH, lambda graph: _amended(graph, _INITIALISER, outside))
    return b"".join(pieces) if moved else None


def unaligned_tables(model: memoryview) -> dict[str, NDArray[np.float32]]:
    """Views of the large tensors that lie at odd addresses, and from which rows are only copied."""
    computed_on = set()
    for node in nodes(model):
        is_lookup = describe(0, node).operator == "Gather"
        computed_on.update(names(node, INPUT)[is_lookup:])
    tables = {}
    for number, tensor, _ in _fields(_parts(model)[_GRAPH]):
        parts = _parts(tensor) if number == _INITIALISER else {}
        if len(raw := parts.get(_RAW_DATA, b"")) >= _LARGE and parts[_DATA_TYPE][0] == _FLOAT:
            (name,) = _texts(tensor, [_TENSOR_NAME])
            if _address(raw) % 4 and name not in computed_on:
                tables[name] = np.frombuffer(raw, np.float32).reshape([*_dims(tensor)])
    return tables


def names(node: memoryview, field: int) -> list[str]:
    """Those of its inputs or outputs. An optional one that is left out has none."""
    return [str(value, "utf-8") for number, value, _ in _fields(node) if number == field and value]


def describe(index: int, node: memoryview) -> Node:
    output, name, operator, domain = _texts(node, (OUTPUT, _NAME, _OPERATOR, _DOMAIN))
    if domain not in ("", "ai.onnx"):
        operator = f"{domain}.{operator}"
    return Node(index, name or output, operator)


def with_outputs(model: bytes, tensors: Iterable[str]) -> bytes:
    """Protobuf merges a message that comes twice."""
    added = (_field(_GRAPH_OUTPUT, _field(_VALUE_NAME, name.encode())) for name in tensors)
    return model + _field(_GRAPH, b"".join(added))


def with_weights(path: Path, source: Path) -> list[Piece] | None:
    """The model with the tensors that it keeps beside `source`, or None if it keeps none there."""
    data = mapped(path)
    if data.find(b"location") < 0:
        return None
    pieces = _inlined(memoryview(data), "model", source)
    return pieces if any(isinstance(piece, Outside) for piece in pieces) else None


def chunks(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        if not isinstance(piece, Outside):
            yield piece
            continue
        with piece.file.open("rb") as file:
            file.seek(piece.offset)
            for left in range(piece.length, 0, -_CHUNK):
                if len(chunk := file.read(min(left, _CHUNK))) < min(left, _CHUNK):
                    raise LoadFailed(f"its weights in {piece.file} shrank while they were read")
                yield chunk


def _inlined(message: memoryview, kind: str, source: Path) -> list[Piece]:
    if kind == "tensor":
        return _tensor(message, source)
    pieces: list[Piece] = []
    for number, value, whole in _fields(message):
        if inner := _WAYS[kind].get(number):
            inside = _inlined(value, inner, source)
            pieces += [_head(number, sum(map(len, inside))), *inside]
        else:
            pieces.append(whole)
    return pieces


def _tensor(message: memoryview, source: Path) -> list[Piece]:
    fields = list(_fields(message))
    if not any(at == _DATA_LOCATION and bytes(value) == b"\1" for at, value, _ in fields):
        return [message]
    entries = (_texts(value, (_KEY, _VALUE)) for at, value, _ in fields if at == _EXTERNAL_DATA)
    outside = _outside(dict(entries), source, -(-math.prod(_dims(message)) * _bits(message) // 8))
    kept = [whole for at, _, whole in fields if at not in (_EXTERNAL_DATA, _DATA_LOCATION)]
    return [*kept, _head(_RAW_DATA, len(outside)), outside]


def _outside(entries: dict[str, str], source: Path, needed: int) -> Outside:
    """In a download cache, the model and its weights are links into one other folder."""
    file = source.parent / entries["location"]
    if not file.is_file():
        raise LoadFailed(f"it keeps weights in {file}, which is not a file")
    folders = source.parent.resolve(), source.resolve().parent
    if not any(map(file.resolve().is_relative_to, folders)):
        raise LoadFailed(f"it keeps weights in {file}, which is outside its folder")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    end = offset + (int(entries.get("length", 0)) or needed)
    if not 0 <= offset <= end <= size:
        raise LoadFailed(f"it needs the bytes {offset} to {end} of {file}, which has {size}")
    return Outside(file, offset, end - offset)


def _dims(tensor: memoryview) -> Iterator[int]:
    """Each in a field of its own, or packed into one."""
    for number, value, _ in _fields(tensor):
        at = 0
        while number == _DIMS and at < len(value):
            size, at = _varint(value, at)
            yield size


def _bits(tensor: memoryview) -> int:
    kind, _ = _varint(_parts(tensor)[_DATA_TYPE], 0)
    return _BITS[kind] if kind < len(_BITS) else 0


def _address(data: bytes | memoryview) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)


def _amended(
    message: memoryview, field: int, change: Callable[[memoryview], list[bytes | memoryview]]
) -> list[bytes | memoryview]:
    pieces: list[bytes | memoryview] = []
    for number, value, whole in _fields(message):
        if number == field:
            inside = change(value)
            pieces += [_head(number, sum(map(len, inside))), *inside]
        else:
            pieces.append(whole)
    return pieces


def _parts(message: memoryview | None) -> dict[int, memoryview]:
    return {number: value for number, value, _ in _fields(message)} if message else {}


def _texts(message: memoryview, numbers: Sequence[int]) -> list[str]:
    """The first of a repeated field."""
    fields = {number: value for number, value, _ in reversed(list(_fields(message)))}
    return [str(fields.get(number, b""), "utf-8", "replace") for number in numbers]


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """Each field's number, the bytes of its value, and all its bytes."""
    end = 0
    while (first := end) < len(message):
        key, start = _varint(message, first)
        if key & 7 == 0:
            _, end = _varint(message, start)
        elif key & 7 == 2:
            size, start = _varint(message, start)
            end = start + size
        else:
            end = start + {1: 8, 5: 4}[key & 7]
        if key < 8 or end > len(message):
            raise ValueError("not a field")
        yield key >> 3, message[start:end], message[first:end]


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for place in range(10):
        value |= (data[at + place] & 0x7F) << 7 * place
        if data[at + place] < 0x80:
            return value, at + place + 1
    raise ValueError("not a number")


def _head(number: int, size: int) -> bytes:
    """What comes before a string or a nested message."""
    head = bytearray()
    for value in (number << 3 | 2, size):
        while value >= 0x80:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return bytes(head)


def _field(number: int, value: bytes) -> bytes:
    return _head(number, len(value)) + value
