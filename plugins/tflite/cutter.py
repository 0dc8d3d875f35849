"""Writing a part of a TFLite model, or one of its signatures, as a model.

The part is the old file with a new root in front. That root lists only the part's operators and
points into the old file for everything else, so no operator's options need to be understood.
Weights that the part does not use are left as holes, which take no memory.
"""

import mmap
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Prefix, Table, item
from inferd.plugins.tflite import reader as r
from inferd.sdk.kinds import Graph, LoadFailed, Node

_RESOURCES = {"VAR_HANDLE", "HASHTABLE"}


def write(whole: Graph, part: Graph, file: BinaryIO) -> None:
    data = contents(whole.path)
    model = Table.root(data)
    _check_resources(whole, part, model)
    (main, *others), buffers = model.tables(r.SUBGRAPHS), model.tables(r.BUFFERS)
    tensors, nodes = main.tables(r.TENSORS), main.tables(r.NODES)
    _check_options([nodes[node.index] for node in part.nodes])
    ends = [*part.inputs, *part.outputs]
    used = [tensors[each.index] for node in part.nodes for each in node.inputs if each]
    used += [tensor for subgraph in others for tensor in subgraph.tables(r.TENSORS)]
    kept = {tensor.number(r.BUFFER, "I") for tensor in used}

    prefix = _prefix(model, len(ends) + len(part.nodes))
    holes = []
    for index, buffer in enumerate(buffers):
        offset, size = buffer.number(r.OFFSET, "Q"), buffer.number(r.SIZE, "Q")
        holes.append(((offset, offset + size) if offset > 1 else buffer.extent(r.DATA), index))
    subgraph = {
        r.TENSORS: main.target(r.TENSORS),
        r.INPUTS: prefix.integers([tensor.index for tensor in part.inputs]),
        r.OUTPUTS: prefix.integers([tensor.index for tensor in part.outputs]),
        r.NODES: prefix.offsets([nodes[node.index].position for node in part.nodes]),
    }
    subgraphs = [prefix.table({}, subgraph), *(each.position for each in others)]
    file.write(_finish(prefix, model, subgraphs, []))

    needed = {extent for extent, index in holes if index in kept}  # buffers may share their bytes
    done = 0
    for start, end in [*sorted({extent for extent, _ in holes} - needed), (len(data), len(data))]:
        file.seek(prefix.size + done)
        file.write(data[done:start])
        done = max(done, end)
    file.truncate(prefix.size + len(data))


@contextmanager
def in_memory(whole: Graph, part: Graph) -> Iterator[Graph]:
    """The part with a file of its own, for as long as it takes to load it."""
    with os.fdopen(os.memfd_create("inferd-model"), "wb") as file:
        write(whole, part, file)
        file.flush()
        yield replace(part, path=Path(f"/proc/self/fd/{file.fileno()}"))


def front_for(model: Table, signature: Table) -> bytes:
    """What goes before the old file, so that this signature is its main subgraph and only one."""
    subgraphs = model.tables(r.SUBGRAPHS)
    chosen = item(subgraphs, signature.number(r.SIGNATURE_SUBGRAPH, "I"), "subgraph")
    _check_options(chosen.tables(r.NODES))
    prefix, slots = _prefix(model, 0), (r.SIGNATURE_INPUTS, r.SIGNATURE_OUTPUTS, r.SIGNATURE_KEY)
    only = prefix.table({}, {slot: signature.target(slot) for slot in slots})
    # Operators call subgraphs by position, so the others stay where they are.
    positions = [each.position for each in (chosen, *subgraphs[1:])]
    return _finish(prefix, model, positions, [only])


def behind(prefix: Prefix, buffers: Sequence[Table]) -> list[int]:
    """The buffers' positions. One with an offset from the file's start gets a new table."""
    positions = []
    for buffer in buffers:
        offset, size = buffer.number(r.OFFSET, "Q"), buffer.number(r.SIZE, "Q")
        moved = {r.OFFSET: prefix.size + offset, r.SIZE: size}
        positions.append(prefix.table(moved, {}) if offset > 1 else buffer.position)
    return positions


def _prefix(model: Table, items: int) -> Prefix:
    subgraphs, buffers = (len(model.integers(slot)) for slot in (r.SUBGRAPHS, r.BUFFERS))
    room = 384 + 4 * (items + subgraphs) + 48 * buffers
    return Prefix(room + -room % mmap.PAGESIZE)


def _finish(prefix: Prefix, model: Table, subgraphs: list[int], signatures: list[int]) -> bytes:
    root = {
        r.OPERATOR_CODES: model.target(r.OPERATOR_CODES),
        r.SUBGRAPHS: prefix.offsets(subgraphs),
        r.BUFFERS: prefix.offsets(behind(prefix, model.tables(r.BUFFERS))),
        r.SIGNATURES: prefix.offsets(signatures) if signatures else 0,
    }
    version = {r.VERSION: model.number(r.VERSION, "I")}
    return bytes(prefix.finish(prefix.table(version, root), r.IDENTIFIER))


def _check_options(operators: Sequence[Table]) -> None:
    """An offset from the file's start would miss them, once something stands in front."""
    if r.has_options_apart(operators):
        raise LoadFailed(
            "it keeps a custom operator's options after its tables, so that operator can neither "
            "be cut out nor be in any signature but the first"
        )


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
    return node.operator in r.CALLS or any(t and t.spec.dtype == "resource" for t in tensors)
