"""A classifier's labels and features are never assumed, and one utterance is one detection."""

import json
import zipfile

import numpy as np
import pytest
import soundfile

from inferd.sdk import Client, LoadFailed, Service
from inferd.sdk.kws import KeywordSpotter
from tests.support.media import PITCHES, TONE_OPTIONS, tone_model, tones
from tests.support.tflite import Graph

ARMS_WORDS = "_silence_ _unknown_ yes no up down left right on off stop go"


def engine(model, **options):
    return {"plugin": "keyword-spotting", "model": model, "options": options}


def noted(path, **notes):
    with zipfile.ZipFile(tone_model(path), "a") as archive:
        archive.writestr("metadata.json", json.dumps(notes))
    return path


def lookalike(path):
    """It has the shapes of MLPerf Tiny's model."""
    graph = Graph()
    x, logits, y = map(graph.tensor, "xly", ([1, 49, 10, 1], [1, 12], [1, 12]))
    weights = graph.tensor("weights", [12, 490], value=np.eye(12, 490))
    graph.operator("FULLY_CONNECTED", [x, weights, -1], [logits], "FullyConnected")
    graph.operator("SOFTMAX", [logits], [y], "Softmax", beta=1.0)
    return graph.save(path, [x], [y])


def heard(client, name, *audio, **how):
    detections = []
    with KeywordSpotter(name, detections.append, client=client, **how) as spotter:
        spotter.feed(np.concatenate(audio).astype("int16"))
    return [each.label for each in detections]


def hum(seconds, pitch="low", level=12_000):
    return level * np.sin(2 * np.pi * PITCHES[pitch] * np.arange(int(seconds * 16_000)) / 16_000)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifiers")
    same, names = lookalike(folder / "kws_ref_model.tflite"), ["do", "la", "silence"]
    engines = {
        "tones": engine(tone_model(folder / "tones.tflite"), **TONE_OPTIONS),
        "bare": engine(same),
        "only-labels": engine(same, labels=ARMS_WORDS.split()),
        "noted": engine(noted(folder / "a.tflite", names=names, features={"gain": "peak"})),
        "misspelt": engine(noted(folder / "b.tflite", names=names, features={"gian": "none"})),
    }
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("bare", r"give the option `labels`, .*\(12\), and the option `features`"),
        ("only-labels", "give the option `features`"),
        ("misspelt", "metadata cannot be used .*unknown field `gian`"),
    ],
)
def test_neither_shapes_nor_a_name_make_a_model_mlperf_tinys(client, name, message):
    with pytest.raises(LoadFailed, match=message):
        client.prepare(name)


def test_a_file_may_state_its_labels_and_features(client):
    assert heard(client, "noted", tones("low", "high")) == ["do", "la"]


@pytest.mark.parametrize("debounce", [0, 1])
@pytest.mark.parametrize("seconds", [0.6, 1.3, 4])
def test_one_sound_is_one_detection_however_long(client, seconds, debounce):
    assert heard(client, "tones", hum(seconds), debounce=debounce) == ["low"]


def test_a_word_that_is_said_again_is_heard_again_although_its_score_stays_high(client):
    assert heard(client, "tones", *[hum(0.8), np.zeros(3200)] * 3) == ["low"] * 3


def test_a_quiet_word_is_heard_after_a_loud_one(client):
    audio = hum(0.6), np.zeros(1600), hum(0.6, "high", 1000)
    assert heard(client, "tones", *audio, debounce=0) == ["low", "high"]


def test_published_models_on_recorded_words(data):
    def clip(path):
        return soundfile.read(data / path, dtype="int16")[0]

    arm, features = data / "guesses/assumed-keywords/ds_cnn_s.tflite", {"frame_length": 640}
    engines = {
        "mlperf": engine(data / "models/kws_ref_model.tflite"),
        "assumed": engine(arm),
        "arm": engine(arm, labels=ARMS_WORDS.split(), features={**features, "gain": "none"}),
    }
    stop = clip("inputs/kws/yes_no_go_stop.wav")[48_000:]
    with Service(config={"engines": engines}) as service, Client(service.dir) as client:
        with pytest.raises(LoadFailed, match="`labels`"):
            client.prepare("assumed")
        for name in ("mlperf", "arm"):
            words = heard(client, name, clip("inputs/kws/right_left_up.wav"))
            assert words == ["right", "left", "up"]
            assert heard(client, name, clip("guesses/word-twice/clip.wav")) == ["go"]
            assert heard(client, name, stop, debounce=0) == ["stop"]  # whose end sounds like "up"
