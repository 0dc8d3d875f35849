"""Random networks against their references, layer by layer."""

import numpy as np
import pytest

from inferd.sdk.npu import ACCELERATORS
from tests.plugins.ethosu import networks, operators
from tests.plugins.ethosu.networks import Network, Watched, like, network
from tests.support.opening import backends


@pytest.fixture
def load(on_npu, tmp_path):
    """The seed chooses among the twelve pairs of accelerator and optimisation."""

    def load(net, seed=4):
        vela = {"optimise": ("Performance", "Size")[seed // 6 % 2], "check": False}
        return on_npu(net.save(tmp_path / "net.tflite"), ACCELERATORS[seed % 6], vela=vela)

    return load


@pytest.mark.parametrize("seed", range(12))
def test_convolutions_poolings_and_residuals(load, seed):
    dtype = "int8" if seed % 4 else "uint8"
    net = network(seed + 100 * (dtype == "uint8"), dtype=dtype, side=20)
    net.check(load(net, seed))


@pytest.mark.parametrize("kind", operators.ALL, ids=lambda kind: kind.__name__)
def test_each_other_operator(load, kind):
    seed = operators.ALL.index(kind)
    net = network(seed, [kind], length=2, side=9)
    networks.pooling(net, net.inputs[0])  # so that something is on the NPU in any case
    net.check(load(net, seed))


@pytest.mark.parametrize("seed", [0, 2, 4, 7, 9, 11])
def test_any_mixture(load, seed):
    net = network(seed, operators.ALL + networks.CORE, side=12)
    net.check(load(net, seed))


def test_a_value_waits_in_the_arena_while_the_cpu_works(load):
    net = Network(0)
    early = operators.softmax(net, net.input((1, 4, 3, 3)))
    late = operators.reverse(net, operators.relu(net, early))
    net.other("ADD", [early, late], early.shape, like(early), "Add")
    model = load(net)
    assert backends(model) == ["layers", "litert-reference", "layers"]
    net.check(model)


@pytest.mark.parametrize("accelerator", ["ethos-u55-32", "ethos-u65-512", "ethos-u85-1024"])
def test_layers_are_joined_from_stripes_and_slices(on_npu, data, accelerator):
    path, x = data / "models/pretrainedResnet_quant.tflite", Network(0).noise((1, 32, 32, 3))
    on_npu(path, accelerator, vela={"optimise": "Size"}).run([x], npu := Watched())
    on_npu(path, device="cpu").run([x], cpu := Watched())
    whole = {layer.name: layer for layer in npu.layers if not layer.part_of}
    assert {layer.part_of for layer in npu.layers} == {"", *whole}
    for expected in cpu.layers[:13]:  # LiteRT rounds the layer after these in another way
        layer = whole[expected.name]
        assert layer.operator == expected.operator
        for side, other in ((layer.inputs, expected.inputs), (layer.outputs, expected.outputs)):
            assert side
            for (_, values), (_, right) in zip(side, other, strict=False):
                np.testing.assert_array_equal(values, right, strict=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_layer_that_several_operators_write_is_shown_whole(load, seed):
    net = Network(seed)
    x = networks.convolution(net, net.input((1, 6, 6, 16)))
    sizes = [[0, 0], [1, 2], [2, 1], [0, 0]]
    x = net.other("PAD", [x, net.numbers(sizes)], np.pad(x.sample, sizes).shape, like(x))
    joined = operators.concatenate(net, x)
    networks.pooling(net, joined)
    assert joined.name in net.check(load(net, seed))


def test_a_layer_that_two_npu_parts_write_is_shown_once(load):
    net = Network(0)
    x = net.input((1, 4, 4, 3))
    late = operators.reverse(net, net.other("ABS", [x], x.shape, like(x)))
    parts = [late, net.input(x.shape, like(x))]
    joined = net.other("CONCATENATION", parts, (1, 8, 4, 3), like(x), "Concatenation", axis=1)
    load(net).run([each.sample for each in net.inputs], request := Watched())
    (layer,) = [each for each in request.layers if each.name == joined.name]
    np.testing.assert_array_equal(layer.outputs[0][1], joined.sample)


def test_a_model_that_came_compiled_shows_its_operations_and_outputs(on_npu, small, compiled):
    (result,) = on_npu(compiled).run([small.inputs[0].sample], request := Watched())
    *operations, last = request.layers
    assert "CONV" in [each.operator for each in operations]
    assert {each.part_of for each in operations} == {last.name}
    np.testing.assert_array_equal(operations[-1].outputs[0][1], result[0])
    np.testing.assert_array_equal(last.outputs[0][1], result)


@pytest.mark.parametrize("scale", [2**-12, 2**-11, 0.00031])
@pytest.mark.parametrize("accelerator", ["ethos-u65-256", "ethos-u85-256"])
@pytest.mark.parametrize("name", ["TANH", "LOGISTIC", "EXP"])
def test_curves_at_every_16_bit_value(on_npu, tmp_path, accelerator, name, scale):
    net = Network(0, "int16")
    x = net.input((1, 64, 64, 16), (scale / 8 if name == "EXP" else scale, 0))
    x.sample[...] = np.arange(-32768, 32768).reshape(x.shape)
    net.other(name, [x], x.shape, (2**-12 if name == "EXP" else 2**-15, 0))
    net.check(on_npu(net.save(tmp_path / "net.tflite"), accelerator, vela={"check": False}))


def test_each_session_of_an_lstm_has_its_own_state(on_npu, tmp_path):
    """LiteRT computes the gates in another way, so it agrees only to within a step."""
    net = Network(0)
    x = net.input((1, 3, 5))
    path = net.graph.save(tmp_path / "lstm.tflite", [x.index], [operators.lstm(net, x).index])
    answers = []
    for model in (
        on_npu(path, "ethos-u65-256", state="keep"),
        on_npu(path, device="cpu", state="keep"),
    ):
        first, second = Watched(), Watched()
        answers.append([model.run([x.sample], each)[0] for each in (first, first, second, first)])
    npu, cpu = np.array(answers, int)
    assert np.abs(npu - cpu).max() <= 1
    assert np.abs(npu[0] - npu[1]).max() > 2
    np.testing.assert_array_equal(npu[0], npu[2])
