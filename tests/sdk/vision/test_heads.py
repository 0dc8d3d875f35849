"""Each family of detectors is told apart and decoded. The steps run in this process."""

from typing import get_args

import numpy as np
import pytest
from onnx.helper import make_node

from inferd.sdk import Client, InvalidInput, LoadFailed, PluginError, Service
from inferd.sdk.vision import to_frame
from inferd.sdk.vision._heads.choice import BOX_HEADS, POSE_HEADS, BoxFamily, PoseFamily
from inferd.sdk.vision.steps import suppress
from tests.support.detectors import (
    CELLS,
    HEIGHT,
    PADDED,
    PICTURE,
    SQUARE,
    STRETCHED,
    THINGS,
    WIDTH,
    assert_finds,
    constant_onnx,
    constant_tflite,
    onnx_of,
    ssd,
    with_keypoints,
    with_notes,
    yolo_output,
)

WIDE = to_frame(np.zeros((300, 640), "uint8"))  # which YOLOX pads only below

FAMILIES = ["yolov5", "yolov8", "end-to-end"]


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


@pytest.mark.parametrize("regular", [False, True])
@pytest.mark.parametrize("classes_per_box", [2, 3])
def test_an_ssd_with_several_classes_for_a_box(detector, tmp_path, classes_per_box, regular):
    options = {"max_classes_per_detection": classes_per_box, "use_regular_nms": regular}
    step = detector(ssd(tmp_path / "a.tflite", range(4), **options))
    assert_finds(step.detect(SQUARE), STRETCHED)
    assert [round(each.score, 2) for each in step.detect(SQUARE, threshold=0.05)] == [0.9, 0.6, 0.1]


@pytest.mark.parametrize(
    ("family", "grid"),
    [
        ("yolov8", {"strides": (16, 32)}),
        ("yolov8", {"strides": (4, 8, 16, 32)}),
        ("yolov5", {"strides": (32, 16)}),
        ("yolov5", {"together": True}),
        ("yolov5", {"anchors": 4, "strides": (8, 16)}),
    ],
)
def test_yolo_with_other_grids(detector, tmp_path, family, grid):
    step = detector(constant_tflite(tmp_path / "a.tflite", yolo_output(family, **grid)))
    assert step.family == family
    assert_finds(step.detect(SQUARE), PADDED)


def test_yolo_with_spare_outputs(detector, tmp_path):
    spare = [np.full((1, 3, 32 // stride, 64 // stride, 7), -5) for stride in (8, 16, 32)]
    model = constant_tflite(tmp_path / "a.tflite", spare[0], yolo_output("yolov5"), *spare[1:])
    assert_finds(detector(model).detect(SQUARE), PADDED)
    with pytest.raises(LoadFailed, match="more than one of its outputs holds boxes"):
        detector(constant_tflite(tmp_path / "b.tflite", *[yolo_output("yolov8")] * 2))


@pytest.mark.parametrize("classes", [1, 80])
def test_yolox_takes_blue_first_and_leaves_its_boxes_undecoded(detector, tmp_path, classes):
    step = detector(constant_onnx(tmp_path / "a.onnx", yolo_output("yolox", classes)))
    assert step.family == "yolox"
    assert_finds(step.detect(WIDE), THINGS[:, :4] * 10, (1 % classes, 0))
    red = to_frame(np.full((32, 64, 3), (200, 0, 0), "uint8"))
    assert step.input.tensor(red)[0, :, 0, 0].tolist() == [0, 0, 200]


@pytest.mark.parametrize(("head", "white"), [("yolox", 255), ("yolov5", 1)])
def test_one_decoded_box_for_a_cell_could_be_several_families(detector, tmp_path, head, white):
    model = constant_onnx(tmp_path / "a.onnx", yolo_output("yolov5", anchors=1))
    with pytest.raises(
        LoadFailed, match=r"several families .* set the option `head` to the family"
    ):
        detector(model)
    step = detector(model, head=head, fit="pad")
    assert step.input.range == (0, white)
    assert_finds(step.detect(SQUARE), PADDED)


def test_an_objectness_in_columns_is_not_taken_for_a_class(detector, tmp_path):
    model = constant_onnx(tmp_path / "a.onnx", yolo_output("yolov5", anchors=1).transpose(0, 2, 1))
    with pytest.raises(LoadFailed, match="several families"):
        detector(model)
    assert_finds(detector(model, head="yolov5").detect(SQUARE), PADDED)


@pytest.mark.parametrize("head", ["yolov5", "yolox"])
def test_a_class_is_not_taken_for_an_objectness_in_rows(detector, tmp_path, head):
    rows = yolo_output("yolov8", 3).transpose(0, 2, 1)
    with pytest.raises(LoadFailed, match="its first score does not act as an objectness"):
        detector(constant_onnx(tmp_path / "a.onnx", rows), head=head)
    rows[..., 4:] = 0.001, 0.2, 0.1  # as an objectness and its classes are where nothing is found
    assert detector(constant_onnx(tmp_path / "b.onnx", rows), head=head).detect(SQUARE) == []


def test_a_column_that_is_never_faint_leaves_yolov8_in_doubt(detector, tmp_path):
    """It may be a small angle, or a class after an objectness."""
    output = np.concatenate([yolo_output("yolov8"), np.full((1, 1, CELLS), 0.03)], axis=1)
    with pytest.raises(LoadFailed, match='set the option `head` to "yolov8" only if'):
        detector(model := constant_onnx(tmp_path / "a.onnx", output))
    assert_finds(detector(model, head="yolov8").detect(SQUARE), PADDED)


def test_a_class_with_a_high_floor_needs_the_head_and_its_label(detector, tmp_path):
    output = np.concatenate([yolo_output("yolov8"), np.full((1, 1, CELLS), 0.1)], axis=1)
    model, labels = constant_onnx(tmp_path / "a.onnx", output), ["cat", "dog", "rare"]
    for options in ({"head": "yolov8"}, {"labels": labels}):
        with pytest.raises(LoadFailed, match="set both `head` and `labels`"):
            detector(model, **options)
    with pytest.raises(LoadFailed, match="scores 3 classes, and there are 2 labels"):
        detector(model, head="yolov8", labels=labels[:2])
    assert_finds(detector(model, head="yolov8", labels=labels).detect(SQUARE), PADDED)


def test_finished_boxes_must_not_move_across_a_picture_that_moves(detector, tmp_path):
    top_right, bottom_left = [0.6, 0.1, 0.9, 0.4, 0.5, 0], [0.1, 0.6, 0.4, 0.9, 0.5, 0]
    nodes = [
        make_node("Slice", ["x", "start", "end", "axis"], ["top"]),
        make_node("ReduceMax", ["top"], ["most"], keepdims=0),
        make_node("Greater", ["most", "bright"], ["above"]),
        make_node("Where", ["above", "one", "other"], ["y"]),
    ]

    def model(one, other):
        constants = {"start": [0], "end": [HEIGHT // 2], "axis": [2], "bright": np.float32(0.9)}
        constants |= {"one": np.float32([[one] * 11]), "other": np.float32([[other] * 11])}
        outputs = {"y": ("float32", (1, 11, 6))}
        return onnx_of(tmp_path / f"{one[0]}.onnx", PICTURE, constants, nodes, outputs)

    assert detector(model(top_right, bottom_left)).family == "end-to-end"
    with pytest.raises(LoadFailed, match="only if it has rows of left, top"):
        detector(model(bottom_left, top_right))


def changed(output, columns, values):
    output[0, :, columns] = values
    return output


V5, V8 = yolo_output("yolov5"), yolo_output("yolov8")
UNFIT = {
    "undecoded": changed(V5.copy(), slice(4), 0.5),
    "landmarks": np.concatenate([V5[..., :5], *[V5[..., :2]] * 5, V5[..., 5:6]], axis=2),
    "keypoints": with_keypoints(yolo_output("yolov8", 1), np.zeros((21, 2))),
    "keypoints as fractions": with_keypoints(yolo_output("yolov8", 1, True), np.zeros((21, 2))),
    "an angle": np.concatenate([V8, np.full((1, 1, CELLS), 0.4)], axis=1),
    "a small angle": np.concatenate([V8, np.full((1, 1, CELLS), 0.2)], axis=1),
    "classes that need an objectness": np.insert(V8, [6] * 2, 0.15, axis=1),
    "undecoded sizes": changed(V5.copy(), slice(2, 4), 0.5),
    "fractions with sizes in pixels": V5 / [WIDTH, HEIGHT, 1, 1, 1, 1, 1],
    "finished boxes with y first": yolo_output("end-to-end")[..., [1, 0, 3, 2, 4, 5]]
    + [0, 30, 0, 30, 0, 0],
    "logits": np.concatenate([V8[:, :4], V8[:, 4:] - 8], axis=1),
    "percentages": V5 * [1, 1, 1, 1, 100, 100, 100],
    "not a number": V8 * np.nan,
    "y before x": V8[:, [1, 0, 3, 2, 4, 5]],
    "corner and size": changed(V5.copy(), slice(2), V5[0, :, :2] - V5[0, :, 2:4] / 2),
    "centres and a class": changed(V5[..., :6].copy(), 5, V5[0, :, 6] > 0),
    "class before score": yolo_output("end-to-end")[..., [0, 1, 2, 3, 5, 4]],
    "zeros": np.zeros((1, CELLS, 85)),
    "no grid": np.zeros((1, 84, CELLS + 1)),
    "one grid as it lies": np.zeros((1, 85, 4, 8)),
}


@pytest.mark.parametrize("kind", UNFIT)
def test_outputs_that_fail_their_trial_are_refused_whatever_is_named(detector, tmp_path, kind):
    model = constant_tflite(tmp_path / "a.tflite", UNFIT[kind])
    with pytest.raises(LoadFailed, match="no value of the option `head` fits"):
        detector(model)
    for head in ("ssd", "yolov5", "yolov8", "yolox", "end-to-end"):
        with pytest.raises(LoadFailed, match=f"not the {head} that the option `head` names"):
            detector(model, head=head)


@pytest.mark.parametrize("head", [None, "yolox"])
def test_scores_in_an_output_of_their_own_are_not_yolox(detector, tmp_path, head):
    output = yolo_output("yolov8", 80, fractions=True).transpose(0, 2, 1)
    model = constant_tflite(tmp_path / "a.tflite", output[..., :4], output[..., 4:], scale=1 / 255)
    with pytest.raises(LoadFailed, match=r"no value of the option `head` fits|not the yolox"):
        detector(model, head=head)


def test_classes_in_an_output_of_their_own_are_not_dropped(detector, tmp_path):
    model = constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8", 1), V8[:, 4:].argmax(1))
    with pytest.raises(LoadFailed, match="another output that may hold its classes"):
        detector(model)


def test_a_sigmoid_that_is_rounded_to_0_does_not_prove_yolox(detector, tmp_path):
    output = changed(yolo_output("yolox"), slice(4), 0.5)
    output[0, 0, 0] = 0.001
    with pytest.raises(LoadFailed, match="neither its file nor a trial run shows for certain"):
        detector(constant_tflite(tmp_path / "a.tflite", output, scale=1 / 255))


def test_faint_scores_that_drift_across_the_grid_are_no_keypoints(detector, tmp_path):
    output = np.concatenate([V8, V8[:, :1] / 10000], axis=1)
    assert_finds(detector(constant_tflite(tmp_path / "a.tflite", output)).detect(SQUARE), PADDED)


def test_each_value_of_the_option_is_a_head():
    for family, heads in ((BoxFamily, BOX_HEADS), (PoseFamily, POSE_HEADS)):
        assert sorted(get_args(family)) == sorted(each.name for each in heads)


@pytest.mark.parametrize("blank", [False, True])
def test_rows_of_corners_for_each_cell_are_suppressed_once_named(detector, tmp_path, blank):
    """DeepStream's exports have them."""
    centres, halves, scores = V5[0, :, :2], V5[0, :, 2:4] / 2, V5[0, :, 4:5] * V5[0, :, 5:]
    rows = np.column_stack([centres - halves, centres + halves, scores.max(1), scores.argmax(1)])
    if blank:
        rows[rows[:, 4] == 0] = 0
    model = constant_tflite(tmp_path / "a.tflite", rows[None])
    with pytest.raises(LoadFailed, match='set the option `head` to "end-to-end" only if'):
        detector(model)
    with pytest.raises(LoadFailed, match="not centres and sizes that follow its grid"):
        detector(model, head="yolov5")
    assert_finds(detector(model, head="end-to-end").detect(SQUARE), PADDED)


def test_a_model_for_another_task_is_refused(detector, tmp_path):
    with pytest.raises(LoadFailed, match="for 'pose'; use the plugin pose-estimation"):
        detector(with_notes(constant_tflite(tmp_path / "a.tflite", V8), task="pose"))
    with pytest.raises(LoadFailed, match="for 'obb'; it needs a plugin of its own"):
        detector(with_notes(constant_tflite(tmp_path / "b.tflite", V8), task="obb"))


def test_the_option_or_the_metadata_settles_it(detector, tmp_path):
    turned = constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8").transpose(0, 2, 1))
    assert_finds(detector(turned, head="yolov8").detect(SQUARE), PADDED)
    padded = np.pad(THINGS[None, :2], [(0, 0), (0, 298), (0, 0)])
    notes = {"stride": 32, "args": {"nms": True}, "names": {0: "cat", 1: "dog"}}
    found = detector(constant_onnx(tmp_path / "a.onnx", padded, **notes)).detect(SQUARE)
    assert_finds(found, PADDED)
    assert [each.label for each in found] == ["dog", "cat"]


def test_an_onnx_file_says_that_it_is_end_to_end_as_text(detector, tmp_path):
    model = constant_onnx(tmp_path / "a.onnx", THINGS[None, :2], stride=32, end2end=True)
    assert_finds(detector(model).detect(SQUARE), PADDED)


def test_steps_that_are_too_large_for_scores_are_refused(detector, tmp_path):
    with pytest.raises(LoadFailed, match="leave nothing of a score"):
        detector(constant_tflite(tmp_path / "a.tflite", yolo_output("yolov8"), scale=2.5))


def failing_in_the_dark(path, family, added, darkest):
    """It adds to its scores unless some value of its input is above `darkest`."""
    good = np.float32(yolo_output(family))
    bad = good.copy()
    (bad[0].T if family == "yolov8" else bad[0])[:, 4] += added
    nodes = [
        make_node("ReduceMax", ["x"], ["most"], keepdims=0),
        make_node("Greater", ["most", "darkest"], ["lit"]),
        make_node("Where", ["lit", "good", "bad"], ["y"]),
    ]
    constants = {"good": good, "bad": bad, "darkest": np.float32(darkest)}
    return onnx_of(path, PICTURE, constants, nodes, {"y": ("float32", good.shape)})


@pytest.mark.parametrize("family", [*FAMILIES, "yolox"])
@pytest.mark.parametrize("added", [8, np.nan])
def test_an_impossible_score_after_the_trial_is_an_error(detector, tmp_path, family, added):
    step = detector(failing_in_the_dark(tmp_path / "a.onnx", family, added, 0), fit="pad")
    assert len(step.detect(SQUARE)) == 2  # which is padded with grey
    with pytest.raises(PluginError, match=f"does not answer as {family}: it gave a score of"):
        step.detect(to_frame(np.zeros((HEIGHT, WIDTH), "uint8")))


def test_an_engine_that_cannot_answer_for_a_grey_picture_does_not_load(tmp_path):
    model = failing_in_the_dark(tmp_path / "a.onnx", "yolov8", 8, 0.9)
    engines = {"things": {"plugin": "object-detection", "model": model}}
    with (
        pytest.raises(LoadFailed, match="it gave a score of 8"),
        Service(config={"engines": engines}) as service,
        Client(service.dir) as client,
    ):
        client.prepare("things")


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


def test_a_box_in_the_padding_takes_no_place_among_the_results(detector, tmp_path):
    output = yolo_output("yolov8")
    output[0, 4, 0] = 0.99  # the first cell, which is left of the picture
    step = detector(constant_tflite(tmp_path / "a.tflite", output))
    assert_finds(step.detect(SQUARE, max_results=2), PADDED)


def one_by_one(boxes, scores, iou, classes):
    kept = []
    for at in np.argsort(-scores, kind="stable"):
        rivals = boxes[[each for each in kept if classes[each] == classes[at]]]
        sides = np.minimum(rivals[:, 2:], boxes[at, 2:]) - np.maximum(rivals[:, :2], boxes[at, :2])
        shared, areas = sides.clip(0).prod(1), (rivals[:, 2:] - rivals[:, :2]).prod(1)
        if (shared <= iou * (areas + np.prod(boxes[at, 2:] - boxes[at, :2]) - shared)).all():
            kept.append(at)
    return kept


@pytest.mark.parametrize("seed", range(5))
def test_suppression_agrees_with_its_definition(seed):
    random = np.random.default_rng(seed)
    starts, sizes = random.uniform(-100, 0, (200, 2)), random.uniform(5, 60, (200, 2))
    boxes, scores = np.hstack([starts, starts + sizes]), random.integers(-9, 9, 200)
    classes = random.choice(["cat", "dog", "cow"], 200)
    assert suppress(boxes, scores, 0.3) == one_by_one(boxes, scores, 0.3, [0] * 200)
    assert suppress(boxes, scores, 0.5, classes, 50) == one_by_one(boxes, scores, 0.5, classes)[:50]
    assert suppress([], []) == []


def test_suppression_looks_as_far_as_its_limit_needs():
    boxes = [(0, 0, 9, 9)] * 99 + [(20, 0, 29, 9), (40, 0, 49, 9)]
    assert suppress(boxes, -np.arange(101), limit=2) == [0, 99]
