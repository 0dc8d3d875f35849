"""From a TFLite file to a `Graph`, with no library. The slot numbers are those of schema.fbs."""

import struct
from array import array
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from numpy.typing import NDArray

from inferd.plugins.formats import flat
from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Table, item
from inferd.plugins.tflite.names import OPERATORS, TYPES
from inferd.sdk.kinds import Graph, LoadFailed, Node, Tensor, TensorSpec

IDENTIFIER = b"TFL3"
PLAN = "OfflineMemoryAllocation"  # the entry of the metadata that places tensors in the arena

VERSION, OPERATOR_CODES, SUBGRAPHS, BUFFERS, METADATA, SIGNATURES = 0, 1, 2, 4, 6, 7  # of the model
TENSORS, INPUTS, OUTPUTS, NODES = range(4)  # of a subgraph
SHAPE, TYPE, BUFFER, NAME, QUANTISATION, IS_VARIABLE, _, SHAPE_SIGNATURE = range(8)  # of a tensor
HAS_RANK = 8  # of a tensor
OPTIONS, CUSTOM_OPTIONS, OPTIONS_OFFSET, OPTIONS_2 = 4, 5, 9, 12  # of an operator
SIGNATURE_INPUTS, SIGNATURE_OUTPUTS, SIGNATURE_KEY, _, SIGNATURE_SUBGRAPH = range(5)
DATA, OFFSET, SIZE = range(3)  # of a buffer

#: The operators that run other subgraphs.
CALLS = {"CALL_ONCE", "IF", "WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE", "STABLEHLO_CASE"}

_LAYOUTS = {2: "nc", 3: "nwc", 4: "nhwc", 5: "ndhwc"}
_TIME_MAJOR = {"UNIDIRECTIONAL_SEQUENCE_LSTM": 3, "UNIDIRECTIONAL_SEQUENCE_RNN": 0}  # its slot


def read(path: Path) -> Graph:
    return parse(contents(path), path)


def parse(data: bytes | memoryview, path: Path = Path()) -> Graph:
    """The main subgraph. Its constants are views of `data`."""
    with reading(data):
        return _graph(memoryview(data), path)


def reading(data: bytes | memoryview) -> AbstractContextManager[None]:
    if data[4:8] != IDENTIFIER:
        raise LoadFailed(f"it is not a TFLite model: it starts with {bytes(data[:24])!r}")
    return flat.reading("the TFLite model")


def operator_names(model: Table) -> list[tuple[str, bool]]:
    """Each operator that any subgraph uses, and whether it is custom."""
    names = []
    for code in model.tables(OPERATOR_CODES):
        number = max(code.number(0, "b"), code.number(3, "i"))  # the first field stops at 127
        name = OPERATORS.get(number, f"BUILTIN_{number}")
        names.append((code.text(1), True) if name == "CUSTOM" else (name, False))
    return names


def has_options_apart(operators: Sequence[Table]) -> bool:
    """Whether any keeps its options after the tables, at an offset from the file's start."""
    return any(each.number(OPTIONS_OFFSET, "Q") > 1 for each in operators)


def signatures(model: Table) -> dict[str, Table]:
    return {each.text(SIGNATURE_KEY): each for each in model.tables(SIGNATURES)}


def main_signature(model: Table) -> Table | None:
    """The first of those that run the main subgraph."""
    return next(
        (s for s in model.tables(SIGNATURES) if not s.number(SIGNATURE_SUBGRAPH, "I")), None
    )


def has_inner_state(model: Table) -> bool:
    """Whether a run can change more than the variable tensors of its main subgraph.

    The subgraphs that it does not call belong to other signatures, and never run.
    """
    names, subgraphs = operator_names(model), model.tables(SUBGRAPHS)
    waiting, seen = [0], {0}
    while waiting:
        subgraph = item(subgraphs, index := waiting.pop(), "subgraph")
        if index and any(each.number(IS_VARIABLE, "B") for each in subgraph.tables(TENSORS)):
            return True
        for node in subgraph.tables(NODES):
            operator, _ = item(names, node.number(0, "I"), "operator code")
            if operator == "ASSIGN_VARIABLE":
                return True
            called = {*_called(operator, node)} - seen
            waiting += called
            seen |= called
    return False


def _called(operator: str, node: Table) -> Sequence[int]:
    """The subgraphs that it may run in any request. CALL_ONCE only sets the first values."""
    if operator not in CALLS or not (options := node.table(OPTIONS) or node.table(OPTIONS_2)):
        return ()
    if operator == "STABLEHLO_CASE":
        return options.integers(0)
    slots = {"CALL_ONCE": (), "STABLEHLO_COMPOSITE": (1,)}.get(operator, (0, 1))
    return [options.number(slot, "i") for slot in slots]


def unpacking(graph: Graph) -> set[Node]:
    """The nodes that only unpack constants. XNNPACK runs them once, as it loads."""
    nodes: set[Node] = set()
    unpacked: set[Tensor] = set()
    for node in graph.nodes:
        constant = all(t.data is not None or t in unpacked for t in node.inputs if t)
        if constant and node.operator in ("DEQUANTIZE", "DENSIFY"):
            nodes.add(node)
            unpacked.update(node.outputs)
    return nodes


def _graph(data: memoryview, path: Path) -> Graph:
    model = Table.root(data)
    buffers = [_stored(data, each, DATA, OFFSET) for each in model.tables(BUFFERS)]
    metadata = {
        each.text(0): item(buffers, each.number(1, "I"), "buffer")
        for each in model.tables(METADATA)
    }
    main = item(model.tables(SUBGRAPHS), 0, "subgraph")
    stored, operators = main.tables(TENSORS), main.tables(NODES)
    tensors = [_tensor(index, each, buffers) for index, each in enumerate(stored)]
    _place(tensors, metadata)
    names = operator_names(model)
    nodes = [_node(index, each, tensors, names, data) for index, each in enumerate(operators)]
    inner = has_inner_state(model)
    stateful = inner or any(tensor.variable for tensor in tensors)
    users = [
        (node, table)
        for node, table in zip(nodes, operators, strict=True)
        if any(tensor and tensor.variable for tensor in node.inputs)
    ]
    resets = bool(users) and not inner and all(_takes_sequence(*each) for each in users)
    inputs = [item(tensors, index, "tensor") for index in main.integers(INPUTS)]
    outputs = [item(tensors, index, "tensor") for index in main.integers(OUTPUTS)]
    for tensor in (*inputs, *outputs):
        if tensor.spec.shape == () and not (
            tensor.data or stored[tensor.index].number(HAS_RANK, "B")
        ):
            tensor.spec = replace(tensor.spec, shape=None)
    graph = Graph("tflite", path, nodes, inputs, outputs, metadata, stateful, resets)
    if signature := main_signature(model):
        graph.input_names = _names(inputs, signature.tables(SIGNATURE_INPUTS))
        graph.output_names = _names(outputs, signature.tables(SIGNATURE_OUTPUTS))
    return graph


def _names(tensors: Sequence[Tensor], entries: Sequence[Table]) -> list[str]:
    """A tensor that is returned twice has two names."""
    names: dict[int, list[str]] = {}
    for entry in entries:
        names.setdefault(entry.number(1, "I"), []).append(entry.text(0))
    return [(names.get(tensor.index) or [tensor.spec.name]).pop(0) for tensor in tensors]


def _takes_sequence(node: Node, table: Table) -> bool:
    """The converter fuses only stateless Keras layers. With one step at a time, it is a stream."""
    if node.operator.startswith("BIDIRECTIONAL_SEQUENCE_"):
        return True
    if node.operator not in _TIME_MAJOR or node.inputs[0] is None:
        return False
    options, shape = table.table(OPTIONS), node.inputs[0].spec.shape or ()
    time_major = options is not None and options.number(_TIME_MAJOR[node.operator], "B")
    return len(shape) == 3 and shape[0 if time_major else 1] != 1


def _stored(data: memoryview, table: Table, inside: int, outside: int) -> memoryview:
    """A large model keeps its bytes after the tables, with an offset and a size to find them."""
    offset, size = table.number(outside, "Q"), table.number(outside + 1, "Q")
    if offset <= 1:
        return table.raw(inside)
    if offset + size > len(data):
        raise ValueError("a buffer ends after the file does")
    return data[offset : offset + size]


def quantisation(tensor: Table) -> tuple[Sequence[float], Sequence[int], int]:
    """A tensor's scales and zero points, and the axis that they run along."""
    if not (table := tensor.table(QUANTISATION)):
        return (), (), 0
    scales, zero_points = table.array(2, "<f4"), table.array(3, "<i8")
    return _numbers(scales, "f"), _numbers(zero_points, "q"), table.number(6, "i")


def _tensor(index: int, table: Table, buffers: Sequence[memoryview]) -> Tensor:
    sizes = table.integers(SHAPE_SIGNATURE) or table.integers(SHAPE)
    shape = tuple(None if size < 0 else size for size in sizes)
    kind, buffer = table.number(TYPE, "b"), table.number(BUFFER, "I")
    scales, zero_points, axis = quantisation(table)
    scale, zero_point = None, 0
    if len(scales) == 1 and scales[0]:
        scale, zero_point = scales[0], zero_points[0] if zero_points else 0
    spec = TensorSpec(table.text(NAME), TYPES.get(kind, f"type {kind}"), shape, scale, zero_point)
    data = (item(buffers, buffer, "buffer") or None) if buffer else None
    variable = bool(table.number(IS_VARIABLE, "B"))
    return Tensor(index, spec, data, None, variable, scales, zero_points, axis)


def _numbers(stored: NDArray[Any], kind: str) -> Sequence[Any]:
    """With an object for each channel's scale, a model's lists would add up to megabytes."""
    numbers: list[Any] = stored.tolist()
    return numbers if len(numbers) < 8 else array(kind, numbers)


def _place(tensors: Sequence[Tensor], metadata: Mapping[str, memoryview]) -> None:
    """The plan is a version, a subgraph word, a count, and an offset or -1 for each tensor."""
    if plan := metadata.get(PLAN):
        count = min(struct.unpack_from("<I", plan, 8)[0], len(tensors))
        for tensor, offset in zip(
            tensors, struct.unpack_from(f"<{count}i", plan, 12), strict=False
        ):
            tensor.offset = None if offset < 0 else offset


def _node(
    index: int,
    table: Table,
    tensors: Sequence[Tensor],
    names: Sequence[tuple[str, bool]],
    data: memoryview,
) -> Node:
    operator, custom = item(names, table.number(0, "I"), "operator code")
    inputs = [None if each == -1 else item(tensors, each, "tensor") for each in table.integers(1)]
    outputs = [item(tensors, each, "tensor") for each in table.integers(2) if each != -1]
    first = next((each for each in inputs if each is not None and each.data is None), None)
    layout = _LAYOUTS.get(len(first.spec.shape or ()), "") if first else ""
    name = (outputs[0].spec.name if outputs else "") or f"{operator}_{index}"
    options = bytes(_stored(data, table, CUSTOM_OPTIONS, OPTIONS_OFFSET))
    return Node(index, name, operator, inputs, outputs, layout, custom, options)
