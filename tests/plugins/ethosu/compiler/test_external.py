"""The external API gives the bytes that Vela gives when it is called directly."""

import random
import subprocess
import sys

import numpy as np
import pytest
from ethosu.vela import api as vela

from inferd.sdk import InvalidInput, npu
from tests.plugins.ethosu.compiler.operations import (
    assign,
    convolution,
    dma,
    elementwise,
    feature_map,
    pooling,
)

every_accelerator = pytest.mark.parametrize("accelerator", npu.NpuAccelerator)
U55 = npu.NpuAccelerator.Ethos_U55_128
DEPTH_FIRST = npu.NpuBlockTraversal.DEPTH_FIRST


def program(api, cores, seed):
    """Every kind of operation, with seeded shapes, types, layouts, scales and activations."""
    rng = random.Random(seed)
    size = (rng.randint(1, 20), rng.randint(1, 20), rng.randint(2, 32))

    def fm(address, shape=size, dtypes=("INT8", "UINT8", "INT16"), scale=None):
        scale = scale or rng.choice([float, np.float32, np.float64])(rng.uniform(0.01, 0.2))
        layout = rng.choice(["NHWC", "NHCWB16"])
        made = feature_map(api, address, shape, rng.choice(dtypes), layout, scale, rng.randrange(9))
        if shape[0] > 1 and rng.random() < 0.3:
            made.tiles = api.NpuTileBox(1, 1, shape[1], [address, 0, address + 0x2000, 0])
        return made

    def common():
        kind = api.NpuActivationOp[rng.choice(list(npu.NpuActivationOp.__members__))]
        limits = {"min": rng.choice([None, 0]), "max": rng.choice([None, 6.0])}
        activation = assign(api.NpuActivation(kind), lookup_table_index=rng.randrange(8), **limits)
        return {
            "ofm": fm(0x200000, scale=0.25),
            "activation": rng.choice([None, activation]),
            "rounding_mode": api.NpuRoundingMode[rng.choice(["TFL", "TRUNCATE", "NATURAL"])],
        }

    def window(most_dilation, pad):
        w, h, sx, sy = (rng.randint(1, 3) for _ in range(4))
        dx, dy = rng.randint(1, most_dilation), rng.randint(1, most_dilation)
        top, left = pad * (h // 2), pad * (w // 2)
        height = (size[0] - 1) * sy + (h - 1) * dy + 1 - top
        width = (size[1] - 1) * sx + (w - 1) * dx + 1 - left
        return {
            "ifm": fm(0, (height, width, size[2])),
            "kernel": api.NpuKernel(w, h, sx, sy, dx, dy),
            "padding": api.NpuPadding(top, left, 0, 0),
            **common(),
        }

    traversal = api.NpuBlockTraversal[rng.choice(["DEPTH_FIRST", "PART_KERNEL_FIRST"])]
    ops = [
        dma(api, (2, 0, 4096), (0, 0, 4096)),  # weights, which the convolution must wait for
        dma(api, (2, 4096, 256), (npu.INTERNAL_REGION, 14 * 1024, 256)),
        convolution(api, cores, block_traversal=traversal, **window(2, 1)),
        convolution(api, cores, depthwise=True, **window(2, 1)),
        pooling(api, "MAX", **window(1, 1)),
        pooling(api, "AVERAGE", **window(1, 1)),
        pooling(api, "AVERAGE", rescale=rng.choice([None, 0.75]), **window(1, 0)),
        pooling(api, "AVERAGE", fused_quantize=True, **window(1, 0)),
        pooling(
            api,
            "REDUCE_SUM",
            kernel=api.NpuKernel(1, 1),
            padding=api.NpuPadding(0, 0, 0, 0),
            ofm=feature_map(api, 0x10000, (8, 8, 1), "INT32"),
            accumulator_type=api.NpuAccumulatorType.Int32,
        ),
        pooling(
            api, ifm=feature_map(api, 0, (4, 4, 32)), ifm_upscale=api.NpuResamplingMode.NEAREST
        ),
    ]
    for kind in npu.NpuElementWiseOp.__members__:
        op = elementwise(api, kind, ifm=fm(0), **common())
        if op.ifm2 is not None:
            op.ifm2 = fm(0x100000, [rng.choice([1, each]) for each in size])
            op.ifm2_scalar = rng.choice([None, None, 0.5])
            op.reversed_operands = rng.random() < 0.5
            op.rescale = rng.choice([None, None, (rng.randrange(2**31), 33)])
        ops.append(op)
    return ops


@every_accelerator
@pytest.mark.parametrize("seed", range(3))
def test_blocks_streams_and_payloads_are_velas(codegen, accelerator, seed):
    target = vela.NpuAccelerator[accelerator.name]
    seed = f"{accelerator} {seed}"
    ours, theirs = (program(api, accelerator.cores, seed) for api in (npu, vela))
    for mine, other in zip(ours[2:], theirs[2:], strict=True):
        blocks = vela.npu_find_block_configs(other, target)
        found = codegen.npu_find_block_configs(mine, accelerator)
        assert found == blocks
        index = random.Random(seed).randrange(len(blocks))
        mine.block_config, other.block_config = found[index], blocks[index]
    words = codegen.npu_generate_register_command_stream(ours, accelerator)
    assert words == vela.npu_generate_register_command_stream(theirs, target)
    payload = codegen.npu_create_driver_payload(words, accelerator)
    assert payload == vela.npu_create_driver_payload(words, target)


@every_accelerator
def test_weights_are_velas(codegen, accelerator):
    rng, target = np.random.default_rng(1), vela.NpuAccelerator[accelerator.name]
    for shape, dtype, *how, traversal in [
        ((19, 3, 3, 21), "int8", (1, 1), 8, 16, False, "DEPTH_FIRST"),
        ((19, 3, 3, 21), "int16", (2, 1), 16, 8, False, "PART_KERNEL_FIRST"),
        ((8, 9, 9, 3), "int64", (1, 2), 8, 32, False, "PART_KERNEL_FIRST"),
        ((40, 5, 2, 1), "int16", (1, 1), 8, 24, True, "DEPTH_FIRST"),
    ]:
        weights = rng.integers(-255, 256, shape).astype(dtype)[::-1]
        assert codegen.npu_encode_weights(
            accelerator, weights, *how, npu.NpuBlockTraversal[traversal]
        ) == vela.npu_encode_weights(
            target, weights.astype("int16"), *how, vela.NpuBlockTraversal[traversal]
        )


def test_biases_and_the_version_are_velas(codegen):
    assert codegen.npu_get_api_version() == vela.npu_get_api_version()
    for bias, scale, shift in [(0, 0, 0), (-(2**39), 2**32 - 1, 63), (2**39 - 1, 12345, 31)]:
        expected = vela.npu_encode_bias(np.int64(bias), scale, shift)
        assert codegen.npu_encode_bias(bias, scale, shift) == expected
        assert codegen.npu_encode_bias(np.int64(bias), np.uint32(scale), shift) == expected


def encode(codegen, accelerator, depth, seed=0):
    """Ranges for the 32 output channels of `convolution`."""
    weights, cores = (
        np.random.default_rng(seed).integers(-99, 99, (32, 3, 3, 32)),
        accelerator.cores,
    )
    how = ((1, 1), 8, depth // cores, False, npu.NpuBlockTraversal.PART_KERNEL_FIRST)
    parts = [codegen.npu_encode_weights(accelerator, weights[c::cores], *how) for c in range(cores)]
    return [npu.NpuAddressRange(0, 0x10000 * core, len(part)) for core, part in enumerate(parts)]


@every_accelerator
@pytest.mark.parametrize("depth", [16, 32])
def test_a_block_that_is_left_out_suits_the_weights(codegen, accelerator, depth):
    weights = encode(codegen, accelerator, depth)
    ops = [convolution(npu, accelerator.cores, weights=weights, block_config=None), pooling(npu)]
    chosen = codegen.npu_generate_register_command_stream(ops, accelerator)
    for op, depths in zip(ops, ([depth], range(129)), strict=True):
        fitting = [b for b in codegen.npu_find_block_configs(op, accelerator) if b.depth in depths]
        op.block_config = max(fitting, key=np.prod)
    assert chosen == codegen.npu_generate_register_command_stream(ops, accelerator)


def test_the_depth_of_weights_is_never_guessed(codegen):
    op = convolution(npu, block_config=None)
    with pytest.raises(InvalidInput, match=r"block_config must be set.* elsewhere"):
        codegen.npu_generate_register_command_stream([op], U55)
    op.ofm = feature_map(npu, 0x10000, (8, 8, 8))  # every block holds all the channels
    assert codegen.npu_generate_register_command_stream([op], U55)

    zeros = np.zeros((32, 3, 3, 32), "int8")
    (length,) = {
        len(codegen.npu_encode_weights(U55, zeros, (1, 1), 8, depth, False, DEPTH_FIRST))
        for depth in (16, 32)
    }
    op = convolution(npu, weights=[npu.NpuAddressRange(0, 0, length)], block_config=None)
    with pytest.raises(InvalidInput, match=r"block_config must be set.* depths \[16, 32\]"):
        codegen.npu_generate_register_command_stream([op], U55)


def test_velas_own_classes_are_refused_by_name(codegen):
    with pytest.raises(InvalidInput, match=r"types of inferd.sdk.npu, not ethosu.vela.api.Npu"):
        codegen.npu_generate_register_command_stream([dma(vela)], U55)


def test_a_request_that_is_no_call_is_refused(codegen):
    with pytest.raises(InvalidInput, match="no call of the codegen engine"):
        codegen.session.infer(np.zeros(3))


def test_the_client_never_imports_vela(service):
    script = f"""
import sys
from inferd.sdk import Client, npu
with Client({str(service.dir)!r}) as client, npu.Codegen(client) as codegen:
    print(codegen.npu_get_api_version() >> 16, "ethosu" in sys.modules)
"""
    printed = subprocess.check_output([sys.executable, "-P", "-c", script], text=True)
    assert printed.split() == ["1", "False"]
