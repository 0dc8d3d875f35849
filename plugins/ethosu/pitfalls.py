"""Uses of operators for which Vela 5.2 reports success, and writes commands that give wrong values.

Each was found by running random networks on the emulator, and shows in the commands themselves.
Vela can be told to leave operators on the CPU, though only by kind.
"""

from collections.abc import Iterator

from inferd.sdk.kinds import Graph, Node, Tensor

_SLICES = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")


def miscompiled(graph: Graph) -> dict[str, str]:
    """The kinds of operator that have to stay on the CPU in this model, each with the reason."""
    sliced = {out for node in graph.nodes if node.operator in _SLICES for out in node.outputs}
    return {
        node.operator: f"Vela compiles {use} wrongly, as in {node.name!r}"
        for node in graph.nodes
        for use in _pitfalls(node, sliced)
    }


def _pitfalls(node: Node, sliced: set[Tensor]) -> Iterator[str]:
    if len(node.inputs) < 2 or not (first := node.inputs[0]) or not (second := node.inputs[1]):
        return
    unsigned, size = first.spec.dtype == "uint8", (second.spec.shape or (1,))[-1]
    match node.operator:
        case "SUM" if size != 1:
            yield "a sum over several axes"
        case "MIRROR_PAD" if _pads_outer_axes(second):
            yield "the mirroring of channels or batches"
        case "TRANSPOSE" if unsigned:
            yield "the transposition of uint8"
        case "DEPTHWISE_CONV_2D" if unsigned and (first.spec.shape or (1,))[-1] not in (1, size):
            yield "a depth multiplier on uint8"
        case "TRANSPOSE_CONV" | "BATCH_MATMUL" if sliced.intersection(node.inputs):
            yield "this operator on a slice"


def _pads_outer_axes(paddings: Tensor) -> bool:
    """A pair of numbers for each axis. The last three are rows, columns and channels."""
    data, shape = bytes(paddings.data or b""), paddings.spec.shape or ()
    pair = len(data) // ((shape[0] or 1) if shape else 1)
    return any(data[-pair:] + data[: -3 * pair])
