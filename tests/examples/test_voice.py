import shutil
import subprocess
import sys

import numpy as np
import pytest
import soundfile

from inferd.sdk import InvalidInput, Service
from tests.support import ROOT


@pytest.fixture(scope="module")
def example(data, tmp_path_factory):
    folder = shutil.copytree(ROOT / "examples/voice", tmp_path_factory.mktemp("voice") / "voice")
    for model in (data / "public/voice").glob("*.onnx"):
        (folder / model.name).symlink_to(model)
    return folder


@pytest.fixture(scope="module")
def service(example):
    with Service(config=example / "inferd.toml") as service:
        yield service


def chunks(data, name):
    audio, _ = soundfile.read(data / f"public/voice/{name}.wav", dtype="int16")
    return audio[:32_000].reshape(-1, 1280)


def test_both_clips_are_speech_and_one_is_the_word(client, data):
    with client.prepare("voice") as one, client.prepare("voice") as other:
        pairs = zip(chunks(data, "alexa_1"), chunks(data, "okay_nabu_2"), strict=True)
        alexa, nabu = np.array([(one.infer(a), other.infer(b)) for a, b in pairs]).swapaxes(0, 1)
        assert (alexa.max(axis=0) > 0.9).all()
        assert nabu[:, 0].max() > 0.9 > 0.1 > nabu[:, 1].max()
        assert (alexa[:3] < 0.5).all()
        other.reset()
        np.testing.assert_array_equal([*map(other.infer, chunks(data, "alexa_1"))], alexa)
        with pytest.raises(InvalidInput, match="1280 int16 samples"):
            one.infer(np.zeros(1280, "float32"))


def test_the_program_prints_what_it_hears(example, data):
    command, pcm = [sys.executable, example / "listen.py"], chunks(data, "alexa_2").tobytes()
    done = subprocess.run(command, input=pcm, capture_output=True, check=True)
    assert done.stdout.split()[2::3] == [b"speech", b"wake"]
