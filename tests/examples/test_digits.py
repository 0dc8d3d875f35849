import re
import subprocess
import sys

from tests.support import ROOT


def test_the_demo_classifies_from_two_processes_and_recovers(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")  # on busy cores, threads wait for each other
    command = [sys.executable, ROOT / "examples/digits/demo.py"]
    said = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    scores = dict(re.findall(r"process (\d+) over \w+: (\d+) of 180", said))
    assert len(scores) == 2
    assert all(int(right) > 168 for right in scores.values())
    assert "on_service_dead: the worker of engine 'digits' was killed by SIGKILL" in said
    assert re.search(r"reads a (\d) as \1", said)
    assert "0 buffers are live" in said
