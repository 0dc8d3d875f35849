"""Uses of operators for which Vela 5.2 reports success, and may write commands that are wrong.

The faults show in the commands themselves, so an NPU would have them as the emulator does. Vela can
be told to leave operators on the CPU, though only by kind.
"""

import math
import struct
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from inferd.plugins.ethosu.adapting import BY_ELEMENT
from inferd.plugins.tflite.flat import Table
from inferd.plugins.tflite.reader import NODES, SUBGRAPHS
from inferd.sdk.kinds import Graph, Node, Tensor, TensorSpec

# Vela folds a slice into the operator that reads it, and a join or a reshape into those that write
# its parts. Some operators then lose the offset or the size of their window.
_SLICES = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")
_JOINS = ("CONCATENATION", "PACK", "PAD", "PADV2")
_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_REDUCTIONS = ("REDUCE_MAX", "REDUCE_MIN", "SUM")
_BAD_WRITERS = ("BATCH_MATMUL", "RESIZE_BILINEAR", *_REDUCTIONS)
_BAD_READERS = ("BATCH_MATMUL", "TRANSPOSE_CONV", "SQUARED_DIFFERENCE", *_REDUCTIONS)

# The NPU knows height, width and depth. Vela takes whatever has more axes apart.
_BAD_IN_BATCHES = (
    *("ARG_MAX", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "TRANSPOSE"),
    *(*_SLICES, *_JOINS),
)
_BAD_IN_5D = (
    *("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE", "PRELU", "MEAN"),
    *(*_REDUCTIONS, *_BAD_IN_BATCHES),
)

_OPTIONS, _STRIDES = 4, (1, 2)  # slots of an operator, and of a convolution's options


def miscompiled(graph: Graph, model: bytes) -> dict[Node, str]:
    """The operators that have to stay on the CPU in this model, each with the reason."""
    nodes = [n for n in graph.nodes if n.outputs and n.inputs and n.inputs[0] and not n.custom]
    found = [*_in_pairs(nodes), *_padded_strides(nodes, model)]
    found += [(node, use) for node in nodes if (use := _alone(node))]
    return {node: f"Vela compiles {use} wrongly" for node, use in found}


def misfed(source: Graph, compiled: Graph) -> Node | None:
    """An operator on the CPU that reads another shape than it did, since Vela dropped a reshape."""

    def reads(node: Node) -> tuple[object, ...]:
        shapes = (tuple(_shape(each)) for each in node.inputs if each and not each.data)
        return node.operator, node.name, *shapes

    known, names = set(map(reads, source.nodes)), {(n.operator, n.name) for n in source.nodes}
    kept = (n for n in compiled.nodes if n.outputs and (n.operator, n.name) in names)
    minding = (n for n in kept if n.operator != "RESHAPE" and n.operator not in BY_ELEMENT)
    return next((n for n in minding if reads(n) not in known), None)


def _in_pairs(nodes: list[Node]) -> Iterator[tuple[Node, str]]:
    readers: dict[Tensor | None, str] = {}
    writers: dict[Tensor | None, Node] = {}
    for node in nodes:
        if node.operator in _BAD_READERS or _multiplies_depth(node):
            readers |= dict.fromkeys(node.inputs, node.operator)
        if node.operator in _BAD_WRITERS or _multiplies_depth(node):
            writers[node.outputs[0]] = node
        elif node.operator in _RESHAPES and node.inputs[0] in writers:
            writers[node.outputs[0]] = writers[node.inputs[0]]
    for tensor, node in writers.items():
        if node.operator in _REDUCTIONS and _nhwc(_shape(tensor)) != _nhwc(_reduced(node)):
            yield node, "a reduction whose other axes move"
    for node in nodes:
        if node.operator in _SLICES:
            yield from ((node, f"{readers[t]} on a slice") for t in node.outputs if t in readers)
        if node.operator in _JOINS:
            for writer in filter(None, map(writers.get, node.inputs)):
                yield node, f"{node.operator} after {writer.operator}"


def _padded_strides(nodes: list[Node], model: bytes) -> Iterator[tuple[Node, str]]:
    """The NPU's strides end at 3. Vela rewrites longer ones after it has folded the padding in."""
    pads: dict[Tensor | None, Node] = {n.outputs[0]: n for n in nodes if n.operator == "PAD"}
    stored = Table.root(memoryview(model)).tables(SUBGRAPHS)[0].tables(NODES)
    for node in nodes:
        if node.operator == "CONV_2D" and node.inputs[0] in pads:
            with suppress(struct.error, ValueError):  # damage is Vela's to report
                options = stored[node.index].table(_OPTIONS)
                if options and max(options.number(slot, "i") for slot in _STRIDES) > 3:
                    yield pads[node.inputs[0]], "padding before a stride above 3"


def _alone(node: Node) -> str | None:
    first, last, output = node.inputs[0], node.inputs[-1], node.outputs[0]
    assert first is not None
    if node.operator == "SPLIT" and last:  # whose axis comes first
        first = last
    unsigned, batched = first.spec.dtype == "uint8", _nhwc(_shape(first))[0] > 1
    match node.operator:
        case kind if kind in _BAD_IN_5D and max(len(_shape(first)), len(_shape(output))) > 4:
            return "more than four axes"
        case "ARG_MAX" if output.spec.dtype == "int64":
            return "64-bit indices"
        case kind if kind in _BAD_IN_BATCHES and batched:
            return "a batch"
        case "CONV_2D" if batched and _shape(first)[-1:] != _shape([*node.inputs, None][1])[-1:]:
            return "a batch in groups"
        case "MIRROR_PAD":
            return "the corners and channels of a mirrored border"
        case "EXP" if _overflows(first.spec, output.spec):
            return "an exponential that passes 2**31 steps of its output"
        case "SUM" if len(_integers(last)) > 1:
            return "a sum over several axes"
        case "STRIDED_SLICE" if set(_integers(last)) - {1}:
            return "a slice with steps"
        case "TRANSPOSE" if unsigned:
            return "the transposition of uint8"
        case _ if unsigned and _multiplies_depth(node):
            return "a depth multiplier on uint8"
    return None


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
    """Vela compiles a free dimension as 1."""
    return [size or 1 for size in tensor.spec.shape or ()] if tensor else []


def _nhwc(shape: list[int]) -> list[int]:
    return [1] * (4 - len(shape)) + shape


def _integers(tensor: Tensor | None) -> list[int]:
    """The values of a constant, such as axes. A damaged one may have bytes to spare."""
    if tensor is None or tensor.data is None:
        return []
    kind = np.dtype("<i8" if tensor.spec.dtype == "int64" else "<i4")
    return list(np.frombuffer(tensor.data, kind, len(tensor.data) // kind.itemsize).tolist())
