"""Operations from the external API, against the arithmetic in `integers`."""

from contextlib import contextmanager

import numpy as np
import pytest

from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.sdk import Client, InvalidInput, npu
from tests.plugins.ethosu import integers
from tests.plugins.ethosu.compiler.operations import assign

seeds = pytest.mark.parametrize("seed", range(6))


class Bench:
    """Lays out memory for random operands, in random layouts and tiles, and runs operations."""

    def __init__(self, codegen, seed):
        self.codegen, self.random = codegen, np.random.default_rng(seed)
        self.accelerator = list(npu.NpuAccelerator)[seed % 6]
        self.constants, self.arena = bytearray(), bytearray()

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def shape(self, least=1):
        return tuple(self.random.integers([least, least, 1], [least + 9, least + 9, 40]).tolist())

    def constant(self, data):
        start = len(self.constants)
        self.constants += data + bytes(-len(data) % 16)
        return npu.NpuAddressRange(0, start, len(self.constants) - start)

    def feature_map(self, shape, dtype="int8", scale=1.0, zero_point=None, tiled=True):
        height, width, depth = shape
        size, layout = np.dtype(dtype).itemsize, self.pick("NHWC", "NHCWB16")
        if zero_point is None:
            zero_point = int(self.random.integers(128)) if size == 1 else 0
        room = height * width * (depth + -depth % 16) * size
        addresses = [len(self.arena) + room * tile for tile in range(4)]
        self.arena += self.random.bytes(4 * room)
        cuts = [int(self.random.integers(n)) + 1 if tiled else n for n in (height, height, width)]
        return assign(
            npu.NpuFeatureMap(),
            data_type=npu.NpuDataType[dtype.upper()],
            region=1,
            shape=npu.NpuShape3D(*shape),
            tiles=npu.NpuTileBox(*cuts, addresses),
            quantization=npu.NpuQuantization(scale, zero_point),
            layout=npu.NpuLayout[layout],
        )

    def places(self, fm):
        """The arena as elements, and the index of each element of a feature map in it."""
        dtype, (_, width, depth) = np.dtype(fm.data_type.name.lower()), fm.shape
        y, x, c = np.indices(fm.shape)
        right = x >= fm.tiles.width_0
        upper = np.where(right, fm.tiles.height_1, fm.tiles.height_0)
        start = np.array(fm.tiles.addresses)[right + 2 * (y >= upper)] // dtype.itemsize
        y, x = y - upper * (y >= upper), x - fm.tiles.width_0 * right
        if fm.layout == npu.NpuLayout.NHWC:
            index = (y * width + x) * depth + c
        else:
            index = ((y * -(-depth // 16) + c // 16) * width + x) * 16 + c % 16
        return np.frombuffer(self.arena, dtype), start + index

    def read(self, fm):
        elements, index = self.places(fm)
        return elements[index].astype(int) - fm.quantization.zero_point

    def write(self, fm, values):
        elements, index = self.places(fm)
        elements[index] = values

    def run(self, *ops):
        words = self.codegen.npu_generate_register_command_stream(ops, self.accelerator)
        payload = Payload.parse(self.codegen.npu_create_driver_payload(words, self.accelerator))
        Emulator(payload, {0: bytes(self.constants), 1: self.arena}).run()

    @contextmanager
    def expecting(self, fm, values):
        """The feature map gets these values, clamped, and nothing else in the arena changes."""
        before, limits = bytes(self.arena), np.iinfo(fm.data_type.name.lower())
        self.write(fm, np.clip(values + fm.quantization.zero_point, limits.min, limits.max))
        expected, self.arena[:] = bytes(self.arena), before
        wanted = np.clip(
            values, *(end - fm.quantization.zero_point for end in (limits.min, limits.max))
        )
        yield
        np.testing.assert_array_equal(self.read(fm), wanted)
        assert self.arena == expected


@pytest.fixture
def bench(service, seed):
    with Client(service.dir) as client, npu.Codegen(client) as codegen:
        yield Bench(codegen, seed)


def slide(op, ifm, kernel, stride, padding, dilation=(1, 1)):
    (top, bottom), (left, right) = padding
    op.kernel = npu.NpuKernel(*kernel[::-1], *stride[::-1], *dilation[::-1])
    return assign(op, ifm=ifm, padding=npu.NpuPadding(top, left, bottom, right))


@pytest.mark.parametrize("kind", ["DEPTH_FIRST", "PART_KERNEL_FIRST", "depthwise"])
@pytest.mark.parametrize("seed", range(12))
def test_convolutions(bench, kind):
    random, depthwise, dtype = (
        bench.random,
        kind == "depthwise",
        bench.pick("int8", "uint8", "int16"),
    )
    kernel, stride, dilation = (random.integers(1, most, 2).tolist() for most in (11, 4, 3))
    if dtype == "int16":  # or it would not fit the smaller NPUs
        stride = [1, 1]
    ifm = bench.feature_map(bench.shape(), dtype)
    x, upscale = bench.read(ifm), bench.pick("NONE", "NONE", "NEAREST", "TRANSPOSE")
    if upscale != "NONE":
        x, stride = (
            np.kron(x, [[[1], [upscale == "NEAREST"]], [[upscale == "NEAREST"]] * 2]),
            [1, 1],
        )
    depth = x.shape[2] if depthwise else int(random.integers(1, 50))
    weights = random.integers(-255, 256, (depth, *kernel, 1 if depthwise else x.shape[2]))
    weights //= bench.pick(1, 8, 100)
    padding = integers.same_padding(x.shape, kernel, stride, dilation)
    total = integers.convolve(x, weights, stride, padding, dilation, depthwise)
    biases = random.integers(-5000, 5000, depth)
    reals = random.uniform(50, 150, depth) / (np.abs(total).max() + 5000)

    op = npu.NpuConvDepthWiseOperation() if depthwise else npu.NpuConv2DOperation()
    slide(op, ifm, kernel, stride, padding, dilation)
    op.ofm, op.ifm_upscale = bench.feature_map(total.shape, dtype), npu.NpuResamplingMode[upscale]
    traversal = npu.NpuBlockTraversal["DEPTH_FIRST" if depthwise else kind]
    if not depthwise:
        op.block_traversal = traversal
    op.block_config = bench.pick(*bench.codegen.npu_find_block_configs(op, bench.accelerator))
    cores = bench.accelerator.cores
    how = dilation[::-1], 8 * np.dtype(dtype).itemsize, op.block_config.depth // cores, depthwise
    for core in range(min(cores, depth)):
        own = slice(core, None, cores)
        coded = bench.codegen.npu_encode_weights(bench.accelerator, weights[own], *how, traversal)
        scales = zip(biases[own], map(integers.fraction, reals[own]), strict=True)
        records = [bench.codegen.npu_encode_bias(bias, m, 31 - e) for bias, (m, e) in scales]
        op.weights.append(bench.constant(coded))
        op.biases.append(bench.constant(b"".join(records)))
    with bench.expecting(op.ofm, integers.times(total + biases, reals)):
        bench.run(op)


@seeds
@pytest.mark.parametrize("kind", ["MAX", "AVERAGE", "REDUCE_SUM"])
def test_poolings(bench, kind):
    dtype = bench.pick("int8", "uint8")
    kernel, stride = (bench.random.integers(1, most, 2).tolist() for most in (6, 4))
    ifm = bench.feature_map(bench.shape(5), dtype, zero_point=0)
    padding = bench.pick([(0, 0)] * 2, integers.same_padding(ifm.shape, kernel, stride))
    if kind == "REDUCE_SUM":
        kernel, stride, padding, dtype = (1, 1), (1, 1), [(0, 0)] * 2, "int32"
        ifm = assign(bench.feature_map(bench.shape()), layout=npu.NpuLayout.NHWC)
        expected = bench.read(ifm).sum(axis=2, keepdims=True)
    else:
        pool = integers.largest if kind == "MAX" else integers.average
        expected = pool(bench.read(ifm), kernel, stride, padding)
    op = slide(npu.NpuPoolingOperation(npu.NpuPoolingOp[kind]), ifm, kernel, stride, padding)
    op.ofm = bench.feature_map(expected.shape, dtype, zero_point=0)
    with bench.expecting(op.ofm, expected):
        bench.run(op)


def elementwise(kind, ifm, ifm2, ofm, **fields):
    op = npu.NpuElementWiseOperation(npu.NpuElementWiseOp[kind])
    return assign(op, ifm=ifm, ifm2=ifm2, ofm=ofm, **fields)


@seeds
@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL", "MIN", "MAX"])
def test_two_operands(bench, kind):
    dtype, shape, swapped = bench.pick("int8", "uint8"), bench.shape(), bench.pick(False, True)
    scales = [bench.pick(0.5, 0.40625, 0.7109375) for _ in "abo"]
    scales = {"MUL": [*scales[:2], 16.0], "MIN": [1.0] * 3, "MAX": [1.0] * 3}.get(kind, scales)
    smaller = bench.pick(shape, (1, 1, 1), tuple(bench.pick(1, size) for size in shape))
    maps = [
        bench.feature_map(s, dtype, q) for s, q in zip((shape, smaller, shape), scales, strict=True)
    ]
    op = elementwise(kind, *maps, reversed_operands=swapped)
    if smaller == (1, 1, 1):
        op.ifm2_scalar = bench.read(op.ifm2).item() * scales[1]
    operands = [(bench.read(fm), fm.quantization.scale_f32) for fm in maps[:2]]
    (a, scale_a), (b, scale_b) = operands[::-1] if swapped else operands
    expected = {
        "ADD": integers.add(a, b, scale_a, scale_b, scales[2]),
        "SUB": integers.add(a, -b, scale_a, scale_b, scales[2]),
        "MUL": integers.times(a * b, scale_a * scale_b / scales[2]),
        "MIN": np.minimum(a, b),
        "MAX": np.maximum(a, b),
    }[kind]
    with bench.expecting(op.ofm, expected):
        bench.run(op)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["ADD", "SUB", "MUL", "SHL", "SHR", "CLZ"])
def test_32_bit_values(bench, kind):
    shape = bench.shape()
    ifm, ifm2, ofm = (bench.feature_map(shape, "int32", None) for _ in "abo")
    a, b = bench.random.integers(-(2**19), 2**19, shape), bench.random.integers(0, 12, shape)
    bench.write(ifm, a)
    bench.write(ifm2, b)
    expected = {
        "ADD": a + b,
        "SUB": a - b,
        "MUL": a * b,
        "SHL": a * 2**b,
        "SHR": (2 * a + 2**b) // 2 ** (b + 1),
        "CLZ": np.vectorize(lambda v: 0 if v < 0 else 32 - int(v).bit_length())(a),
    }[kind]
    op = elementwise(kind, ifm, None if kind == "CLZ" else ifm2, ofm)
    with bench.expecting(ofm, expected):
        bench.run(assign(op, rounding_mode=npu.NpuRoundingMode.NATURAL))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", ["ABS", "LRELU"])
def test_one_operand(bench, kind):
    """The OFM's scale is the factor: for all values, or for the negative ones."""
    ifm = bench.feature_map(bench.shape())
    ofm, x = bench.feature_map(ifm.shape, scale=0.3), bench.read(ifm)
    factor = float(np.float32(0.3))
    leaky = np.where(x < 0, integers.times(x, factor), x)
    with bench.expecting(ofm, integers.times(abs(x), factor) if kind == "ABS" else leaky):
        bench.run(elementwise(kind, ifm, None, ofm))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("mode", ["TFL", "NATURAL", "TRUNCATE"])
def test_rounding_modes(bench, mode):
    shape = bench.shape(4)
    ifm, ifm2, ofm = (bench.feature_map(shape, scale=scale) for scale in (1.0, 1.0, 4.0))
    bench.write(ifm2, ifm2.quantization.zero_point - 1)
    x = -bench.read(ifm)
    expected = {
        "TFL": integers.times(x, 1 / 4),
        "NATURAL": (x + 2) // 4,
        "TRUNCATE": (x / 4).astype(int),
    }
    with bench.expecting(ofm, expected[mode]):
        bench.run(elementwise("MUL", ifm, ifm2, ofm, rounding_mode=npu.NpuRoundingMode[mode]))


def copying(bench, activation, **fields):
    ifm = bench.feature_map(bench.shape(), zero_point=0)
    op = slide(npu.NpuPoolingOperation(npu.NpuPoolingOp.AVERAGE), ifm, (1, 1), (1, 1), [(0, 0)] * 2)
    op.activation = assign(npu.NpuActivation(npu.NpuActivationOp[activation]), **fields)
    return assign(op, ofm=bench.feature_map(ifm.shape, zero_point=0))


@pytest.mark.parametrize("seed", range(6))
def test_a_table_comes_by_dma_and_follows_the_clamp(bench, seed):
    table = bench.random.integers(-128, 128, 256).astype("int8")
    op = copying(bench, "TABLE_LOOKUP", lookup_table_index=seed, min=-100, max=90)
    kilobytes = (16, 16, 24, 48, 48, 48)[seed]
    slot = npu.NpuAddressRange(npu.INTERNAL_REGION, (kilobytes - 2) * 1024 + 256 * seed, 256)
    load = npu.NpuDmaOperation(bench.constant(table.tobytes()), slot)
    with bench.expecting(op.ofm, table[np.clip(bench.read(op.ifm), -100, 90) + 128].astype(int)):
        bench.run(load, op)


@pytest.mark.parametrize("seed", [0])
@pytest.mark.parametrize("name", ["tanh", "sigmoid"])
def test_what_is_not_implemented_is_refused_by_name(bench, name):
    with pytest.raises(
        InvalidInput, match=f"AVERAGE_POOL at 0x.*not implement the built-in {name}"
    ):
        bench.run(copying(bench, name.upper()))


@pytest.mark.parametrize("seed", [0])
@pytest.mark.parametrize(
    ("source", "destination", "problem"),
    [
        ((0, 48), (1, 0), "reads bytes 48 to 80 of region 0, which has 64"),
        ((0, 0), (1, 48), "writes bytes 48 to 80 of region 1, which has 64"),
        ((1, 0), (0, 0), "writes region 0, which is read-only"),
        ((5, 0), (1, 0), "reads region 5, which the job does not have"),
    ],
)
def test_every_access_is_checked(bench, source, destination, problem):
    bench.constants, bench.arena = bytearray(64), bytearray(64)
    op = npu.NpuDmaOperation(*(npu.NpuAddressRange(*end, 32) for end in (source, destination)))
    with pytest.raises(InvalidInput, match=problem):
        bench.run(op)
