import subprocess
import sys

from tests.support import ROOT


def run(script, folder, log=""):
    command = [sys.executable, "-W", "error::ResourceWarning", ROOT / "examples" / script]
    ended = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert (ended.returncode, ended.stderr.partition("): ")[2] or ended.stderr) == (0, log)
    return ended.stdout.splitlines()


def test_the_synchronous_example_measures_loudness(tmp_path):
    lines = run("sync_plugin/loudness_sdk.py", tmp_path)
    assert lines == ["a tone at half scale: -9.0 dB", "silence: -60.0 dB"]


def test_the_asynchronous_example_answers_every_request(tmp_path):
    log = "a call failed: the input must be an array of at least two samples\n"
    assert run("async_plugin/spectrum_sdk.py", tmp_path, log) == [
        "clip 0: 220 Hz",
        "clip 1: 440 Hz",
        "clip 2: 880 Hz",
        "clip 3: the input must be an array of at least two samples",
    ]
