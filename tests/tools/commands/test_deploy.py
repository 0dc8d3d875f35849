import os
import shlex
import subprocess

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from click.testing import CliRunner

from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.ethosu.emulator.payload import Payload
from inferd.sdk import Service
from inferd.tools.cli import main
from tests.plugins.ethosu.compiler.models import chain, two_ways
from tests.plugins.ethosu.device.test_delegated import tosa_sum
from tests.plugins.ethosu.networks import Network
from tests.plugins.ethosu.operators import lstm
from tests.support.tflite import run_in_process

U55, U65 = "--accelerator=ethos-u55-128", "--accelerator=ethos-u65-512"
HOSTILE = 'a"; */ \\ ??/ é $x'

# Valid as C and as C++. It prints what firmware would give the driver.
FIRMWARE = r"""
#include <stdio.h>
#include "net.h"

static void bytes(const uint8_t *data, size_t size) {
    printf("%d ", (int)((uintptr_t)data % NET_ALIGNMENT));
    while (size--) printf("%02x", *data++);
    puts("");
}

static void tensors(const inferd_npu_tensor *t, int count) {
    for (; count--; t++) {
        printf("%s|%s|%u|%u|%.9g|%d|", t->name, t->dtype, t->offset, t->size, t->scale,
               t->zero_point);
        for (uint32_t axis = 0; axis < t->rank; axis++) printf("%u ", t->shape[axis]);
        puts("");
    }
}

int main(void) {
    printf("%s %d %d %d\n", NET_ACCELERATOR, NET_ARENA_SIZE, NET_FAST_SIZE, NET_INPUT_COUNT);
    bytes(net_payload, NET_PAYLOAD_SIZE);
    bytes(net_constants, NET_CONSTANTS_SIZE);
    tensors(net_inputs, NET_INPUT_COUNT);
    tensors(net_outputs, NET_OUTPUT_COUNT);
}
"""


class Firmware:
    """Links the library in this folder, and puts the bytes that C reads on the emulator."""

    def __init__(self, compiler="cc -std=c99"):
        flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-I.", "-L.", "-Wl,-rpath,$ORIGIN"]
        language = "c++" if "++" in compiler else "c"
        command = [*compiler.split(), *flags, "-x", language, "-", "-lnet", "-o", "firmware"]
        subprocess.run(command, input=FIRMWARE, text=True, check=True)
        sizes, *lines = subprocess.check_output(["./firmware"], encoding="utf-8").splitlines()
        self.accelerator, *numbers = sizes.split()
        arena_size, fast_size, count = map(int, numbers)
        assert [line[:2] for line in lines[:2]] == ["0 ", "0 "], "not aligned"
        payload, constants = (bytes.fromhex(line[2:]) for line in lines[:2])
        arena = np.zeros(arena_size, "uint8")
        fast = np.zeros(fast_size, "uint8") if fast_size else arena
        self._emulator = Emulator(Payload.parse(payload), {0: constants, 1: arena, 2: fast})
        self.described, views = [], []
        for name, dtype, offset, size, scale, zero, shape in (t.split("|") for t in lines[2:]):
            self.described.append((name, float(scale), int(zero)))
            view = arena[int(offset) :][: int(size)].view(dtype)
            views.append(view.reshape([*map(int, shape.split())]))
        self.inputs, self._outputs = views[:count], views[count:]

    def run(self, *inputs):
        for view, value in zip(self.inputs, inputs, strict=True):
            view[...] = value
        self._emulator.run()
        return [view.copy() for view in self._outputs]


@pytest.fixture(scope="module")
def service():
    with Service() as service:
        yield service


@pytest.fixture
def cli(service, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("INFERD_DIR", str(service.dir))

    def run(*arguments, status=0, **env):
        result = CliRunner().invoke(
            main, list(map(str, arguments)), env=env, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.mark.parametrize(
    ("kind", "suffix", "accelerator", "compiler"),
    [
        ("static_lib", "a", U55, "cc -std=c99"),
        ("shared_lib", "so", U65, "cc -std=c99"),
        ("static_lib", "a", U65, "c++"),
    ],
)
def test_the_bytes_that_c_reads_run(cli, tmp_path, kind, suffix, accelerator, compiler):
    model = two_ways(tmp_path / "net.tflite", HOSTILE)
    cli("deploy", model, accelerator, "--format", kind, CFLAGS="-Wall -Wextra -Werror")
    assert {each.name for each in tmp_path.iterdir()} == {model.name, "net.h", f"libnet.{suffix}"}
    firmware = Firmware(compiler)
    assert accelerator.endswith(f"={firmware.accelerator}")
    assert firmware.described == [(name, 0.25, -3) for name in ("b", HOSTILE, "most", "features")]
    rng = np.random.default_rng(0)
    inputs = [rng.integers(-128, 128, view.shape, "int8") for view in firmware.inputs]
    reference = {"experimental_op_resolver_type": OpResolverType.BUILTIN_REF}
    expected = run_in_process(model, *inputs, **reference)
    assert len(np.unique(expected[1])) > 50
    np.testing.assert_array_equal(firmware.run(*inputs), expected)


def test_a_real_model_hears_yes(cli, data):
    cli("deploy", data / "models/kws_ref_model.tflite", U55, "--name=net", "--optimise=Size")
    features, expected = (
        np.fromfile(data / f"vectors/kws/yes_0.{end}.bin", "int8") for end in ("in", "out")
    )
    (scores,) = Firmware().run(features.reshape(1, 49, 10, 1))
    np.testing.assert_array_equal(scores[0], expected)


def test_a_tosa_graph_is_compiled_first(cli, tmp_path):
    (tmp_path / "sum.tosa").write_bytes(tosa_sum())
    cli("deploy", "sum.tosa", "--accelerator=ethos-u85-128")
    assert "SUM_INPUT_COUNT 2" in (tmp_path / "sum.h").read_text()


def test_a_compiled_model_is_packaged_as_it_is(cli, tmp_path):
    model = chain(tmp_path / "net.tflite")
    cli("deploy", model, "--accelerator=ethos-u85-256", "-o", "direct")
    cli("npu", "compile", model, "--accelerator=ethos-u85-256", "-o", "2 b.tflite")
    cli("deploy", "2 b.tflite", "--name=net", INFERD_DIR="absent")
    for name in ("net.h", "libnet.a"):
        assert (tmp_path / name).read_bytes() == (tmp_path / "direct" / name).read_bytes()
    assert "libmodel_2_b.a" in cli("deploy", "2 b.tflite")
    assert "compiled for the ethos-u85-256" in cli("deploy", "2 b.tflite", U55, status=1)
    assert "--optimise cannot apply" in cli("deploy", "2 b.tflite", "--optimise=Size", status=1)


def test_cc_is_honoured(cli, tmp_path):
    model, wrapper = chain(tmp_path / "net.tflite"), tmp_path / "my cc"
    wrapper.write_text('#!/bin/sh\necho "$@" > called\nexec cc "$@"\n')
    wrapper.chmod(0o755)
    cli("deploy", model, U55, CC=f"{shlex.quote(os.fspath(wrapper))} -DFIRST", CFLAGS="-Os")
    called = (tmp_path / "called").read_text().split()
    assert (called[0], "-Os" in called) == ("-DFIRST", True)
    assert "name another in CC" in cli("deploy", model, U55, CC="./absent", status=1)
    assert "name another in AR" in cli("deploy", model, U55, AR="./absent", status=1)
    assert "-fwrong" in cli("deploy", model, U55, CFLAGS="-fwrong", status=1)


def test_what_cannot_be_a_library_is_refused(cli, tmp_path):
    model, mixed = chain(tmp_path / "net.tflite"), chain(tmp_path / "m.tflite", "CONV_2D", "SIN")
    assert "no CPU kernels for SIN 't1'" in cli("deploy", mixed, U55, status=1)
    assert "must be a letter" in cli("deploy", model, U55, "--name=../x", status=1)
    assert "static_lib" in cli("deploy", model, U55, "--format=static", status=1)
    assert "give --accelerator" in cli("deploy", model, status=2)
    assert set(tmp_path.iterdir()) == {model, mixed}


def test_a_model_with_state_is_refused(cli, tmp_path):
    net = Network(0)
    x = net.input((1, 3, 5))
    model = net.graph.save(tmp_path / "lstm.tflite", [x.index], [lstm(net, x).index])
    assert "a library cannot hold state" in cli("deploy", model, U55, status=1)
    assert list(tmp_path.iterdir()) == [model]


def test_a_format_can_be_anyones_plugin(cli, tmp_path):
    (tmp_path / "plugins").mkdir()
    (tmp_path / "plugins/raw.py").write_text("""
from inferd.sdk.kinds import Deployment, register_deployment

@register_deployment(name="raw", api="1.0")
class Raw(Deployment):
    def package(self, model, name, find):
        return {f"{name}.bin": model}
""")
    (tmp_path / "inferd.toml").write_text('plugin_path = ["plugins"]')
    cli("npu", "compile", chain(tmp_path / "m.tflite"), U55, "-o", "net.tflite")
    cli("deploy", "net.tflite", "--format=raw", "--config=inferd.toml")
    assert (tmp_path / "net.bin").read_bytes() == (tmp_path / "net.tflite").read_bytes()
