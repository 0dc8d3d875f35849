"""Each pose head gives keypoints in the caller's pixels. The steps run in this process."""

import json

import numpy as np
import pytest
from PIL import Image

from inferd.sdk import LoadFailed
from inferd.sdk.vision import to_frame
from tests.support import inferd
from tests.support.detectors import (
    HEIGHT,
    PADDED,
    SQUARE,
    THINGS,
    WIDTH,
    constant_onnx,
    constant_tflite,
    onnx_of,
    with_keypoints,
    yolo_output,
)

WHOLE = np.array([WIDTH, HEIGHT])
OFFSETS = np.random.default_rng(0).uniform(-4, 4, (21, 2))  # from a box's centre, in the input
CENTRES = (THINGS[:2, :2] + THINGS[:2, 2:4]) / 2


def assert_poses(found, count=21, point_scores=(0.8, 0.8)):
    np.testing.assert_allclose([each.score for each in found], THINGS[:2, 4], atol=1e-5)
    np.testing.assert_allclose([each.box for each in found], PADDED[:2], atol=0.01)
    points = np.array([each.keypoints for each in found])
    wanted = (CENTRES[:, None] + OFFSETS[:count] - [16, 0]) * 10
    np.testing.assert_allclose(points[..., :2], wanted, atol=0.01)
    np.testing.assert_allclose(points[..., 2].T, [point_scores] * count, atol=1e-5)


@pytest.mark.parametrize(("count", "classes"), [(17, 1), (21, 1), (4, 3)])
def test_yolo_shows_its_keypoints_without_metadata(poser, tmp_path, count, classes):
    pixels, fractions = (yolo_output("yolov8", classes, each) for each in (False, True))
    outputs = [
        with_keypoints(pixels, OFFSETS[:count]),
        with_keypoints(fractions, OFFSETS[:count] / WHOLE),
        with_keypoints(fractions, OFFSETS[:count] / WHOLE, unit=WHOLE),
    ]
    for at, output in enumerate(outputs):
        assert_poses(
            poser(constant_tflite(tmp_path / f"{at}.tflite", output)).estimate(SQUARE), count
        )


def test_a_keypoint_with_no_score_takes_that_of_its_pose(poser, tmp_path):
    output = with_keypoints(yolo_output("yolov8", 1), OFFSETS, scores=())
    assert_poses(poser(constant_onnx(tmp_path / "a.onnx", output)).estimate(SQUARE), 21, (0.9, 0.6))


@pytest.mark.parametrize("box_unit", [(1, 1), (WIDTH, HEIGHT)])
def test_finished_poses_need_the_number_of_their_keypoints(poser, tmp_path, box_unit):
    points = np.dstack([CENTRES[:, None] + OFFSETS, np.full((2, 21), 0.8)]).reshape(2, -1)
    output = np.hstack([THINGS[:2] / (*box_unit * 2, 1, 1), points])[None]
    notes = {"stride": 32, "task": "pose", "end2end": True}
    model = constant_onnx(tmp_path / "a.onnx", output, kpt_shape=[21, 3], **notes)
    assert_poses(poser(model).estimate(SQUARE))
    with pytest.raises(LoadFailed, match="`kpt_shape`"):
        poser(constant_onnx(tmp_path / "b.onnx", output, **notes))


def movenet_points():
    places = (CENTRES[:, None] + OFFSETS[:17]) / WHOLE
    return np.dstack([places[..., ::-1], np.full((2, 17), 0.8)]).astype(np.float32)


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float32"])
def test_movenet_for_one_person(poser, tmp_path, dtype):
    inputs = {"x": (dtype, (1, HEIGHT, WIDTH, 3))}
    step = poser(onnx_of(tmp_path / "a.onnx", inputs, {"y": movenet_points()[None, :1]}))
    assert (step.family, step.input.range) == ("movenet", (0, 255))
    part = to_frame(np.zeros((500, 900), "uint8")).crop((300, 100, 620, 420))
    ((score, box, keypoints),) = step.estimate(part)
    wanted = (CENTRES[0] + OFFSETS[:17] - [16, 0]) * 10 + [300, 100]
    np.testing.assert_allclose([(each.x, each.y) for each in keypoints], wanted, atol=0.01)
    assert [score, *box] == pytest.approx([0.8, *wanted.min(axis=0), *wanted.max(axis=0)])
    assert step.estimate(part, threshold=0.9) == []


@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_movenet_for_six(poser, tmp_path, dtype):
    output, boxes = np.zeros((1, 6, 56)), THINGS[:2, [1, 0, 3, 2]] / ([HEIGHT, WIDTH] * 2)
    output[0, [3, 1]] = np.hstack([movenet_points().reshape(2, -1), boxes, THINGS[:2, 4:5]])
    inputs = {"x": (dtype, (1, "height", "width", 3))}
    model = onnx_of(tmp_path / "a.onnx", inputs, {"y": np.float32(output)})
    step = poser(model, size=[WIDTH, HEIGHT])
    assert_poses(step.estimate(SQUARE), 17)
    assert len(step.estimate(SQUARE, max_results=1)) == 1


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (yolo_output("yolov8", 52), "no keypoints that follow its grid"),
        (with_keypoints(yolo_output("yolov8", 1), OFFSETS, (-3,)), "gave a score of -3"),
        (with_keypoints(yolo_output("yolov8", 1), OFFSETS, (0, 0)), "not each an x, a y and"),
        (with_keypoints(yolo_output("yolov8", 1), OFFSETS, unit=0.25), "neither pixels nor"),
        (movenet_points()[None, :1] * [192, 192, 1], "its keypoints are not fractions"),
        (np.zeros((1, 9, 9, 17)), "no value of the option `head` fits"),
    ],
)
def test_other_outputs_are_refused(poser, tmp_path, output, why):
    with pytest.raises(LoadFailed, match=why):
        poser(constant_tflite(tmp_path / "a.tflite", output))


def test_run_takes_the_plugin_for_a_file_that_does_not_state_its_task(detector, tmp_path):
    model = constant_tflite(tmp_path / "a.tflite", with_keypoints(yolo_output("yolov8"), OFFSETS))
    with pytest.raises(LoadFailed, match="the plugin pose-estimation"):
        detector(model)
    Image.new("L", (320, 320)).save(picture := tmp_path / "a.png")
    done = inferd("run", model, picture, "--json", "--set", "plugin=pose-estimation")
    (result,) = json.loads(done.stdout)["results"]
    assert [len(each["keypoints"]) for each in result["poses"]] == [21, 21]
