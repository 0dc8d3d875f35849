"""Each form of a mask comes back in the caller's pixels. The steps run in this process."""

import numpy as np
import pytest

from inferd.sdk import LoadFailed, PluginError
from inferd.sdk.vision import Segmentation, reports, to_frame
from tests.support.detectors import HEIGHT, PICTURE, SQUARE, WIDTH, constant_tflite, onnx_of

MASK = np.zeros((HEIGHT, WIDTH), np.int64)
MASK[4:20, 16:32], MASK[8:28, 36:48] = 1, 2
SCORES = np.eye(3, dtype=np.float32)[MASK]
STRETCHED = MASK.repeat(10, axis=0).repeat(5, axis=1)


@pytest.fixture
def segmenting(segmenter, tmp_path):
    def make(output, **options):
        return segmenter(
            onnx_of(tmp_path / "a.onnx", PICTURE, {"y": output}), range=[0, 1], **options
        )

    return make


@pytest.mark.parametrize(
    "output",
    [
        SCORES * 20 - 10,
        SCORES.transpose(2, 0, 1),
        MASK,
        np.float32(MASK),
        np.uint16(MASK)[None],
        np.int32(MASK)[..., None],
    ],
    ids=lambda output: f"{output.dtype}{output.shape}",
)
def test_scores_or_classes_in_each_layout(segmenting, output):
    classes, labels = segmenting(output[None]).segment(SQUARE)
    assert (classes.dtype, labels) == (np.uint8, ["0", "1", "2"])
    np.testing.assert_array_equal(classes, STRETCHED)


def test_quantised_scores(segmenter, tmp_path):
    step = segmenter(constant_tflite(tmp_path / "a.tflite", SCORES[None], scale=1 / 255))
    np.testing.assert_array_equal(step.segment(SQUARE).classes, STRETCHED)


def test_one_probability_is_two_classes(segmenting):
    step = segmenting(np.float32([[0.4 + 0.2 * (MASK == 1)]]), labels=["room", "person"])
    classes, labels = step.segment(SQUARE)
    assert labels == ["room", "person"]
    np.testing.assert_array_equal(classes, STRETCHED == 1)


def test_bytes_are_classes_only_as_far_as_there_are_labels(segmenting):
    output, labels = np.uint8(MASK)[None, None], ["room", "cat", "dog"]
    np.testing.assert_array_equal(segmenting(output, labels=labels).segment(SQUARE)[0], STRETCHED)
    with pytest.raises(LoadFailed, match="classes or the levels of a matte; set the option"):
        segmenting(output * 127)
    with pytest.raises(PluginError, match="gave 254, and has 3 labels"):
        segmenting(output * 127, labels=labels).segment(SQUARE)


def test_a_lone_label_in_the_file_is_that_of_the_class_1(segmenter, tmp_path):
    """Ultralytics exports a model with one class so."""
    notes = {"stride": 32, "task": "semantic", "names": {0: "crack"}}
    model = onnx_of(tmp_path / "a.onnx", PICTURE, {"y": np.uint8([MASK == 1])}, **notes)
    classes, labels = segmenter(model, fit="stretch").segment(SQUARE)
    assert labels == ["background", "crack"]
    np.testing.assert_array_equal(classes, STRETCHED == 1)


def test_more_classes_than_a_byte_holds(segmenting):
    classes, labels = segmenting(MASK[None] * 150).segment(SQUARE)
    assert (classes.dtype, labels[300]) == (np.uint16, "300")
    np.testing.assert_array_equal(classes, STRETCHED * 150)


def test_coarse_scores_are_interpolated_before_they_are_compared(segmenting):
    """Between the centres at 28 and 36 the second class wins from a quarter of the way."""
    scores = np.zeros((1, 3, 4, 8), np.float32)
    scores[0, 0, :, :4], scores[0, 2, :, 4:] = 1, 3
    classes, _ = segmenting(scores).segment(to_frame(np.zeros((HEIGHT, WIDTH), "uint8")))
    np.testing.assert_array_equal(classes, [[0] * 30 + [2] * 34] * HEIGHT)


def test_padding_is_cut_off_and_the_rest_of_a_frame_has_the_class_0(segmenting):
    part = to_frame(np.zeros((500, 900), "uint8")).crop((300, 100, 620, 420))
    wanted = np.pad(MASK[:, 16:48].repeat(10, 0).repeat(10, 1), [(100, 80), (300, 280)])
    np.testing.assert_array_equal(segmenting(MASK[None], fit="pad").segment(part).classes, wanted)


def test_one_of_several_outputs_must_be_named(segmenter, tmp_path):
    model = onnx_of(tmp_path / "a.onnx", PICTURE, {"aux": MASK[None] * 0, "out": MASK[None]})
    for options in ({}, {"output": "mask"}):
        with pytest.raises(LoadFailed, match=r"option `output` to the one of \['aux', 'out'\]"):
            segmenter(model, range=[0, 1], **options)
    with pytest.raises(LoadFailed, match="Set the option `range`"):
        segmenter(model, output="out")
    classes, _ = segmenter(model, output="out", range=[0, 1]).segment(SQUARE)
    np.testing.assert_array_equal(classes, STRETCHED)


@pytest.mark.parametrize(
    ("output", "why"),
    [
        (np.zeros((1, 1000)), "not the pixels of one picture"),
        (np.zeros((1, 84, 42)), "not those of the input"),
        (np.zeros((1, 2, 22, 54)), "not those of the input"),  # a U-Net that crops
        (MASK[None] / 3, "not whole numbers"),  # a depth map
        (MASK[None, None] * 4.0, "gave a score of 8"),
        (MASK[None] - 1.0, "not whole numbers"),
        (SCORES[None] * np.nan, "not a finite number"),
    ],
)
def test_other_outputs_are_refused(segmenting, output, why):
    with pytest.raises(LoadFailed, match=why):
        segmenting(np.float32(output))


def test_a_quantised_depth_map_is_refused(segmenter, tmp_path):
    with pytest.raises(LoadFailed, match="too large for classes"):
        segmenter(constant_tflite(tmp_path / "a.tflite", MASK[None] * 300, scale=6.5))


def test_the_nearer_of_two_rounded_sizes_does_not_show_the_axis_of_classes(segmenter, tmp_path):
    inputs, scores = {"x": ("float32", (1, 3, 66, 130))}, np.zeros((1, 4, 9, 17), np.float32)
    with pytest.raises(LoadFailed, match="could each be the classes"):
        segmenter(onnx_of(tmp_path / "a.onnx", inputs, {"y": scores}), range=[0, 1])


def test_a_report_counts_the_pixels_of_each_class():
    report = reports.segments((0, 1), Segmentation(np.uint8(MASK) * 2, list("abcdef")))
    rows = [tuple(each.values()) for each in report["segments"]]
    assert rows == [("a", 0, HEIGHT * WIDTH - 496), ("c", 2, 256), ("e", 4, 240)]
