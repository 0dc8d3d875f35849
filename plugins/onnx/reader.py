"""The graph of an ONNX file. The field numbers are those of onnx.proto."""

import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from inferd.plugins.formats.protobuf import field, texts, values, varint
from inferd.sdk.kinds import LoadFailed, Node

GRAPH, _PROPERTIES = 7, 14  # of a model
NODE, INITIALISER, GRAPH_INPUT, GRAPH_OUTPUT = 1, 5, 11, 12  # of a graph
INPUT, OUTPUT, _NAME, OPERATOR, _DOMAIN = 1, 2, 3, 4, 7  # of a node
_VALUE_NAME, _VALUE_TYPE = 1, 2  # of a graph's input or output
_TENSOR_TYPE, _OPTIONAL_TYPE = 1, 9  # of a type
_ELEMENT, _SHAPE = 1, 2  # of those two
_AXIS, _SIZE = 1, 1  # of a shape, and of an axis


@contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, RecursionError, struct.error):
        raise LoadFailed("it is not an ONNX model, or it is damaged or cut short") from None


def nodes(model: memoryview) -> list[memoryview]:
    if not values(model, GRAPH):
        raise ValueError("no graph")
    return values(model, GRAPH, NODE)


def properties(model: memoryview) -> dict[str, str]:
    """The model's `metadata_props`."""
    return dict(texts(each, (1, 2)) for each in values(model, _PROPERTIES))


def scalars(model: memoryview) -> set[str]:
    """The inputs and outputs that have a shape with no dimensions, as opposed to no shape."""
    ends = values(model, GRAPH, GRAPH_INPUT) + values(model, GRAPH, GRAPH_OUTPUT)
    return {texts(each, [_VALUE_NAME])[0] for each in ends if shape(each) == ()}


def has_fixed_inputs(model: memoryview) -> bool:
    shapes = map(shape, values(model, GRAPH, GRAPH_INPUT))
    return all(each is not None and None not in each for each in shapes)


def shape(end: memoryview) -> tuple[int | None, ...] | None:
    """That of an input or output. A free dimension has a name, nothing, or a size below 1."""
    inside = values(end, _VALUE_TYPE, _OPTIONAL_TYPE, _ELEMENT) or values(end, _VALUE_TYPE)
    if not (stated := inside and values(inside[0], _TENSOR_TYPE, _SHAPE)):
        return None
    axes = (values(axis, _SIZE) for axis in values(stated[0], _AXIS))
    sizes = (varint(axis[0], 0)[0] if axis else 0 for axis in axes)
    return tuple(size if 0 < size < 2**63 else None for size in sizes)


def names(node: memoryview, side: int) -> list[str]:
    """Those of its inputs or outputs. An optional one that is left out has none."""
    return [str(value, "utf-8") for value in values(node, side) if value]


def describe(index: int, node: memoryview) -> Node:
    output, name, operator, domain = texts(node, (OUTPUT, _NAME, OPERATOR, _DOMAIN))
    return Node(index, name or output, qualified(domain, operator))


def qualified(domain: str, operator: str) -> str:
    return operator if domain in ("", "ai.onnx") else f"{domain}.{operator}"


def with_outputs(model: bytes, tensors: Iterable[str]) -> bytes:
    """Protobuf merges a message that comes twice."""
    added = (field(GRAPH_OUTPUT, field(_VALUE_NAME, name.encode())) for name in tensors)
    return model + field(GRAPH, b"".join(added))
