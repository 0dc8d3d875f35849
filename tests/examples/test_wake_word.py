"""The C daemon, under the sanitizers."""

import os
import signal
import subprocess

import pytest

from inferd.sdk import Client, Service
from tests.support import ROOT, c, worker_pid
from tests.support.media import TONE_OPTIONS, tone_model, tones

EXAMPLE = ROOT / "examples/wake_word"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    return c.Library(tmp_path_factory, "sanitized").program(EXAMPLE / "wake_word.c")


@pytest.fixture(scope="module")
def service(daemon, tmp_path_factory):
    model = tone_model(tmp_path_factory.mktemp("tones") / "tones.tflite")
    engine = {"plugin": "keyword-spotting", "model": str(model), "options": TONE_OPTIONS}
    with Service(config={"engines": {"kws": engine}}) as service:
        yield service


def environment(service):
    return {**c.ENVIRONMENT, "INFERD_DIR": str(service.dir)}


def test_it_rides_out_a_killed_worker_and_a_killed_server(daemon, service):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)

    def hears(name):
        program.stdin.write(tones(name).tobytes())
        program.stdin.flush()
        # The rest of the tone before may be heard again, by a new worker.
        return any(line.split()[0].decode() == name for line in program.stdout)

    def is_told(words):
        return words in next(line for line in program.stderr if b"listening on" in line)

    with (
        Client(service.dir) as client,
        subprocess.Popen([*daemon, "kws"], env=environment(service), **pipes) as program,
    ):
        try:
            assert hears("low")
            os.kill(worker_pid(client, "kws"), signal.SIGKILL)
            assert is_told(b"the worker of engine 'kws' was killed by SIGKILL")
            assert hears("high")
            os.kill(client.status()["server"]["pid"], signal.SIGKILL)
            assert is_told(b"the server has stopped or died")
            assert hears("low")
            program.communicate()
            assert program.returncode == 0
        finally:
            program.kill()


def test_an_unknown_engine_ends_it(daemon, service):
    how = {"env": environment(service), "input": bytes(100_000), "capture_output": True}
    done = subprocess.run([*daemon, "kwz"], check=False, **how)
    assert (done.returncode, done.stderr.count(b"there is no engine 'kwz'")) == (1, 1)


def test_it_hears_recorded_words(daemon, data, tmp_path):
    (tmp_path / "inferd.toml").write_bytes((EXAMPLE / "inferd.toml").read_bytes())
    (tmp_path / "kws_ref_model.tflite").symlink_to(data / "models/kws_ref_model.tflite")
    pcm = (data / "inputs/kws/right_left_up.wav").read_bytes()[44:]
    with Service(config=tmp_path / "inferd.toml") as service:
        heard = c.run(*daemon, "kws", env=environment(service), input=pcm)
    assert heard.split()[::2] == [b"right", b"left", b"up"]


def test_it_hears_the_phrase_of_a_manifest(daemon, data):
    engine = {"plugin": "keyword-spotting", "model": data / "public/voice/okay_nabu.json"}
    pcm = (data / "public/voice/okay_nabu_2.wav").read_bytes()[44:]
    with Service(config={"engines": {"nabu": engine}}) as service:
        heard = c.run(*daemon, "nabu", env=environment(service), input=pcm)
    assert heard.split()[:-1] == [b"Okay", b"Nabu"]
