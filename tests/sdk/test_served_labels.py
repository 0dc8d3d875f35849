"""Labels on their way from a file or a model to a client."""

import numpy as np

from inferd.sdk import Client, Service
from inferd.sdk.vision import ImageClassifier, ObjectDetector
from tests.support.detectors import with_metadata
from tests.support.media import COLOURS, colour_model


def test_those_inside_a_model_keep_their_places_and_their_text(tmp_path):
    names = ["2 people", "1 person", "4 or more", "3;"]
    model = with_metadata(colour_model(tmp_path / "a.tflite"), "\n".join(names), [0], [255])
    engines = {"count": {"plugin": "image-classification", "model": model}}
    with (
        Service(config={"engines": engines}) as service,
        Client(service.dir) as client,
        ImageClassifier("count", client=client) as classifier,
    ):
        pictures = [np.full((8, 8, 3), each, "uint8") for each in COLOURS.values()]
        assert [classifier.classify(each)[0].label for each in pictures] == names


def test_published_ones_that_are_sorted_as_text_or_have_a_spare_line(data):
    engines = {
        "sorted": {
            "plugin": "image-classification",
            "model": data / "guesses/sorted-labels/model.tflite",
        },
        "spare": {
            "plugin": "object-detection",
            "model": data / "public/vision/coco_ssd_mobilenet_v1.tflite",
            "options": {"labels": str(data / "guesses/frigate-labelmap/labelmap.txt")},
        },
    }
    with (
        Service(config={"engines": engines}) as service,
        Client(service.dir) as client,
        ImageClassifier("sorted", client=client) as classifier,
        ObjectDetector("spare", client=client) as detector,
    ):
        assert classifier.classify(data / "inputs/ic/cat_32.png")[0].label == "3. cat"
        assert detector.detect(data / "public/vision/cats_and_dogs.jpg")[0].label == "cat"
