"""What the external API refuses, and the nearest things that it accepts."""

import re

import numpy as np
import pytest

from inferd.sdk import Client, InvalidInput, npu
from inferd.sdk.npu import ByteAlignmentError, ByteSizeError, Codegen
from inferd.sdk.npu import NpuAddressRange as Range
from inferd.sdk.npu import NpuKernel as Kernel
from inferd.sdk.npu import NpuPadding as Padding
from inferd.sdk.npu import NpuShape3D as Shape
from tests.plugins.ethosu.compiler import operations
from tests.plugins.ethosu.compiler.operations import assign
from tests.support import worker_pid

U55, U65, TWO_CORES = "ethos-u55-128", "ethos-u65-256", "ethos-u65-512"
SHRAM, OUT, NAN = npu.INTERNAL_REGION, 0x10000, float("nan")
NO_PADDING = Padding(0, 0, 0, 0)

fm, conv, pool, binary, dma = (
    lambda *arguments, make=make, **fields: make(npu, *arguments, **fields)
    for make in (
        operations.feature_map,
        operations.convolution,
        operations.pooling,
        operations.elementwise,
        operations.dma,
    )
)


def strided(address, strides, **how):
    return assign(fm(address, **how), strides=Shape(*strides))


def tiled(*tiles, **how):
    return assign(fm(0, **how), tiles=npu.NpuTileBox(*tiles))


def relu(**fields):
    return npu.NpuActivation(npu.NpuActivationOp.NONE_OR_RELU, **fields)


def average(size, ifm_scale=0.5, **fields):
    ifm = fm(0, (7 + size, 7 + size, 32), scale=ifm_scale)
    return pool("AVERAGE", ifm=ifm, kernel=Kernel(size, size), padding=NO_PADDING, **fields)


MISALIGNED = [
    (U55, dma(src=(0, 8, 256)), "src.address is 8"),
    (U55, dma(dest=(1, 8, 256)), "dest.address is 8"),
    (U65, dma(src=(SHRAM, 8, 256)), "src.address is 8"),
    (U65, dma(dest=(SHRAM, 8, 256)), "dest.address is 8"),
    (U55, conv(ifm=fm(8, layout="NHCWB16")), "ifm.tiles.addresses[0] is 8"),
    (U55, conv(ifm=tiled(4, 4, 8, [0, 0, 0x1008, 0], layout="NHCWB16")), "ifm.tiles.addresses[2]"),
    (U55, conv(ofm=fm(OUT + 1, dtype="INT16")), "ofm.tiles.addresses[0]"),
    (U65, binary(ifm2=fm(0x8002, dtype="INT32")), "ifm2.tiles.addresses[0]"),
    (U55, conv(weights=[Range(0, 8, 4096)]), "weights[0].address is 8"),
    (TWO_CORES, conv(2, weights=[Range(0, 0, 16), Range(0, 24, 16)]), "weights[1].address"),
    (U55, conv(biases=[Range(0, 0x20008, 320)]), "biases[0].address"),
]

MISSIZED = [
    (U55, dma(src=(0, 0, 24)), "src.length is 24"),
    (U65, dma(src=(0, 0, 24), dest=(SHRAM, 0, 24)), "src.length is 24"),
    (U65, dma(src=(0, 0, 0)), "src.length is 0"),
    (U55, dma(dest=(1, 0, 16)), "dest.length is 16"),
    *(
        (U55, conv(ifm=strided(0, strides, layout="NHCWB16")), f"ifm.strides.{axis} is {bad}")
        for bad in (264, 0, -256)
        for axis, strides in (("height", (bad, 16, 128)), ("depth", (256, 16, bad)))
    ),
    *(
        (U65, pool(ofm=strided(OUT, strides, dtype="INT16")), f"ofm.strides.{axis} is {bad}")
        for bad in (513, 0, -512)
        for axis, strides in (("height", (bad, 64, 2)), ("width", (512, bad, 2)))
    ),
    (U55, conv(ifm=strided(0, (2**32, 32, 1))), "ifm.strides.height"),
    (U55, conv(weights=[Range(0, 0, 4090)]), "weights[0].length is 4090"),
    (U55, conv(weights=[Range(0, 0, 0)]), "weights[0].length is 0"),
    (U55, conv(biases=[Range(0, 0x20000, 330)]), "biases[0].length is 330"),
    (U55, conv(biases=[Range(0, 0x20000, 304)]), "biases[0].length is 304, and 32 output"),
]

WRONG = [
    (U55, dma(dest=(0, 128, 256)), "dest overlaps src"),
    (U55, dma(src=(8, 0, 256)), "src.region is 8"),
    (U55, dma(src=(0, -16, 256)), "src takes bytes -16"),
    (U55, dma(src=(0, 2**32 - 16, 256)), "src takes bytes"),
    (U55, dma(dest=(SHRAM, 24 * 1024, 256)), "Vela refuses it: Address offset out of range"),
    (U55, dma(channel=16), "channel is 16"),
    (U55, dma(mode=2), "mode is 2"),
    (U55, conv(ifm=None), "ifm is not set"),
    (U55, conv(kernel=None), "kernel is not set"),
    (U55, conv(padding=None), "padding is not set"),
    (U55, conv(ofm=fm(OUT, (8, 70000, 32))), "ofm.shape.width is 70000"),
    (U55, conv(ofm=fm(OUT, (0, 8, 32))), "ofm.shape.height is 0"),
    (U55, conv(ifm=assign(fm(0), region=8)), "ifm.region is 8"),
    (U55, conv(ifm=tiled(8, 8, 8, [0])), "the length of ifm.tiles.addresses is 1"),
    (U55, conv(ifm=tiled(0, 8, 8, [0] * 4)), "ifm.tiles.height_0 is 0"),
    (U55, conv(ifm=tiled(8, 0, 4, [0] * 4)), "ifm.tiles.height_1 is 0"),
    (U55, conv(ifm=fm(0, zero_point=70000)), "ifm.quantization.zero_point is 70000"),
    *(
        (U55, binary(ofm=fm(OUT, scale=bad)), f"ofm.quantization.scale_f32 is {bad}")
        for bad in (-0.5, 0.0, NAN, float("inf"))
    ),
    (U55, conv(padding=Padding(-1, 1, 1, 1)), "padding.top is -1"),
    (U55, conv(kernel=Kernel(3, 3, dilation_x=3)), "kernel.dilation_x is 3"),
    (U55, pool(kernel=Kernel(3, 3, dilation_y=2)), "kernel.dilation_y is 2"),
    (U55, conv(kernel=Kernel(3, 3, stride_x=4)), "kernel.stride_x is 4"),
    (U55, conv(kernel=Kernel(100, 100)), "kernel.height, with dilation, is 100"),
    (U55, conv(kernel=Kernel(9, 9)), "ifm.shape.height is 8, and kernel, padding and ofm imply 14"),
    (U55, conv(weights=[]), "weights has 0 ranges, and needs 1"),
    (U55, conv(biases=[]), "biases has 0 ranges, and needs 1"),
    (U55, conv(2), "weights has 2 ranges, and needs 1"),
    (TWO_CORES, conv(1), "weights has 1 ranges, and needs 2"),
    (TWO_CORES, conv(2, weights=[Range(0, 0, 16), Range(2, 0, 16)]), "weights has ranges in two"),
    (U55, pool(weights=[Range(0, 0, 16)]), "weights has 1 ranges, and needs 0"),
    (U55, conv(ofm=fm(0)), "ofm overlaps ifm"),
    (U55, conv(weights=[Range(1, OUT, 4096)]), "ofm overlaps weights[0]"),
    (U55, binary(ofm=fm(16)), "ofm overlaps ifm"),
    (U55, conv(block_config=Shape(64, 64, 128)), "Vela refuses it: block_config"),
    (U55, conv(block_config=Shape(2, 2, 0)), "Vela refuses it: block_config"),
    (U55, conv(ifm=fm(0, dtype="INT32")), "ifm.data_type is INT32"),
    (U55, conv(depthwise=True, ofm=fm(OUT, (8, 8, 16))), "ofm.shape.depth is 16, and must be 32"),
    (U55, conv(ifm2=fm(0x8000)), "ifm2 and ifm2_scalar are for elementwise"),
    (U55, conv(activation=relu(min=6, max=0)), "activation leaves no value"),
    (U55, conv(activation=relu(max=NAN)), "activation.max is nan"),
    (U55, conv(activation=relu(lookup_table_index=8)), "activation.lookup_table_index is 8"),
    (U55, pool("AVERAGE", kernel=Kernel(9, 9), padding=Padding(4, 4, 4, 4)), "kernel.height, with"),
    (U55, average(2, ifm_scale=1.0), "ifm's scale_f32 is 2 times ofm's"),
    (U55, average(2, rescale=-1), "rescale is -1"),
    (U55, binary(ifm2=None), "ifm2 is not set"),
    (U55, binary(ifm2=fm(0x8000, (8, 4, 32))), "ifm2.shape is (8, 4, 32), which does not"),
    (U55, binary(ofm=fm(OUT, (8, 4, 32))), "ofm.shape is (8, 4, 32)"),
    (U55, binary(ifm2_scalar=64), "ifm2_scalar, quantised, is 128"),
    (U55, binary(rescale=(2**32, 0)), "rescale[0]"),
    (U55, binary(rescale=(1, 64)), "rescale[1] is 64"),
    (U55, binary("MUL", ofm=fm(OUT, scale=1e-12)), "the inputs' scale_f32 over ofm's"),
    (U55, binary("ABS", ifm2_scalar=1), "ifm2 or ifm2_scalar is set, and ABS is unary"),
]

LEGAL = [
    (U65, dma(src=(0, 3, 21), dest=(1, 5, 21))),
    (U65, dma(src=(SHRAM, 16, 21), dest=(1, 5, 21))),
    (U65, dma(src=(0, 3, 32), dest=(SHRAM, 16, 32))),
    (U65, dma(src=(0, 2**32, 256))),
    (U55, conv(ifm=fm(1))),
    (U55, conv(ofm=fm(OUT + 2, dtype="INT16"))),
    (U55, conv(ifm=tiled(8, 0, 8, [0] * 4))),
    (U55, binary(ofm=fm(0))),  # in place
    (U55, pool(ifm=strided(0, (512, 64, 1)), ofm=strided(32, (512, 64, 1)))),  # interleaved
    (U55, binary(ifm2_scalar=63.5)),
    (U55, average(2, ifm_scale=0.99)),
    (TWO_CORES, conv(1, ofm=fm(OUT, (8, 8, 1)))),  # the second core has no channel
]


@pytest.fixture(autouse=True)
def the_worker_survives(service):
    with Client(service.dir) as client, Codegen(client):
        before = worker_pid(client, "npu-codegen")
        yield
        assert worker_pid(client, "npu-codegen") == before


@pytest.mark.parametrize(
    ("error", "cases"),
    [(ByteAlignmentError, MISALIGNED), (ByteSizeError, MISSIZED), (InvalidInput, WRONG)],
)
def test_errors_name_the_operation_and_the_field(codegen, error, cases):
    for accelerator, op, words in cases:
        op.name = "second"
        expected = rf"operation 1 \(\w+ 'second'\): {re.escape(words)}"
        with pytest.raises(error, match=expected) as caught:
            codegen.npu_generate_register_command_stream([dma(), op], accelerator)
        assert caught.type is error, words


def test_what_the_rules_allow_is_accepted(codegen):
    for accelerator, op in LEGAL:
        assert codegen.npu_generate_register_command_stream([op], accelerator)[-1] == 0xFFFF0000


def test_bad_weights_never_reach_the_encoder(codegen):
    good = {
        "accelerator": U55,
        "weights_volume": np.ones((8, 1, 1, 8), "int8"),
        "dilation_xy": (1, 1),
        "ifm_bitdepth": 8,
        "ofm_block_depth": 16,
        "is_depthwise": False,
        "block_traversal": npu.NpuBlockTraversal.DEPTH_FIRST,
    }
    for change, words in [
        *(({"weights_volume": [[[[w]]]]}, f"volume is {w}") for w in (256, -256, 12700, 2**16)),
        ({"weights_volume": np.ones((8, 1, 1, 8))}, "array of integers"),
        ({"weights_volume": np.ones((8, 8), "int8")}, "must be OHWI"),
        ({"weights_volume": np.ones((0, 1, 1, 8), "int8")}, "must be OHWI"),
        *(({"ofm_block_depth": d}, f"ofm_block_depth is {d}") for d in (0, -8, 5, 12, 2**30)),
        ({"ifm_bitdepth": 7}, "ifm_bitdepth is 7"),
        ({"dilation_xy": (3, 1)}, r"dilation_xy\[0\] is 3"),
        ({"is_depthwise": True}, r"\(channels, H, W, 1\)"),
        ({"accelerator": "ethos-u85-256"}, "accelerator: .*ethos-u85-256"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            codegen.npu_encode_weights(**good | change)


def test_other_arguments_are_checked(codegen):
    for call, arguments, words in [
        (codegen.npu_encode_bias, (2**39, 1, 0), "bias is"),
        (codegen.npu_encode_bias, (0, -1, 0), "scale is -1"),
        (codegen.npu_encode_bias, (0, 1, 64), "shift is 64"),
        (codegen.npu_encode_bias, (0.5, 1, 0), "bias: Expected `int`"),
        (codegen.npu_encode_bias, (2**64, 1, 0), "more than 64 bits"),
        (codegen.npu_create_driver_payload, ([-1], U55), r"register_command_stream\[0\]"),
        (codegen.npu_create_driver_payload, ([2**32], U55), r"register_command_stream\[0\]"),
        (codegen.npu_create_driver_payload, ([], U55), "does not end with STOP"),
        (codegen.npu_create_driver_payload, ([0x4000, 0], U55), "does not end with STOP"),
        (codegen.npu_create_driver_payload, ([0x4000], U55), "ends inside the command"),
        (codegen.npu_create_driver_payload, ([0x3FF, 0], U55), "no command: UNKNOWN_0x03ff"),
        (codegen.npu_find_block_configs, (conv(ofm=fm(0, (0, 8, 8))), U55), "ofm.shape.height"),
        (codegen.npu_find_block_configs, (dma(), U55), "npu_op.*NpuDmaOperation"),
        (
            codegen.npu_generate_register_command_stream,
            ([conv(padding=Padding(1, 1, 1, "1"))], U55),
            r"npu_op_list\[0\].padding\[3\]: Expected `int`",
        ),
    ]:
        with pytest.raises(InvalidInput, match=words):
            call(*arguments)
