"""Each family of detectors is told apart and decoded. The steps run in this process."""

import cv2
import numpy as np
import pytest

from inferd.sdk import InvalidInput, LoadFailed, PluginError
from inferd.sdk.vision import to_frame
from inferd.sdk.vision.steps import suppress
from tests.support.detectors import (
    CELLS,
    THINGS,
    constant_onnx,
    constant_tflite,
    ssd,
    with_notes,
    yolo_output,
)

# Padded, it has a tenth of its size, and 16 pixels of the input on either side.
SQUARE = to_frame(np.zeros((320, 320), "uint8"))
PADDED = (THINGS[:, :4] - [16, 0, 16, 0]) * 10
STRETCHED = THINGS[:, :4] * [5, 10, 5, 10]

FAMILIES = ["yolov5", "yolov8", "end-to-end"]


def assert_finds(found, boxes, class_ids=(1, 0), within=0.01):
    assert [each.class_id for each in found] == list(class_ids)
    np.testing.assert_allclose([each.box for each in found], boxes[:2], atol=within)
    np.testing.assert_allclose([each.score for each in found], THINGS[:2, 4], atol=0.01)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_yolo_head_in_each_export(detector, tmp_path, family):
    pixels, fractions = yolo_output(family), yolo_output(family, fractions=True)
    models = [
        constant_onnx(tmp_path / "a.onnx", pixels),
        constant_onnx(tmp_path / "free.onnx", pixels, free=True, stride=32, imgsz=[32, 64]),
        constant_tflite(tmp_path / "a.tflite", fractions),
        constant_tflite(tmp_path / "pixels.tflite", pixels),
        constant_tflite(tmp_path / "int8.tflite", fractions, scale=1 / 255),
    ]
    for model in models:
        step = detector(model)
        assert (step.family, step.input.range) == (family, (0, 1))
        assert_finds(step.detect(SQUARE), PADDED, within=2 if "int8" in model.name else 0.01)


@pytest.mark.parametrize("family", ["yolov5", "yolov8"])
@pytest.mark.parametrize("classes", [1, 80, CELLS - 4, 600])
def test_any_number_of_classes(detector, tmp_path, family, classes):
    step = detector(constant_tflite(tmp_path / "a.tflite", yolo_output(family, classes)))
    assert len(step.labels) == classes
    assert_finds(step.detect(SQUARE), PADDED, (1 % classes, 0))


def test_yolo_is_padded_with_grey(detector, tmp_path):
    step = detector(constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8")))
    row = step.input.tensor(SQUARE)[0, 0, :, 0] * 255
    np.testing.assert_allclose(row, [114] * 16 + [0] * 32 + [114] * 16, atol=0.01)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1), (0, 2, 1, 3)])
def test_an_ssd_with_its_outputs_in_any_order(detector, tmp_path, order):
    (tmp_path / "labels.txt").write_text("???\ncat\ndog\n")
    found = detector(ssd(tmp_path / "a.tflite", order), labels="labels.txt").detect(SQUARE)
    assert_finds(found, STRETCHED)
    assert [each.label for each in found] == ["dog", "cat"]


def test_an_ssd_says_how_many_labels_it_needs(detector, tmp_path):
    with pytest.raises(LoadFailed, match="scores 2 classes, and there are 1 labels"):
        detector(ssd(tmp_path / "a.tflite", range(4)), labels=["cat"])


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)])
def test_an_ssd_without_the_operator_needs_the_option(detector, tmp_path, order):
    boxes = THINGS[None, :, [1, 0, 3, 2]] / [32, 64, 32, 64]
    outputs = [boxes, THINGS[None, :, 5], THINGS[None, :, 4], [2]]
    model = constant_tflite(tmp_path / "a.tflite", *(outputs[at] for at in order))
    with pytest.raises(LoadFailed, match="set the option `head`"):
        detector(model)
    with pytest.raises(LoadFailed, match="Set the option `range`"):
        detector(model, head="ssd")
    assert_finds(detector(model, head="ssd", range=[-1, 1]).detect(SQUARE), STRETCHED)


def centred(output):
    """As RT-DETR has its rows."""
    starts, ends = output[..., :2], output[..., 2:4]
    return np.concatenate([(starts + ends) / 2, ends - starts, output[..., 4:]], axis=2)


@pytest.mark.parametrize(
    ("output", "notes"),
    [
        (np.zeros((1, CELLS, 85)), {}),  # YOLOX
        (np.zeros((1, CELLS, 6)), {}),
        (np.zeros((1, 56, CELLS)), {}),  # a pose model
        (np.zeros((1, 20, CELLS)), {"task": "obb"}),
        (np.zeros((1, 84, CELLS + 1)), {}),
        (np.zeros((1, 300, 6)), {}),
        (np.zeros((1, 85, 4, 8)), {}),
        (centred(yolo_output("end-to-end")), {}),
        (yolo_output("end-to-end")[..., [0, 1, 2, 3, 5, 4]], {}),
        (yolo_output("end-to-end"), {"task": "detect", "head": "RTDETRDecoder"}),
    ],
)
def test_a_head_that_could_be_another_is_refused(detector, tmp_path, output, notes):
    model = with_notes(constant_tflite(tmp_path / "a.tflite", output), **notes)
    with pytest.raises(LoadFailed, match="set the option `head`"):
        detector(model)


def test_the_option_or_the_metadata_settles_it(detector, tmp_path):
    turned = constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8").transpose(0, 2, 1))
    assert_finds(detector(turned, head="yolov8").detect(SQUARE), PADDED)
    padded = np.pad(THINGS[None, :2], [(0, 0), (0, 298), (0, 0)])
    notes = {"stride": 32, "args": {"nms": True}, "names": {0: "cat", 1: "dog"}}
    found = detector(constant_onnx(tmp_path / "a.onnx", padded, **notes)).detect(SQUARE)
    assert_finds(found, PADDED)
    assert [each.label for each in found] == ["dog", "cat"]


def test_scores_that_mean_nothing_are_no_result(detector, tmp_path):
    with pytest.raises(LoadFailed, match="leave nothing of a score"):
        detector(constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8"), scale=2.5))
    for factor in (9, np.nan):
        step = detector(constant_tflite(tmp_path / "b.tflite", yolo_output("yolov8") * factor))
        with pytest.raises(PluginError, match="gave a score of"):
            step.detect(SQUARE)


def test_the_threshold_the_filter_and_the_limit(detector, tmp_path):
    model = constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8"))

    def scores(step, **question):
        return [round(each.score, 2) for each in step.detect(SQUARE, **question)]

    step = detector(model, labels=["cat", "dog"], threshold=0.05, classes=["cat"], max_results=1)
    assert scores(step) == [0.6]
    assert scores(step, max_results=9) == [0.6, 0.1]
    assert scores(step, max_results=9, classes=[0, "dog"], threshold=0.2) == [0.9, 0.6]
    assert scores(step, threshold=0.95) == []
    assert scores(detector(model, iou=0.95)) == [0.9, 0.6, 0.5]
    with pytest.raises(InvalidInput, match="no class 'cow'"):
        scores(step, classes=["cow"])
    with pytest.raises(LoadFailed, match="no class 2; see the option `classes`"):
        detector(model, classes=[2])


def test_boxes_in_a_region_are_in_the_pixels_of_the_whole_frame(detector, tmp_path):
    step = detector(constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8")))
    part = to_frame(np.zeros((500, 900), "uint8")).crop((300, 100, 620, 420))
    assert_finds(step.detect(part), np.add(PADDED, [300, 100, 300, 100]))


@pytest.mark.parametrize("seed", range(5))
def test_suppression_agrees_with_opencv(seed):
    random = np.random.default_rng(seed)
    starts, sizes = random.uniform(0, 100, (200, 2)), random.uniform(5, 60, (200, 2))
    scores, classes = random.random(200), random.integers(0, 3, 200)
    corners, rectangles = np.hstack([starts, starts + sizes]), np.hstack([starts, sizes])
    assert suppress(corners, scores, 0.3) == list(cv2.dnn.NMSBoxes(rectangles, scores, 0, 0.3))
    wanted = list(cv2.dnn.NMSBoxesBatched(rectangles, scores, classes, 0, 0.5))
    assert suppress(corners, scores, 0.5, classes, limit=50) == wanted[:50]
    assert suppress([], []) == []
