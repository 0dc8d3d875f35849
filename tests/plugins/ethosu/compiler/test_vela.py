"""Whole models, compiled in the worker."""

import subprocess
import sys
from importlib.resources import files

import pytest

from inferd.plugins.ethosu.compiler.vela import Vela, read_model
from inferd.plugins.ethosu.device.compiled import programs
from inferd.plugins.ethosu.emulator.stream import decode
from inferd.sdk import InvalidInput, LoadFailed
from inferd.sdk.npu import ACCELERATORS
from tests.plugins.ethosu.compiler.models import chain
from tests.plugins.ethosu.networks import Network, like, pooling
from tests.support import worker_pid
from tests.support.tflite import add_constant

U55, U65 = "ethos-u55-128", "ethos-u65-256"


@pytest.fixture
def model(tmp_path):
    return chain(tmp_path / "net.tflite", "CONV_2D", "TANH", "CONV_2D", size=40).read_bytes()


def vela_command(folder, accelerator, *options):
    command = [sys.executable, "-P", "-m", "ethosu.vela", f"--accelerator-config={accelerator}"]
    subprocess.run([*command, *options, "net.tflite"], cwd=folder, check=True, capture_output=True)
    return (folder / "output/net_vela.tflite").read_bytes()


def test_every_accelerator_gets_its_own_program(codegen, model):
    for accelerator in ACCELERATORS:
        done = codegen.compile(model, accelerator)
        (program,) = programs(read_model(done.model))
        assert program.payload.accelerator.name == done.report.accelerator == accelerator
        assert (done.report.cpu_operators, done.cached) == ([], False)
        assert done.report.memory["Sram"] > 0


@pytest.mark.parametrize(
    ("accelerator", "settings"),
    [
        ("ethos-u55-32", {}),
        ("ethos-u55-256", {"optimise": "Size", "cpu_tensor_alignment": 128}),
        ("ethos-u65-512", {"arena_cache_size": 9000, "tensor_allocator": "LinearAlloc"}),
        ("ethos-u85-256", {}),
    ],
)
def test_the_result_is_that_of_the_vela_command(codegen, model, tmp_path, accelerator, settings):
    options = [f"--{key.replace('_', '-')}={value}" for key, value in settings.items()]
    done = codegen.compile(model, accelerator, settings)
    assert done.model == vela_command(tmp_path, accelerator, *options)
    assert not settings or done.model != codegen.compile(model, accelerator).model


def test_memory_modes_come_from_velas_file_or_from_ones_own(codegen, model, tmp_path):
    system = "Ethos_U65_Embedded"
    options = ["--config=Arm/vela.ini", f"--system-config={system}", "--memory-mode=Sram_Only"]
    expected = vela_command(tmp_path, U65, *options)
    done = codegen.compile(model, U65, {"system_config": system, "memory_mode": "Sram_Only"})
    assert (done.model, list(done.report.memory)) == (expected, ["Sram"])
    text = (files("ethosu") / "config_files/Arm/vela.ini").read_text().replace("Sram_Only", "Mine")
    for config in (
        text,
        "\ufeff" + text.replace("\n", " ; é\r\n"),
        "# mine\n" + text.replace("=", ": "),
    ):
        settings = {"config": config, "system_config": system, "memory_mode": "Mine"}
        assert codegen.compile(model, U65, settings).model == expected


@pytest.mark.parametrize(
    ("right", "wrong", "words"),
    [
        ("core_clock=1e9", "core_clock=1 GHz", r"core_clock in \[System_Config.*'1 GHz'.*a number"),
        ("core_clock=1e9", "core_clock=0", "core_clock .* above 0"),
        ("Sram_clock_scale=1.0", "Sram_clock_scale=1,0", "Sram_clock_scale .*'1,0'"),
        ("Sram_burst_length=32", "Sram_burst_length=", "Sram_burst_length .* whole number"),
        ("axi0_port=Sram", "axi0_port=SRAM", "axi0_port .* one of Sram, Dram"),
        ("const_mem_area=Axi1", "const_mem_area=Flash", r"in \[Memory_Mode.Dedicated_Sram\]"),
        ("=393216", "=384kB", "arena_cache_size .*'384kB'"),
        ("=Memory_Mode.Dedicated_Sram\n", "=Dedicated\n", "inherit .*'Dedicated'"),
        ("Sram_clock_scale=1.0", "Sram_clock_scale", r"line \d+.*Sram_clock_scale"),
    ],
)
def test_an_error_in_an_ini_file_names_its_key(codegen, model, right, wrong, words):
    text = (files("ethosu") / "config_files/Arm/vela.ini").read_text()
    settings = {"system_config": "Ethos_U65_High_End", "memory_mode": "Dedicated_Sram_384KB"}
    with pytest.raises(InvalidInput, match=words):
        codegen.compile(model, U65, {"config": text.replace(right, wrong), **settings})


def test_operators_on_the_cpu_come_with_reasons(codegen, tmp_path):
    model = chain(tmp_path / "m.tflite", "CONV_2D", "SIN", "TANH", "Mine", "CONV_2D").read_bytes()
    report = codegen.compile(model, U55, {"ignore_ops": ["tanh"]}).report
    sin, tanh, mine = report.cpu_operators
    assert [(each.index, each.operator, each.name) for each in report.cpu_operators] == [
        (1, "SIN", "t1"),
        (2, "TANH", "t2"),
        (3, "Mine", "t3"),
    ]
    assert "ignore" in tanh.reason
    assert "nsupported" in sin.reason
    assert "nsupported" in mine.reason
    with pytest.raises(InvalidInput, match=r"`strict` is set.* SIN 't1'"):
        codegen.compile(model, U55, {"strict": True})


def test_what_vela_would_compile_wrongly_stays_on_the_cpu(codegen, tmp_path):
    net = Network(0)
    x = net.input((1, 6, 5, 3))
    net.other("REDUCE_MAX", [x, net.numbers([3])], (1, 6, 5), like(x), "Reducer")
    pooling(net, x)
    (kept,) = codegen.compile(
        net.save(tmp_path / "m.tflite").read_bytes(), U55
    ).report.cpu_operators
    assert kept.operator == "REDUCE_MAX"
    assert "Vela compiles a maximum or minimum whose other axes move wrongly" in kept.reason


def test_an_operator_that_vela_gives_up_on_names_the_way_out(codegen, tmp_path):
    net = Network(0)
    x, name = net.input((1, 6, 4, 16)), "RESIZE_NEAREST_NEIGHBOR"
    inputs, shape = [x, net.numbers([11, 7])], (1, 11, 7, 16)
    y = net.other(name, inputs, shape, like(x), "ResizeNearestNeighbor", alignCorners=True)
    net.other(
        "CONCATENATION",
        [net.input(shape, like(x)), y],
        (1, 22, 7, 16),
        like(x),
        "Concatenation",
        axis=1,
    )
    model = net.save(tmp_path / "m.tflite").read_bytes()
    with pytest.raises(InvalidInput, match=r"could not run on NPU.*`ignore_ops`"):
        codegen.compile(model, U55)
    assert codegen.compile(model, U55, {"ignore_ops": [name]}).report.npu_operations


def test_a_cpu_operator_never_gets_another_shape(codegen, tmp_path):
    net = Network(0)
    x = net.input((1, 1, 1, 4))
    net.other("ARG_MAX", [x, net.numbers(2)], (1, 1, 4), (), "ArgMax", 0, "int64", outputType=4)
    net.other("TRANSPOSE", [x, net.numbers([3, 1, 0, 2])], (4, 1, 1, 1), like(x))
    net.other("ABS", [y := net.input((1, 4))], y.shape, like(y))
    model = net.save(tmp_path / "m.tflite").read_bytes()
    with pytest.raises(InvalidInput, match="changed the shape that ARG_MAX"):
        codegen.compile(model, U55)
    assert codegen.compile(model, U55, {"ignore_ops": ["TRANSPOSE"]}).model


def test_a_model_with_nothing_for_the_npu_says_why(codegen, model, tmp_path):
    with pytest.raises(InvalidInput, match=r"nothing in this model can run .*ADD 'y'.*Float32"):
        codegen.compile(add_constant(tmp_path / "float.tflite").read_bytes(), U55)
    with pytest.raises(InvalidInput, match="compiled already"):
        codegen.compile(codegen.compile(model, U55).model, U55)


def test_a_damaged_model_is_an_error_and_costs_no_worker(codegen, model):
    before = worker_pid(codegen.session.client, "npu-codegen")
    for damaged in (b"not a model", *(model[:size] for size in range(0, len(model) - 4, 50))):
        with pytest.raises(InvalidInput, match="cannot read the model"):
            codegen.compile(damaged, U55)
    for missing in range(1, 9):  # our reader does not need every byte that Vela does
        with pytest.raises(InvalidInput, match="cut short"):
            codegen.compile(model[:-missing], U55)
    assert worker_pid(codegen.session.client, "npu-codegen") == before


def test_bad_settings_are_named(codegen, model):
    for settings, words in [
        ({"optimize": "Size"}, "did you mean 'optimise'"),
        ({"optimise": "Speed"}, "Performance, Size"),
        ({"arena_cache_size": -1}, "vela.arena_cache_size"),
        ({"cpu_tensor_alignment": 48}, "power of two"),
        ({"memory_mode": "A\n[vela]"}, "vela.memory_mode"),
        ({"memory_mode": "Nowhere"}, "Nowhere"),
        ({"system_config": "Nothing"}, "Nothing"),
        ({"ignore_ops": ["TANNH"]}, "TANNH"),
        ({"config": "vela.ini"}, "not its name"),
        ({"config": "[a]"}, "needs `system_config` and `memory_mode`"),
    ]:
        with pytest.raises(InvalidInput, match=words):
            codegen.compile(model, U55, settings)
    with pytest.raises(InvalidInput, match="did you mean 'ethos-u55-128'"):
        codegen.compile(model, "u55-128")


def test_operations_lead_back_to_their_source_operators(codegen, tmp_path):
    model = chain(tmp_path / "m.tflite", "CONV_2D", "CONV_2D", "SIN", "CONV_2D").read_bytes()
    done = codegen.compile(model, U65)
    found = [
        [sources[op.offset] for op in decode(program.payload) if op.name == "CONV"]
        for program, sources in zip(programs(read_model(done.model)), done.sources(), strict=True)
    ]
    assert found == [[0, 1], [3]]


def test_without_vela_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ethosu.regor", None)
    with pytest.raises(LoadFailed, match=r"pip install 'inferd\[npu\]'"):
        Vela.init()
