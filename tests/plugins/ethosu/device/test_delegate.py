"""A vendor's stack: an external delegate in place of the mainline driver."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.payload import Accelerator, Payload
from inferd.sdk import LoadFailed
from tests.plugins.ethosu import networks, operators
from tests.plugins.ethosu.device.test_parts import Session, streaming, waiting
from tests.support import ROOT

# A Python with inferd and `tflite_runtime`, and without LiteRT. Otherwise LiteRT plays the part.
BOARD_PYTHON = os.environ.get("INFERD_TEST_BOARD_PYTHON")

DISGUISE = """
import sys
import ai_edge_litert.interpreter as interpreter
sys.modules["tflite_runtime.interpreter"] = interpreter
sys.modules["ai_edge_litert.interpreter"] = None
"""

ON_A_BOARD = """
import json, sys
import numpy as np
from tests.support.opening import opened
model = opened(sys.argv[1], delegate=sys.argv[2], delegate_options={"mark": 9}, device="ethos-u")
print(json.dumps(model.run([np.zeros((1, 4, 4, 2), "int8")])[0].ravel().tolist()))
assert not [name for name in sys.modules if name.startswith("ethosu")], "it needs no Vela"
"""


@pytest.fixture(scope="module")
def delegate(tmp_path_factory):
    library, source = tmp_path_factory.mktemp("delegate") / "test.so", Path(__file__).parent
    command = ["cc", "-shared", "-fPIC", "-Wall", "-Werror", source / "delegate.c", "-o", library]
    subprocess.run(command, check=True)
    return str(library)


def answer(model, small):
    return model.run([small.inputs[0].sample])[0].tobytes()


def test_it_gets_the_compiled_model_if_an_accelerator_is_named(on_npu, small, delegate):
    settings = {"delegate": delegate, "delegate_options": {"mark": 42}}
    for device in ("cpu", "ethos-u"):
        got = answer(on_npu(small.path, "ethos-u65-512", device, **settings), small)
        assert got[:6] == b"\x2a\x01COP1"
        assert Accelerator.from_config(int.from_bytes(got[10:14], "little")).name == "ethos-u65-512"


def test_otherwise_it_gets_the_model_as_it_is(on_npu, small, delegate):
    model = on_npu(small.path, None, "ethos-u", delegate=delegate, delegate_options={"mark": 7})
    assert answer(model, small)[:2] == b"\x07\x00"


@ctypes.CFUNCTYPE(None, *[ctypes.c_void_p, ctypes.c_size_t] * 3)
def npu(*spans):
    payload, constants, arena = (
        np.frombuffer((ctypes.c_ubyte * size).from_address(start or 0), np.uint8)
        for start, size in zip(spans[::2], spans[1::2], strict=True)
    )
    Emulator(Payload.parse(payload.tobytes()), {0: constants, 1: arena, 2: bytearray(2**16)}).run()


@pytest.fixture
def like_nxp(on_npu, delegate):
    options = {"npu": ctypes.cast(npu, ctypes.c_void_p).value}
    return lambda path, **settings: on_npu(
        path, "ethos-u65-256", "ethos-u", delegate=delegate, delegate_options=options, **settings
    )


def test_it_never_sees_an_operator_that_was_kept_on_the_cpu(like_nxp, tmp_path):
    net = networks.Network(0)
    x = networks.convolution(net, net.input((1, 6, 5, 3)))
    operators.transpose(net, x)
    path = net.save(tmp_path / "m.tflite")
    net.check(like_nxp(path, vela={"ignore_ops": ["TRANSPOSE"]}))


def test_the_arena_passes_from_part_to_part(like_nxp, tmp_path):
    net = waiting()
    net.check(like_nxp(net.save(tmp_path / "m.tflite")))


def test_a_streaming_model_keeps_its_history(like_nxp, tmp_path):
    model, session = like_nxp(streaming(tmp_path / "m.tflite")), Session()
    assert [session.feed(model, each) for each in (1, 2)] == [[7, 7, 1], [7, 1, 2]]


def test_it_never_gets_a_model_for_another_accelerator(on_npu, compiled, delegate):
    with pytest.raises(LoadFailed, match="compiled for ethos-u65-256, not for ethos-u55-64"):
        on_npu(compiled, "ethos-u55-64", "cpu", delegate=delegate)


@pytest.mark.filterwarnings("ignore:.*Delegate.__del__")  # LiteRT's own, after a failed load
def test_its_complaint_reaches_the_user(on_npu, compiled, delegate):
    with pytest.raises(LoadFailed, match="the only option is mark"):
        on_npu(compiled, None, "ethos-u", delegate=delegate, delegate_options={"speed": True})


def test_it_does_not_stand_in_for_the_emulator(on_npu, compiled, delegate):
    with pytest.raises(LoadFailed, match="in place of the emulator"):
        on_npu(compiled, delegate=delegate)


def test_it_works_with_a_boards_own_runtime(compiled, delegate):
    code = ON_A_BOARD if BOARD_PYTHON else DISGUISE + ON_A_BOARD
    command = [BOARD_PYTHON or sys.executable, "-c", code, compiled, delegate]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)[:6] == [9, 1, *b"COP1"]
