"""Labels and scaling come from the model's file, unless an option gives them."""

import numpy as np
import pytest
from PIL import Image

from inferd.sdk import LoadFailed
from inferd.sdk.vision import to_frame
from tests.support.detectors import constant_onnx, constant_tflite, ssd, with_metadata
from tests.support.media import COLOURS, colour_model, mirror_model

BLUE = to_frame(np.full((4, 4, 3), COLOURS["blue"], "uint8"))


def best(step, frame=BLUE):
    return step.classify(frame, top_k=1)[0].label


def test_a_tflite_file_carries_labels_and_normalisation(classifier, tmp_path):
    model = with_metadata(colour_model(tmp_path / "a.tflite"), "\r\n".join(COLOURS), [0], [255])
    step = classifier(model)
    assert (best(step), step.input.range) == ("blue", (0, 1))
    step = classifier(model, labels=list("abcd"), range=[-1, 1])
    assert (step.labels, step.input.range) == (list("abcd"), (-1, 1))


@pytest.mark.parametrize(("notes", "blue"), [({"stride": 32}, 1), ({}, 0)])
def test_a_classifier_of_yolov5_sees_the_middle(classifier, tmp_path, notes, blue):
    model = constant_onnx(tmp_path / "a.onnx", np.eye(1, 2), names={0: "a", 1: "b"}, **notes)
    wide = np.pad(np.full((32, 64, 3), (0, 0, 255), "uint8"), [(0, 0), (64, 64), (0, 0)])
    assert classifier(model, range=[0, 1]).input.tensor(to_frame(wide))[0, 2].min() == blue


def test_normalisation_for_each_channel(classifier, tmp_path):
    model = mirror_model(tmp_path / "a.tflite", [1, 2, 2, 3])
    step = classifier(with_metadata(model, "", [10, 20, 100], [3, 4, 50]))
    np.testing.assert_allclose(step.input.tensor(BLUE)[0, 0, 0], [10, 5, 2], atol=1e-4)


def test_metadata_that_does_not_fit_is_not_used(classifier, tmp_path):
    model = with_metadata(colour_model(tmp_path / "a.tflite"), "a\nb", [0, 0], [255, 0])
    with pytest.raises(LoadFailed, match="Set the option `range`"):
        classifier(model)
    assert best(classifier(model, range=[0, 1])) == "2"
    model = with_metadata(colour_model(tmp_path / "b.tflite"), "red\ngreen\nblue\ngrey")
    model.write_bytes(model.read_bytes().replace(b"green", b"gr33n"))  # which its checksum shows
    assert best(classifier(model, range=[0, 1])) == "2"


@pytest.mark.parametrize("names", [{1: "b", 0: "a"}, ["a", "b"], '{"0": "a", "1": "b"}'])
def test_an_onnx_file_carries_names_and_its_pixels_form(classifier, tmp_path, names):
    notes = {"Image.BitmapPixelFormat": "Bgr8", "image.nominalpixelrange": "Normalized_1_1"}
    step = classifier(constant_onnx(tmp_path / "a.onnx", np.eye(2)[1:], names=names, **notes))
    assert best(step) == "b"
    wanted = np.array(COLOURS["blue"][::-1]) / 127.5 - 1
    np.testing.assert_allclose(step.input.tensor(BLUE)[0, :, 0, 0], wanted, atol=1e-5)


def test_a_background_in_the_metadata_shifts_no_label(classifier, detector, tmp_path):
    model = with_metadata(ssd(tmp_path / "a.tflite", range(4)), "???\ncat\ndog")
    assert detector(model).labels == ["cat", "dog"]
    model = with_metadata(colour_model(tmp_path / "b.tflite"), "\n".join(["background", *COLOURS]))
    assert best(classifier(model, range=[0, 1])) == "blue"


WRAPPER = """
from inferd.plugins.tflite import framework as tflite
from inferd.sdk.kinds import Framework, register_framework

@register_framework(name="wrapped", api="1.0")
class Wrapped(Framework):
    def read(self, path):
        inner = path.with_name("inner")
        inner.write_bytes(path.read_bytes()[4:])
        return tflite.TfLite().read(inner)
"""


def test_metadata_is_read_by_the_framework_that_reads_the_file(classifier, tmp_path):
    (tmp_path / "wrapper.py").write_text(WRAPPER)
    model = tmp_path / "a.wrapped"
    model.write_bytes(b"WRAP" + colour_model(tmp_path / "a.tflite").read_bytes())
    assert best(classifier(model, [tmp_path], range=[0, 1])) == "2"


def test_numbered_labels_go_by_their_numbers(classifier, tmp_path):
    (tmp_path / "labels.txt").write_text("2 blue\n1 green\n3 grey\n0 red\n")
    model = colour_model(tmp_path / "a.tflite")
    assert best(classifier(model, labels="labels.txt", range=[0, 1])) == "blue"


def test_a_lone_logit_becomes_its_probability(classifier, tmp_path):
    model = constant_onnx(tmp_path / "a.onnx", np.array([[-3]]))
    (only,) = classifier(model, range=[0, 1], softmax=True).classify(BLUE)
    assert only.score == pytest.approx(1 / (1 + np.exp(3)))


def test_a_model_with_no_channel_axis_takes_a_picture(classifier, tmp_path):
    picture = Image.new("L", (28, 28))
    picture.putpixel((7, 0), 255)
    step = classifier(mirror_model(tmp_path / "a.tflite", [1, 28, 28]), range=[0, 1])
    assert step.classify(to_frame(picture), top_k=1) == [("7", pytest.approx(1), 7)]


@pytest.mark.parametrize("transform", range(3))
def test_a_classifiers_scores_are_calibrated_as_its_file_asks(classifier, tmp_path, transform):
    model = constant_tflite(tmp_path / "a.tflite", [[0.4, 0.1, 0.3, 0.2]])
    sigmoids = (
        "1,1,0,0.5\n0.9,2,5\n\n0.5,1,0,0.1"  # the first is below its least, the third has none
    )
    step = classifier(with_metadata(model, "a\nb\nc\nd", [0], [255], sigmoids, transform))
    b, d = ((x, np.log(x), np.log(x / (1 - x)))[transform] for x in (0.1, 0.2))
    wanted = {"b": 0.9 / (1 + np.exp(-2 * b - 5)), "d": 0.5 / (1 + np.exp(-d)), "a": 0, "c": 0}
    best = step.classify(BLUE)
    assert [each.label for each in best] == [*wanted]
    np.testing.assert_allclose([each.score for each in best], [*wanted.values()], atol=1e-6)


def test_an_ssds_threshold_and_order_follow_its_calibrated_scores(detector, tmp_path):
    model = ssd(tmp_path / "a.tflite", range(4))
    step = detector(with_metadata(model, "a\nb", sigmoids="1,1,0\n0.5,1,0", transform=2))
    found = [(each.label, round(each.score, 3)) for each in step.detect(BLUE)]
    assert found == [("a", 0.6), ("b", 0.45)]
