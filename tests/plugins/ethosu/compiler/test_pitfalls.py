"""Each use that is kept from Vela, with the evidence: left to Vela, it comes out wrong."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from inferd.plugins.ethosu.compiler import vela
from inferd.plugins.ethosu.compiler.pitfalls import ON_U85, Pitfall, miscompiled
from inferd.sdk import InferdError
from inferd.sdk.npu import Compilation
from tests.plugins.ethosu import networks, operators
from tests.plugins.ethosu.networks import Network, like
from tests.support.opening import backends, opened

U65, U85 = "ethos-u65-256", "ethos-u85-256"


def image(net, batch=1, depth=4):
    return net.input((batch, 6, 5, depth), (0.05, 0 if net.dtype == "int8" else 128))


def reduced(net, x, name, axes, keep=True):
    shape, scale = x.sample.max(tuple(axes), keepdims=keep).shape, 0.2 if name == "SUM" else x.scale
    inputs = [x, net.numbers(axes)]
    return net.other(name, inputs, shape, (scale, 0), "Reducer", int(name == "SUM"), keepDims=keep)


def sliced(net, x, begin=(0, 2, 1, 0)):
    shape = tuple(np.subtract(x.shape, begin).tolist())
    return net.other("SLICE", [x, net.numbers(begin), net.numbers(shape)], shape, like(x))


def stepped(net, x, begin=(0, 0, 0, 0)):
    ends = map(net.numbers, (begin, x.shape, [1, 2, 2, 1]))
    shape = x.sample[:, begin[1] :: 2, begin[2] :: 2].shape
    return net.other("STRIDED_SLICE", [x, *ends], shape, like(x), "StridedSlice")


def joined(net, *parts):
    parts = parts if len(parts) > 1 else [net.input(parts[0].shape, like(parts[0])), parts[0]]
    shape = np.concatenate([each.sample for each in parts], 3).shape
    return net.other("CONCATENATION", parts, shape, like(parts[0]), "Concatenation", axis=3)


def padded(net, x, sizes=((0, 0), (2, 1), (1, 0), (0, 0)), name="PAD", options=None):
    shape = np.pad(x.sample, sizes).shape
    return net.other(name, [x, net.numbers(sizes)], shape, like(x), options)


def mirrored(net, x, channels):
    return padded(net, x, [[0, 0], [1, 1], [1, 2], [channels, 0]], "MIRROR_PAD", "MirrorPad")


def transposed(net, x, order=(0, 3, 1, 2)):
    shape = x.sample.transpose(order).shape
    return net.other("TRANSPOSE", [x, net.numbers(order)], shape, like(x))


def constant(net, shape, zero_point=0):
    return net.value(net.noise(shape), 0.004, zero_point, True)


def bias(net, x, depth):
    return net.value(np.zeros(depth, "int32"), 0.004 * x.scale, 0, True)


def convolved(net, x, kernel=(3, 3), stride=1, groups=1, padding=networks.SAME):
    inputs = [x, constant(net, (4, *kernel, x.shape[3] // groups)), bias(net, x, 4)]
    size = [
        -(-(n - (k - 1) * padding) // stride) for n, k in zip(x.shape[1:3], kernel, strict=True)
    ]
    how = {"strideH": stride, "strideW": stride, "padding": padding}
    return net.other("CONV_2D", inputs, (x.shape[0], *size, 4), (0.1, 0), "Conv2D", **how)


def multiplied(net, x, zero_point=0, **how):
    depth, how = 2 * x.shape[3], {"strideH": 1, "strideW": 1, "depthMultiplier": 2, **how}
    inputs = [x, constant(net, (1, 3, 3, depth), zero_point), bias(net, x, depth)]
    shape = (*x.shape[:3], depth)
    return net.other("DEPTHWISE_CONV_2D", inputs, shape, like(x), "DepthwiseConv2D", **how)


def resized(net, x, centres=True):
    inputs, shape = [x, net.numbers([12, 10])], (x.shape[0], 12, 10, x.shape[3])
    how = {"halfPixelCenters": centres}
    return net.other("RESIZE_BILINEAR", inputs, shape, like(x), "ResizeBilinear", **how)


def counts(net):
    net.inputs.append(net.value(net.noise((1, 6, 5, 4)).astype("int32")))
    return net.inputs[-1]


def indexed(net, x, dtype):
    kind = {"int32": 2, "int64": 4}[dtype]
    net.other("ARG_MAX", [x, net.numbers(3)], x.shape[:3], (), "ArgMax", 0, dtype, outputType=kind)


def subtracted(net, shape):
    x = net.input((2, 5, 5, 3, 3), (0.05, 0))
    net.other("SUB", [x, net.input(shape, like(x))], x.shape, (0.1, 0), "Sub")


def exploding(net):
    x = net.input((1, 8, 8, 4), (0.2, -128))
    net.other("EXP", [x], x.shape, (0.05, 0))


def striding(net):
    x = padded(net, net.input((1, 16, 16, 3), (0.05, 0)), [[0, 0], [0, 2], [0, 2], [0, 0]])
    convolved(net, x, (1, 2), stride=4, padding=networks.VALID)


WRONG = {
    Pitfall.SUM_OF_AXES: lambda n: reduced(n, image(n), "SUM", [1, 2]),
    Pitfall.MOVING_AXES: lambda n: reduced(n, image(n), "REDUCE_MAX", [3], keep=False),
    Pitfall.STEEP_EXP: exploding,
    Pitfall.MIRRORED_CHANNELS: lambda n: mirrored(n, image(n), channels=1),
    Pitfall.UNEVEN_RANKS: lambda n: subtracted(n, (5, 5, 1, 3)),
    Pitfall.BATCH_IN_GROUPS: lambda n: convolved(n, image(n, 2, 8), groups=2),
    Pitfall.PADDED_STRIDE: striding,
    Pitfall.STEPPED_SLICE: lambda n: convolved(n, stepped(n, image(n))),
    Pitfall.BATCHED_SLICE: lambda n: convolved(n, sliced(n, image(n, 3), (0, 0, 1, 2))),
    Pitfall.SLICED_REDUCTION: lambda n: reduced(n, sliced(n, image(n)), "REDUCE_MAX", [3]),
    Pitfall.SLICED_TRANSPOSED: lambda n: operators.transposed_convolution(n, sliced(n, image(n))),
    Pitfall.SLICED_MULTIPLIER: lambda n: multiplied(n, sliced(n, image(n))),
    Pitfall.JOINED_MULTIPLIER: lambda n: joined(n, multiplied(n, image(n))),
    Pitfall.SLICED_MATMUL: lambda n: operators.matrix_product(n, sliced(n, image(n))),
    Pitfall.JOINED_MATMUL: lambda n: padded(n, operators.matrix_product(n, image(n))),
    Pitfall.JOINED_EXTREME: lambda n: joined(n, reduced(n, image(n), "REDUCE_MAX", [3])),
    Pitfall.JOINED_RESIZE: lambda n: joined(n, resized(n, image(n))),
    Pitfall.WIDE_INPUT: lambda n: indexed(n, counts(n), "int32"),
    Pitfall.LONG_INDICES: lambda n: indexed(n, n.input((1, 8, 8, 3)), "int64"),
    Pitfall.UNSIGNED_TRANSPOSE: lambda n: transposed(n, image(n)),
    Pitfall.UNSIGNED_MULTIPLIER: lambda n: multiplied(n, image(n), 127, fusedActivationFunction=1),
    Pitfall.BATCHED_INDICES: lambda n: indexed(n, image(n, 2), "int32"),
    Pitfall.BATCHED_RESIZE: lambda n: resized(n, image(n, 2)),
}


def focus(net):
    """As at the start of YOLOv5."""
    x = net.input((1, 6, 6, 3), (0.05, 0))
    parts = [stepped(net, x, (0, row, column, 0)) for row in (0, 1) for column in (0, 1)]
    convolved(net, joined(net, *parts))


def shuffle(net):
    """As in ShuffleNet."""
    x = networks.reshape(net, image(net, depth=8), (1, 6, 5, 2, 4))
    convolved(net, networks.reshape(net, transposed(net, x, (0, 1, 2, 4, 3)), (1, 6, 5, 8)))


RIGHT = {
    "focus": focus,
    "shuffle": shuffle,
    "reflection": lambda n: convolved(n, mirrored(n, image(n), channels=0)),
    "batches": lambda n: joined(n, padded(n, transposed(n, image(n, 2)))),
    "plain resizing": lambda n: joined(n, resized(n, image(n), centres=False)),
    "five axes": lambda n: subtracted(n, (2, 5, 1, 3, 3)),
}


@pytest.fixture
def build(tmp_path):
    """A network of one use, and of something else for the NPU."""
    vela.Vela.init()

    def build(use, unsigned=False):
        net = Network(0, "uint8" if unsigned else "int8")
        use(net)
        networks.pooling(net, image(net))
        source = net.save(tmp_path / "source.tflite").read_bytes()

        def compile_for(accelerator, **settings):
            settings = {"accelerator": accelerator, "check": False, **settings}
            return Compilation(vela.Vela().compile({"m": source}, settings))

        def run_on(accelerator):
            (path := tmp_path / "built.tflite").write_bytes(compile_for(accelerator).model)
            heuristics = {"heuristic::litert-reference::*": 200}
            net.check(model := opened(path, device="ethos-u-emulator", heuristics=heuristics))
            return model

        return SimpleNamespace(source=source, compile_for=compile_for, run_on=run_on)

    return build


def plain_vela():
    return mock.patch.object(vela, "miscompiled", return_value={})


@pytest.mark.parametrize("pitfall", Pitfall, ids=lambda each: each.name.lower())
def test_plain_vela_gets_it_wrong_and_one_operator_on_the_cpu_mends_it(build, pitfall):
    net = build(WRONG[pitfall], pitfall.name.startswith("UNSIGNED"))
    assert [*miscompiled(vela.read_model(net.source), net.source, U65).values()] == [pitfall]
    for accelerator in [U65, U85] if pitfall in ON_U85 else [U65]:
        with plain_vela(), pytest.raises((AssertionError, InferdError)) as caught:
            net.run_on(accelerator)
        assert caught.match("is off by|outside the arena|could not run on NPU|has to be 8bit")
        assert backends(net.run_on(accelerator)).count("litert-reference") == 1
    if pitfall not in ON_U85:
        assert "litert-reference" not in backends(net.run_on(U85))


@pytest.mark.parametrize("name", RIGHT)
def test_what_vela_gets_right_stays_on_the_npu(build, name):
    assert backends(build(RIGHT[name]).run_on(U65)) == ["layers"]


def test_the_other_operators_of_the_kind_stay_on_the_npu(build):
    net = build(lambda n: joined(n, convolved(n, WRONG[Pitfall.JOINED_RESIZE](n))))
    (kept,) = net.compile_for(U65).report.cpu_operators
    assert (kept.index, kept.operator) == (1, "CONCATENATION")
    net.run_on(U65)


def stripped(net, name):
    for tensor in net.graph.graph.tensors:
        tensor.name = name


@pytest.mark.parametrize("name", [None, ""])
def test_operators_are_told_apart_without_names(build, name):
    def use(net):
        x = convolved(net, convolved(net, convolved(net, image(net))))
        mirrored(net, convolved(net, mirrored(net, x, 1)), 1)  # the second gets the first's index
        stripped(net, name)

    kept = build(use).compile_for(U65).report.cpu_operators
    assert [(each.index, each.operator) for each in kept] == [(3, "MIRROR_PAD"), (5, "MIRROR_PAD")]
    assert {each.reason for each in kept} == {"Vela compiles mirrored channels wrongly"}


@pytest.mark.parametrize(
    ("pitfall", "words"),
    [
        (Pitfall.SUM_OF_AXES, r"SUM 't2' differs in \d+ of 4 values"),
        (Pitfall.SLICED_MULTIPLIER, "DEPTHWISE_CONV_2D 't6' differs"),
        (Pitfall.JOINED_RESIZE, "CONCATENATION 't4' differs"),
        (Pitfall.LONG_INDICES, "does not keep to its memory"),
    ],
)
def test_the_check_would_find_it_without_its_rule(build, pitfall, words):
    net = build(WRONG[pitfall])
    assert net.compile_for(U65, check=True).report.check.startswith("agrees")
    with plain_vela(), pytest.raises(vela.WrongBuild, match=words):
        net.compile_for(U65, check=True)


@pytest.mark.parametrize(("names", "prefix"), [(True, "t"), (False, "tensor ")])
def test_the_check_names_a_wrong_layer_in_the_middle(build, names, prefix):
    def use(net):
        x = multiplied(net, sliced(net, net.input((1, 10, 9, 4), (0.05, 0))))
        networks.fully_connected(net, convolved(net, convolved(net, x)))
        if not names:
            stripped(net, None)

    words = f"CONV_2D '{prefix}9' .* takes in .*_2D '{prefix}6'"
    with plain_vela(), pytest.raises(vela.WrongBuild, match=words):
        build(use).compile_for(U65, check=True)
