import ctypes
import errno
import gc
import os
import subprocess
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from inferd.plugins.ethosu.compiler import Vela
from inferd.plugins.ethosu.device import driver, regions
from inferd.plugins.ethosu.device.compiled import programs
from inferd.plugins.ethosu.emulator.registers import commands
from inferd.plugins.tflite.reader import parse
from inferd.sdk import LoadFailed, PluginError
from tests.plugins.ethosu import networks, operators
from tests.plugins.ethosu.device.fake_driver import CALLS, U65_256, U85_256, FakeDriver
from tests.support.opening import backends

STRUCTURES = {
    "dev_query": driver.DevQuery,
    "bo_create": driver.BoCreate,
    "bo_wait": driver.BoWait,
    "bo_mmap_offset": driver.BoMmapOffset,
    "cmdstream_bo_create": driver.CmdstreamBoCreate,
    "submit": driver.Submit,
    "npu_info": driver.NpuInfo,
    "job": driver.JobInfo,
}


def test_the_layouts_are_those_of_the_kernels_header():
    """Linux has it from 6.19 on. INFERD_TEST_UAPI may name a folder with drm/ethosu_accel.h."""
    compiler = [
        "cc",
        "-fsyntax-only",
        "-xc",
        "-",
        "-I",
        os.environ.get("INFERD_TEST_UAPI", "/usr/include"),
    ]
    source = "#include <stddef.h>\n#include <drm/ethosu_accel.h>\n"
    if subprocess.run(compiler, input=source, text=True, capture_output=True).returncode:
        pytest.skip("the kernel's headers have no drm/ethosu_accel.h")
    claims = []
    for name, structure in STRUCTURES.items():
        kind = f"struct drm_ethosu_{name}"
        claims.append(
            f"sizeof({kind}) {'>=' if name == 'npu_info' else '=='} {ctypes.sizeof(structure)}"
        )
        for member in {name for name, _ in structure._fields_} - {"pad"}:  # which may get a use
            place = getattr(structure, member)
            claims.append(f"offsetof({kind}, {member}) == {place.offset}")
            claims.append(f"sizeof((({kind} *)0)->{member}) == {place.size}")
        if issubclass(structure, driver.Call):
            claims.append(f"DRM_IOCTL_ETHOSU_{name.upper()} == {structure.request()}u")
    source += "".join(f'_Static_assert({claim}, "{claim}");\n' for claim in claims)
    done = subprocess.run(compiler, input=source, text=True, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_the_numbers_are_those_that_the_header_gives():
    assert {STRUCTURES[name].request() for name, _ in CALLS.values()} == set(CALLS)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Its first accelerator is of another make."""
    monkeypatch.setattr(driver, "CLASS", tmp_path / "class")
    monkeypatch.setattr(driver, "NODES", tmp_path)

    def install(node, name):
        (tmp_path / "class" / node / "device").mkdir(parents=True)
        (tmp_path / "class" / node / "device/driver").symlink_to(tmp_path / "drivers" / name)
        (tmp_path / "drivers" / name).mkdir(parents=True)
        (tmp_path / node).touch()
        return tmp_path / node

    install("accel0", "intel_vpu")
    return install


@pytest.fixture
def fake(machine, monkeypatch):
    fake = FakeDriver(machine("accel1", "ethosu"))
    monkeypatch.setattr(driver, "fcntl", SimpleNamespace(ioctl=fake.ioctl))
    return fake


def test_the_sequence_of_calls(on_npu, fake, small):
    model = on_npu(small.path, device="ethos-u")
    buffer = ["bo_create", "bo_mmap_offset"]
    assert fake.calls == ["dev_query", *buffer, *buffer, "cmdstream_bo_create"]
    fake.calls.clear()
    small.check(model)
    assert fake.calls == ["submit", "bo_wait"] * 2


@pytest.mark.parametrize("sram_size", [0, 2048, 96 * 1024])
@pytest.mark.parametrize("seed", range(3))
def test_a_model_is_compiled_for_the_sram_that_there_is(on_npu, fake, tmp_path, seed, sram_size):
    fake.sram_size, net = sram_size, networks.network(seed, side=16)
    net.check(on_npu(net.save(tmp_path / "m.tflite"), device="ethos-u"))
    _, buffers, sram_used = fake.last_job
    assert (2 in buffers, sram_used > 0) == (not sram_size, sram_size > 0)


def test_a_region_that_the_model_lacks_gets_no_buffer(on_npu, fake, tmp_path):
    net = networks.Network(0)
    networks.pooling(net, net.input((1, 8, 8, 4)))
    net.check(on_npu(net.save(tmp_path / "m.tflite"), device="ethos-u"))
    assert list(fake.last_job[1]) == [1]


def test_the_parts_of_a_mixed_model_share_their_buffers(on_npu, fake, tmp_path):
    net = networks.Network(1)
    x = networks.convolution(net, net.input((1, 8, 8, 4)))
    networks.convolution(net, operators.through_floats(net, x))
    net.check(on_npu(net.save(tmp_path / "m.tflite"), device="ethos-u"))
    assert [fake.calls.count(each) for each in ("cmdstream_bo_create", "bo_create")] == [2, 2]


def test_a_job_that_the_npu_gives_up_is_an_error_and_not_an_old_answer(
    on_npu, fake, small, compiled
):
    model = on_npu(compiled, device="ethos-u")
    small.check(model)
    fake.operations = 1
    with pytest.raises(PluginError, match="stopped before the end"):
        small.check(model)
    fake.operations = None
    small.check(model)


def test_a_signal_does_not_end_the_wait(on_npu, fake, small, compiled):
    fake.failures["bo_wait"] = errno.EINTR
    small.check(on_npu(compiled, device="ethos-u"))
    assert not fake.failures


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("dev_query", LoadFailed, r"cannot use .*accel1.*DevQuery"),
        ("bo_create", LoadFailed, r"accel1 refuses the model.*BoCreate"),
        ("cmdstream_bo_create", LoadFailed, r"accel1 refuses the model.*CmdstreamBoCreate"),
        ("submit", PluginError, r"accel1 did not run the job.*Submit"),
    ],
)
def test_a_refusal_names_its_call(on_npu, fake, small, compiled, call, error, message):
    fake.failures[call] = errno.ENOMEM
    with pytest.raises(error, match=message):
        small.check(on_npu(compiled, device="ethos-u"))


def test_a_refused_model_gives_its_buffers_back_at_once(on_npu, fake, compiled, request):
    request.addfinalizer(gc.enable)
    gc.disable()
    fake.failures["cmdstream_bo_create"] = errno.ENOMEM
    with suppress(LoadFailed):
        on_npu(compiled, device="ethos-u")
    assert fake.objects and not fake.failures
    assert str(fake.node) not in Path("/proc/self/maps").read_text()


def test_a_u85_gets_its_own_commands_without_the_header(on_npu, fake, small):
    fake.config = U85_256
    on_npu(small.path, device="ethos-u")
    *_, payload = fake.objects.values()
    names = [command.name for command in commands(payload.stream)]
    assert names[-3:] == ["DMA_START", "DMA_WAIT", "STOP"]
    assert (names.count("STOP"), payload.stream.count(b"COP1")) == (1, 0)


@pytest.mark.parametrize("config", [U65_256, U85_256], ids=["u65", "u85"])
@pytest.mark.parametrize(
    "kind", [operators.resize, operators.transposed_convolution, operators.softmax]
)
def test_jobs_keep_the_kernels_rules(on_npu, fake, tmp_path, kind, config):
    """It takes an upscaled input for larger than it is, and does not count a U85's chains."""
    fake.config, net = config, networks.Network(3)
    x = networks.convolution(net, net.input((1, 7, 7, 16)))
    operators.absolute(net, kind(net, x))
    net.check(on_npu(net.save(tmp_path / "m.tflite"), device="ethos-u"))


def test_a_u85_leaves_to_the_cpu_the_resizing_that_the_kernel_refuses(on_npu, fake, tmp_path):
    fake.config, net = U85_256, networks.Network(0)
    x = net.input((1, 7, 7, 4))
    x = net.other("ABS", [x], x.shape, networks.like(x))
    inputs, shape = [x, net.numbers([14, 14])], (1, 14, 14, 4)
    net.other("RESIZE_BILINEAR", inputs, shape, networks.like(x), "ResizeBilinear", slack=1)
    path = net.save(tmp_path / "m.tflite")
    model = on_npu(path, device="ethos-u")
    assert backends(model) == ["layers", "litert-reference"]
    net.check(model)
    Vela.init()
    built = Vela().compile({"m": path.read_bytes()}, {"accelerator": "ethos-u85-256"})
    path.write_bytes(built["model.tflite"])
    with pytest.raises(
        LoadFailed, match=r"driver refuses .* resizing.*the model that it came from"
    ):
        on_npu(path, device="ethos-u")


def test_the_sizes_are_those_that_the_kernel_works_out(data):
    """The figures come from the validator of Linux 7.2.13. The YOLO's commands are a U65's too."""

    def asked(name):
        parts = programs(parse((data / name).read_bytes()))
        return [dict(regions.needs(each.payload)) for each in parts]

    assert asked("golden/kws_cnn_small/u85/model_u85_256_vela.tflite") == [{0: 71136, 1: 47338}]
    assert asked("public/npu/yolov8n_192_vela.tflite")[:4] == [
        {0: 1239632, 1: 320832},
        {0: 1508560, 1: 269984},
        {0: 2169040, 1: 226176},
        {1: 157248},
    ]


def test_another_accelerator_is_an_error(on_npu, fake, small, compiled):
    fake.config = U85_256
    with pytest.raises(LoadFailed, match="compiled for ethos-u65-256, not for ethos-u85-256"):
        on_npu(compiled, device="ethos-u")
    with pytest.raises(LoadFailed, match="the NPU is an ethos-u85-256, not an ethos-u65-256"):
        on_npu(small.path, "ethos-u65-256", "ethos-u")


def test_the_emulator_never_stands_in_for_a_missing_npu(on_npu, machine, compiled):
    with pytest.raises(LoadFailed, match=r"'ethos-u' is not present.*ethos-u-emulator"):
        on_npu(compiled, device="ethos-u")
