"""The resource variables of a compiled model, such as the history that a streaming model keeps.

For the Ethos-U55 and Ethos-U65, Vela leaves their operators on the CPU, on both sides of the NPU's
parts. For the Ethos-U85 it gives each a place in the arena, which all sessions share. Either form
is replaced by a custom operator in three roles. `declare` gives an array that its kernel owns,
`read` copies that array, and `assign` writes into it. Each session has its own kernels, and so its
own arrays.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.device import compiled
from inferd.plugins.ethosu.device.compiled import ARENA, CONSTANTS, FAST, Placed, shape_of
from inferd.plugins.ethosu.device.editor import Editor
from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.memory import Buffer
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.plugins.formats.flat import Table
from inferd.plugins.tflite import reader as r
from inferd.plugins.tflite.names import TYPES
from inferd.sdk import InvalidInput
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
    first = _first_values(editor)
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


def in_arena(graph: Graph) -> list[Placed]:
    """Such a variable is an input that nothing writes. Its new value has its name and its place."""
    written = {*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)}
    taken = (each for program in compiled.programs(graph) for each in program.inputs)
    held = (each for each in taken if each.tensor not in written and not each.variable)
    return [each for each in dict.fromkeys(held) if each.tensor.data is None]


def take_from_arena(graph: Graph, editor: Editor, held: Sequence[Placed]) -> None:
    if not held:
        return
    arena = _first_arena(editor, compiled.programs(graph)[0].arena_size)
    outputs = {(t.spec.name, t.offset): t for node in graph.nodes for t in node.outputs}
    for each in held:
        old, start = each.tensor, []
        if arena is not None:
            start = [
                editor.add_constant(np.ndarray(each.shape, old.spec.dtype, arena, each.offset))
            ]
        array = editor.add_tensor(editor.tensors[old.index], each.shape)
        editor.insert(0, OPERATOR, start, [array], f"declare {old.spec.name[:100]}")
        editor.insert(0, OPERATOR, [array], [old.index], "read")
        if new := outputs.get((old.spec.name, old.offset)):
            editor.insert(len(graph.nodes), OPERATOR, [array, new.index], [], "assign")
    for node in graph.nodes:
        if node.operator == _SETUP:
            editor.remove(node.index)


def setups(editor: Editor) -> set[int]:
    """The subgraphs that run once, before the first request."""
    calls = (each for each in editor.operators if editor.name_of(each) == _SETUP)
    return {options.number(0, "i") for each in calls if (options := each.table(r.OPTIONS))}


def _first_arena(editor: Editor, size: int) -> NDArray[np.uint8] | None:
    """What setting up leaves there. That only copies constants, so the emulator can do it."""
    arena = None
    for subgraph in (editor.subgraphs[index] for index in sorted(setups(editor))):
        tensors = subgraph.tables(r.TENSORS)
        for operator in subgraph.tables(r.NODES):
            if editor.name_of(operator) != compiled.OPERATOR:
                raise InvalidInput("its variables are set up partly on the NPU, and partly not")
            payload, constants, own, fast = (tensors[at] for at in operator.integers(1)[:4])
            words, weights = (
                editor.buffers[each.number(r.BUFFER, "I")].raw(r.DATA)
                for each in (payload, constants)
            )
            if arena is None:
                arena = np.zeros(max([size, *own.integers(r.SHAPE)]), np.uint8)
            scratch = np.zeros(fast.integers(r.SHAPE), np.uint8)
            regions: dict[int, Buffer] = {CONSTANTS: weights, ARENA: arena, FAST: scratch}
            Emulator(Payload.parse(words), regions).run()
    return arena


def _name(handle: Table) -> str:
    """As Vela names the variable, for which several handles may stand."""
    options = handle.table(r.OPTIONS)
    container, shared_name = (options.text(slot) if options else "" for slot in range(2))
    return f"{len(container)}:{container}{shared_name}"


def _first_values(editor: Editor) -> dict[str, Table] | None:
    """The constants that the variables start from, or None if other subgraphs do more than that."""
    called, values = setups(editor), {}
    for index, subgraph in enumerate(editor.subgraphs[1:], 1):
        tensors, names = subgraph.tables(r.TENSORS), {}
        if index not in called:
            if any(TYPES.get(each.number(r.TYPE, "b")) == "resource" for each in tensors):
                return None
            continue
        for operator in subgraph.tables(r.NODES):
            kind, inputs = editor.name_of(operator), operator.integers(1)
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
        return _Declare(node) if node.options.startswith(b"declare") else _Access(node)


class _Declare(Kernel):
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
