"""ExecuTorch's files on an Ethos-U, and TOSA graphs, which are what they are compiled from."""

import random
import struct
from importlib.util import find_spec

import numpy as np
import pytest
from click.testing import CliRunner

from inferd.plugins.ethosu.compiler import Vela
from inferd.plugins.ethosu.device.compiled import programs
from inferd.plugins.ethosu.device.editor import Draft
from inferd.plugins.ethosu.emulator.registers import encode
from inferd.plugins.tflite.reader import parse, read
from inferd.sdk import Client, InvalidInput, LoadFailed, Service
from inferd.sdk.npu import Compilation
from inferd.tools.commands import npu
from tests.plugins.ethosu.device.fake_driver import U65_256, U85_256
from tests.plugins.ethosu.device.test_delegate import delegate  # noqa: F401
from tests.plugins.ethosu.device.test_driver import fake, machine  # noqa: F401
from tests.plugins.ethosu.networks import Network, Watched
from tests.support import pte
from tests.support.opening import backends

DEVICES = ["ethos-u-emulator", "ethos-u"]
KEY = "5" * 64
X = np.arange(32, dtype="int8").reshape(1, 2, 4, 4)

pytestmark = pytest.mark.usefixtures("fake")


def copying(config=U65_256, before=b"", ends=((32, 0, 3), (32, 0, 4)), length=32, weights=0):
    """A part with regions of its own, which copies its input by way of the fast scratch."""
    stream = encode("DMA0_LEN", length)
    for source, destination in (((3, 0), (2, 4096)), ((2, 4096), (4, 0))):
        for end, (region, address) in (("DMA0_SRC", source), ("DMA0_DST", destination)):
            stream += encode(f"{end}_REGION", region) + encode(end, address)
        stream += encode("DMA_START") + encode("DMA_WAIT")
    stream += before + encode("STOP", 0xFFFF)
    head = struct.pack("<4s12x3I4s8xI4xI", b"COP2", 1, len(stream) + 28, 24, b"VEUM", config, 2)
    return pte.ethos_u_blob(head + stream, bytes(weights), 0, [ends[0]], [ends[1]])


def alone(path, blob, order=None):
    b = pte.Builder()
    x = b.tensor("int8", X.shape, order)
    return b.save(path, [x], [b.delegate("EthosUBackend", blob, [x], b.tensor("int8", X.shape))])


@pytest.fixture
def exported(compiled, tmp_path):
    """Makes the small network as the exporter would: between two conversions."""
    (program,) = programs(read(compiled))

    def export(constants=program.constants, family="quantized_decomposed"):
        b, (source,), (result,) = pte.Builder(), program.inputs, program.outputs
        ends = ([(each.size, each.offset, 1)] for each in (source, result))
        blob = pte.ethos_u_blob(program.payload_bytes, constants, program.arena_size, *ends)
        x = b.tensor("float32", source.shape)
        q = b.convert(x, "int8", 0.5, 3, family)
        y = b.delegate("EthosUBackend", blob, [q], b.tensor("int8", result.shape))
        return b.save(tmp_path / "m.pte", [x], [b.convert(y, "float32", 0.25, -1, family)])

    export.constants = bytes(program.constants)
    return export


@pytest.fixture
def sample(on_npu, small, compiled):
    """Real numbers for that network, and its answer."""
    q = small.inputs[0].sample
    return (q - np.float32(3)) / 2, (on_npu(compiled).run([q])[0] + np.float32(1)) / 4


@pytest.mark.parametrize("family", ["quantized_decomposed", "cortex_m"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_delegated_file_needs_no_runtime(on_npu, exported, sample, device, family, monkeypatch):
    pte.hide_runtime(monkeypatch)
    model = on_npu(exported(family=family), device=device)
    assert backends(model) == ["numpy", "layers", "numpy"]
    assert [each.name for each in (*model.inputs, *model.outputs)] == ["input_0", "output_0"]
    np.testing.assert_array_equal(model.run([sample[0]])[0], sample[1], strict=True)


@pytest.mark.parametrize("device", DEVICES)
def test_ends_may_have_regions_of_their_own_and_any_order(on_npu, tmp_path, device):
    model = on_npu(alone(tmp_path / "m.pte", copying(), order=(0, 2, 3, 1)), device=device)
    assert model.run([X])[0].tobytes() == X.transpose(0, 2, 3, 1).tobytes()


def test_the_fast_scratch_is_as_large_as_the_commands_need(on_npu, tmp_path, request):
    on_npu(alone(tmp_path / "m.pte", copying()), device="ethos-u").run([X])
    _, buffers, sram_size = request.getfixturevalue("fake").last_job
    assert (sorted(buffers), sram_size) == ([1, 3, 4], 4096 + 32)


def test_each_part_takes_only_the_memory_of_its_own_weights(on_npu, tmp_path, request):
    b = pte.Builder()
    x = y = b.tensor("int8", X.shape)
    for weights in (2**20, 64, 0, 64):
        y = b.delegate("EthosUBackend", copying(weights=weights), [y], b.tensor("int8", X.shape))
    model = on_npu(b.save(tmp_path / "m.pte", [x], [y]), device="ethos-u")
    np.testing.assert_array_equal(model.run([X])[0], X)
    assert 1 < request.getfixturevalue("fake").node.stat().st_size / 2**20 < 1.5


def test_a_dump_has_the_conversions_and_the_npus_operations(on_npu, exported, sample):
    watched = Watched()
    on_npu(exported()).run([sample[0]], watched)
    first, *inner, last = watched.layers
    assert "::quantize" in first.operator
    assert "CONV" in {each.operator for each in inner}
    np.testing.assert_array_equal(inner[-1].outputs[0][1], last.inputs[0][1])
    np.testing.assert_array_equal(last.outputs[0][1], sample[1])


def test_weights_come_from_the_data_file_that_has_their_key(on_npu, exported, sample, tmp_path):
    path = exported(constants=KEY)
    pte.save_data(tmp_path / "another.ptd", {"6" * 64: b"of another model"})
    with pytest.raises(LoadFailed, match=f"keeps '{KEY}' in a .ptd file"):
        on_npu(path)
    pte.save_data(tmp_path / "weights.ptd", {KEY: exported.constants})
    engines = {"m": {"model": str(path), "device": "ethos-u-emulator"}}
    with Service(config={"engines": engines}) as service, Client(service.dir) as client:
        session = client.prepare("m")
        np.testing.assert_array_equal(session.infer(sample[0]), sample[1])


@pytest.mark.parametrize(
    ("blob", "settings", "words"),
    [
        (copying(), {"device": "cpu"}, "'EthosUBackend' needs the `device` 'ethos-u'"),
        (copying(U85_256), {"device": "ethos-u"}, "compiled for ethos-u85-256, not for ethos-u65"),
        (copying(length=64), {"device": "ethos-u"}, "reaches byte 64 of region 3, which has 32"),
        (copying(ends=[(32, 0, 3), (16, 0, 4)]), {}, r"output 0 is int8 of shape .* 16 elements"),
        (copying(ends=[(32, 0, 0), (32, 0, 4)]), {}, "input 0 lies at 0 in region 0"),
        (copying()[:-32], {}, "cut short"),
        (copying().replace(b"scratch_size", b"scratch_data"), {}, "lacks the block scratch_size"),
    ],
    ids=range(7),
)
def test_what_cannot_run_is_refused_at_load(on_npu, tmp_path, blob, settings, words):
    with pytest.raises(LoadFailed, match=words):
        on_npu(alone(tmp_path / "m.pte", blob), **settings)


def test_what_the_driver_would_refuse_is_refused_at_load(on_npu, tmp_path, request):
    net = resizing(tmp_path)
    request.getfixturevalue("fake").config = U85_256
    on_npu(net)
    with pytest.raises(LoadFailed, match=r"the NPU's own resizing\. Export it again"):
        on_npu(net, device="ethos-u")
    assert "the Linux driver refuses" in CliRunner().invoke(npu.disasm, [str(net)]).output


def resizing(folder):
    net = Network(0)
    x = net.input((1, 2, 2, 2))
    quantisation = x.scale, x.zero_point
    net.other(
        "RESIZE_BILINEAR",
        [x, net.numbers([4, 4])],
        (1, 4, 4, 2),
        quantisation,
        "ResizeBilinear",
    )
    source = {"": net.save(folder / "m.tflite").read_bytes()}
    files = Vela().compile(source, {"accelerator": "ethos-u85-256", "check": False})
    (program,) = programs(parse(files["model.tflite"]))
    b, (source,), (result,) = pte.Builder(), program.inputs, program.outputs
    ends = ([(each.size, each.offset, 1)] for each in (source, result))
    blob = pte.ethos_u_blob(program.payload_bytes, program.constants, program.arena_size, *ends)
    x = b.tensor("int8", source.shape)
    y = b.delegate("EthosUBackend", blob, [x], b.tensor("int8", result.shape))
    return b.save(folder / "m.pte", [x], [y])


@pytest.mark.skipif(not find_spec("executorch"), reason="needs the extra `executorch`")
def test_executorch_runs_what_lies_between_two_parts(on_npu, tmp_path):
    b = pte.Builder()
    x = b.tensor("int8", X.shape)
    y = b.delegate("EthosUBackend", copying(), [x], b.tensor("int8", X.shape))
    negative = b.kernel("aten::neg.out", [y], b.tensor("int8", X.shape))
    z = b.delegate("EthosUBackend", copying(), [negative], b.tensor("int8", X.shape))
    model = on_npu(b.save(tmp_path / "m.pte", [x], [z, y]))
    assert backends(model) == ["layers", "executorch", "layers"]
    np.testing.assert_array_equal(model.run([X]), [-X, X])


def test_a_damaged_file_is_refused_or_runs(on_npu, exported, sample, monkeypatch):
    pte.hide_runtime(monkeypatch)  # which aborts on some damage
    path, chance, refused = exported(), random.Random(1), 0
    whole = path.read_bytes()
    used = [at for at, byte in enumerate(whole) if byte]
    for turn in range(40):
        damaged, at = bytearray(whole), chance.choice(used)
        damaged[at] = chance.randrange(256)
        path.write_bytes(damaged if turn % 8 else whole[:at])
        try:
            on_npu(path).run([sample[0]])
        except (LoadFailed, InvalidInput):
            refused += 1
    assert refused > 10


def test_disassembly_shows_the_regions_and_the_operations(tmp_path):
    listing = CliRunner().invoke(npu.disasm, [str(alone(tmp_path / "m.pte", copying()))]).output
    assert "region 2  4128 bytes of SRAM" in listing
    assert "'output_0' int8 (1, 2, 4, 4) in region 4 at 0x0" in listing
    assert "32 bytes in region 3 at 0x0" in listing


@pytest.mark.parametrize("name", ["seg_u65-512", "cnn_u85-1024_separate_io"])
def test_exported_files_equal_the_tosa_reference_model(on_npu, data, name):
    model = on_npu(data / f"executorch/{name}.pte")
    with np.load(data / f"executorch/{name}.npz") as known:
        for x, expected in zip(known["inputs"], known["outputs"], strict=True):
            assert model.run([x.reshape(model.inputs[0].shape)])[0].tobytes() == expected.tobytes()


def tosa_sum():
    """c = a + b, for four int32 each. The numbers are those of tosa.fbs."""
    d, add, int32 = Draft(2048), 15, 5

    def names(text):
        return d.offsets([d.data(each.encode()) for each in text])

    tensors = [d.table({2: int32}, {0: d.data(n.encode()), 1: d.integers([1, 4])}) for n in "abc"]
    operator = d.table({0: add, 1: 15}, {2: d.table({}, {}), 3: names("ab"), 4: names("c")})
    lists = {1: d.offsets([operator]), 2: d.offsets(tensors), 3: names("ab"), 4: names("c")}
    block = d.table({}, {0: d.data(b"main"), **lists, 5: d.offsets([])})
    region = d.table({}, {0: d.data(b"main"), 1: d.offsets([block])})
    root = {0: d.table({0: 1, 1: 0, 2: 0, 3: 0}, {}), 1: d.offsets([region])}
    return bytes(d.finish(d.table({}, root), b"TOSA"))


def test_a_tosa_graph_compiles_to_a_model_that_an_engine_serves(on_npu, tmp_path):
    settings = {"accelerator": "ethos-u85-128"}
    done = Compilation(Vela().compile({"": tosa_sum()}, settings))
    assert done.report.check.startswith("not checked")
    (tmp_path / "m.tflite").write_bytes(done.model)
    a = np.array([[1, -2, 70000, 4]], "int32")
    np.testing.assert_array_equal(on_npu(tmp_path / "m.tflite").run([a, 2 * a])[0], 3 * a)
    with pytest.raises(InvalidInput, match="Vela"):
        Vela().compile({"": tosa_sum()[:-40]}, settings)
    with pytest.raises(InvalidInput, match=r"Give the \.tosa file"):
        Vela().compile({"": alone(tmp_path / "m.pte", copying()).read_bytes()}, settings)


def test_a_vendors_delegate_gets_the_payload(on_npu, exported, sample, tmp_path, request):
    settings = {"delegate": request.getfixturevalue("delegate"), "device": "ethos-u"}
    (answer,) = on_npu(exported(), **settings).run([sample[0]])
    assert (answer * 4 - 1).astype("int8").tobytes()[2:6] == b"COP1"
    with pytest.raises(LoadFailed, match="--separate-io-regions"):
        on_npu(alone(tmp_path / "apart.pte", copying()), **settings)
