"""The Ethos-U85, in all of its sizes."""

import numpy as np
import pytest

from inferd.plugins.ethosu.compiler.vela import read_model
from inferd.plugins.ethosu.device.compiled import programs
from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.payload import Accelerator, Payload
from inferd.plugins.ethosu.emulator.registers import encode
from inferd.plugins.ethosu.emulator.stream import decode, named_commands
from inferd.plugins.ethosu.emulator.u85 import U85
from inferd.sdk import Client, InvalidInput
from inferd.sdk.npu import ACCELERATORS, Codegen
from tests.plugins.ethosu import networks, operators, u85_operators
from tests.plugins.ethosu.emulator.test_vectors import MODELS, assert_matches
from tests.plugins.ethosu.networks import Network, network

SIZES = [each for each in ACCELERATORS if "u85" in each]


@pytest.fixture
def check(on_npu, service, tmp_path):
    """Returns the disassembly, and the layers that a dump shows. The seed chooses the build."""

    def check(net, seed, **settings):
        path = net.save(tmp_path / "net.tflite")
        size, vela = SIZES[seed % 5], {"optimise": ("Performance", "Size")[seed // 5 % 2]}
        vela |= settings | {"check": False}  # this is a check of its own
        shown = net.check(on_npu(path, size, vela=vela))
        with Client(service.dir) as client, Codegen(client) as codegen:
            graph = read_model(codegen.compile(path.read_bytes(), size, vela).model)
        return "\n".join(str(op) for each in programs(graph) for op in decode(each.payload)), shown

    return check


@pytest.mark.parametrize("at", range(5))
def test_a_real_model_is_exact(on_npu, data, at):
    name, vela = MODELS[at % 4], {"optimise": ("Performance", "Size")[at % 2]}
    model = on_npu(data / f"models/{name}.tflite", SIZES[at], vela=vela)
    assert_matches(model, data / f"vectors/random/{name}.npz")


@pytest.mark.parametrize("seed", range(10))
def test_random_networks(check, seed):
    kinds = networks.CORE if seed < 5 else operators.ALL
    check(network(seed, kinds, "uint8" if seed == 4 else "int8", side=12), seed)


SEEDS = {"chain": [3], "long_strides": [2, 7], "wide_values": range(5)}
SEEDS |= {"sparse_weights": range(5), "fast_weights": []}


@pytest.mark.parametrize(
    ("use", "seed"),
    [
        (use, seed)
        for at, use in enumerate(u85_operators.ALL)
        for seed in SEEDS.get(use.__name__, [at % 10])
    ],
)
def test_what_only_the_u85_does(check, use, seed):
    use(net := Network(seed))
    listing, _ = check(net, seed)
    assert u85_operators.ALL[use] in listing


@pytest.mark.parametrize("seed", [0, 21, 52, 28, 59])
def test_fast_weights_of_each_width(check, seed):
    u85_operators.fast_weights(net := Network(seed))
    memory = {"system_config": "Ethos_U85_SYS_DRAM_High", "memory_mode": "Sram_Only"}
    listing, _ = check(net, seed, optimise="Performance", **memory)
    assert ", fast" in listing


def test_a_dump_shows_the_layers_inside_a_chain(check):
    u85_operators.chain(net := Network(5))
    listing, shown = check(net, 5)
    assert "in chaining buffer" in listing
    assert shown == {outputs[0].name for _, _, outputs, *_ in net.steps}


def test_a_gather_loads_although_zeros_would_give_it_a_row_outside_its_table(on_npu, tmp_path):
    net = Network(0)
    length, table = net.input((1,), (1, 0)), net.value(net.noise((8, 4)), 0.1, 0, True)
    length.sample[...] = 3
    real = net.other("DEQUANTIZE", [length], (1,), (), dtype="float32")
    whole = net.other("CAST", [real], (1,), (), dtype="int32")
    last = net.other("SUB", [whole, net.numbers([1])], (1,), (), "Sub", dtype="int32")
    net.other("GATHER", [table, last], (1, 4), networks.like(table), "Gather")
    model = on_npu(net.save(tmp_path / "m.tflite"), "ethos-u85-256")
    np.testing.assert_array_equal(model.run([length.sample])[0], table.sample[2:3])
    with pytest.raises(InvalidInput, match="asks for row 8, and the last is 7"):
        model.run([np.int8([9])])


def stream(*commands):
    names = {**U85.actions, **U85.registers}
    words = b"".join(encode(name, value, names) for name, value in (*commands, ("STOP", 0)))
    return Payload(Accelerator.from_config(0x20000118), words)


def test_commands_have_the_u85s_names():
    payload = stream(("IFM_SCALE", 1), ("RESIZE_X_OFFSET", 2))
    assert [each.name for each in named_commands(payload)] == [
        "IFM_SCALE",
        "RESIZE_X_OFFSET",
        "STOP",
    ]


def test_a_branch_is_decoded_and_not_emulated():
    payload = stream(("BRANCH", 1 << 32 | 0x40))
    assert "0x000040, if the last result is true" in str(decode(payload)[0])
    with pytest.raises(InvalidInput, match=r"BRANCH at 0x0: .* not implement branches"):
        Emulator(payload, {})


def test_a_gather_stays_inside_its_table():
    values = {"SRC_REGION": 0x801, "SRC": 0, "SRC_STRIDE0": 2, "DST_REGION": 1, "DST": 12, "LEN": 2}
    values |= {"IDX_REGION": 1, "IDX": 8, "IDX_MAX": 3}
    payload = stream(*((f"DMA0_{name}", value) for name, value in values.items()), ("DMA_START", 0))
    arena = np.array([*range(8), 3, 0, 0, 0, 0, 0], np.uint8)
    emulator = Emulator(payload, {1: arena})
    emulator.run()
    assert arena[12:].tolist() == [6, 7]
    arena[8] = 4
    with pytest.raises(InvalidInput, match="asks for row 4, and the last is 3"):
        emulator.run()
