"""From a method of a `.pte` file to a `Graph`. The slot numbers are those of program.fbs.

An instruction has one list of arguments. A kernel's last one is its result, which is also among
those before it if the kernel is given its output to fill. A delegate's results are those at the end
that nothing has written yet.

A reshape of fixed size has no instruction: the exporter only gives two tensors the same address.
Here it becomes the operator `view`, so that every tensor has a writer.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from inferd.plugins.executorch import values
from inferd.plugins.executorch.files import Program, named_data, reading
from inferd.plugins.executorch.values import Value
from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Table, item
from inferd.sdk.kinds import Graph, LoadFailed, Node, TensorSpec

NAME, TREES, VALUES, INPUTS, OUTPUTS, CHAINS, OPERATORS, DELEGATES, ARENAS = range(9)  # of a method
INSTRUCTIONS = 2  # of a chain
KERNEL, DELEGATE, _MOVE, _JUMP, _FREE = range(1, 6)  # the kinds of instruction

VIEW = "view"

#: The operators that stand for the instructions of branches and loops.
CONTROL = {_MOVE: "move", _JUMP: "jump_false", _FREE: "free"}

#: Delegates and namespaces of operators that ExecuTorch brings along. All others are custom.
_STANDARD = {"XnnpackBackend", "aten", "dim_order_ops", "executorch_prim", "quantized_decomposed"}
_STANDARD |= {"cortex_m", VIEW, *CONTROL.values()}


@dataclass(eq=False)
class Instruction(Node):
    """A node with its place in the file. A delegate's first input is what its compiler made."""

    inputs: Sequence[Value | None] = ()
    outputs: Sequence[Value] = ()
    table: Table | None = None  # which a view does not have
    delegate: Table | None = None


@dataclass(eq=False)
class Method(Graph):
    """One method of a program. Its `metadata` is the named data that delegates refer to."""

    nodes: Sequence[Instruction]
    inputs: Sequence[Value]
    outputs: Sequence[Value]
    name: str = ""
    data_files: Sequence[Path] = field(default_factory=list)


def read(path: Path, signature: str | None = None) -> Method:
    """By default the method `forward`, or the only one."""
    with reading():
        program = Program(contents(path))
        name = _chosen(program.methods, signature)
        table = program.methods[name]
        walk = _Walk(program, table)
        graph = Method("pte", path, walk.nodes, walk.inputs, walk.outputs, name=name)
        graph.stateful = walk.stateful
        _name_ends(program, graph)
        files = data_files(program, path)
    graph.data_files = list(files)
    named = {key: program.data[at] for key, at in program.named.items()}
    graph.metadata = named | {key: data for file in files.values() for key, data in file.items()}
    for value in (each for node in graph.nodes for each in node.inputs if each):
        if value.key and value.key not in graph.metadata:
            raise missing(value.key)
        if value.key and not value.variable and value.spec.dtype in values.TYPES.values():
            value.data = graph.metadata[value.key]
    return graph


def missing(key: str) -> LoadFailed:
    return LoadFailed(
        f"it keeps {key!r} in a .ptd file, and none in its folder has that. One with the stem of "
        "another .pte file does not count"
    )


def data_files(program: Program, path: Path) -> dict[Path, Mapping[str, memoryview]]:
    """The `.ptd` files beside `path` that hold something of the program's, with their contents.

    A program has only keys, in its tables and its delegates' data. It does not name the files.
    Two models of one design have the same keys, so a file with another model's stem is left to it.
    """
    own = path.with_suffix(".ptd")
    found = sorted(path.parent.glob("[!.]*.ptd"), key=lambda each: each != own)
    if not (beside := [f for f in found if f == own or not f.with_suffix(".pte").exists()]):
        return {}
    keys, blobs = set(), []
    for method in program.methods.values():
        keys |= {v.key for each in values.read(program, method.tables(VALUES)) for v in each if v}
        blobs += [program.data[program.blob(each)] for each in method.tables(DELEGATES)]
    hashes = {each.decode() for blob in blobs for each in re.findall(rb"[0-9a-f]{64}", blob)}
    hashes -= {key[-64:] for key in program.named}
    files: dict[Path, Mapping[str, memoryview]] = {}
    holders: dict[str, Path] = {}
    for file in beside if hashes or keys - {None} else ():
        data = named_data(file)
        for key in (key for key in data if key in keys or key[-64:] in hashes):
            holder = holders.setdefault(key, file)
            if holder == file:
                files[file] = data
            elif holder != own and files[holder][key] != data[key]:
                raise LoadFailed(
                    f"{holder.name} and {file.name} both have its {key!r}; "
                    f"call the right one {own.name}"
                )
    return files


def _chosen(methods: Mapping[str, Table], signature: str | None) -> str:
    name = signature or (next(iter(methods)) if len(methods) == 1 else "forward")
    if name not in methods:
        raise LoadFailed(f"it has no method {name!r}, but {list(methods)}; `signature` names one")
    return name


def _name_ends(program: Program, graph: Method) -> None:
    """The file has only positions. An end that the exporter has quantised keeps its scale in
    methods that return a constant.
    """
    prefixes = [f"{graph.name}_", *([""] if graph.name == "forward" else [])]
    for side, ends in (("input", graph.inputs), ("output", graph.outputs)):
        for position, value in enumerate(ends):
            if value.spec.dtype not in values.TYPES.values():
                raise LoadFailed(f"{side} {position} has the type {value.spec.dtype}, unlike numpy")
            if value.spec.name.startswith("value_"):
                value.spec = replace(value.spec, name=f"{side}_{position}")
            for stem in (f"{prefix}{side}{position}" for prefix in prefixes):
                scale, zero_point = (_returned(program, f"{stem}_{end}") for end in ("scale", "zp"))
                if scale and zero_point is not None:
                    value.spec = replace(value.spec, scale=scale, zero_point=int(zero_point))
    graph.output_names = [f"output_{position}" for position in range(len(graph.outputs))]
    for node in graph.nodes:
        node.name = node.outputs[0].spec.name if node.outputs else f"{node.operator}_{node.index}"


def _returned(program: Program, method: str) -> float | None:
    """The number that a method always gives."""
    outputs = _Walk(program, program.methods[method]).outputs if method in program.methods else []
    constant = outputs[0].value if outputs else None
    return float(constant.item()) if constant is not None and constant.size == 1 else None


class _Walk:
    """Follows a method's instructions in their order, to learn what each reads and writes."""

    def __init__(self, program: Program, method: Table) -> None:
        self.nodes: list[Instruction] = []
        self.stateful = False
        self._program = program
        self._values = values.read(program, method.tables(VALUES))
        self._operators = [
            ".".join(filter(None, (each.text(0), each.text(1))))
            for each in method.tables(OPERATORS)
        ]
        self._delegates = method.tables(DELEGATES)
        self._written: set[Value] = set()
        self._occupants: dict[tuple[int, ...] | None, Value] = {}  # the latest at each address
        self.inputs = list(self._ends(method.integers(INPUTS), "input"))
        for value in self.inputs:
            self._write(value)
        for chain in method.tables(CHAINS):
            for instruction in chain.tables(INSTRUCTIONS):
                self._instruction(instruction)
        self.outputs = list(self._ends(method.integers(OUTPUTS), "output"))
        for value in self.outputs:
            self._read(value)

    def _ends(self, indices: Sequence[int], side: str) -> Iterator[Value]:
        for position, index in enumerate(indices):
            match item(self._values, index, "value"):
                case [Value() as value] if value.is_tensor or not value.bounds:
                    yield value
                case _:
                    raise LoadFailed(f"{side} {position} is neither a tensor nor a number")

    def _instruction(self, table: Table) -> None:
        kind, call = table.number(0, "B"), table.table(1)
        if not call or kind not in (KERNEL, DELEGATE, *CONTROL):
            raise ValueError(f"it has an instruction of the unknown kind {kind}")
        index = call.number(0, "i")
        if kind == _MOVE:
            source, destination = (self._flat([call.number(slot, "i")]) for slot in (0, 1))
            self._add(CONTROL[kind], source, destination, table)
        elif kind in CONTROL:
            self._add(CONTROL[kind], self._flat([index]), [], table)
        elif kind == KERNEL:
            operator, arguments = item(self._operators, index, "operator"), call.integers(1)
            inputs, outputs = self._flat(arguments[:-1]), self._flat(arguments[-1:])
            while inputs and inputs[-1] and inputs[-1] in outputs:
                inputs.pop()
            self.stateful |= operator.partition(".")[0].endswith("_")  # it works in place
            self._add(operator, inputs, outputs, table)
        else:
            delegate = item(self._delegates, index, "delegate")
            inputs, outputs = self._flat(call.integers(1)), []
            while inputs and not self._is_known(inputs[-1]) and (len(inputs) > 1 or not outputs):
                outputs.insert(0, inputs.pop())
            at = self._program.blob(delegate)
            spec = TensorSpec(f"delegate_{index}", "uint8", (at.stop - at.start,))
            blob = Value(-1, spec, self._program.data[at], stored=at)
            self._add(delegate.text(0), [blob, *inputs], outputs, table, delegate)

    def _flat(self, indices: Sequence[int]) -> list[Value | None]:
        return [each for index in indices for each in item(self._values, index, "value")]

    def _is_known(self, value: Value | None) -> bool:
        return not value or value in self._written or value.is_constant or value.variable

    def _add(
        self,
        operator: str,
        inputs: Sequence[Value | None],
        outputs: Sequence[Value | None],
        table: Table | None = None,
        delegate: Table | None = None,
    ) -> None:
        for value in filter(None, inputs):
            self._read(value)
        made = [*filter(None, outputs)]
        for value in made:
            self._write(value)
        custom = operator.partition("::")[0] not in _STANDARD
        node = Instruction(len(self.nodes), "", operator, inputs, made, custom=custom)
        node.table, node.delegate = table, delegate
        self.nodes.append(node)

    def _read(self, value: Value) -> None:
        """What nothing has written is a view of what lies at its address, or else state."""
        self.stateful |= value.variable
        if self._is_known(value) or not math.prod(value.bounds):
            return
        base = self._occupants.get(value.address) if value.address else None
        if base and (base.spec.dtype, math.prod(base.bounds)) == (
            value.spec.dtype,
            math.prod(value.bounds),
        ):
            self._add(VIEW, [base], [value])
        else:
            value.variable = self.stateful = True
            self._write(value)

    def _write(self, value: Value) -> None:
        self._written.add(value)
        self._occupants[value.address] = value
        if not value.is_tensor:  # a size that is worked out in each run
            value.data = None
