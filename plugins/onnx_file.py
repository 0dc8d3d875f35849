"""Reading and amending an ONNX file, with no library. The field numbers are those of onnx.proto.

Reading what is no protobuf message raises `ValueError` or `LookupError`.
"""

import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from inferd.sdk.kinds import LoadFailed, Node

INPUT, OUTPUT, _NAME, _OPERATOR, _DOMAIN = 1, 2, 3, 4, 7  # of a node
_GRAPH = 7  # of a model
_NODE, _GRAPH_OUTPUT = 1, 12  # of a graph
_VALUE_NAME = 1  # of a graph's output
_RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 9, 13, 14  # of a tensor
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

MAX_SIZE = 2**31 - 1  # of a protobuf message
_CHUNK = 2**20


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
    graph = {number: value for number, value, _ in _fields(model)}[_GRAPH]
    return [value for number, value, _ in _fields(graph) if number == _NODE]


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
    outside = _outside(dict(entries), source)
    kept = [whole for at, _, whole in fields if at not in (_EXTERNAL_DATA, _DATA_LOCATION)]
    return [*kept, _head(_RAW_DATA, len(outside)), outside]


def _outside(entries: dict[str, str], source: Path) -> Outside:
    """In a download cache, the model and its weights are links into one other folder."""
    file = source.parent / entries["location"]
    if not file.is_file():
        raise LoadFailed(f"it keeps weights in {file}, which is not a file")
    folders = source.parent.resolve(), source.resolve().parent
    if not any(map(file.resolve().is_relative_to, folders)):
        raise LoadFailed(f"it keeps weights in {file}, which is outside its folder")
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    end = offset + int(entries["length"]) if "length" in entries else size
    if not 0 <= offset <= end <= size:
        raise LoadFailed(f"it needs the bytes {offset} to {end} of {file}, which has {size}")
    return Outside(file, offset, end - offset)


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
