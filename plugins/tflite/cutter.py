"""Writing a part of a TFLite model as a model.

The part is the old file with a new root in front. That root lists only the part's operators and
points into the old file for everything else, so no operator's options need to be understood.
Weights that the part does not use are left as holes, which take no memory.
"""

import mmap
from typing import BinaryIO

from inferd.plugins.tflite import reader as r
from inferd.plugins.tflite.flat import Prefix, Table
from inferd.sdk.kinds import Graph, LoadFailed, Node

_RESOURCES = {"VAR_HANDLE", "HASHTABLE"}
_CALLS = {"CALL_ONCE", "IF", "WHILE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE", "STABLEHLO_CASE"}


def write(whole: Graph, part: Graph, file: BinaryIO) -> None:
    data = r.contents(whole.path)
    model = Table.root(data)
    _check_resources(whole, part, model)
    (main, *others), buffers = model.tables(r.SUBGRAPHS), model.tables(r.BUFFERS)
    tensors, nodes = main.tables(r.TENSORS), main.tables(r.NODES)
    ends = [*part.inputs, *part.outputs]
    used = [tensors[each.index] for node in part.nodes for each in node.inputs if each]
    used += [tensor for subgraph in others for tensor in subgraph.tables(r.TENSORS)]
    kept = {tensor.number(r.BUFFER, "I") for tensor in used}

    room = 256 + 4 * (len(ends) + len(part.nodes) + len(others)) + 48 * len(buffers)
    prefix = Prefix(room + -room % mmap.PAGESIZE)
    positions, holes = [], []
    for index, buffer in enumerate(buffers):
        offset, size = buffer.number(r.OFFSET, "Q"), buffer.number(r.SIZE, "Q")
        if offset > 1:  # it counts from the start of the file
            positions.append(prefix.table({r.OFFSET: prefix.size + offset, r.SIZE: size}, {}))
        else:
            positions.append(buffer.position)
        holes.append(((offset, offset + size) if offset > 1 else buffer.extent(r.DATA), index))
    subgraph = {
        r.TENSORS: main.target(r.TENSORS),
        r.INPUTS: prefix.integers([tensor.index for tensor in part.inputs]),
        r.OUTPUTS: prefix.integers([tensor.index for tensor in part.outputs]),
        r.NODES: prefix.offsets([nodes[node.index].position for node in part.nodes]),
    }
    subgraphs = [prefix.table({}, subgraph), *(each.position for each in others)]
    root = {
        r.OPERATOR_CODES: model.target(r.OPERATOR_CODES),
        r.SUBGRAPHS: prefix.offsets(subgraphs),
        r.BUFFERS: prefix.offsets(positions),
    }
    version = {r.VERSION: model.number(r.VERSION, "I")}
    file.write(prefix.finish(prefix.table(version, root), r.IDENTIFIER))

    needed = {extent for extent, index in holes if index in kept}  # buffers may share their bytes
    done = 0
    for start, end in [*sorted({extent for extent, _ in holes} - needed), (len(data), len(data))]:
        file.seek(prefix.size + done)
        file.write(data[done:start])
        done = max(done, end)
    file.truncate(prefix.size + len(data))


def _check_resources(whole: Graph, part: Graph, model: Table) -> None:
    """Each part has resources of its own, so one would not see what another has stored."""
    if not any(name in _RESOURCES for name, _ in r.operator_names(model)):
        return
    users = [node for node in whole.nodes if _may_use_resources(node)]
    apart = [node for node in users if node not in part.nodes]
    if 0 < len(apart) < len(users):
        raise LoadFailed(
            "operators that share resource variables or tables must be neighbours on one backend, "
            f"and {apart[0].operator} ({apart[0].name!r}) is cut off from the others"
        )


def _may_use_resources(node: Node) -> bool:
    tensors = [*node.inputs, *node.outputs]
    return node.operator in _CALLS or any(t and t.spec.dtype == "resource" for t in tensors)
