"""An ONNX model's weights: taking in those of other files, and lending its own in place.

The field numbers are those of onnx.proto.
"""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.formats.files import contents
from inferd.plugins.formats.protobuf import amended, field, fields, head, texts, values, varint
from inferd.plugins.onnx.reader import (
    GRAPH,
    INITIALISER,
    INPUT,
    NODE,
    OPERATOR,
    describe,
    names,
    nodes,
)
from inferd.sdk.kinds import LoadFailed

_DIMS, _DATA_TYPE, _TENSOR_NAME, _RAW_DATA = 1, 2, 8, 9  # of a tensor
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
_KEY, _VALUE = 1, 2  # of an entry of external data
_ATTRIBUTE = 5  # of a node
_NAME, _INTEGER, _STRING = 1, 3, 4  # of an attribute

# The fields of each message that lead to tensors.
_WAYS = {
    "model": {GRAPH: "graph", 25: "function"},
    "graph": {NODE: "node", INITIALISER: "tensor", 15: "sparse"},
    "function": {7: "node", 11: "attribute"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}

# The bits of an element, by the number of its type. Strings are never kept outside.
_BITS = [0, 32, 8, 8, 16, 16, 32, 64, 0, 8, 16, 64, 32, 64, 64, 128, 16]
_BITS += [8, 8, 8, 8, 4, 4, 4, 8, 2, 2]

_FLOAT = 1
_INDICES = (6, 7)  # int32 and int64, whose values ONNX may need in the model to work out shapes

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


def without_weights(model: memoryview, location: str) -> bytes | None:
    """A model that refers to this one, as the file `location`, for its large tensors."""
    start, moved = _address(model), []

    def outside(tensor: memoryview) -> list[bytes | memoryview]:
        if not (raw := _large_data(tensor)) or _type(tensor) in _INDICES:
            return [tensor]
        moved.append(offset := _address(raw) - start)
        entries = {"location": location, "offset": offset, "length": len(raw)}
        return [
            *(whole for at, _, whole in fields(tensor) if at not in (_RAW_DATA, _DATA_LOCATION)),
            *(
                field(_EXTERNAL_DATA, field(_KEY, k.encode()) + field(_VALUE, str(v).encode()))
                for k, v in entries.items()
            ),
            bytes([_DATA_LOCATION << 3, 1]),
        ]

    pieces = amended(model, {GRAPH: lambda graph: amended(graph, {INITIALISER: outside})})
    return b"".join(pieces) if moved else None


def unaligned_tables(model: memoryview) -> dict[str, NDArray[np.float32]]:
    """Views of the large tensors that lie at odd addresses, and from which rows are only copied."""
    computed_on = set()
    for node in nodes(model):
        is_lookup = describe(0, node).operator == "Gather"
        computed_on.update(names(node, INPUT)[is_lookup:])
    tables = {}
    for tensor in values(model, GRAPH, INITIALISER):
        if (raw := _large_data(tensor)) and _type(tensor) == _FLOAT:
            (name,) = texts(tensor, [_TENSOR_NAME])
            if _address(raw) % 4 and name not in computed_on:
                tables[name] = np.frombuffer(raw, np.float32).reshape([*_dims(tensor)])
    return tables


def with_weights(path: Path, source: Path) -> list[Piece] | None:
    """The model with the tensors that it keeps beside `source`, or None if it keeps none there."""
    data = contents(path)
    if not _mentions(data, b"location"):
        return None
    pieces = _inlined(data, "model", source)
    return pieces if any(isinstance(piece, Outside) for piece in pieces) else None


def precompiled(model: memoryview) -> list[str]:
    """Name the files in which a provider keeps what it has compiled for `EPContext` operators."""
    files: list[str] = []
    for node in nodes(model) if _mentions(model, b"EPContext") else ():
        if b"EPContext" in values(node, OPERATOR):
            given = {texts(each, [_NAME])[0]: each for each in values(node, _ATTRIBUTE)}
            outside = "embed_mode" in given and not any(
                varint(mode, 0)[0] for mode in values(given["embed_mode"], _INTEGER)
            )
            if outside and "ep_cache_context" in given:
                files += filter(None, texts(given["ep_cache_context"], [_STRING]))
    return files


def beside(source: Path, name: str) -> Path:
    """In a download cache, the model and its weights are links into one other folder."""
    file = source.parent / name
    if not file.is_file():
        raise LoadFailed(f"it keeps weights in {file}, which is not a file")
    folders = source.parent.resolve(), source.resolve().parent
    if not any(map(file.resolve().is_relative_to, folders)):
        raise LoadFailed(f"it keeps weights in {file}, which is outside its folder")
    return file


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


def _mentions(model: memoryview, word: bytes) -> bool:
    """Search all but the large weights, which would take as long as loading them."""
    large = filter(None, map(_large_data, values(model, GRAPH, INITIALISER)))
    search, start = re.compile(re.escape(word)).search, 0
    for raw in large:
        if search(model, start, end := _address(raw) - _address(model)):
            return True
        start = end + len(raw)
    return bool(search(model, start))


def _inlined(message: memoryview, kind: str, source: Path) -> list[Piece]:
    if kind == "tensor":
        return _tensor(message, source)
    ways = _WAYS[kind].items()
    return amended(message, {at: partial(_inlined, kind=to, source=source) for at, to in ways})


def _tensor(message: memoryview, source: Path) -> list[Piece]:
    if not any(bytes(value) == b"\1" for value in values(message, _DATA_LOCATION)):
        return [message]
    entries = dict(texts(each, (_KEY, _VALUE)) for each in values(message, _EXTERNAL_DATA))
    bits = _BITS[kind] if (kind := _type(message)) < len(_BITS) else 0
    outside = _outside(entries, source, -(-math.prod(_dims(message)) * bits // 8))
    kept = [whole for at, _, whole in fields(message) if at not in (_EXTERNAL_DATA, _DATA_LOCATION)]
    return [*kept, head(_RAW_DATA, len(outside)), outside]


def _outside(entries: dict[str, str], source: Path, needed: int) -> Outside:
    file = beside(source, entries["location"])
    size, offset = file.stat().st_size, int(entries.get("offset", 0))
    end = offset + (int(entries.get("length", 0)) or needed)
    if not 0 <= offset <= end <= size:
        raise LoadFailed(f"it needs the bytes {offset} to {end} of {file}, which has {size}")
    return Outside(file, offset, end - offset)


def _dims(tensor: memoryview) -> Iterator[int]:
    """Each in a field of its own, or packed into one."""
    for value in values(tensor, _DIMS):
        at = 0
        while at < len(value):
            size, at = varint(value, at)
            yield size


def _type(tensor: memoryview) -> int:
    return varint(values(tensor, _DATA_TYPE)[0], 0)[0]


def _large_data(tensor: memoryview) -> memoryview | None:
    return next((raw for raw in values(tensor, _RAW_DATA) if len(raw) >= _LARGE), None)


def _address(data: bytes | memoryview) -> int:
    return int(np.frombuffer(data, np.uint8).ctypes.data)
