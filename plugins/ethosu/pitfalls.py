"""Uses of operators for which Vela 5.2 reports success, and may write commands that are wrong.

The faults show in the commands themselves, so an NPU would have them as the emulator does. Vela can
be told to leave operators on the CPU, though only by kind.
"""

import math
from collections.abc import Iterator

from inferd.sdk.kinds import Graph, Node, Tensor, TensorSpec

_ONE = (1).to_bytes(4, "little")

# Vela folds a slice into the operator that reads it, and a join into those that write its parts.
# Some operators then lose the offset or the size of their window.
_SLICES = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")
JOINS = ("CONCATENATION", "PACK", "PAD", "PADV2")
_BAD_WRITERS = ("BATCH_MATMUL", "REDUCE_MAX", "REDUCE_MIN", "SUM")
_BAD_READERS = (*_BAD_WRITERS, "TRANSPOSE_CONV", "SQUARED_DIFFERENCE")

_Users = dict[Tensor | None, str]


def miscompiled(graph: Graph) -> dict[str, str]:
    """The kinds of operator that have to stay on the CPU in this model, each with the reason."""
    readers: _Users = {}
    writers: _Users = {}
    for node in graph.nodes:
        if node.operator in _BAD_READERS or _multiplies_depth(node):
            readers |= dict.fromkeys(node.inputs, node.operator)
        if node.operator in _BAD_WRITERS or _multiplies_depth(node):
            writers |= dict.fromkeys(node.outputs, node.operator)
    return {
        node.operator: f"Vela compiles {use} wrongly, as in {node.name!r}"
        for node in graph.nodes
        for use in _pitfalls(node, readers, writers)
    }


def _pitfalls(node: Node, readers: _Users, writers: _Users) -> Iterator[str]:
    if node.operator in _SLICES:
        yield from (f"{readers[each]} on a slice" for each in node.outputs if each in readers)
    if node.operator in JOINS:
        yield from (f"{node.operator} after {writers[t]}" for t in node.inputs if t in writers)
    if not node.inputs or not node.outputs:
        return
    if not (first := node.inputs[0]) or not (last := node.inputs[-1]):
        return
    unsigned = first.spec.dtype == "uint8"
    match node.operator:
        case "MIRROR_PAD":
            yield "the corners and channels of a mirrored border"
        case "EXP" if _overflows(first.spec, node.outputs[0].spec):
            yield "an exponential that passes 2**31 steps of its output"
        case "SUM" if _last_size(last) != 1:
            yield "a sum over several axes"
        case "STRIDED_SLICE" if last.data and last.data != _ONE * (len(last.data) // len(_ONE)):
            yield "a slice with steps"
        case "TRANSPOSE" if unsigned:
            yield "the transposition of uint8"
        case _ if unsigned and _multiplies_depth(node):
            yield "a depth multiplier on uint8"


def _overflows(x: TensorSpec, y: TensorSpec) -> bool:
    if x.dtype != "int8" or not x.scale or not y.scale:
        return False
    return (127 - x.zero_point) * x.scale > math.log(2**31 * abs(y.scale))


def _multiplies_depth(node: Node) -> bool:
    """Vela does this by transposing, unless there is only one channel."""
    depths = {_last_size(each) for each in (*node.inputs[:1], *node.outputs) if each}
    return node.operator == "DEPTHWISE_CONV_2D" and len(depths - {1}) > 1


def _last_size(tensor: Tensor) -> int | None:
    return (tensor.spec.shape or (1,))[-1]
