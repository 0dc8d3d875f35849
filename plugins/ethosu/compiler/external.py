"""Vela's external API, behind our checks. Arm has deprecated it, so no other module uses it."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import astuple
from enum import Enum
from typing import Annotated, Any

import msgspec
import numpy as np

from inferd.plugins.ethosu.compiler.legality import (
    CONVOLUTIONS,
    check_block,
    check_dma,
    check_shapes,
    within,
)
from inferd.plugins.ethosu.emulator.registers import ACTIONS, REGISTERS, commands
from inferd.sdk import InvalidInput
from inferd.sdk.npu import (
    NpuAccelerator,
    NpuActivation,
    NpuBlockTraversal,
    NpuConv2DOperation,
    NpuConvDepthWiseOperation,
    NpuDmaOperation,
    NpuElementWiseOperation,
    NpuKernel,
    NpuPoolingOperation,
    NpuShape3D,
)

BlockOperation = (
    NpuConv2DOperation | NpuConvDepthWiseOperation | NpuPoolingOperation | NpuElementWiseOperation
)
Operation = BlockOperation | NpuDmaOperation
Word = Annotated[int, msgspec.Meta(ge=0, lt=2**32)]

MAX_OPERATIONS = 2**16
MAX_WORDS = 2**22 - 1  # the NPU's queue is under 16 MiB
MAX_WEIGHT = 255

# The fields that Vela's constructors take. The others are assigned.
_CONSTRUCTED_FROM: dict[type, tuple[str, ...]] = {
    NpuActivation: ("op_type",),
    NpuDmaOperation: ("src", "dest"),
    NpuElementWiseOperation: ("sub_op_type",),
    NpuPoolingOperation: ("sub_op_type",),
}


def get_api_version() -> int:
    return int(_vela("npu_get_api_version"))


def encode_weights(
    accelerator: NpuAccelerator,
    dilation_xy: tuple[int, int],
    ifm_bitdepth: int,
    ofm_block_depth: int,
    is_depthwise: bool,
    block_traversal: NpuBlockTraversal,
    *,
    bulk: Any,
) -> bytes:
    for axis, dilation in enumerate(dilation_xy):
        within(f"dilation_xy[{axis}]", dilation, 1, 2)
    if ifm_bitdepth not in (8, 16):
        raise InvalidInput(f"ifm_bitdepth is {ifm_bitdepth}, and must be 8 or 16")
    unit = 4 if accelerator is NpuAccelerator.Ethos_U55_32 else 8 // accelerator.cores
    within("ofm_block_depth", ofm_block_depth, unit, 128)
    if ofm_block_depth % unit:
        raise InvalidInput(f"ofm_block_depth is {ofm_block_depth}, and not a multiple of {unit}")
    if not isinstance(bulk, np.ndarray) or bulk.dtype.kind not in "iu":
        raise InvalidInput("weights_volume must be an array of integers")
    if bulk.ndim != 4 or not bulk.size:
        raise InvalidInput(f"weights_volume has the shape {bulk.shape}, and must be OHWI")
    if is_depthwise and bulk.shape[3] != 1:
        raise InvalidInput(f"weights_volume is {bulk.shape}; depthwise, it is (channels, H, W, 1)")
    if is_depthwise and block_traversal is not NpuBlockTraversal.DEPTH_FIRST:
        raise InvalidInput("block_traversal must be DEPTH_FIRST for depthwise weights")
    weights = bulk.copy()  # the client could change shared memory after the check
    within("the least of weights_volume", int(weights.min()), -MAX_WEIGHT, MAX_WEIGHT)
    within("the greatest of weights_volume", int(weights.max()), -MAX_WEIGHT, MAX_WEIGHT)
    how = (dilation_xy, ifm_bitdepth, ofm_block_depth, is_depthwise, block_traversal)
    return bytes(_vela("npu_encode_weights", accelerator, weights.astype(np.int16), *how))


def encode_bias(bias: int, scale: int, shift: int) -> bytes:
    within("bias", bias, -(2**39), 2**39 - 1)
    within("scale", scale, 0, 2**32 - 1)
    within("shift", shift, 0, 63)
    return bytes(_vela("npu_encode_bias", np.int64(bias), scale, shift))


def find_block_configs(accelerator: NpuAccelerator, npu_op: BlockOperation) -> list[NpuShape3D]:
    check_shapes(npu_op)
    try:
        return [NpuShape3D(*each) for each in _vela("npu_find_block_configs", npu_op, accelerator)]
    except InvalidInput as error:
        if isinstance(error.__cause__, AssertionError):
            raise InvalidInput(f"no block_config fits the memory of {accelerator}") from None
        raise


def generate_command_stream(
    accelerator: NpuAccelerator,
    npu_op_list: Annotated[list[Operation], msgspec.Meta(max_length=MAX_OPERATIONS)],
    encoded: list[tuple[int, int]],
) -> list[int]:
    """`encoded` has the length and the block depth of the weights that the client has encoded."""
    depths: dict[int, set[int]] = {}
    for length, depth in encoded:
        depths.setdefault(length, set()).add(depth * accelerator.cores)
    for index, op in enumerate(npu_op_list):
        with _blaming(index, op):
            if isinstance(op, NpuDmaOperation):
                check_dma(op, accelerator)
            else:
                check_block(op, accelerator)
                op.block_config = op.block_config or _choose_block(op, accelerator, depths)
    try:
        return list(_vela("npu_generate_register_command_stream", npu_op_list, accelerator))
    except InvalidInput:
        for index, op in enumerate(npu_op_list):  # Vela's assertions do not say which it was
            with _blaming(index, op):
                _vela("npu_generate_register_command_stream", [op], accelerator)
        raise


def create_driver_payload(
    accelerator: NpuAccelerator,
    register_command_stream: Annotated[list[Word], msgspec.Meta(max_length=MAX_WORDS)],
) -> bytes:
    last = None
    for last in commands(np.array(register_command_stream, "<u4").tobytes()):
        if last.code not in REGISTERS and last.code not in ACTIONS:
            raise InvalidInput(f"word {last.offset // 4} of the stream is no command: {last.name}")
    if last is None or last.name != "STOP":
        raise InvalidInput("the command stream does not end with STOP")
    return bytes(_vela("npu_create_driver_payload", register_command_stream, accelerator))


def _choose_block(
    op: BlockOperation, accelerator: NpuAccelerator, depths: dict[int, set[int]]
) -> NpuShape3D:
    """Weights lie in the order of the blocks, so their depth is not free to choose."""
    fitting = find_block_configs(accelerator, op)
    if isinstance(op, CONVOLUTIONS):
        assert op.ofm is not None
        whole = op.ofm.shape.depth  # any deeper block has the same order
        known = depths.get(op.weights[0].length)
        wanted, *others = {min(depth, whole) for depth in known or (b.depth for b in fitting)}
        if others:
            why = f"for the depths {sorted(known)}" if known else "elsewhere, for an unknown depth"
            raise InvalidInput(
                f"block_config must be set: weights are ordered by its depth, and those of"
                f" {op.weights[0].length} bytes were encoded {why}"
            )
        fitting = [each for each in fitting if min(each.depth, whole) == wanted]
        if not fitting:
            raise InvalidInput(f"no block_config has the depth {wanted} that the weights are for")
    return max(fitting, key=math.prod)


@contextmanager
def _blaming(index: int, op: Operation) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        kind = type(op).__name__.removeprefix("Npu").removesuffix("Operation")
        name = f" {op.name[:100]!r}" if op.name else ""
        raise type(error)(f"operation {index} ({kind}{name}): {error}") from None


def _vela(function: str, *arguments: object) -> Any:
    from ethosu.vela import api

    try:
        with redirect_stdout(io.StringIO()):  # it warns there of the defaults that it always takes
            return getattr(api, function)(*(_translate(each, api) for each in arguments))
    except Exception as error:
        text = str(getattr(error, "error_msg", error)).partition(", in operation")[0]
        raise InvalidInput(f"Vela refuses it: {text or type(error).__name__}") from error


def _translate(value: Any, api: Any) -> Any:
    """The same value in Vela's classes, which have the names of ours."""
    theirs = getattr(api, type(value).__name__, None)
    if isinstance(value, list):
        return [_translate(each, api) for each in value]
    if theirs is None:
        return value
    if isinstance(value, Enum):
        return theirs[value.name]
    if isinstance(value, tuple | NpuKernel):
        return theirs(*(value if isinstance(value, tuple) else astuple(value)))
    fields = {name: _translate(each, api) for name, each in msgspec.structs.asdict(value).items()}
    made = theirs(*(fields[name] for name in _CONSTRUCTED_FROM.get(type(value), ())))
    vars(made).update(fields)
    return made
