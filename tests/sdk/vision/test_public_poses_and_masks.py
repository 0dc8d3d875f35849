"""MoveNet and DeepLab against their publishers' references, through the service."""

import asyncio
import json

import numpy as np
import pytest
from PIL import Image

from inferd.sdk import InvalidInput, Service, decode
from inferd.sdk.vision import ImageSegmenter, PoseEstimator, reports, to_frame
from tests.support import inferd

MOVENET = "public/vision/movenet_single_pose_lightning_ptq.tflite"
SQUAT, DEEPLAB = "tasks/squat.bmp", "tasks/deeplabv3.tflite"
RIDER = "tasks/segmentation_input_rotation0.jpg"


@pytest.fixture(scope="module")
def service(data):
    engines = {
        "poses": {"plugin": "pose-estimation", "model": data / MOVENET},
        "masks": {"plugin": "image-segmentation", "model": data / DEEPLAB},
    }
    with Service(config={"engines": engines}) as service:
        yield service


def test_movenet_gives_corals_keypoints(client, data):
    """The reference is of the stretched picture, and padding moves the keypoints a little."""
    frame = to_frame(data / SQUAT)
    fractions = np.loadtxt(data / "tasks/movenet_reference.csv", delimiter=",", skiprows=1)[:, 4:]
    with PoseEstimator("poses", client=client) as estimator:
        (pose,) = estimator.estimate(frame)
        assert estimator.submit(frame).result() == [pose]
        assert asyncio.run(estimator.estimate_async(frame, threshold=0.99)) == []
        assert estimator.estimate(np.zeros((99, 99), "uint8")) == []
    misses = np.array(pose.keypoints)[:, :2] - fractions * (frame.width, frame.height)
    assert np.median(np.hypot(*misses.T)) < 10


def test_deeplab_gives_the_golden_mask_at_any_size(client, data):
    golden = to_frame(data / "tasks/segmentation_golden_rotation0.png").data[..., 0] // 10
    pixels = to_frame(data / RIDER).data
    with ImageSegmenter("masks", client=client) as segmenter:
        classes, labels = segmenter.segment(data / RIDER)
        large = segmenter.submit(pixels.repeat(3, axis=0).repeat(5, axis=1)).result().classes
        again = asyncio.run(segmenter.segment_async(pixels)).classes
    assert (labels[15], len(labels)) == ("person", 21)
    assert (classes != golden).mean() < 0.01
    np.testing.assert_array_equal(large, classes.repeat(3, axis=0).repeat(5, axis=1))
    np.testing.assert_array_equal(again, classes)


def test_the_plugins_make_reports_and_refuse_keywords_that_they_lack(client, data):
    def reported(session, picture):
        with client.encode(*to_frame(data / picture).values()) as request:
            return decode(session.process(request, operation=reports.OPERATION))

    with client.prepare("masks") as masks, client.prepare("poses") as poses:
        report, classes = reported(masks, RIDER)
        assert sum(each["pixels"] for each in report["segments"]) == classes.size
        (pose,) = reported(poses, SQUAT)[0]["poses"]
        assert np.shape(pose["keypoints"]) == (17, 3)
        with pytest.raises(InvalidInput, match="unknown field `classes`"):
            poses.infer(*to_frame(data / SQUAT).values(classes=[0]))


def test_the_command_shows_and_draws_a_pose(data, tmp_path):
    done = inferd("run", data / MOVENET, data / SQUAT, "--json", "--draw", tmp_path / "a.png")
    assert done.returncode == 0, done.stderr
    (pose,) = json.loads(done.stdout)["results"][0]["poses"]
    x, y, _ = pose["keypoints"][13]
    with Image.open(tmp_path / "a.png") as drawn:
        assert drawn.getpixel((round(x), round(y))) == (255, 255, 255)


def test_the_command_shows_and_draws_a_mask(data, tmp_path):
    done = inferd("run", data / DEEPLAB, data / RIDER, "--draw", tmp_path / "a.png")
    assert done.returncode == 0, done.stderr
    pixels = {line.split()[2]: int(line.split()[0]) for line in done.stdout.splitlines()[1:]}
    changed = (to_frame(tmp_path / "a.png").data != to_frame(data / RIDER).data).any(axis=2)
    assert list(pixels) == ["background", "person", "horse"]
    assert changed.sum() == pytest.approx(pixels["person"] + pixels["horse"], rel=0.02)
