"""The check after compiling. `test_pitfalls` has more of what it finds."""

import math
import re
from signal import SIGKILL, raise_signal
from types import SimpleNamespace
from unittest import mock

import pytest

from inferd.plugins.ethosu.compiler import NpuCodegen, Vela, checking, vela
from inferd.sdk import InvalidInput
from inferd.sdk.npu import Compilation
from tests.plugins.ethosu.compiler.models import chain
from tests.plugins.ethosu.compiler.test_pitfalls import (
    U65,
    U85,
    convolved,
    image,
    plain_vela,
    reduced,
    stripped,
)
from tests.plugins.ethosu.device.test_parts import streaming
from tests.plugins.ethosu.networks import Network


def test_a_build_says_whether_it_was_checked(codegen, tmp_path):
    model = chain(tmp_path / "m.tflite", "CONV_2D", "CONV_2D").read_bytes()
    assert codegen.compile(model, U65).report.check.startswith("agrees with the CPU in 2 layers")
    assert (
        codegen.compile(model, U65, {"check": False}).report.check == "not checked: `check` is off"
    )
    model = chain(tmp_path / "m.tflite", "CONV_2D", "Mine").read_bytes()
    verdict = codegen.compile(model, U65).report.check
    assert verdict.startswith("not checked: ")
    assert "Mine" in verdict


@pytest.mark.parametrize("name", [None, "same"])
def test_layers_are_compared_without_names_of_their_own(codegen, tmp_path, name):
    net = Network(0)
    convolved(net, convolved(net, image(net)))
    stripped(net, name)
    model = net.save(tmp_path / "m.tflite").read_bytes()
    done = codegen.compile(model, U65)
    assert done.report.check.startswith("agrees with the CPU in 2 layers")
    assert done.model == codegen.compile(model, U65, {"check": False}).model


@pytest.mark.parametrize("accelerator", [U65, U85])
def test_the_state_of_a_streaming_model_is_checked_too(codegen, tmp_path, accelerator):
    model = streaming(tmp_path / "m.tflite").read_bytes()
    assert codegen.compile(model, accelerator).report.check.startswith("agrees")


@pytest.mark.parametrize("name", ["models/ad01_int8", "public/vision/keras_lstm_mnist_ptq"])
def test_the_known_rounding_is_no_fault(codegen, data, name):
    model = (data / f"{name}.tflite").read_bytes()
    assert codegen.compile(model, U85).report.check.startswith("agrees")


@pytest.fixture
def cached(tmp_path):
    """Compiles with a cache, in this process."""
    engine, options = NpuCodegen(), NpuCodegen.Options()
    engine.load(SimpleNamespace(find=lambda *_: Vela(), cache_dir=tmp_path, options=options))

    def compile_model(path, **settings):
        call = {"bulk": path.read_bytes(), "caller": 0}
        return Compilation(*engine._compile(U65, settings, math.inf, **call))

    return compile_model


def test_a_refusal_is_cached(cached, tmp_path):
    net = Network(0)
    reduced(net, image(net), "SUM", [1, 2])
    model = net.save(tmp_path / "m.tflite")
    with plain_vela() as compiles:
        for _ in range(2):
            with pytest.raises(InvalidInput, match="not what the CPU computes: SUM"):
                cached(model)
        assert compiles.call_count == 1
        assert cached(model, check=False).model


def test_a_check_that_is_cut_short_fails_no_build_and_is_tried_again(cached, tmp_path):
    model = chain(tmp_path / "m.tflite")
    for shortage, words in [
        (mock.patch.object(vela, "_CHECK_SECONDS", 0.0), "took more than"),
        (mock.patch.object(checking, "check", lambda *_: raise_signal(SIGKILL)), "out of memory"),
        (mock.patch.object(checking, "check", side_effect=MemoryError), "MemoryError"),
    ]:
        with shortage:
            assert re.match(f"not checked this time: .*{words}", cached(model).report.check)
    assert cached(model).report.check.startswith("agrees")
    assert cached(model).cached


def test_a_build_that_can_never_be_checked_is_cached(cached, tmp_path):
    model = chain(tmp_path / "m.tflite", "CONV_2D", "Mine")
    assert [cached(model).cached for _ in range(2)] == [False, True]
