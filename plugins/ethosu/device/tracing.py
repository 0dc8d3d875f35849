"""Shows a run on the emulator as layers, under the names that the source model has for them.

Vela splits a layer into stripes and slices, fuses some layers, and expands others into dozens of
operations. Its debug database says which planned step each operation belongs to, which tensor that
step writes, and where in it. From this, a tensor of the source model is put together again and
shown when its last piece is done. Each operation is also shown as it is.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from inferd.plugins.ethosu.device.compiled import shape_of
from inferd.plugins.ethosu.emulator.arithmetic import Array
from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.operations import (
    Accumulators,
    Chained,
    Computation,
    Dma,
    FeatureMap,
    Operation,
    Scalar,
)
from inferd.sdk.kinds import Graph, Layer, Node, Tensor, TensorSpec
from inferd.sdk.npu import Compilation, Table

Values = Sequence[tuple[TensorSpec, Array]]

_KERNELS = "ethos-u-emulator"
RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")  # Vela needs no operation for these
JOINS = ("CONCATENATION", "PACK", "PAD", "PADV2")  # whatever makes a part writes it in place


@dataclass(eq=False)
class _Step:
    """One entry of Vela's schedule. Its operations tile a box of the tensor that it writes."""

    first: Node  # in the source model
    node: Node  # the same, or an activation that is fused to it
    name: str  # of the tensor
    shape: tuple[int, ...]  # of the tensor, as batch, height, width and depth
    box: tuple[slice, ...]
    linear: bool  # the tensor lies in memory in its own order
    offsets: list[int] = field(default_factory=list)  # of its operations


class Origin:
    """The model that a compiled one was made from."""

    def __init__(self, graph: Graph, compilation: Compilation) -> None:
        self.graph, self.compilation = graph, compilation

    @cached_property
    def nodes(self) -> dict[str, Node]:
        """The operator that each step of Vela's schedule comes from, if that is known."""
        tables, by_index = self.compilation.debug, dict(enumerate(self.graph.nodes))
        indices = {row["id"]: int(row["ext_key"]) for row in tables["source"].rows()}
        return {
            row["id"]: node
            for row in tables["perf"].rows()  # which may be those of a longer subgraph
            if (node := by_index.get(indices.get(row["source_id"], -1)))
        }

    @cached_property
    def streams(self) -> list[list[_Step]]:
        """The steps of each `ethos-u` operator, in order."""
        tables, nodes = self.compilation.debug, self.nodes
        perf, plans = ({r["id"]: r for r in tables[name].rows()} for name in ("perf", "perf_debug"))
        fused = _fused(tables)
        streams: dict[str, dict[str, _Step]] = {r["id"]: {} for r in tables["cmdstream"].rows()}
        for row in tables["queue"].rows():
            steps, key = streams[row["cmdstream_id"]], row["scheduled_id"]
            last = fused.get(key, key)
            if key not in nodes or last not in nodes:
                continue
            if key not in steps:
                steps[key] = _step(nodes[key], nodes[last], perf[last]["name"], plans[key])
            steps[key].offsets.append(int(row["offset"]))
        return [list(steps.values()) for steps in streams.values()]

    @cached_property
    def reshaped(self) -> Mapping[Tensor, list[Tensor]]:
        """For each tensor, all that hold the same values, itself included."""
        same = {t: [t] for node in self.graph.nodes for t in (*node.inputs, *node.outputs) if t}
        for node in self.graph.nodes:
            if node.operator in RESHAPES and node.inputs[0]:
                same[node.outputs[0]] = same[node.inputs[0]]
                same[node.outputs[0]].append(node.outputs[0])
        return same

    @cached_property
    def names(self) -> Counter[str]:
        """How many tensors have each name."""
        return Counter(tensor.spec.name for tensor in self.reshaped)

    def written(self, step: _Step) -> Tensor | None:
        """The source model's tensor that a step writes, if it is not one of Vela's own."""
        own = step.node.outputs
        joins = [n for n in self.graph.nodes if n.operator in JOINS and set(own) & set(n.inputs)]
        for output in [*own, *(node.outputs[0] for node in joins)]:
            names = [each.spec.name for each in self.reshaped[output]]
            if step.name in names and math.prod(step.shape) == math.prod(shape_of(output)):
                return output
        return None


def _fused(tables: Mapping[str, Table]) -> dict[str, str]:
    """The last step that is fused to each step which has operations.

    A group lists, in order, what is fused or chained to its first step.
    """
    queued = {row["scheduled_id"] for row in tables["queue"].rows()}
    fused: dict[str, str] = {}
    latest: dict[str, str] = {}
    for row in tables["group"].rows():
        if row["id"] in queued:
            latest[row["group_id"]] = row["id"]
        else:
            fused[latest.get(row["group_id"], row["group_id"])] = row["id"]
    return fused


def _step(first: Node, node: Node, name: str, plan: Mapping[str, str]) -> _Step:
    shape, start, size, stride = (
        [int(plan[f"ofm_{what}_{axis}"]) for axis in "nhwc"]
        for what in ("shape", "offset", "slice", "strides")
    )
    box = tuple(
        slice(start[axis], start[axis] + size[axis] if size[axis] else None, stride[axis] or 1)
        for axis in range(4)
    )
    return _Step(first, node, name, tuple(shape), box, plan["ofm_format"] == "NHWC")


class _Assembly:
    """A tensor of the source model, while its pieces arrive."""

    def __init__(self, tensor: Tensor, node: Node, steps: Sequence[_Step]) -> None:
        self.tensor, self.node = tensor, node
        self.last = max(offset for step in steps for offset in step.offsets)
        self._steps = steps
        self._pieces: dict[int, tuple[Operation, Array]] = {}

    def add(self, op: Operation, output: Array) -> None:
        self._pieces[op.offset] = op, output

    def finish(self, emulator: Emulator) -> Array | None:
        """None if the pieces do not make up the tensor."""
        dtype, shape = np.dtype(self.tensor.spec.dtype), shape_of(self.tensor)
        pieces, self._pieces = self._pieces, {}
        if sum(output.nbytes for _, output in pieces.values()) < math.prod(shape) * dtype.itemsize:
            return None
        chained = any(isinstance(getattr(op, "ofm", None), Chained) for op, _ in pieces.values())
        if self._steps[-1].linear and not chained:
            # The pieces may be transposed, reversed or interleaved.
            region, address = min(_start(op) for op, _ in pieces.values())
            strides = np.empty(shape, dtype).strides
            return emulator.memory.view(region, address, dtype.name, shape, strides).copy()
        # Memory may hold only the latest rows. Pieces come by row, then column, then channel.
        whole = np.zeros(self._steps[-1].shape, dtype)
        covered = np.zeros(whole.shape, bool)
        for step in self._steps:
            box, (y, x, c) = whole[step.box], (0, 0, 0)
            covered[step.box] = True
            for _, piece in (pieces[offset] for offset in step.offsets):
                height, width, depth = piece.shape
                place = box[:, y : y + height, x : x + width, c : c + depth]
                if place.shape != (1, *piece.shape) or piece.dtype != dtype:
                    return None
                place[...] = piece
                c = (c + depth) % box.shape[3]
                x = x if c else (x + width) % box.shape[2]
                y = y if c or x else y + height
        return whole.reshape(shape) if covered.all() else None


def layers(
    emulator: Emulator,
    node: Node,
    given: Values,
    results: Values,
    origin: Origin | None,
    stream: int,
) -> Iterator[Layer]:
    """Run the job. `given` and `results` are the inputs and outputs of `node`."""
    steps = origin.streams[stream] if origin else []
    owners = {offset: step.node for step in steps for offset in step.offsets}
    partial = {
        op.offset
        for op in emulator.operations
        if isinstance(op, Computation) and isinstance(op.ofm, Accumulators)
    }
    steps = [step for step in steps if not partial.intersection(step.offsets)]
    assemblies = _assemblies(origin, steps) if origin else {}
    known = {spec.name: value for spec, value in given}
    for op, inputs, output in emulator.steps():
        if isinstance(op, Computation):
            yield _raw(op, owners.get(op.offset, node).name, inputs, output)
        if origin and (assembly := assemblies.get(op.offset)):
            assembly.add(op, output)
            if op.offset == assembly.last and (value := assembly.finish(emulator)) is not None:
                source, spec = assembly.node, assembly.tensor.spec
                taken = list(_known_inputs(source, origin, known))
                known[spec.name] = value
                yield Layer(
                    spec.name or source.name, source.operator, _KERNELS, taken, [(spec, value)]
                )
    for spec, value in results:
        if spec.name not in known:
            yield Layer(spec.name or node.name, node.operator, _KERNELS, given, [(spec, value)])


def _assemblies(origin: Origin, steps: Sequence[_Step]) -> dict[int, _Assembly]:
    """By the offset of each operation that writes a tensor of the source model."""
    writers: dict[Tensor, list[_Step]] = defaultdict(list)
    for step in steps:
        tensor = origin.written(step)
        if tensor not in step.first.outputs:
            for output in step.first.outputs:  # whatever had its name was not the result yet
                writers.pop(output, None)
        if tensor:
            # Vela's own tensors may have the name too. Then they differ in shape, or are redone.
            earlier = [s for s in writers[tensor] if s.shape == step.shape and s.box != step.box]
            writers[tensor] = [*earlier, step]
    makers = {tensor: node for node in origin.graph.nodes for tensor in node.outputs}
    assemblies = [_Assembly(tensor, makers[tensor], found) for tensor, found in writers.items()]
    return {
        offset: assembly
        for assembly in assemblies
        for step in writers[assembly.tensor]
        for offset in step.offsets
    }


def _known_inputs(
    node: Node, origin: Origin, known: Mapping[str, Array]
) -> Iterator[tuple[TensorSpec, Array]]:
    for tensor in filter(None, node.inputs):
        names = [each.spec.name for each in origin.reshaped[tensor]]
        if name := next((n for n in names if n and n in known and origin.names[n] == 1), None):
            yield tensor.spec, known[name].reshape(shape_of(tensor))


def _raw(op: Computation, owner: str, inputs: Sequence[Array], output: Array) -> Layer:
    name = f"{owner}@{op.offset:#x}"
    maps = [*op.inputs.items(), ("ofm", op.ofm)]
    *taken, made = (
        (TensorSpec(role, where.dtype, where.shape, None, where.zero_point), value)
        for (role, where), value in zip(maps, [*inputs, output], strict=True)
        if not isinstance(where, Scalar)
    )
    return Layer(name, op.name, _KERNELS, taken, [made], part_of=owner)


def _start(op: Operation) -> tuple[int, int]:
    """The region and the lowest address that an operation writes."""
    if isinstance(op, Dma):
        return op.destination.region, op.destination.address
    assert isinstance(op, Computation) and isinstance(op.ofm, FeatureMap)
    ofm, (row, column, _) = op.ofm, op.ofm.strides
    return ofm.region, min(
        tile.address + min(0, row * (len(tile.rows) - 1)) + min(0, column * (len(tile.columns) - 1))
        for tile in ofm.tiles
    )
