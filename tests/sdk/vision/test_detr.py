"""The DETR family, in the three forms that its exports have."""

import numpy as np
import pytest
from onnx import TensorProto
from onnx.helper import make_node

from inferd.sdk import LoadFailed
from tests.support.detectors import (
    PICTURE,
    SQUARE,
    STRETCHED,
    THINGS,
    assert_finds,
    centred,
    constant_onnx,
    onnx_of,
    yolo_output,
)

ROWS = np.float32(centred(yolo_output("end-to-end")))
BOXES, SCORES, CLASSES = ROWS[..., :4], ROWS[..., 4], ROWS[..., 5].astype(np.int64)
RT_DETR = {"stride": 32, "task": "detect", "description": "Ultralytics rt-detr-l model"}


def by_class(classes, others=0.001):
    return np.where(np.eye(classes)[CLASSES], SCORES[..., None], others).astype(np.float32)


@pytest.mark.parametrize("classes", [None, 2, 80])
def test_one_table_as_ultralytics_exports_it(detector, tmp_path, classes):
    table = np.concatenate([BOXES, by_class(classes)], axis=2) if classes else ROWS
    step = detector(constant_onnx(tmp_path / "a.onnx", table, **RT_DETR))
    assert (step.family, step.input.range) == ("detr-table", (0, 1))
    assert_finds(step.detect(SQUARE), STRETCHED)


def test_the_advice_for_a_bare_table_gives_right_answers(detector, tmp_path):
    model = constant_onnx(tmp_path / "a.onnx", ROWS)
    with pytest.raises(LoadFailed, match='set the option `head` to "detr-table" only') as refusal:
        detector(model)
    assert "end-to-end" not in str(refusal.value)
    assert_finds(detector(model, head="detr-table").detect(SQUARE), STRETCHED)
    with pytest.raises(LoadFailed, match="its boxes end before they start"):
        detector(model, head="end-to-end")


def test_corners_are_not_taken_for_centres(detector, tmp_path):
    model = constant_onnx(tmp_path / "a.onnx", yolo_output("end-to-end", fractions=True), **RT_DETR)
    with pytest.raises(LoadFailed, match="its file names: its boxes are not centres and sizes"):
        detector(model)


@pytest.mark.parametrize(
    ("table", "why"),
    [
        (yolo_output("yolov5", fractions=True), "follow a grid"),
        (yolo_output("yolox") * [1, 1, -0.1, -0.1, 1, 1, 1], "not centres and sizes as fractions"),
        (ROWS[:, ::-1], "could be a class, or the score of a second class"),
    ],
)
def test_other_tables_are_refused_though_named(detector, tmp_path, table, why):
    with pytest.raises(LoadFailed, match=why):
        detector(constant_onnx(tmp_path / "a.onnx", table), head="detr-table")


@pytest.mark.parametrize(("unit", "why"), [(1, "not in pixels"), (640, "outside the picture")])
def test_ranked_boxes_must_be_in_the_pixels_that_were_asked_for(detector, tmp_path, unit, why):
    boxes = np.float32(yolo_output("end-to-end", fractions=True)[..., :4] * unit)
    inputs = {**PICTURE, "orig_target_sizes": ("int64", (1, 2))}
    outputs = {"labels": CLASSES, "boxes": boxes, "scores": SCORES}
    with pytest.raises(LoadFailed, match=why):
        detector(onnx_of(tmp_path / "a.onnx", inputs, outputs))


def ranked(path, backbone="backbone"):
    """It scales its boxes by its second input, as its publishers' exports do."""
    fractions = np.float32(yolo_output("end-to-end", fractions=True)[..., :4])
    nodes = [
        make_node("Cast", ["orig_target_sizes"], ["size"], backbone, to=TensorProto.FLOAT),
        make_node("Concat", ["size", "size"], ["unit"], axis=1),
        make_node("Mul", ["fractions", "unit"], ["boxes"]),
    ]
    constants = {"labels": CLASSES, "fractions": fractions, "scores": SCORES}
    outputs = {"labels": ("int64", CLASSES.shape), "boxes": ("float32", BOXES.shape)}
    outputs["scores"] = ("float32", SCORES.shape)
    return onnx_of(
        path, {**PICTURE, "orig_target_sizes": ("int64", ("N", 2))}, constants, nodes, outputs
    )


def test_labels_boxes_and_scores_as_rt_detr_and_d_fine_export_them(detector, tmp_path):
    step = detector(ranked(tmp_path / "a.onnx"))
    assert (step.family, step.input.range) == ("detr-ranked", (0, 1))
    assert_finds(step.detect(SQUARE), STRETCHED)


def test_a_backbone_that_takes_other_pixels_needs_their_range(detector, tmp_path):
    with pytest.raises(LoadFailed, match="Set the option `range`"):
        detector(ranked(tmp_path / "a.onnx", "/model/backbone/dinov3/Cast"))


@pytest.mark.parametrize("softmax", [False, True])
def test_logits_with_a_sigmoid_or_with_a_last_class_for_nothing(detector, tmp_path, softmax):
    scores = by_class(3)
    if softmax:
        logits = np.log(np.dstack([scores, 1 - scores.sum(axis=2)]))
        logits -= logits.mean(axis=2, keepdims=True)
    else:
        logits = np.log(scores / (1 - scores))
    inputs = {**PICTURE, "pixel_mask": ("int64", (1, "height", "width"))}
    model = onnx_of(tmp_path / "a.onnx", inputs, {"logits": logits, "pred_boxes": BOXES})
    with pytest.raises(LoadFailed, match="Set the option `range`"):
        detector(model)
    step = detector(model, range=[0, 1])
    assert (step.family, len(step.labels)) == ("detr-logits", 3)
    assert_finds(step.detect(SQUARE), STRETCHED)

    nameless = onnx_of(tmp_path / "b.onnx", PICTURE, {"a": BOXES, "b": logits})
    with pytest.raises(LoadFailed, match='set the option `head` to "detr-logits" only'):
        detector(nameless, range=[0, 1])
    assert_finds(detector(nameless, head="detr-logits", range=[0, 1]).detect(SQUARE), STRETCHED)


def test_the_logarithms_of_a_softmax_are_logits_too(detector, tmp_path):
    logits = np.log(np.dstack([by_class(3), 1 - by_class(3).sum(axis=2)]))
    model = onnx_of(tmp_path / "a.onnx", PICTURE, {"logits": logits, "pred_boxes": BOXES})
    assert_finds(detector(model, range=[0, 1]).detect(SQUARE), STRETCHED)


def test_probabilities_are_not_taken_for_logits(detector, tmp_path):
    model = onnx_of(tmp_path / "a.onnx", PICTURE, {"logits": by_class(2), "pred_boxes": BOXES})
    with pytest.raises(LoadFailed, match="its scores are not logits"):
        detector(model, range=[0, 1])


def test_an_input_of_unknown_meaning_is_refused(detector, tmp_path):
    inputs = {**PICTURE, "scale_factor": ("float32", (1, 2))}
    with pytest.raises(LoadFailed, match="has 2 inputs, and gets only a picture"):
        detector(onnx_of(tmp_path / "a.onnx", inputs, {"y": np.float32(THINGS[None])}))
