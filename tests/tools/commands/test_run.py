import json
import os

import numpy as np
import onnx
import pytest
import soundfile
from click.testing import CliRunner
from PIL import Image

from inferd.sdk import Service
from inferd.tools.cli import main
from tests.support import inferd
from tests.support.media import COLOURS, media_engines, tones
from tests.support.tflite import Graph, add_constant

ROW = np.array([[1, 2, 9, 4]], "float32")


def subtraction(path):
    graph = Graph()
    a, b, y = (graph.tensor(name, [1, 4]) for name in "aby")
    graph.operator("SUB", [a, b], [y], "Sub")
    return graph.save(path, [a, b], [y])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    np.save(folder / "row.npy", ROW)
    np.save(folder / "doubles.npy", ROW.astype("float64"))
    np.save(folder / "objects.npy", np.array([{}]))
    (folder / "short.npy").write_bytes((folder / "row.npy").read_bytes()[:-1])
    (folder / "ones.bin").write_bytes(np.ones(4, "float32").tobytes())
    (folder / "rows.bin").write_bytes(ROW.tobytes() * 3)
    (folder / "odd.bin").write_bytes(bytes(17))
    (folder / "huge.bin").touch()
    os.truncate(folder / "huge.bin", 2**30 + 1)
    soundfile.write(folder / "song.wav", tones("low", "high"), 16_000)
    soundfile.write(folder / "quiet.flac", np.zeros(8000), 8000)
    tones("high").tofile(folder / "high.pcm")
    np.save(folder / "low.npy", tones("low"))
    Image.new("RGB", (40, 30), COLOURS["blue"]).save(folder / "blue.PNG")
    np.save(folder / "red.npy", np.full((5, 5, 3), COLOURS["red"], "uint8"))
    (folder / "labels.txt").write_text("\n".join(COLOURS))
    return folder


@pytest.fixture(scope="module")
def service(folder):
    models = [add_constant(folder / "add.tflite"), subtraction(folder / "sub.tflite")]
    with Service(models, {"engines": media_engines(folder)}) as service:
        yield service


@pytest.fixture
def run(service, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("INFERD_DIR", str(service.dir))

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, ["run", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.output) if "--json" in arguments else result.output

    return run


def test_a_model_file_gets_a_service_of_its_own(service, folder):
    done = inferd("run", "add.tflite", "row.npy", cwd=folder)
    assert done.returncode == 0, done.stderr
    assert done.stdout == "y: float32 (1, 4)\n[[ 2.  3. 10.  5.]]\nhighest: index 2, 10\n"


def test_a_model_with_no_inputs_needs_no_file(run, tmp_path):
    text = "g () => (float[1] y) { y = Constant<value = float[1] {3.0}>() }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 18]> {text}')
    onnx.save(model, tmp_path / "three.onnx")
    assert run(tmp_path / "three.onnx", "--json")["outputs"][0]["value"] == [3]


def test_a_raw_file_fills_the_free_dimension(run):
    output = {"name": "y", "dtype": "float32", "shape": [3, 4], "value": [[2, 3, 10, 5]] * 3}
    assert run("add", "rows.bin", "--json") == {"engine": "add", "outputs": [output]}


@pytest.mark.parametrize(
    "inputs", [("row.npy", "ones.bin"), ("b=ones.bin", "a=row.npy"), ("ones.bin", "a=row.npy")]
)
def test_inputs_go_by_place_or_by_name(run, tmp_path, inputs):
    run("sub", *inputs, "-o", tmp_path / "out.npz", "--channel", "lane")
    with np.load(tmp_path / "out.npz") as saved:
        np.testing.assert_array_equal(saved["arr_0"], ROW - 1)


def test_each_audio_file_is_a_stream_of_its_own(run):
    results = run("tones", "song.wav", "quiet.flac", "high.pcm", "low.npy", "--json")["results"]
    heard = [[each["label"] for each in result["detections"]] for result in results]
    assert heard == [["low", "high"], [], ["high"], ["low"]]
    assert results[0]["detections"][0] == results[3]["detections"][0]
    lines = run("tones", "quiet.flac", "high.pcm").splitlines()
    assert (lines[:2], lines[2].split()[-1]) == (["quiet.flac: no keyword", "high.pcm:"], "high")


def test_images_get_their_best_labels(run):
    results = run("colours", "blue.PNG", "red.npy", "--top-k", 1, "--json")["results"]
    best = [[(p["label"], p["class_id"]) for p in each["predictions"]] for each in results]
    assert best == [[("blue", 2)], [("red", 0)]]


def test_a_file_name_stays_text(run, folder):
    name = os.fsdecode(b"\x1b[2J\xff.png")
    (folder / name).write_bytes((folder / "blue.PNG").read_bytes())
    assert "\x1b" not in run("colours", name)
    assert run("colours", name, "--json")["results"][0]["input"] == "\x1b[2J\\xff.png"


def test_a_model_file_gets_the_plugin_for_its_inputs(run):
    settings = ["--set", "range=[0, 1]", "--set", "labels=labels.txt"]
    lines = run("colours.tflite", "blue.PNG", *settings).splitlines()
    assert (lines[0], lines[1].split()[1]) == ("blue.PNG, with pixels from 0 to 1:", "blue")
    settings = ["--set", 'labels=["a", "b", "silence"]', "--set", "features.gain=peak"]
    (result,) = run("tones.tflite", "song.wav", *settings, "--json")["results"]
    assert [each["label"] for each in result["detections"]] == ["a", "b"]


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("add", 1, "takes 1 inputs, ['x']; given 0"),
        ("add doubles.npy", 1, "must be float32 of shape (any, 4); given was float64"),
        ("add odd.bin", 1, "odd.bin has 17 bytes, and input 'x'"),
        ("add short.npy", 1, "short.npy is not a usable .npy file"),
        ("add objects.npy", 1, "objects.npy is not a usable .npy file"),
        ("add none.npy", 1, "cannot read none.npy: No such file"),
        ("add huge.bin", 1, "huge.bin is larger than the limit"),
        ("add song.wav", 1, 'an engine with plugin = "keyword-spotting"'),
        ("add row.npy -o none/out.npz", 1, "cannot write none/out.npz"),
        ("add.tflite row.npy -o add.tflite", 1, "writing add.tflite would overwrite"),
        ("add x=row.npy -o ./row.npy", 1, "writing row.npy would overwrite"),
        ("colours blue.PNG --draw blue.PNG", 1, "writing blue.PNG would overwrite"),
        ("add row.npy --timeout nan", 2, "nan is not a number"),
        ("sub a=row.npy a=row.npy", 1, "'a' is given twice"),
        ("tones", 1, "needs at least one file"),
        ("tones blue.PNG", 1, "blue.PNG is for image-classification"),
        ("tones odd.bin", 1, "odd.bin is not usable audio"),
        ("colours blue.PNG -o out.npz", 2, "no arrays for --output"),
        ("colours blue.PNG --set fit=crop", 2, "are for a model file"),
        ("colours.tflite blue.PNG", 1, "Set the option `range`"),
        ("colours.tflite blue.PNG --set range", 2, "is not OPTION=VALUE"),
        ("colours.tflite blue.PNG --set range=[0,1", 2, "'range=[0,1': Unclosed array"),
        ("none.tflite blue.PNG", 2, "no such model file"),
    ],
)
def test_a_mistake_is_named(run, arguments, status, message):
    assert message in run(*arguments.split(), status=status)
