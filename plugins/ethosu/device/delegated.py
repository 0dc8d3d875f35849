"""The parts of a `.pte` file that ExecuTorch has delegated to an Ethos-U.

Such a part's data is a run of named blocks: the payload, the constants, the size of the arena, and
the places of its inputs and outputs. These lie in the arena or, by Arm's recipe for Linux, in two
regions of their own. The size of the fast scratch is not stated, so it comes from the commands.
Parts share nothing, and each starts from its inputs alone.
"""

import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from inferd.plugins.ethosu.device.compiled import ARENA, CONSTANTS, FAST, Placed, Program
from inferd.plugins.ethosu.emulator.memory import reach
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.plugins.ethosu.emulator.stream import decode
from inferd.plugins.executorch.reader import Instruction, missing
from inferd.plugins.executorch.values import TYPES, Value
from inferd.sdk import InvalidInput
from inferd.sdk.kinds import Graph, Node

DELEGATE = "EthosUBackend"

_INPUTS, _OUTPUTS = 3, 4  # the regions, if they have their own
_MOST = 2**30  # bytes of a region

_HEADER = struct.Struct("<16sI?11x")  # the name, the length, and whether the data is only a key
_PLACE = struct.Struct("<9i")  # six sizes, the bytes of an element, the offset and the region
_BLOCKS = ("vela_bin_stream", "cmd_data", "weight_data", "scratch_size", "inputs", "outputs")


def programs(graph: Graph) -> dict[Node, Program]:
    """Raises `InvalidInput` unless each part stays within its memory."""
    found: dict[Node, Program] = {}
    for node in graph.nodes:
        if isinstance(node, Instruction) and node.delegate and node.operator == DELEGATE:
            try:
                found[node] = _program(node, graph.metadata)
            except InvalidInput as error:
                raise InvalidInput(f"its Ethos-U part {len(found)} is unusable: {error}") from None
    return found


def _program(node: Instruction, named: Mapping[str, memoryview]) -> Program:
    blob, *given = node.inputs
    assert blob is not None and blob.data is not None
    blocks = _blocks(blob.data, named)
    payload, constants = Payload.parse(blocks["cmd_data"]), blocks["weight_data"]
    own = (_INPUTS, _OUTPUTS) if payload.separate_ends else (ARENA, ARENA)
    inputs = _places(blocks["inputs"], given, "input", own[0])
    outputs = _places(blocks["outputs"], node.outputs, "output", own[1])
    sizes = reach(decode(payload))
    room = Counter({CONSTANTS: len(constants), FAST: _MOST})
    for each in (*inputs, *outputs):
        end = each.offset + each.size
        sizes[each.region] = max(sizes[each.region], end)
        room[each.region] = max(room[each.region], end + -end % 16)
    room[ARENA] = int.from_bytes(blocks["scratch_size"], "little")
    for region, size in sizes.items():
        if size > (limit := min(room[region], _MOST)):
            raise InvalidInput(f"it reaches byte {size} of region {region}, which has {limit}")
    arena, fast = sizes[ARENA], sizes[FAST]
    apart = {region: size for region, size in sizes.items() if region > FAST}
    return Program(payload, blocks["cmd_data"], constants, arena, fast, inputs, outputs, apart)


def _blocks(blob: memoryview, named: Mapping[str, memoryview]) -> dict[str, memoryview]:
    blocks: dict[str, memoryview] = {}
    at = 0
    while "vela_end_stream" not in blocks:
        if at + _HEADER.size > len(blob):
            raise InvalidInput("its data is damaged or cut short: the last block is missing")
        name, length, is_key = _HEADER.unpack_from(blob, at)
        data = blob[at + _HEADER.size :][:length]
        at += _HEADER.size + length + -length % 16
        if is_key and (key := str(data[:64], "ascii", "replace")) not in named:
            raise missing(key)
        blocks[name.rstrip(b"\0").decode(errors="replace")] = named[key] if is_key else data
    if lacking := [name for name in _BLOCKS if name not in blocks]:
        raise InvalidInput(f"it lacks the block {lacking[0]}: it is damaged, or from before 1.0")
    return blocks


def _places(
    block: memoryview, tensors: Sequence[Value | None], side: str, own_region: int
) -> list[Placed]:
    count = int.from_bytes(block[:4], "little")
    if len(block) != 4 + count * _PLACE.size:
        raise InvalidInput(f"its list of {side}s is damaged, or from before ExecuTorch 1.0")
    if count != len(tensors):
        raise InvalidInput(f"it is compiled for {count} {side}s, and called with {len(tensors)}")
    places = []
    for at, (*sizes, element, offset, region) in enumerate(_PLACE.iter_unpack(block[4:])):
        tensor = tensors[at]
        if not (tensor and tensor.is_tensor and tensor.is_fixed):
            raise InvalidInput(f"its {side} {at} is not a tensor of fixed size")
        if tensor.variable or (tensor.is_constant and tensor.data is None):
            raise InvalidInput(
                f"its {side} {at} is a buffer of the model. Make that an input and an output, and "
                "set `feedback`"
            )
        dtype, elements = tensor.spec.dtype, math.prod(tensor.bounds)
        if dtype not in TYPES.values() or (math.prod(sizes), element) != (
            elements,
            np.dtype(dtype).itemsize,
        ):
            raise InvalidInput(
                f"its {side} {at} is {dtype} of shape {tensor.bounds}, and the NPU has "
                f"{math.prod(sizes)} elements of {element} bytes for it"
            )
        if offset < 0 or region != own_region:
            raise InvalidInput(f"its {side} {at} lies at {offset} in region {region}")
        places.append(
            Placed(tensor, tensor.bounds, offset, elements * element, region, tensor.order)
        )
    return places
