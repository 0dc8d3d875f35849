"""The GStreamer element in real pipelines, under the sanitizers and against a real service."""

import json
import os
import re
import signal
import subprocess
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
from click.testing import CliRunner

from inferd.sdk import Service
from inferd.tools.cli import main
from tests.support import c, gstreamer, wait_until, worker_pid
from tests.support.detectors import constant_tflite, ssd

HERE = Path(__file__).parent
GREY = "video/x-raw,format=GRAY8,width=8,height=4"
LOOKER = {"plugin_path": [HERE / "plugins"], "engines": {"looker": {"plugin": "looker"}}}


@pytest.fixture(scope="module")
def element(tmp_path_factory):
    return gstreamer.Element(tmp_path_factory)


@pytest.fixture(scope="module")
def service(element, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    body, halves = np.linspace(0.3, 0.8, 51), np.eye(2)[np.indices((8, 16))[1] // 12]
    models = {
        "pose-estimation": constant_tflite(
            folder / "p.tflite", body.reshape(1, 1, 17, 3), scale=1 / 256
        ),
        "image-segmentation": constant_tflite(folder / "s.tflite", halves[None], scale=1 / 255),
        "object-detection": ssd(folder / "ssd.tflite", range(4)),
        "image-classification": constant_tflite(folder / "c.tflite", [[0.25, 0.75]], scale=1 / 256),
    }
    engines = {name: {"plugin": name, "model": model} for name, model in models.items()}
    engines["broken"] = {"plugin": "object-detection", "model": models["image-classification"]}
    with Service(config=LOOKER | {"engines": LOOKER["engines"] | engines}) as service:
        yield service


class Pipeline:
    """A running pipeline.c. `seen` has what it has printed, by the first word of the line."""

    def __init__(self, process, grey):
        self.process, self.seen, self._grey = process, defaultdict(list), grey

    def do(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def offer(self):
        """Push a frame of GREY."""
        self.do("push", "plain", self._grey)

    def push(self, count=1):
        """Push frames of GREY, and return the regions that they come out with."""
        before = len(self.seen["frame"])
        for _ in range(count):
            self.offer()
        return self.until("frame", before + count)[before:]

    def until(self, kind, count=1):
        while len(self.seen[kind]) < count:
            word, _, rest = self.process.stdout.readline().partition(" ")
            assert word, self.seen
            assert word != "error" or kind == "error", rest
            self.seen[word].append(json.loads(rest) if word in ("frame", "result") else rest)
        return self.seen[kind]

    def frames_with_results(self):
        return [number for number, _ in self.seen["result"]]


@pytest.fixture(scope="module")
def run(element, service, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pipeline")
    flags = c.run("pkg-config", "--cflags", "--libs", *gstreamer.PACKAGES).decode().split()
    c.run("gcc", *element.library.flags, HERE / "pipeline.c", *flags, "-o", folder / "pipeline")
    (folder / "grey").write_bytes(bytes(32))
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    how["env"] = {**element.env, "INFERD_DIR": service.dir, "LC_ALL": "C.UTF-8"}

    @contextmanager
    def run(description):
        with subprocess.Popen([folder / "pipeline", description], **how) as process:
            try:
                yield Pipeline(process, folder / "grey")
                process.communicate(timeout=20)
                assert process.returncode == 0
            finally:
                process.kill()

    return run


def pushed(properties="", live=False, caps=GREY, engine="looker"):
    source = f"appsrc name=in format=time is-live={live} caps={caps}"
    return f"{source} ! inferd engine={engine} {properties} ! fakesink name=out sync=false"


@pytest.fixture
def gate(tmp_path):
    """Holds the worker in its request for as long as this file exists."""
    (gate := tmp_path / "gate").touch()
    yield gate
    gate.unlink(missing_ok=True)


def held_by(gate):
    return f'options="options,gate={gate}"'


def reach(gate):
    wait_until(gate.with_suffix(".reached").exists)


def as_inferd_run_gives(service, engine, size, folder):
    np.save(folder / "frame.npy", np.zeros((*size[::-1], 3), "uint8"))
    arguments = ["run", engine, str(folder / "frame.npy"), "--dir", str(service.dir), "--json"]
    (result,) = json.loads(CliRunner().invoke(main, arguments).stdout)["results"]
    return result


def test_gst_launch_goes_from_a_file_to_boxes_through_a_kill(element, service, client, tmp_path):
    """The test reads the frames that come out, and so decides how far the pipeline has got."""
    source = (
        "videotestsrc pattern=ball num-buffers=20 ! video/x-raw,format=I420,width=320,height=240"
    )
    film, size = element.film(tmp_path / "ball.avi", source), 320 * 240 * 3 // 2
    decode = ["filesrc", f"location={film}", "!", "decodebin", "!"]
    plain = c.run(element.launch, "-q", *decode, "fdsink", env=element.env)
    readable, writable = os.pipe()
    rest = f"inferd engine=object-detection dir={service.dir} ! fdsink fd={writable} sync=false"
    command = [element.launch, "-m", *decode, *rest.split()]
    with (
        (tmp_path / "printed").open("w") as printed,
        os.fdopen(readable, "rb") as frames,
        subprocess.Popen(command, env=element.env, stdout=printed, pass_fds=[writable]) as launched,
    ):
        os.close(writable)
        video = frames.read(5 * size)
        os.kill(first := worker_pid(client, "object-detection"), signal.SIGKILL)
        video += frames.read()
    assert (launched.returncode, len(video), video == plain) == (0, 20 * size, True)
    assert worker_pid(client, "object-detection") != first
    pattern = r'inferd, .*frame=\(guint64\)(\d+),.*json=\(string\)"(.*)";'
    results = dict(re.findall(pattern, (tmp_path / "printed").read_text()))
    assert len(results) >= 19
    assert {"0", "19"} <= results.keys()
    expected = as_inferd_run_gives(service, "object-detection", (320, 240), tmp_path)
    assert expected["detections"][0]["box"] == pytest.approx([80, 30, 160, 150])
    for text in results.values():
        assert json.loads(re.sub(r"\\(.)", r"\1", text)) == expected | {"input": "inferd0"}


@pytest.mark.parametrize(
    ("engine", "labels"),
    [
        ("object-detection", ["1", "0"]),
        ("image-classification", []),
        ("pose-estimation", ["poses"]),
        ("image-segmentation", []),
    ],
)
def test_each_task_gives_what_inferd_run_gives(run, service, tmp_path, engine, labels):
    with run(pushed("name=yard", engine=engine)) as pipeline:
        (regions,) = pipeline.push()
    expected = as_inferd_run_gives(service, engine, (8, 4), tmp_path)
    assert pipeline.seen["result"] == [[0, expected | {"input": "yard"}]]
    assert [label for label, *_ in regions] == labels
    assert all(expected.values())


def test_options_go_with_each_request(run):
    options = 'options="options,threshold=0.55,classes=<0>"'
    with run(pushed(options, engine="object-detection")) as pipeline:
        ((region,),) = pipeline.push()
    assert region[:2] == ["0", [5, 1, 1, 3]]


def test_any_map_becomes_json_and_its_boxes_regions(run):
    with run(pushed('options="options,answer=odd"')) as pipeline:
        (regions,) = pipeline.push()
    ((_, result),) = pipeline.seen["result"]
    assert result['a "text"\\'] == "line\nbreak\0 é 🎥"
    assert repr(result["numbers"]) == repr([1, 2.0, 0.1, -1e300, None, 0.5, [[1], [-2]]])
    assert result["others"] == [None, True, "/wA=", {"7": {}}, []]
    assert [each[:2] for each in regions] == [["beyond", [0, 2, 8, 2]], ["things", [1, 2, 2, 2]]]
    assert [each[3] for each in regions] == result["things"][:2]


def test_every_format_and_colorimetry_shows_the_same_picture(run):
    """The odd size gives every format padded rows. The pool is the element's, so none is copied."""
    rgb = "RGB BGR RGBx BGRx xRGB xBGR RGBA BGRA ARGB ABGR"
    forms = [f"format={name}" for name in f"{rgb} NV12 NV21 I420 YUY2 UYVY GRAY8".split()]
    forms += [f"format=NV12,colorimetry={name}" for name in ("bt709", "bt2020", "1:4:0:0")]
    source = (
        "videotestsrc pattern=smpte75 num-buffers=1 ! video/x-raw,format=RGB,width=281,height=99"
    )
    chains = [
        f"{source} ! videoconvert ! video/x-raw,{form} ! inferd name={at} engine=looker ! fakesink"
        for at, form in enumerate(forms)
    ]
    with run(" ".join(chains)) as pipeline:
        pipeline.until("end")
    seen = {forms[int(each["input"])]: each for _, each in pipeline.seen["result"]}
    assert {each["memory"][0] for each in seen.values()} == {"inferd-frame"}
    bars = np.array(seen["format=RGB"]["pixels"])
    assert (bars[0, :4] > 96).tolist() == [[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 1, 0]]
    for form in forms:
        expected = bars @ [[0.299], [0.587], [0.114]] if "GRAY8" in form else bars
        assert np.abs(seen[form]["pixels"] - expected).max() <= 6, form  # colours are subsampled


@pytest.mark.parametrize(
    ("kind", "read_from"),
    [
        ("sealed", "sealed"),
        ("dma", "dma"),
        ("halves", "halves"),
        ("unsealed", "inferd"),
        ("apart", "inferd"),
        ("plain", "inferd"),
    ],
)
def test_a_frames_own_layout_counts_wherever_it_lies(run, tmp_path, kind, read_from):
    rows = np.random.default_rng(0).integers(16, 235, (12, 28), "uint8")  # 8 of Y, and 4 of UV
    padded = np.full((20, 40), 255, "uint8")
    padded[1:9, :28], padded[12::2, :28] = rows[:8], rows[8:]
    rows.tofile(tmp_path / "tight")
    padded.tofile(tmp_path / "padded")
    with run(pushed(caps="video/x-raw,format=NV12,width=28,height=8")) as pipeline:
        pipeline.do("push", "plain", tmp_path / "tight")
        pipeline.do("push", kind, tmp_path / "padded", 40, 40, 480, 80)
        (_, tight), (_, laid_out) = pipeline.until("result", 2)
        held = psutil.Process(pipeline.process.pid)
        pipeline.do("push", "plain", tmp_path / "tight")  # the sink keeps the last frame
        wait_until(lambda: not any(f"memfd:{kind}" in each.path for each in held.memory_maps()))
    assert laid_out["pixels"] == tight["pixels"]
    assert laid_out["memory"][0] == read_from


@pytest.mark.parametrize("later", ["gamma gamma=2", "inferd engine=image-classification"])
def test_shared_memory_is_reused_when_a_later_element_changes_pixels_or_metadata(run, later):
    form = "video/x-raw,format=I420,width=8,height=4,framerate=200/1"
    source = f"videotestsrc num-buffers=40 ! {form} ! inferd name=first engine=looker mode=newest"
    with run(f"{source} ! {later} ! fakesink sync=true") as pipeline:
        pipeline.until("end")
    memories = {n: each["memory"] for n, each in pipeline.seen["result"] if "memory" in each}
    assert 39 in memories
    assert {name for name, _ in memories.values()} == {"inferd-frame"}
    assert len({inode for _, inode in memories.values()}) <= 8


def test_full_queues_leave_descriptors_for_the_requests(element, service):
    source = f"videotestsrc num-buffers=70 ! {GREY},framerate=200/1"
    line = f"{source} ! queue min-threshold-buffers=70 ! inferd engine=looker dir={service.dir}"
    chains = f"{line} ! fakesink".split() * 4
    printed = c.run("prlimit", "--nofile=256", element.launch, "-m", *chains, env=element.env)
    assert printed.count(b"json=") == 4 * 70


def test_from_a_file_each_frame_gets_its_own_result(run):
    with run(pushed()) as pipeline:
        frames = pipeline.push(5)
    assert [regions[0][:3] for regions in frames] == [["all", [0, 0, 8, 4], n] for n in range(5)]
    assert pipeline.frames_with_results() == [0, 1, 2, 3, 4]


def test_live_frames_pass_a_busy_worker_and_the_newest_is_looked_at(run, gate):
    with run(pushed(f"{held_by(gate)} max-age=100", live=True)) as pipeline:
        pipeline.push()
        reach(gate)
        assert pipeline.push(9) == [[]] * 9
        gate.unlink()
        pipeline.until("result", 2)
        assert pipeline.frames_with_results() == [0, 9]
        assert pipeline.push()[0][0][:3] == ["all", [0, 0, 8, 4], 9]
        pipeline.do("caps", "video/x-raw,format=GRAY8,width=4,height=8")
        assert pipeline.push() == [[]]
        pipeline.do("end")
        pipeline.until("end")
    assert pipeline.frames_with_results()[-1] == 11


def test_no_result_outlives_a_seek_without_a_flush(run):
    with run(pushed("max-age=100", live=True)) as pipeline:
        pipeline.push()
        pipeline.until("result")
        assert all(pipeline.push())
        pipeline.do("segment")
        assert pipeline.push() == [[]]


@pytest.mark.parametrize(("duration", "waits"), [("", False), ("duration=1000000000", True)])
def test_a_source_without_a_latency_is_live_unless_it_has_a_duration(run, duration, waits):
    with run(pushed(caps=f"{GREY} {duration} ! identity name=mute")) as pipeline:
        assert all(pipeline.push()) == waits


def test_a_result_that_is_too_old_goes_on_no_frame(run):
    with run(pushed("max-age=0", live=True)) as pipeline:
        pipeline.push()
        pipeline.until("result")
        assert pipeline.push() == [[]]


@pytest.mark.parametrize("victim", ["worker", "server"])
def test_a_death_costs_the_result_of_one_frame(run, client, gate, victim):
    with run(pushed(held_by(gate))) as pipeline:
        pipeline.offer()
        reach(gate)
        pids = {"worker": worker_pid(client, "looker"), "server": client.status()["server"]["pid"]}
        os.kill(pids[victim], signal.SIGKILL)
        assert pipeline.until("frame") == [[]]
        gate.unlink()
        assert all(pipeline.push(2))
    assert pipeline.frames_with_results() == [1, 2]
    (warning,) = pipeline.seen["warning"]
    assert re.match(f"frame 0 has no result from engine 'looker': the {victim} ", warning)


def test_a_file_goes_on_while_the_service_is_away(run, service, tmp_path):
    """After one timeout no frame waits, until there is a service again."""
    (link := tmp_path / "dir").symlink_to("nowhere")
    with Service(config=LOOKER) as other, run(pushed(f"dir={link} timeout=1.5")) as pipeline:
        link.unlink()
        link.symlink_to(other.dir)
        while not pipeline.push()[0]:  # the worker may need longer to load
            pass
        other.close()
        assert pipeline.push(200) == [[]] * 200
        assert "no inferd service at" in pipeline.seen["warning"][-1]
        link.unlink()
        link.symlink_to(service.dir)
        wait_until(lambda: pipeline.push()[0])
        assert all(pipeline.push(3))


@pytest.mark.parametrize("command", ["stop", "seek"])
def test_a_frame_that_waits_does_not_hold_up_the_application(run, gate, command):
    source = f"videotestsrc num-buffers=2 ! {GREY} ! inferd engine=looker {held_by(gate)}"
    with run(f"{source} ! fakesink name=out") as pipeline:
        reach(gate)
        pipeline.do(command)
        pipeline.until("done")
        assert not pipeline.seen["result"]
        gate.unlink()
        pipeline.until("end")
    assert {len(regions) for regions in pipeline.seen["frame"]} == {1}


@pytest.mark.parametrize(
    ("properties", "live", "kind", "words"),
    [
        ("", False, "error", "set the property `engine`"),
        ("engine=lookr", True, "error", "no engine 'lookr'"),
        ("engine=looker options=options,answer=list", True, "error", "with a map"),
        ("engine=looker options=options,answer=complex", False, "error", "cannot write as JSON"),
        ("engine=looker options=options,a=1/2", False, "error", "the option 'a' is no"),
        ("engine=object-detection options=options,treshold=1", False, "error", "`treshold`"),
        ("engine=broken", False, "error", "cannot load"),
        ("engine=broken", True, "warning", "cannot load"),
        ("engine=looker dir=/nowhere timeout=0.05", False, "error", "no inferd service at"),
        ("engine=looker dir=/nowhere timeout=0.05", True, "warning", "no inferd service at"),
    ],
)
def test_a_pipeline_that_cannot_work_says_why(run, properties, live, kind, words):
    with run(f"videotestsrc is-live={live} ! inferd {properties} ! fakesink name=out") as pipeline:
        assert words in pipeline.until(kind)[0]
        if kind == "warning":
            pipeline.until("frame", len(pipeline.seen["frame"]) + 3)
            assert len(pipeline.seen["warning"]) == 1
