"""Payloads, command streams and compressed weights."""

import struct

import numpy as np
import pytest
from ethosu import mlw_codec
from ethosu.vela.ethos_u55_regs.ethos_u55_regs import cmd0, cmd1

from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.payload import Accelerator, Payload
from inferd.plugins.ethosu.emulator.registers import ACTIONS, REGISTERS, encode
from inferd.plugins.ethosu.emulator.stream import decode
from inferd.plugins.ethosu.emulator.weights import decompress
from inferd.sdk import InvalidInput

U65 = Accelerator.from_config(0x10003008)


def test_the_table_of_commands_agrees_with_arms():
    ours = {code: f"NPU_OP_{name}" for code, name in ACTIONS.items()}
    ours |= {code: f"NPU_SET_{name}" for code, name in REGISTERS.items()}
    assert ours == {each.value: each.name for each in cmd0} | {
        0x4000 | each.value: each.name for each in cmd1
    }


@pytest.mark.parametrize("seed", range(40))
def test_weights_come_back_as_vela_was_given_them(seed):
    """Stretches of different kinds make it change palettes and codings within a stream."""
    random, stretches = np.random.default_rng(seed), []
    for _ in range(random.integers(1, 5)):
        size, spread = random.choice([1, 7, 300, 3000]), random.choice([0, 0.6, 3, 30, 500])
        values = np.clip(np.round(random.normal(0, spread, size)), -255, 255)
        if random.random() < 0.3:
            values = random.choice(random.integers(-255, 256, random.integers(1, 40)), size)
        stretches.append(values * (random.random(size) < random.choice([1, 0.4, 0.02])))
    weights = np.concatenate(stretches).astype(int).tolist()
    assert decompress(bytes(mlw_codec.encode(weights))).tolist() == weights


@pytest.mark.parametrize(
    ("stream", "problem"),
    [
        (b"", "without STOP"),
        (b"\0\0", "4-byte words"),
        (encode("DMA0_SRC")[:4], "ends inside the command at 0x0"),
        (encode("DMA_WAIT") + struct.pack("<I", 0x77), "UNKNOWN_0x0077 at 0x4.*no such command"),
        (encode("DMA_START"), "DMA_START at 0x0: the register DMA0_LEN is not set"),
        (encode("POOL", 9), "9 is not a known mode"),
    ],
)
def test_a_bad_stream_is_refused_with_its_place(stream, problem):
    with pytest.raises(InvalidInput, match=problem):
        decode(Payload(U65, stream))


def test_a_dma_by_rows_is_decoded_and_not_emulated():
    values = {"SRC_REGION": 1, "DST_REGION": 0x201, "SRC": 0, "DST": 64, "LEN": 16, "SIZE0": 3}
    setup = b"".join(encode(f"DMA0_{name}", value) for name, value in values.items())
    payload = Payload(U65, setup + encode("DMA0_SKIP0", 8) + encode("DMA_START") + encode("STOP"))
    assert "1x3, strides (48, 16) to (48, 24)" in str(decode(payload)[0])
    with pytest.raises(InvalidInput, match="not implement a DMA in two or three dimensions"):
        Emulator(payload, {1: bytearray(256)})


def test_a_payload_that_is_cut_anywhere_is_refused():
    whole = b"COP1" + struct.pack("<8I", 0x100001, 0x10003008, 0, 5, 5, 5, 0x10002, 0xFFFF0000)
    assert Payload.parse(whole) == Payload(U65, encode("STOP", 0xFFFF))
    for length in range(len(whole)):
        with pytest.raises(InvalidInput, match="payload"):
            Payload.parse(whole[:length])
