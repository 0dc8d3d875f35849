import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

EXAMPLE = ROOT / "examples/camera"


@pytest.mark.skipif(not shutil.which("gst-launch-1.0"), reason="GStreamer is not installed")
def test_a_video_goes_through_the_cascade(data, tmp_path):
    vision, video = data / "public/vision", tmp_path / "my pets!.avi"
    film = "fdsrc ! jpegdec ! imagefreeze num-buffers=30 ! video/x-raw,framerate=1000/1 ! jpegenc"
    with (vision / "cats_and_dogs.jpg").open("rb") as picture:
        command = ["gst-launch-1.0", "-q", *film.split(), "!", "avimux", "!", "filesink"]
        subprocess.run([*command, f"location={video}"], stdin=picture, check=True)
    models = [vision / "coco_ssd_mobilenet_v1.tflite", vision / "mobilenet_v2_1.0_224_quant.tflite"]
    command = [sys.executable, EXAMPLE / "camera.py", *models, video, "--size", "600", "300"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert len(lines) < 30, "no frame was dropped"
    assert lines[-1]["frame"] == 29
    (corgi,) = [each for each in lines[-1]["things"] if abs(each["box"][0] - 302) < 10]
    assert "corgi" in corgi["kind"]
