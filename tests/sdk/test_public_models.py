"""MLPerf Tiny's models on real recordings and photographs, on each device."""

import numpy as np
import pytest
import soundfile
import soxr
from PIL import Image

from inferd.sdk import Client, Service
from inferd.sdk.kws import KeywordSpotter
from inferd.sdk.vision import Frame, ImageClassifier
from tests.support.media import nv12

CIFAR_10 = "airplane automobile bird cat deer dog frog horse ship truck"
DEVICES = {"cpu": {}, "ethos-u-emulator": {"accelerator": "ethos-u65-256"}}
WORDS = ["right", "left", "up"]


@pytest.fixture(scope="module")
def service(data):
    engines = {}
    for device, settings in DEVICES.items():
        engines[f"kws-{device}"] = {
            "plugin": "keyword-spotting",
            "model": data / "models/kws_ref_model.tflite",
            "device": device,
            **settings,
        }
        engines[f"resnet-{device}"] = {
            "plugin": "image-classification",
            "model": data / "models/pretrainedResnet_quant.tflite",
            "options": {"labels": CIFAR_10.split()},
            "device": device,
            **settings,
        }
    with Service(config={"engines": engines}) as service:
        yield service


@pytest.fixture
def client(service):
    with Client(service.dir, timeout=100) as client:
        yield client


@pytest.fixture
def speech(data):
    return soundfile.read(data / "inputs/kws/right_left_up.wav", dtype="int16")[0]


@pytest.mark.parametrize(("device", "tries"), [("cpu", 20), ("ethos-u-emulator", 2)])
def test_three_words_are_heard_after_any_silence(client, speech, device, tries):
    heard = []
    with KeywordSpotter(f"kws-{device}", heard.append, client=client) as spotter:
        for silence in np.random.default_rng(0).integers(0, 20_000, tries):
            spotter.feed(np.zeros(silence, "int16"))
            spotter.feed(speech)
            spotter.finish()
    assert [each.label for each in heard] == WORDS * tries


@pytest.mark.parametrize(
    ("name", "subtype", "rate"),
    [("a.wav", "PCM_16", 8000), ("a.wav", "FLOAT", 44_100), ("a.flac", "PCM_24", 48_000)],
)
def test_and_in_any_ordinary_file(client, speech, tmp_path, name, subtype, rate):
    audio, heard = soxr.resample(speech / 32768, 16_000, rate), []
    soundfile.write(tmp_path / name, np.column_stack([audio, audio / 2]), rate, subtype)
    with KeywordSpotter("kws-cpu", heard.append, client=client) as spotter:
        spotter.feed_file(tmp_path / name)
    assert [each.label for each in heard] == WORDS


@pytest.mark.parametrize("device", DEVICES)
def test_the_cat_is_a_cat(client, data, device):
    path = data / "inputs/ic/cat_32.png"
    with Image.open(path) as image:
        frame = Frame(nv12(np.asarray(image.resize((640, 480)))), "nv12", 640, 480)
    with ImageClassifier(f"resnet-{device}", client=client) as classifier:
        assert [classifier.classify(each)[0].label for each in (path, frame)] == ["cat", "cat"]
