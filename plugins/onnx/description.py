"""What ONNX Runtime tells a program about a model, in its own words.

The field numbers are those of onnx.proto, and the slots those of ort.fbs.
"""

from typing import Any

from inferd.plugins.formats.flat import Table
from inferd.plugins.formats.protobuf import texts, values, varint
from inferd.plugins.onnx.reader import GRAPH, GRAPH_INPUT, GRAPH_OUTPUT, INITIALISER, properties

_IR_VERSION, _PRODUCER, _DOMAIN, _VERSION, _DOC = 1, 2, 4, 5, 6  # of a model
_GRAPH_NAME, _GRAPH_DOC = 2, 10
_TENSOR_NAME = 8
_TENSOR, _SEQUENCE, _MAP, _OPTIONAL = 1, 4, 5, 9  # of a type

_NAMES = "float uint8 int8 uint16 int16 int32 int64 string bool float16 double uint32 uint64"
_ELEMENTS = dict(enumerate(_NAMES.split(), 1))
_NO_VERSION = 2**63 - 1


def of_onnx(model: memoryview) -> dict[str, Any]:
    (graph, *_) = values(model, GRAPH)
    producer, domain, doc = texts(model, (_PRODUCER, _DOMAIN, _DOC))
    graph_name, graph_doc = texts(graph, (_GRAPH_NAME, _GRAPH_DOC))
    inputs, outputs = (
        dict(map(_value, values(graph, side))) for side in (GRAPH_INPUT, GRAPH_OUTPUT)
    )
    names = values(graph, INITIALISER, _TENSOR_NAME)
    # Before version 4, every initializer had to be listed as an input.
    given = {str(name, "utf-8") for name in names} if _number(model, _IR_VERSION) >= 4 else ()
    about = {
        "producer_name": producer,
        "graph_name": graph_name,
        "domain": domain,
        "description": doc,
        "graph_description": graph_doc,
        "version": _number(model, _VERSION, _NO_VERSION),
        "custom_metadata_map": properties(model),
    }
    ends, overridable = outputs | inputs, [name for name in inputs if name in given]
    return {"format": "onnx", "about": about, "values": ends, "overridable": overridable}


def of_ort(data: memoryview) -> dict[str, Any]:
    """Without the names of free dimensions, or the inputs that have values."""
    model = Table.root(data).table(1)
    assert model is not None, "the file has loaded"
    about = {
        "producer_name": model.text(2),
        "graph_name": "",  # which the format does not keep
        "domain": model.text(4),
        "description": model.text(6),
        "graph_description": model.text(8),
        "version": model.number(5, "q"),
        "custom_metadata_map": {each.text(0): each.text(1) for each in model.tables(9)},
    }
    return {"format": "onnx", "about": about, "values": {}, "overridable": []}


def _number(message: memoryview, field: int, absent: int = 0) -> int:
    found = values(message, field)
    unsigned = varint(found[-1], 0)[0] if found else absent
    return unsigned - 2**64 if unsigned >= 2**63 else unsigned


def _value(message: memoryview) -> tuple[str, dict[str, Any]]:
    """Give an input's or output's name, and its type and shape."""
    (name,), (kind, *_) = texts(message, [1]), values(message, 2) or [memoryview(b"")]
    (inner, *_) = values(kind, _OPTIONAL, 1) or [kind]
    return name, {"type": _type(kind), "shape": [*map(_size, values(inner, _TENSOR, 2, 1))]}


def _size(axis: memoryview) -> int | str | None:
    """Some exporters write -1 for a free dimension."""
    size = _number(axis, 1, 2**64 - 1)
    return size if size >= 0 else texts(axis, [2])[0] or None


def _type(kind: memoryview) -> str:
    for tensor in values(kind, _TENSOR):
        return f"tensor({_ELEMENTS.get(_number(tensor, 1))})"
    for word, field in (("seq", _SEQUENCE), ("optional", _OPTIONAL)):
        for element in values(kind, field, 1):
            return f"{word}({_type(element)})"
    for mapping in values(kind, _MAP):
        for value in values(mapping, 2):
            return f"map({_ELEMENTS.get(_number(mapping, 1))},{_type(value)})"
    return ""
