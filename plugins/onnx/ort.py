"""Reading ONNX Runtime's own format, with no library. The slot numbers are those of ort.fbs.

Reading what is damaged raises `ValueError` or `struct.error`.
"""

from inferd.plugins.formats.flat import Table
from inferd.plugins.onnx.reader import qualified
from inferd.sdk.kinds import Node

IDENTIFIER = b"ORTM"

_MODEL = 1  # of the root
_GRAPH = 7  # of the model
_VALUES, _NODES = 1, 2  # of the graph
_NAME, _DOMAIN, _OPERATOR = 0, 2, 5  # of a node
_TYPE = 2  # of a value
_KIND, _TENSOR_TYPE = 1, 2  # of a type
_SHAPE = 1  # of a tensor's type


def nodes(data: memoryview) -> list[Node]:
    found = []
    for index, node in enumerate(_graph(data).tables(_NODES)):
        operator = qualified(node.text(_DOMAIN), node.text(_OPERATOR))
        found.append(Node(index, node.text(_NAME) or f"{operator}_{index}", operator))
    return found


def scalars(data: memoryview) -> set[str]:
    """The tensors that have a shape with no dimensions, as opposed to no shape."""
    found = set()
    for value in _graph(data).tables(_VALUES):
        kind = value.table(_TYPE)
        tensor = kind.table(_TENSOR_TYPE) if kind and kind.number(_KIND, "B") == 1 else None
        shape = tensor and tensor.table(_SHAPE)
        if shape and not shape.integers(0):
            found.add(value.text(_NAME))
    return found


def _graph(data: memoryview) -> Table:
    model = Table.root(data).table(_MODEL) if data[4:8] == IDENTIFIER else None
    if (graph := model and model.table(_GRAPH)) is None:
        raise ValueError("no graph")
    return graph
