"""Public models on real photographs, with no options."""

import json

import cv2
import numpy as np
import pytest
from PIL import Image

from inferd.sdk import InvalidInput, Service
from inferd.sdk.vision import Frame, ImageClassifier, ObjectDetector, to_frame
from tests.support import inferd
from tests.support.media import nv12
from tests.support.tflite import run_in_process

# From the tests of tflite-support, cut to the picture.
PUBLISHED = [
    ("cat", 0.64, (54, 396, 447, 592)),
    ("cat", 0.61, (602, 157, 996, 600)),
    ("cat", 0.56, (260, 394, 440, 600)),
    ("dog", 0.50, (389, 197, 667, 600)),
]


@pytest.fixture(scope="module")
def vision(data):
    return data / "public/vision"


@pytest.fixture(scope="module")
def service(vision):
    detection, classification = {"plugin": "object-detection"}, {"plugin": "image-classification"}
    yolo = {**detection, "model": vision / "yolov8n_192.tflite"}
    engines = {
        "ssd": {**detection, "model": vision / "coco_ssd_mobilenet_v1.tflite"},
        "yolo": yolo,
        "npu": {**yolo, "device": "ethos-u-emulator", "accelerator": "ethos-u65-256"},
        "imagenet": {**classification, "model": vision / "mobilenet_v1_0.25_224_quant.tflite"},
        "digits": {**classification, "model": vision / "keras_lstm_mnist_ptq.tflite"},
    }
    with Service(config={"engines": engines}) as service:
        yield service


def test_the_ssd_gives_the_published_boxes(client, vision):
    with ObjectDetector("ssd", client=client) as detector:
        found = detector.detect(vision / "cats_and_dogs.jpg", max_results=4)
    for each, (label, score, box) in zip(found, PUBLISHED, strict=True):
        assert (each.label, each.score) == (label, pytest.approx(score, abs=0.03))
        assert each.box == pytest.approx(box, abs=10)


def test_the_keywords_of_one_call(client, vision):
    picture = to_frame(vision / "cats_and_dogs.jpg")
    with ObjectDetector("ssd", client=client) as detector:
        assert {each.label for each in detector.detect(picture, classes=range(17, 20))} == {"dog"}
        with pytest.raises(InvalidInput, match=r"bad request: .*<= 1.0 - at `\$.threshold"):
            detector.detect(picture, threshold=80)


def test_yolo_agrees_with_a_decoding_by_opencv(client, vision):
    """The picture has the input's width, so that both sides give the model the same pixels."""
    picture = cv2.resize(to_frame(vision / "cats_and_dogs.jpg").data, (192, 96))
    square = np.pad(picture, [(48, 48), (0, 0), (0, 0)], constant_values=114)
    (output,) = run_in_process(vision / "yolov8n_192.tflite", (square ^ 128).view("int8")[None])
    rows = (output[0].T + 110.0) * 0.0060857
    scores, classes = rows[:, 4:].max(axis=1), rows[:, 4:].argmax(axis=1)
    boxes = np.hstack([rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]]) * 192 - [0, 48, 0, 0]
    kept = cv2.dnn.NMSBoxesBatched(boxes, scores, classes, 0.05, 0.45)
    boxes[:, 2:] += boxes[:, :2]
    with ObjectDetector("yolo", client=client) as detector:
        found = detector.detect(picture, threshold=0.05)
    assert len(found) >= 4
    assert [each.class_id for each in found] == classes[kept].tolist()
    np.testing.assert_allclose([each.score for each in found], scores[kept], atol=1e-4)
    wanted = boxes[kept].clip(0, [192, 96, 192, 96])
    np.testing.assert_allclose([each.box for each in found], wanted, atol=0.01)


@pytest.mark.parametrize("engine", ["yolo", "npu"])
def test_yolo_finds_its_cat_in_a_frame(client, vision, engine):
    client.timeout = 100
    frame = Frame(nv12(to_frame(vision / "cats_and_dogs.jpg").data), "nv12", 1200, 600)
    with ObjectDetector(engine, client=client) as detector:
        best = detector.detect(frame)[0]
    assert (best.label, best.box) == ("cat", pytest.approx((613, 156, 920, 600), abs=30))


def test_boxes_are_in_the_pixels_of_a_large_photo_that_is_turned(client, vision, tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    with Image.open(vision / "cats_and_dogs.jpg") as image:
        image.resize((3600, 1800)).rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    with ObjectDetector("yolo", client=client) as detector:
        best = detector.detect(tmp_path / "a.jpg")[0]
    assert np.divide(best.box, 3) == pytest.approx((613, 156, 920, 600), abs=30)


def test_classifiers_need_no_options(client, vision):
    with ImageClassifier("imagenet", client=client) as classifier:
        assert classifier.classify(vision / "burger.jpg")[0].label == "cheeseburger"
    with ImageClassifier("digits", client=client) as classifier:
        answers = {tuple(classifier.classify(vision / "mnist_nine.bmp")) for _ in range(5)}
    assert [each[0].label for each in answers] == ["9"]


def test_the_command_picks_the_plugin_and_draws(vision, tmp_path):
    model, picture = vision / "coco_ssd_mobilenet_v1.tflite", vision / "cats_and_dogs.jpg"
    done = inferd("run", model, picture, "--json", "--top-k", 1, "--draw", tmp_path / "a.png")
    assert done.returncode == 0, done.stderr
    (cat,) = json.loads(done.stdout)["results"][0]["detections"]
    assert (cat["label"], cat["class_id"], round(cat["score"], 1)) == ("cat", 16, 0.6)
    changed = (to_frame(tmp_path / "a.png").data != to_frame(picture).data).any(axis=2)
    ys, xs = np.nonzero(changed)
    left, _, right, bottom = cat["box"]
    assert (xs.min(), xs.max(), ys.max()) == pytest.approx((left, right, bottom), abs=2)
