import json
import os
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile

from inferd.plugins.kws.micro_wake_word import WakeWord
from inferd.sdk import Client, LoadFailed, Service, decode
from inferd.sdk.kws import KeywordSpotter
from inferd.sdk.plugin import PluginSession, Request
from tests.support import inferd, worker_pid
from tests.support.media import tones
from tests.support.opening import opened
from tests.support.tflite import Graph, add_constant

V2 = {"probability_cutoff": 0.9, "sliding_window_size": 5, "feature_step_size": 10}
V1 = {"probability_cutoff": 0.9, "sliding_window_average_size": 4}
BANDS = {"low": 4, "high": 20}  # of the front end, in which the tones lie
WORDS = ("okay_nabu", "alexa")


def beep_model(path, pitch="high", frames=3, jumpy=False):
    """Its word is one of the tones. A jumpy one also hears it until its state has filled."""
    graph, weights = Graph(), np.zeros((frames, 40))
    for name, band in BANDS.items():
        weights[:, band] = (1 if name == pitch else -1) / frames
    x, logit, y = map(graph.tensor, "xly", ([1, frames, 40], [1, 1], [1, 1]))
    matrix = graph.tensor("weights", [1, weights.size], value=weights)
    inputs = [x, matrix, graph.tensor("bias", [1], value=[-5])]
    graph.operator("FULLY_CONNECTED", inputs, [logit], "FullyConnected")
    if jumpy:  # the state falls from 0 to -20, by a tenth of the rest in each run
        state, filled, raised, total = (graph.tensor(name, [1, 1]) for name in "sfrt")
        graph.graph.tensors[state].isVariable = True
        none, decay = (graph.tensor("w", [1, 1], value=[each]) for each in (0, 0.9))
        step, start = (graph.tensor("b", [1], value=[each]) for each in (-2, 20))
        graph.operator("RNN", [logit, none, decay, step, state], [filled], "RNN")
        graph.operator("ADD", [filled, start], [raised], "Add")
        graph.operator("ADD", [raised, logit], [total], "Add")
        logit = total
    graph.operator("LOGISTIC", [logit], [y])
    return graph.save(path, [x], [y])


def manifest(**changes):
    given = {"type": "micro", "wake_word": "Beep", "model": "./beep.tflite", "version": 2}
    return json.dumps({**given, "micro": V2, **changes}, indent=2)


def engine(model, **options):
    return {"plugin": "keyword-spotting", "model": model, "options": options}


def spot(client, name, audio, size=2**30, **how):
    heard, pcm = [], audio.tobytes()
    with KeywordSpotter(name, heard.append, client=client, **how) as spotter:
        for start in range(0, len(pcm), size):
            spotter.feed(pcm[start : start + size])
    return heard


BROKEN = {
    "html": ("<html>", "html.json is not a microWakeWord manifest: JSON is malformed"),
    "version": (manifest(version=3), r"Invalid value 3 - at `\$.version`"),
    "window": (manifest(micro=V1), "missing required field `sliding_window_size`"),
    "step": (manifest(micro={**V2, "feature_step_size": 15}), "15 - at .*feature_step_size"),
    "missing": (manifest(model="gone.tflite"), "gone.tflite"),
    "address": (manifest(model="https://example.org/a.tflite"), "download that file"),
    "other": (manifest(model="add.tflite"), r"40 features.*takes float32 of shape \(any, 4\)"),
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("micro")
    beep_model(folder / "beep.tflite")
    beep_model(folder / "single.tflite", frames=1)
    beep_model(folder / "jumpy.tflite", jumpy=True)
    add_constant(folder / "add.tflite")
    texts = {
        "v2": "\ufeff" + manifest().replace("\n", "\r\n"),
        "v1": manifest(version=1, micro=V1, model="single.tflite"),
        "jumpy": manifest(model="jumpy.tflite"),
        **{name: text for name, (text, _) in BROKEN.items()},
    }
    for name, text in texts.items():
        (folder / f"{name}.json").write_text(text)
    engines = {name: engine(folder / f"{name}.json") for name in texts}
    engines["quick"] = engine(folder / "v2.json", smoothing=1)
    engines["bare"] = engine(folder / "jumpy.tflite")
    engines["hop"] = engine(folder / "v2.json", hop=0.2)
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.mark.parametrize(("name", "hop"), [("v2", 480), ("v1", 320)])
def test_a_manifest_gives_the_phrase_and_the_step(client, name, hop):
    with client.prepare(name) as session:
        assert decode(session.prepared) == (16_000, hop, "Beep")
    heard = spot(client, name, tones("low", "high", "low", "high"), debounce=0)
    assert [each.label for each in heard] == ["Beep", "Beep"]
    assert [each.time for each in heard] == pytest.approx([1.65, 4.65], abs=0.1)
    assert spot(client, name, tones("low", "high", "low", "high"), 333) == heard


def test_a_stream_does_not_fire_while_the_state_fills_and_still_hears_an_early_word(client):
    assert spot(client, "jumpy", np.zeros(16_000, "int16")) == []
    (early,) = spot(client, "jumpy", np.r_[np.zeros(3200, "int16"), tones("high")])
    assert early.time == pytest.approx(0.35, abs=0.1)


def test_a_score_that_wavers_around_the_cut_off_is_one_utterance(client):
    audio = np.tile(np.r_[tones("high")[2000:7000], np.zeros(480, "int16")], 3)
    assert len(spot(client, "v2", audio, debounce=0)) == 1


@pytest.mark.parametrize(
    ("size", "wait", "late"), [(480, None, 0), (160, True, 0), (160, None, 0.06)]
)
def test_only_chunks_below_a_hop_are_gathered_and_not_for_long(client, size, wait, late):
    delays = []
    for start in range(0, 3 * 480, 480):
        heard, fed = [], 0
        audio = np.r_[np.zeros(start, "int16"), tones("high")]
        with KeywordSpotter("v2", heard.append, client=client, wait=wait) as spotter:
            while not heard:
                spotter.feed(audio[fed : (fed := fed + size)])
        delays.append(fed / 16_000 - heard[0].time)
    assert max(delays) - min(delays) == pytest.approx(late, abs=1e-6)
    assert min(delays) < 0.03


def test_a_check_leaves_a_stream_alone(tmp_path):
    def hears(checking):
        stream, heard = word.stream(0.9, 0), []
        for chunk in tones("low", "high").reshape(-1, 4800):
            heard += stream.hear(chunk.tobytes(), request)
            if checking:
                word.check()
        return heard

    beep_model(tmp_path / "beep.tflite", jumpy=True)
    (path := tmp_path / "beep.json").write_text(manifest())
    word = WakeWord(SimpleNamespace(model=path, model_source=path, open_model=opened), None)
    request = Request(1, 0, b"", PluginSession(1, 0, 0), None)
    assert hears(True) == hears(False) != []


def test_options_take_the_place_of_its_cut_off_and_window(client):
    audio = np.r_[np.zeros(8000, "int16"), tones("high")]
    (usual,), (quick,) = spot(client, "v2", audio), spot(client, "quick", audio)
    (eager,) = spot(client, "v2", audio, threshold=0.3)
    assert quick.time < eager.time < usual.time
    assert 0.3 < eager.score < 0.9 < usual.score


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((name, message) for name, (_, message) in BROKEN.items()),
        ("hop", "`hop` is not for"),
        ("bare", "give jumpy.json as the `model`"),
    ],
)
def test_a_manifest_that_does_not_fit_says_why(client, name, message):
    with pytest.raises(LoadFailed, match=message):
        client.prepare(name)


def test_the_model_that_it_names_changes_only_with_a_reload(tmp_path):
    def hears():
        return [int(each.time / 1.5) for each in spot(client, "beep", tones("low", "high"))]

    beep_model(tmp_path / "beep.tflite")
    (tmp_path / "beep.json").write_text(manifest())
    config = {"engines": {"beep": engine(tmp_path / "beep.json")}}
    with Service(config=config) as service, Client(service.dir) as client:
        assert hears() == [1]
        beep_model(tmp_path / "beep.tflite", "low")
        os.kill(worker_pid(client, "beep"), signal.SIGKILL)
        assert hears() == [1]
        assert inferd("reload", f"--dir={service.dir}").returncode == 0
        assert hears() == [0]


@pytest.fixture(scope="module")
def published(data):
    engines = {name: engine(data / f"public/voice/{name}.json") for name in WORDS}
    engines["eager"] = engine(data / "guesses/wake-at-start/alexa.json")
    npu = {"device": "ethos-u-emulator", "accelerator": "ethos-u65-256"}
    engines["emulated"] = {**engines["alexa"], **npu}
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.fixture
def listener(published):
    with Client(published.dir) as client:
        yield client


@pytest.fixture(scope="module")
def clips(data):
    files = sorted((data / "public/voice").glob("*.wav"))
    assert len(files) == 6
    return {file.stem: soundfile.read(file, dtype="int16")[0] for file in files}


@pytest.mark.parametrize("word", WORDS)
def test_detections_are_those_of_pymicro_wakeword(listener, data, clips, word):
    reference = pytest.importorskip("pymicro_wakeword")
    for name, audio in clips.items():
        model = reference.MicroWakeWord.from_config(data / f"public/voice/{word}.json")
        frames = reference.MicroWakeWordFeatures().process_streaming(audio.tobytes())
        above = np.array([*map(model.process_streaming, frames)][2::3], int)
        rises = 0.08 + 0.03 * np.flatnonzero(np.diff(above) == 1)
        heard = spot(listener, word, audio)
        assert bool(heard) == name.startswith(word)
        assert [each.time for each in heard] == pytest.approx(list(rises), abs=0.031)
        for size in (2560, 1001):
            assert spot(listener, word, audio, size) == heard


def test_a_word_at_the_very_end_is_heard(listener, clips):
    (whole,) = spot(listener, "alexa", clips["alexa_1"])
    (cut,) = spot(listener, "alexa", clips["alexa_1"][: int(16_000 * (whole.time - 0.12))])
    assert cut.label == "Alexa"


def test_a_low_cut_off_gives_no_word_at_the_start(listener, data):
    audio, _ = soundfile.read(data / "guesses/wake-at-start/clip.wav", dtype="int16")
    assert [round(each.time) for each in spot(listener, "eager", audio)] == [2]


def test_an_offset_costs_no_word(listener, clips):
    assert len(spot(listener, "alexa", clips["alexa_2"] // 16 - 4000)) == 1


def test_reset_forgets_half_a_word(listener, clips):
    pcm = clips["okay_nabu_2"].tobytes()

    def hear(part):
        with session.process(part) as result:
            return decode(result)

    with listener.prepare("okay_nabu") as session:
        first = hear(pcm)
        session.reset()
        assert hear(pcm[:36_000]) + hear(pcm[36_000:]) == first != ()
        session.reset()
        hear(pcm[:36_000])
        session.reset()
        assert hear(pcm[36_000:]) == ()


def test_the_command_line_takes_a_manifest(data):
    folder = data / "public/voice"
    clips = [folder / "okay_nabu_3.wav", folder / "alexa_1.wav"]
    done = inferd("run", folder / "okay_nabu.json", *clips, "--json")
    assert done.returncode == 0, done.stderr
    heard = [each["detections"] for each in json.loads(done.stdout)["results"]]
    assert [[word["label"] for word in each] for each in heard] == [["Okay Nabu"] * 2, []]


def test_a_picture_is_not_for_a_manifest(tmp_path):
    beep_model(tmp_path / "beep.tflite")
    (tmp_path / "beep.json").write_text(manifest())
    done = inferd("run", tmp_path / "beep.json", tmp_path / "cat.png")
    assert "cat.png is for image-classification, and engine 'beep' runs keyword" in done.stderr


def test_the_emulator_hears_what_the_cpu_hears(listener, clips):
    audio = clips["alexa_1"][:24_000]
    (wanted,), (heard,) = spot(listener, "alexa", audio), spot(listener, "emulated", audio)
    assert heard == pytest.approx(wanted, abs=0.031)
