"""The resource variables of a compiled model, such as the history that a streaming model keeps.

Vela leaves their operators on the CPU, on both sides of the NPU's parts. They are replaced by a
custom operator in three roles. `declare` gives an array that its kernel owns, `read` copies that
array, and `assign` writes into it. Each session has its own kernels, and so its own arrays.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.compiled import shape_of
from inferd.plugins.ethosu.editor import OPTIONS, Editor
from inferd.plugins.tflite import reader as r
from inferd.plugins.tflite.flat import Table
from inferd.plugins.tflite.names import TYPES
from inferd.sdk.kinds import Empty, Graph, Kernel, Layer, Layers, Node, Target, register_layers

OPERATOR = "ethos-u-variable"

_HANDLE, _READ, _ASSIGN, _SETUP = "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"


def replace(graph: Graph, editor: Editor) -> None:
    """Only if the variables start from constants, and no other subgraph uses them."""
    names: dict[object, str] = {
        node.outputs[0]: _name(editor.operators[node.index])
        for node in graph.nodes
        if node.operator == _HANDLE
    }
    users = [node for node in graph.nodes if any(tensor in names for tensor in node.inputs)]
    setups = [node for node in graph.nodes if node.operator == _SETUP]
    first = _first_values(editor, setups)
    if not users or first is None or {node.operator for node in users} - {_READ, _ASSIGN}:
        return
    arrays: dict[str, int] = {}
    for node in users:
        name, reads = names[node.inputs[0]], node.operator == _READ
        value = node.outputs[0] if reads else node.inputs[1]
        if value is None:
            raise ValueError(f"{node.operator} {node.index} lacks its value")
        if name not in arrays:
            arrays[name] = editor.add_tensor(editor.tensors[value.index], shape_of(value))
            start = [editor.add_tensor(first[name])] if name in first else []
            editor.insert(node.index, OPERATOR, start, [arrays[name]], f"declare {name[:100]}")
        if reads:
            editor.insert(node.index, OPERATOR, [arrays[name]], [value.index], "read")
        else:
            editor.insert(node.index, OPERATOR, [arrays[name], value.index], [], "assign")
    for node in graph.nodes:
        if node.operator in (_HANDLE, _READ, _ASSIGN, _SETUP):
            editor.remove(node.index)


def _name(handle: Table) -> str:
    """Its container and its shared name. Several handles may stand for one variable."""
    options = handle.table(OPTIONS)
    return f"{options.text(0)}/{options.text(1)}" if options else "/"


def _first_values(editor: Editor, setups: Sequence[Node]) -> dict[str, Table] | None:
    """The constants that the variables start from, or None if other subgraphs do more than that."""
    calls = (editor.operators[node.index].table(OPTIONS) for node in setups)
    called = {options.number(0, "i") for options in calls if options}
    values = {}
    for index, subgraph in enumerate(editor.subgraphs[1:], 1):
        tensors, names = subgraph.tables(r.TENSORS), {}
        if index not in called:
            if any(TYPES.get(each.number(r.TYPE, "b")) == "resource" for each in tensors):
                return None
            continue
        for operator in subgraph.tables(r.NODES):
            kind, inputs = editor.names[operator.number(0, "I")], operator.integers(1)
            if kind == _HANDLE:
                names[operator.integers(2)[0]] = _name(operator)
            elif kind == _ASSIGN and inputs[0] in names:
                values[names[inputs[0]]] = tensors[inputs[1]]
            else:
                return None
    return values


@register_layers(name="ethos-u-variable", api="1.0")
class Variable(Layers):
    """Keeps a resource variable of a model that Vela has compiled."""

    devices = ("ethos-u", "ethos-u-emulator")
    stateful = True

    def load(self, node: Node, graph: Graph, target: Target) -> Kernel:
        return kernel_of(node)


def kernel_of(node: Node) -> Kernel:
    return Declare(node) if node.options.startswith(b"declare") else _Access(node)


class Declare(Kernel):
    def __init__(self, node: Node) -> None:
        (tensor,) = node.outputs
        self.array = np.full(shape_of(tensor), tensor.spec.zero_point, tensor.spec.dtype)
        if node.inputs and node.inputs[0] and (value := node.inputs[0].value) is not None:
            self.array[...] = value.reshape(self.array.shape)
        self._first = self.array.copy()

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        return [self.array]

    def layers(self, inputs: Sequence[Any]) -> Iterable[Layer]:
        return ()

    def reset(self) -> bool:
        self.array[...] = self._first
        return True


class _Access(Kernel):
    def __init__(self, node: Node) -> None:
        self._shape = shape_of(node.outputs[0]) if node.outputs else None

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        array = inputs[0]
        if self._shape is not None:
            return [array.reshape(self._shape).copy()]
        array[...] = inputs[1].reshape(array.shape)
        return []

    def layers(self, inputs: Sequence[Any]) -> Iterable[Layer] | None:
        return () if self._shape is None else None

    def reset(self) -> bool:
        return True
