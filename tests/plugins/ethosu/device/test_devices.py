"""The emulator as an engine's device."""

import json

import numpy as np
import pytest

from inferd.plugins.ethosu.device.compiled import programs
from inferd.plugins.tflite.reader import parse
from inferd.sdk import Client, InferdError, InvalidInput, LoadFailed, Service
from tests.plugins.ethosu import networks, operators
from tests.support.tflite import add_constant


def test_a_service_compiles_on_first_use_and_only_then(small, compiled, tmp_path):
    mixed = networks.Network(2)
    x = networks.convolution(mixed, mixed.input((1, 5, 5, 3)))
    networks.pooling(mixed, operators.reverse(mixed, x))
    engine = {"device": "ethos-u-emulator", "accelerator": "ethos-u65-256"}
    engines = {
        "ready": {"model": compiled, "device": "ethos-u-emulator"},
        "mixed": {
            "model": mixed.save(tmp_path / "m.tflite"),
            **engine,
            "vela": {"optimise": "Size"},
        },
    }
    with Service(config={"engines": engines}) as service, Client(service.dir) as client:
        for name, net in (("ready", small), ("mixed", mixed)):
            with client.prepare(name) as session:
                result = session.infer(net.inputs[0].sample)
                np.testing.assert_array_equal(result, net.outputs[0].sample, strict=True)
                with session.get_option("plan") as text:
                    plan = json.loads(bytes(text.data))
            assert bool(client.status()["engines"]["npu-codegen"]["workers"]) == (net is mixed)
    assert [each["operator"] for each in plan["operators"]] == ["ethos-u", "REVERSE_V2", "ethos-u"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs an `accelerator`"),
        ({"accelerator": "ethos-u65-265"}, "did you mean 'ethos-u65-256'"),
        ({"accelerator": "ethos-u55-64", "vela": {"optimize": "Size"}}, "did you mean 'optimise'"),
        ({"accelerator": "ethos-u55-64", "vela": {"ignore_ops": ["CONV_2D"]}}, "nothing in this"),
    ],
)
def test_a_bad_setting_is_named(on_npu, small, settings, message):
    with pytest.raises(LoadFailed, match=message):
        on_npu(small.path, **settings)


def test_a_model_that_does_not_suit_is_refused(on_npu, compiled, tmp_path):
    with pytest.raises(LoadFailed, match="compiled for ethos-u65-256, not for ethos-u65-512"):
        on_npu(compiled, "ethos-u65-512")
    with pytest.raises(LoadFailed, match=r"nothing in this model can run.*ADD"):
        on_npu(add_constant(tmp_path / "float.tflite"), "ethos-u65-256")
    with pytest.raises(LoadFailed, match="ethos-u"):
        on_npu(compiled, device="cpu")


def test_a_free_batch_size_is_one(on_npu, data):
    model = on_npu(data / "ops/test_conv2d_int8.tflite", "ethos-u55-128")
    _, *shape = model.inputs[0].shape
    with pytest.raises(InvalidInput, match=r"shape \(1, "):
        model.run([np.zeros((2, *shape), "int8")])


def test_damaged_weights_are_found_at_load(on_npu, compiled, tmp_path):
    model = bytearray(compiled.read_bytes())
    (program,) = programs(parse(model))
    program.constants[:] = bytes(len(program.constants))
    (tmp_path / "m.tflite").write_bytes(model)
    with pytest.raises(LoadFailed, match=r"CONV at 0x\w+: its weight stream"):
        on_npu(tmp_path / "m.tflite")


@pytest.mark.parametrize("part", ["payload_bytes", "constants"])
def test_any_damage_gives_an_answer_or_a_clear_error(on_npu, small, compiled, tmp_path, part):
    random, refusals = np.random.default_rng(0), 0
    for _ in range(20):
        model = bytearray(compiled.read_bytes())
        data = getattr(programs(parse(model))[0], part)
        data[random.integers(len(data))] ^= 1 << int(random.integers(8))
        (tmp_path / "m.tflite").write_bytes(model)
        try:
            on_npu(tmp_path / "m.tflite").run([small.inputs[0].sample])
        except InferdError:
            refusals += 1
    assert 0 < refusals < 20


def test_an_operator_that_is_kept_from_vela_is_explained(on_npu, tmp_path):
    net = networks.Network(0, "uint8")
    operators.transpose(net, net.input((1, 2, 3, 4)))
    with pytest.raises(LoadFailed, match="Vela compiles the transposition of uint8 wrongly"):
        on_npu(net.save(tmp_path / "m.tflite"), "ethos-u65-256")
