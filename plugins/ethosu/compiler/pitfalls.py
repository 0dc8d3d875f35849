"""Uses of operators for which Vela 5.2 reports success, and may write commands that are wrong.

The faults show in the commands themselves, so an NPU would have them as the emulator does. Each
has a test in which plain Vela gets it wrong. What this list lacks is left to `checking`.
"""

import math
import struct
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from enum import Enum

import numpy as np

from inferd.plugins.ethosu.device.adapting import BY_ELEMENT
from inferd.plugins.ethosu.device.compiled import shape_of
from inferd.plugins.ethosu.device.tracing import JOINS, RESHAPES
from inferd.plugins.formats.flat import Table
from inferd.plugins.tflite.reader import NODES, OPTIONS, SUBGRAPHS
from inferd.sdk.kinds import Graph, Node, Tensor, TensorSpec


class Pitfall(Enum):
    SUM_OF_AXES = "a sum over several axes"
    MOVING_AXES = "a maximum or minimum whose other axes move"
    STEEP_EXP = "an exponential that passes 2**31 steps of its output"
    MIRRORED_CHANNELS = "mirrored channels"
    UNEVEN_RANKS = "broadcasting from fewer axes to five"
    BATCH_IN_GROUPS = "a grouped convolution of a batch"
    PADDED_STRIDE = "padding before a stride above 3"
    STEPPED_SLICE = "a slice with steps into an operator that computes"
    BATCHED_SLICE = "a slice of a batch into a convolution or pooling"
    SLICED_REDUCTION = "a slice into a reduction"
    SLICED_TRANSPOSED = "a slice into a transposed convolution"
    SLICED_MULTIPLIER = "a slice into a depth multiplier"
    JOINED_MULTIPLIER = "a join or padding after a depth multiplier"
    JOINED_EXTREME = "a join or padding after a maximum or minimum over axes"
    WIDE_INPUT = "this operator on 32 bits"  # it gives up, and fails the model
    SLICED_MATMUL = "a slice into a matrix product"
    JOINED_MATMUL = "a join or padding after a matrix product"
    JOINED_RESIZE = "a join or padding after bilinear resizing with half-pixel centres"
    LONG_INDICES = "64-bit indices"
    UNSIGNED_TRANSPOSE = "the transposition of uint8"
    UNSIGNED_MULTIPLIER = "a depth multiplier on uint8 with an activation"
    BATCHED_INDICES = "the indices of a batch"  # on these two it gives up, and fails the model
    BATCHED_RESIZE = "the resizing of a batch"


#: What Vela calls a tensor that has no name.
UNNAMED = "<unnamed>"

#: Those from SLICED_MATMUL on do not happen on the Ethos-U85.
ON_U85 = frozenset(list(Pitfall)[: list(Pitfall).index(Pitfall.SLICED_MATMUL)])

# Vela folds a slice into the operator that reads it, and a join or a reshape into those that write
# its parts. Some operators then lose the offset or the size of their window.
_SLICES = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")
_EXTREMES = ("REDUCE_MAX", "REDUCE_MIN")
_WINDOWS = ("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D")
_BINARY = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU")

# The slots and types of options: of a convolution, a resizing and a depthwise convolution.
_STRIDES, _HALF_PIXEL, _ACTIVATION = [(1, "i"), (2, "i")], [(3, "B")], [(4, "B")]


def miscompiled(graph: Graph, model: bytes, accelerator: str) -> dict[Node, Pitfall]:
    """The operators that have to stay on the CPU in this model."""
    nodes = [n for n in graph.nodes if n.outputs and n.inputs and n.inputs[0] and not n.custom]
    stored = Table.root(memoryview(model)).tables(SUBGRAPHS)[0].tables(NODES)
    found = [*_by_readers(nodes, stored), *_by_writers(nodes, stored)]
    found += [(node, _alone(node, stored[node.index])) for node in nodes]
    known = ON_U85 if "u85" in accelerator else frozenset(Pitfall)
    return {node: pitfall for node, pitfall in found if pitfall and pitfall in known}


def misfed(source: Graph, compiled: Graph) -> Node | None:
    """An operator on the CPU that reads another shape than it did, since Vela dropped a reshape."""

    def label(node: Node) -> tuple[str, ...]:
        """Not `node.name`, which may hold an index, and Vela changes those."""
        return node.operator, *(each.spec.name or UNNAMED for each in node.outputs[:1])

    def reads(node: Node) -> tuple[object, ...]:
        return label(node), *(shape_of(each) for each in node.inputs if each and not each.data)

    known, labels = set(map(reads, source.nodes)), set(map(label, source.nodes))
    kept = (n for n in compiled.nodes if n.outputs and label(n) in labels)
    minding = (n for n in kept if n.operator != "RESHAPE" and n.operator not in BY_ELEMENT)
    return next((n for n in minding if reads(n) not in known), None)


def _by_readers(
    nodes: list[Node], stored: Sequence[Table]
) -> Iterator[tuple[Node, Pitfall | None]]:
    readers: dict[Tensor | None, list[Node]] = defaultdict(list)
    for node in nodes:
        for tensor in node.inputs:
            readers[tensor].append(node)
    for node in nodes:
        for reader in (each for tensor in node.outputs for each in readers[tensor]):
            if node.operator in _SLICES:
                yield from ((node, each) for each in _slice_into(node, reader))
            # The NPU's strides end at 3. Vela rewrites longer ones after it has folded padding in.
            folded = (node.operator, reader.operator) == ("PAD", "CONV_2D")
            if folded and _largest(stored[reader.index], _STRIDES) > 3:
                yield node, Pitfall.PADDED_STRIDE


def _slice_into(node: Node, reader: Node) -> Iterator[Pitfall]:
    kind, whole = reader.operator, node.inputs[-1 if node.operator == "SPLIT" else 0]
    stepped = node.operator == "STRIDED_SLICE" and set(_integers(node.inputs[-1])) - {1}
    if stepped and kind not in ("CONCATENATION", "TRANSPOSE"):
        yield Pitfall.STEPPED_SLICE
    if kind in _WINDOWS and _batched(whole):
        yield Pitfall.BATCHED_SLICE
    if kind in (*_EXTREMES, "SUM"):
        yield Pitfall.SLICED_REDUCTION
    if kind == "TRANSPOSE_CONV":
        yield Pitfall.SLICED_TRANSPOSED
    if kind == "BATCH_MATMUL":
        yield Pitfall.SLICED_MATMUL
    if _multiplies_depth(reader):
        yield Pitfall.SLICED_MULTIPLIER


def _by_writers(
    nodes: list[Node], stored: Sequence[Table]
) -> Iterator[tuple[Node, Pitfall | None]]:
    writers: dict[Tensor | None, Node] = {}
    for node in nodes:
        passes_on = node.operator in RESHAPES and node.inputs[0] in writers
        writer = writers[node.outputs[0]] = writers[node.inputs[0]] if passes_on else node
        if writer.operator in _EXTREMES and _nhwc(_shape(node.outputs[0])) != _nhwc(
            _reduced(writer)
        ):
            yield writer, Pitfall.MOVING_AXES
        if node.operator in JOINS:
            for each in filter(None, map(writers.get, node.inputs)):
                yield node, _join_after(each, stored[each.index])


def _join_after(writer: Node, stored: Table) -> Pitfall | None:
    if writer.operator == "BATCH_MATMUL":
        return Pitfall.JOINED_MATMUL
    if writer.operator in _EXTREMES:
        return Pitfall.JOINED_EXTREME
    if writer.operator == "RESIZE_BILINEAR" and _largest(stored, _HALF_PIXEL):
        return Pitfall.JOINED_RESIZE
    return Pitfall.JOINED_MULTIPLIER if _multiplies_depth(writer) else None


def _alone(node: Node, stored: Table) -> Pitfall | None:
    first, last, output = node.inputs[0], node.inputs[-1], node.outputs[0]
    assert first is not None
    unsigned, batched = first.spec.dtype == "uint8", _batched(first)
    match node.operator:
        case kind if kind in _BINARY and len(_shape(output)) > 4 and _ranks_differ(first, last):
            return Pitfall.UNEVEN_RANKS
        case "ARG_MAX" | "HARD_SWISH" if first.spec.dtype in ("float32", "int32"):
            return Pitfall.WIDE_INPUT
        case "ARG_MAX" if output.spec.dtype == "int64":
            return Pitfall.LONG_INDICES
        case "ARG_MAX" if batched:
            return Pitfall.BATCHED_INDICES
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR" if batched:
            return Pitfall.BATCHED_RESIZE
        case "CONV_2D" if batched and _shape(first)[-1:] != _shape([*node.inputs, None][1])[-1:]:
            return Pitfall.BATCH_IN_GROUPS
        case "MIRROR_PAD" if any(_integers(last)[-2:]):
            return Pitfall.MIRRORED_CHANNELS
        case "EXP" if _overflows(first.spec, output.spec):
            return Pitfall.STEEP_EXP
        case "SUM" if len(_integers(last)) > 1:
            return Pitfall.SUM_OF_AXES
        case "TRANSPOSE" if unsigned:
            return Pitfall.UNSIGNED_TRANSPOSE
        case _ if unsigned and _multiplies_depth(node) and _largest(stored, _ACTIVATION):
            return Pitfall.UNSIGNED_MULTIPLIER
    return None


def _largest(operator: Table, fields: Sequence[tuple[int, str]]) -> int:
    """Of some of an operator's options."""
    with suppress(struct.error, ValueError):  # damage is Vela's to report
        if options := operator.table(OPTIONS):
            return max(options.number(*field) for field in fields)
    return 0


def _ranks_differ(a: Tensor | None, b: Tensor | None) -> bool:
    """A single value is broadcast rightly."""
    shapes = _shape(a), _shape(b)
    return len(shapes[0]) != len(shapes[1]) and min(map(math.prod, shapes)) > 1


def _batched(tensor: Tensor | None) -> bool:
    """The NPU knows height, width and depth. Vela takes whatever has more axes apart."""
    return math.prod(_shape(tensor)[:-3]) > 1


def _overflows(x: TensorSpec, y: TensorSpec) -> bool:
    if x.dtype != "int8" or not x.scale or not y.scale:
        return False
    return (127 - x.zero_point) * x.scale > math.log(2**31 * abs(y.scale))


def _multiplies_depth(node: Node) -> bool:
    """Vela does this by transposing, unless there is only one channel."""
    depths = {_nhwc(_shape(each))[-1] for each in (node.inputs[0], node.outputs[0])}
    return node.operator == "DEPTHWISE_CONV_2D" and len(depths - {1}) > 1


def _reduced(node: Node) -> list[int]:
    """The shape of a reduction's result, if it kept its axes."""
    shape, axes = _shape(node.inputs[0]), set(_integers(node.inputs[-1]))
    return [1 if {at, at - len(shape)} & axes else size for at, size in enumerate(shape)]


def _shape(tensor: Tensor | None) -> list[int]:
    return list(shape_of(tensor)) if tensor else []


def _nhwc(shape: list[int]) -> list[int]:
    return [1] * (4 - len(shape)) + shape


def _integers(tensor: Tensor | None) -> list[int]:
    """The values of a constant, such as axes. A damaged one may have bytes to spare."""
    if tensor is None or tensor.data is None:
        return []
    kind = np.dtype("<i8" if tensor.spec.dtype == "int64" else "<i4")
    return list(np.frombuffer(tensor.data, kind, len(tensor.data) // kind.itemsize).tolist())
