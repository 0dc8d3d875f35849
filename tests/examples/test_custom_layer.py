import shutil
import subprocess
import sys

from tests.support import ROOT


def test_a_custom_operator_between_two_convolutions_agrees_with_numpy(tmp_path):
    folder = shutil.copytree(ROOT / "examples/custom_layer", tmp_path / "example")
    ended = subprocess.run([sys.executable, folder / "demo.py"], capture_output=True, text=True)
    assert ended.stdout.splitlines() == [
        "edges: litert+SoftClip agrees with numpy",
        "edges-reference: litert-reference+SoftClip agrees with numpy",
    ], ended.stderr
