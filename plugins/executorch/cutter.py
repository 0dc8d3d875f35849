"""Writing some instructions of a method as a program of their own.

The result is the old file behind a new root, which points into it for all that has not changed.
Tensors keep their planned addresses, which holds because a part's inputs are all alive when it
starts. Segments that the part does not use are left as holes, which take no memory.
"""

from collections.abc import Iterator
from typing import BinaryIO

from inferd.plugins.executorch import files as f
from inferd.plugins.executorch import reader as r
from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Prefix, Table
from inferd.sdk.kinds import LoadFailed

_ALIGNMENT = 4096  # more than any segment asks for


def write(whole: r.Method, part: r.Method, file: BinaryIO) -> None:
    if reason := next(_obstacles(whole), None):
        raise LoadFailed(f"only ExecuTorch's runtime could run it, and as a whole: {reason}")
    with f.reading():
        program = f.Program(contents(whole.path))
        front = _front(program, part)
    used = [each.stored for node in part.nodes for each in node.inputs if each and each.stored]
    if any(node.delegate for node in part.nodes):
        used += program.named.values()
    file.write(front)
    for piece in [slice(0, program.tables_size), *used]:
        file.seek(len(front) + piece.start)
        file.write(program.data[piece])
    file.truncate(len(front) + len(program.data))


def _obstacles(method: r.Method) -> Iterator[str]:
    if method.stateful:
        yield "it changes a buffer in place. Make that an input and an output, and set `feedback`"
    for node in method.nodes:
        if node.operator in r.CONTROL.values():
            yield "it has a branch or a loop"
        elif not all(each.is_tensor and each.is_fixed for each in node.outputs):
            yield f"the size of what {node.operator} gives is not fixed"
        elif node.delegate and not node.custom and len(node.outputs) > 1:
            yield f"the file does not show which arguments of {node.operator} are its results"


def _front(program: f.Program, part: r.Method) -> bytearray:
    """The runtime starts every delegate that a method lists, so the part gets a list of its own."""
    room = 1024 + 128 * len(part.nodes) + 4 * (len(part.inputs) + len(part.outputs))
    front, old = Prefix(room + -room % _ALIGNMENT), program.methods[part.name]
    instructions, delegates = [], list[int]()
    for node in part.nodes:
        if node.table and node.delegate and (call := node.table.table(1)):
            renumbered = front.table({0: len(delegates)}, {1: call.target(1)})
            instructions.append(front.table({0: r.DELEGATE}, {1: renumbered}))
            delegates.append(node.delegate.position)
        elif node.table:
            instructions.append(node.table.position)
    ends = [front.integers([each.index for each in side]) for side in (part.inputs, part.outputs)]
    chain = front.table({}, {0: ends[0], 1: ends[1], r.INSTRUCTIONS: front.offsets(instructions)})
    method = _kept(old, r.NAME, r.TREES, r.VALUES, r.OPERATORS, r.ARENAS)
    method |= {r.INPUTS: ends[0], r.OUTPUTS: ends[1]}
    method |= {r.CHAINS: front.offsets([chain]), r.DELEGATES: front.offsets(delegates)}
    root = _kept(program.root, *range(f.BUFFERS, f.NAMED + 1))
    root[f.METHODS] = front.offsets([front.table({}, method)])
    data = front.finish(front.table({}, root), f.IDENTIFIER)
    sizes = (front.size + each for each in (program.tables_size, program.base))
    f.HEADER.pack_into(data, 8, f.HEADER_MARK, f.HEADER.size, *sizes)
    return data


def _kept(table: Table, *slots: int) -> dict[int, int]:
    return {slot: table.target(slot) for slot in slots}
