"""The graph of an ONNX file. The field numbers are those of onnx.proto."""

import mmap
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from inferd.plugins.onnx.protobuf import field, fields, parts_of, texts
from inferd.sdk.kinds import LoadFailed, Node

GRAPH = 7  # of a model
NODE, _GRAPH_INPUT, GRAPH_OUTPUT = 1, 11, 12  # of a graph
INPUT, OUTPUT, _NAME, _OPERATOR, _DOMAIN = 1, 2, 3, 4, 7  # of a node
_VALUE_NAME, _VALUE_TYPE = 1, 2  # of a graph's input or output
_TENSOR_TYPE, _OPTIONAL_TYPE = 1, 9  # of a type
_ELEMENT, _SHAPE = 1, 2  # of those two


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, RecursionError, struct.error):
        raise LoadFailed("it is not an ONNX model, or it is damaged or cut short") from None


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)


def nodes(model: memoryview) -> list[memoryview]:
    return [value for number, value, _ in fields(parts_of(model)[GRAPH]) if number == NODE]


def scalars(model: memoryview) -> set[str]:
    """The inputs and outputs that have a shape with no dimensions, as opposed to no shape."""
    found = set()
    for number, value, _ in fields(parts_of(model)[GRAPH]):
        if number in (_GRAPH_INPUT, GRAPH_OUTPUT):
            kind = parts_of(parts_of(value).get(_VALUE_TYPE))
            if _OPTIONAL_TYPE in kind:
                kind = parts_of(parts_of(kind[_OPTIONAL_TYPE]).get(_ELEMENT))
            if not parts_of(kind.get(_TENSOR_TYPE)).get(_SHAPE, b"none"):
                found.update(texts(value, [_VALUE_NAME]))
    return found


def names(node: memoryview, side: int) -> list[str]:
    """Those of its inputs or outputs. An optional one that is left out has none."""
    return [str(value, "utf-8") for number, value, _ in fields(node) if number == side and value]


def describe(index: int, node: memoryview) -> Node:
    output, name, operator, domain = texts(node, (OUTPUT, _NAME, _OPERATOR, _DOMAIN))
    if domain not in ("", "ai.onnx"):
        operator = f"{domain}.{operator}"
    return Node(index, name or output, operator)


def with_outputs(model: bytes, tensors: Iterable[str]) -> bytes:
    """Protobuf merges a message that comes twice."""
    added = (field(GRAPH_OUTPUT, field(_VALUE_NAME, name.encode())) for name in tensors)
    return model + field(GRAPH, b"".join(added))
