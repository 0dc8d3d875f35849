"""A vendor's delegate, for a model that has more than one operator. This has not run on a board.

NXP's delegate claims every operator that an Ethos-U could run, also one that was kept on the CPU on
purpose, and then refuses the mixture. So each NPU part becomes a model of its own, with the plan of
the arena, where the delegate looks up its tensors. Each such model has an arena of its own too. If
there are several, the whole arena is therefore their only input and output.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.device.compiled import ARENA, OPERATOR, Program
from inferd.plugins.ethosu.device.editor import Draft
from inferd.plugins.runtimes import one_line
from inferd.plugins.tflite import reader as r
from inferd.plugins.tflite.litert import library, load_delegate
from inferd.sdk.kinds import LoadFailed

_UINT8 = 3


class Job:
    def __init__(
        self,
        program: Program,
        arena: NDArray[np.uint8],
        alone: bool,
        path: str,
        options: Mapping[str, Any],
    ) -> None:
        if program.apart:
            raise LoadFailed(
                "a delegate has no regions for --separate-io-regions; export it without"
            )
        self._arena, self.regions = arena, {ARENA: arena}
        inputs = outputs = [slice(0, len(arena))]
        if alone:
            kept = [each for each in program.inputs if each.variable]
            inputs, outputs = (
                [slice(each.offset, each.offset + each.size) for each in side]
                for side in (program.inputs, [*program.outputs, *kept])
            )
        delegate = load_delegate(path, options)
        try:
            self._interpreter = library().Interpreter(
                model_content=_model(program, inputs, outputs), experimental_delegates=[delegate]
            )
            self._interpreter.allocate_tensors()
        except (ValueError, RuntimeError) as error:
            raise LoadFailed(f"the delegate says: {one_line(error)}") from None
        ends = list(enumerate([*inputs, *outputs], 4))
        self._inputs, self._outputs = ends[: len(inputs)], ends[len(inputs) :]

    def run(self) -> None:
        for index, place in self._inputs:
            self._interpreter.set_tensor(index, self._arena[place])
        self._interpreter.invoke()
        for index, place in self._outputs:
            self._arena[place] = self._interpreter.tensor(index)()


def _model(program: Program, inputs: Sequence[slice], outputs: Sequence[slice]) -> bytes:
    """One `ethos-u` operator, all of whose tensors are plain bytes."""
    ends, stored = [*inputs, *outputs], [program.payload_bytes, program.constants]
    sizes = [*map(len, stored), program.arena_size, program.fast_size or program.arena_size]
    sizes += [each.stop - each.start for each in ends]
    offsets = [-1, -1, 0, 0, *(each.start for each in ends)]
    plan = struct.pack(f"<{3 + len(offsets)}i", 0, 1, len(offsets), *offsets)
    draft = Draft(2048 + sum(map(len, stored)) + 160 * len(sizes))
    contents: list[bytes | memoryview] = [b"", *stored, plan]
    buffers = [draft.table({}, {r.DATA: draft.data(each)}) for each in contents]
    tensors = [
        draft.table(
            {r.TYPE: _UINT8, r.BUFFER: index + 1 if index < len(stored) else 0},
            {r.SHAPE: draft.integers([size]), r.NAME: draft.data(b"%d" % index)},
        )
        for index, size in enumerate(sizes)
    ]
    first_output, indices = 4 + len(inputs), range(len(sizes))
    subgraph = {
        r.TENSORS: draft.offsets(tensors),
        r.INPUTS: draft.integers(indices[4:first_output]),
        r.OUTPUTS: draft.integers(indices[first_output:]),
        r.NODES: draft.offsets([draft.operator(0, indices[:first_output], indices[first_output:])]),
    }
    metadata = draft.table({1: len(buffers) - 1}, {0: draft.data(r.PLAN.encode())})
    root = {
        r.OPERATOR_CODES: draft.offsets([draft.code(OPERATOR)]),
        r.SUBGRAPHS: draft.offsets([draft.table({}, subgraph)]),
        r.BUFFERS: draft.offsets(buffers),
        r.METADATA: draft.offsets([metadata]),
    }
    return bytes(draft.finish(draft.table({r.VERSION: 3}, root), r.IDENTIFIER))
