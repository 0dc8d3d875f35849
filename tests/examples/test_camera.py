import json
import subprocess
import sys

from tests.support import ROOT, gstreamer

EXAMPLE = ROOT / "examples/camera"


def test_a_video_goes_through_the_cascade(data, tmp_path, tmp_path_factory):
    element, vision = gstreamer.Element(tmp_path_factory), data / "public/vision"
    source = "fdsrc ! jpegdec ! videoscale ! video/x-raw,width=600,height=300 ! imagefreeze"
    with (vision / "cats_and_dogs.jpg").open("rb") as picture:
        video = element.film(tmp_path / "my pets!.avi", f"{source} num-buffers=3", stdin=picture)
    models = [vision / "coco_ssd_mobilenet_v1.tflite", vision / "mobilenet_v2_1.0_224_quant.tflite"]
    command = [sys.executable, EXAMPLE / "camera.py", *models, video]
    done = subprocess.run(command, env=element.env, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    lines = [json.loads(line) for line in done.stdout.splitlines()]
    assert [line["frame"] for line in lines] == [0, 1, 2]
    (corgi,) = [each for each in lines[-1]["things"] if abs(each["box"][0] - 302) < 10]
    assert "corgi" in corgi["kind"]
