"""Finding an altered layer of a real model, on the CPU and on the emulator."""

from unittest import mock

import numpy as np
import pytest
from click.testing import CliRunner

from inferd.sdk import Client, Service, dump
from inferd.tools.commands.dump import capture
from inferd.tools.commands.dump.compare import Tolerances, Verdict, compare
from inferd.tools.commands.dump.folder import open_run
from tests.support import inferd
from tests.support.dumps import alter_weights
from tests.support.tflite import add_constant

DEVICES = {
    "cpu": {"heuristics": {"heuristic::litert-reference::*": 1000}},
    "npu": {"device": "ethos-u-emulator", "accelerator": "ethos-u65-256"},
}


def dumps(folder, engines, x):
    """One run of each engine, by name."""
    table = {"dump_path": folder, "dump_mode": "all"}
    with (
        Service(config={"engines": engines}) as service,
        Client(service.dir, dump={"dump": table}) as client,
    ):
        for name in engines:
            with client.prepare(name, timeout=100) as session:
                session.infer(x)
    return {name: next(folder.glob(f"*/0/{name}")) for name in engines}


def named(a, b, verdict=Verdict.DIVERGES):
    found = compare(open_run(a, False), open_run(b, False), Tolerances())
    return [row.name for row in found.rows if row.verdict is verdict]


@pytest.mark.parametrize(
    ("name", "index", "shape", "rounds"),
    [("pretrainedResnet_quant", 5, (1, 32, 32, 3), False), ("ad01_int8", 6, (1, 640), True)],
)
def test_exactly_the_altered_layer_is_named(data, tmp_path, name, index, shape, rounds):
    model, altered = data / f"models/{name}.tflite", tmp_path / "altered.tflite"
    layer = alter_weights(model, index, altered)
    engines = {
        f"{kind}-{device}": {"model": path, **settings}
        for kind, path in (("sound", model), ("altered", altered))
        for device, settings in DEVICES.items()
    }
    runs = dumps(tmp_path, engines, np.random.default_rng(1).integers(-128, 128, shape, "int8"))
    assert named(runs["sound-npu"], runs["sound-cpu"]) == []
    assert named(runs["altered-cpu"], runs["altered-npu"]) == []
    assert named(runs["altered-cpu"], runs["sound-cpu"]) == [layer]
    assert named(runs["altered-npu"], runs["sound-cpu"]) == [layer]
    assert named(runs["altered-cpu"], runs["sound-npu"]) == [layer]
    assert named(runs["altered-npu"], runs["sound-cpu"], Verdict.ROUNDING) or not rounds
    layers = [each.record for each in open_run(runs["sound-npu"], True).layers]
    operations = [each for each in layers if each.part_of]
    assert {each.part_of for each in operations} == {e.name for e in layers if not e.part_of}


def test_run_takes_an_image(data, tmp_path):
    files = data / "models/pretrainedResnet_quant.tflite", data / "inputs/ic/cat_32.png"
    done = inferd("dump", "run", *files, "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    assert open_run(tmp_path, False).layers[-1].outputs[0].array().argmax() == 3  # a cat


def test_run_knows_a_detector(data, tmp_path):
    files = data / "public/vision/coco_ssd_mobilenet_v1.tflite", data / "inputs/ic/cat_32.png"
    done = inferd("dump", "run", *files, "--xnnpack", "-o", tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(open_run(tmp_path, False).layers[-1].outputs) == 4  # boxes, classes, scores, count


def test_the_timeout_of_run_holds_for_the_engine_too():
    with mock.patch.object(capture, "connect", side_effect=SystemExit) as connect:
        CliRunner().invoke(capture.command, ["m.tflite", "-o", "out", "--timeout", "900"])
    *_, settings = connect.call_args.args
    assert settings["load_timeout"] == settings["hang_timeout"] == 900


def test_run_captures_with_the_reference_kernels(tmp_path):
    np.save(given := tmp_path / "x.npy", np.ones((2, 4), "float32"))
    for name, constant in (("a", 1), ("b", 2)):
        model = add_constant(tmp_path / f"{name}.tflite", constant)
        done = inferd("dump", "run", model, given, "-o", tmp_path / "new" / name)
        assert (done.returncode, done.stdout[:11]) == (0, "1 files in "), done.stderr
    (path,) = (tmp_path / "new/b").rglob("ADD.y.*")
    layer = dump.read_layer(path)
    assert (layer.kernels, layer.outputs["y"].tolist()) == ("litert-reference", [[3] * 4] * 2)
    done = inferd("dump", "compare", tmp_path / "new/a", tmp_path / "new/b")
    assert done.returncode == 1
    assert "First layer that diverges: #0 ADD y" in done.stdout
    assert "Its input c differs too." in done.stdout
