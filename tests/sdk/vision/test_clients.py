"""What every image client can do, and what it sends."""

import asyncio
import os
import signal
from concurrent.futures import CancelledError, wait
from contextlib import contextmanager
from queue import SimpleQueue

import numpy as np
import onnx
import psutil
import pytest
from PIL import Image

from inferd.sdk import InvalidInput, Service, Superseded, decode
from inferd.sdk.vision import Frame, ImageClassifier, ObjectDetector, to_frame
from inferd.sdk.vision._sending import Wanted, frame_for
from tests.support import wait_until, worker_pid
from tests.support.media import mirror_model, nv12, seen

NOISE = np.random.default_rng(0).integers(0, 256, (600, 640, 3), "uint8")
FITS = {"stretch": True, "crop": True, "pad": False}  # and whether it antialiases


def toy(path, text, **notes):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 13]> {text}')
    onnx.helper.set_model_props(model, {key: str(value) for key, value in notes.items()})
    onnx.save(model, path)
    return path


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clients")
    mirror = mirror_model(folder / "mirror.tflite", [1, 12, 8, 3])
    middle = toy(
        folder / "middle.onnx",
        """toy (float[1,3,8,8] x) => (float[1,3] y) {
            mean = ReduceMean <axes = [2, 3], keepdims = 0> (x)
            y = Softmax (mean)
        }""",
        task="classify",
        stride=1,
        imgsz=[8, 8],
        author="Ultralytics",
        names={0: "red", 1: "green", 2: "blue"},
    )
    box = toy(
        folder / "box.onnx",
        """toy (float[1,3,32,32] x) => (float[1,2,6] y) {
            y = Constant <value = float[1,2,6] {8, 8, 16, 24, 0.9, 0, 0, 0, 0, 0, 0, 0}> ()
        }""",
        task="detect",
        stride=32,
        args={"nms": True},
        names={0: "thing"},
    )
    engines = {"middle": {"plugin": "image-classification", "model": middle}}
    engines["box"] = {"plugin": "object-detection", "model": box}
    engines["no-lane"] = {**engines["box"], "channels": ["zmq"]}
    for fit, antialias in FITS.items():
        options = {"range": [0, 255], "fit": fit, "antialias": antialias}
        engines[fit] = {"plugin": "image-classification", "model": mirror, "options": options}
    with Service(config={"engines": engines}) as service:
        yield service


@contextmanager
def held_up(client, engine):
    worker = psutil.Process(worker_pid(client, engine))
    os.kill(worker.pid, signal.SIGSTOP)
    try:
        wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
        yield
    finally:
        os.kill(worker.pid, signal.SIGCONT)


def test_a_classifier_that_was_trained_on_the_middle_gets_the_middle(client):
    wide = np.full((200, 800, 3), (0, 255, 0), "uint8")
    wide[:, 300:500] = 255, 0, 0
    with ImageClassifier("middle", client=client) as classifier:
        assert classifier.classify(wide)[0].label == "red"


@pytest.mark.parametrize(
    ("kind", "engine", "verb", "question"),
    [
        (ImageClassifier, "stretch", "classify", {"top_k": 2}),
        (ObjectDetector, "box", "detect", {"threshold": 0.5, "classes": ["thing"]}),
    ],
)
def test_every_way_to_call_gives_the_same(client, tmp_path, kind, engine, verb, question):
    Image.fromarray(NOISE[:50, :50]).save(tmp_path / "a.png")
    with kind(engine, client=client) as task:
        for image in (NOISE, tmp_path / "a.png"):
            wanted = getattr(task, verb)(image, **question)
            assert wanted
            assert task.submit(image, **question).result() == wanted
            assert asyncio.run(getattr(task, f"{verb}_async")(image, **question)) == wanted
        assert isinstance(task.submit(Frame(b"", "rgb", 1, 1)).exception(), InvalidInput)
        wait_until(lambda: not client.buffers())


def test_a_callback_may_wait_for_another_answer(client):
    answers = SimpleQueue()
    with ObjectDetector("box", client=client) as detector:
        with held_up(client, "box"):
            first = detector.submit(NOISE)
            first.add_done_callback(lambda _: answers.put(detector.submit(NOISE).result()))
        assert answers.get(timeout=30) == first.result()


def test_a_future_can_time_out_and_be_cancelled(client):
    with ObjectDetector("box", client=client) as detector:
        with held_up(client, "box"):
            kept, dropped = detector.submit(NOISE), detector.submit(NOISE)
            with pytest.raises(TimeoutError):
                kept.result(0.01)
            assert dropped.cancel()
            assert wait([dropped], 30).done
        assert wait([kept], 30).done
        assert (kept.cancel(), len(kept.result())) == (False, 1)
        with pytest.raises(CancelledError):
            dropped.result()


def test_latest_only_keeps_the_newest_frame(client):
    with ObjectDetector("box", client=client, channel="lane", latest_only=True) as detector:
        with held_up(client, "box"):
            futures = [detector.submit(NOISE[:8, :8]) for _ in range(5)]
        assert futures[-1].result()
        assert any(isinstance(each.exception(), Superseded) for each in futures)


def test_priority_reaches_the_session(client):
    with pytest.raises(InvalidInput, match="priority"):
        ObjectDetector("box", client=client, priority=101)


@pytest.mark.parametrize("fit", FITS)
def test_a_frame_that_the_caller_reduces_gives_what_a_shared_one_does(client, fit):
    padded = np.dstack([NOISE, np.zeros((600, 640), "uint8")])
    buffers = {"bgr": NOISE, "xrgb": padded, "grey": NOISE[..., 0], "nv12": nv12(NOISE)}
    with ImageClassifier(fit, client=client) as mirror:
        for format, array in buffers.items():
            with client.alloc(array.size) as shared:
                shared.data[:] = array.tobytes()
                for roi in (None, (33.3, 21, 600, 555), (5, 5, 7, 9)):
                    own, lent = (Frame(it, format, 640, 600, roi=roi) for it in (array, shared))
                    np.testing.assert_array_equal(seen(mirror, own), seen(mirror, lent))
        for array in (
            padded,
            padded | np.uint8([0, 0, 0, 255]),
            NOISE[..., ::-1].copy()[..., ::-1],
        ):
            np.testing.assert_array_equal(seen(mirror, array), seen(mirror, NOISE))
        with pytest.raises(InvalidInput, match="fourth channel"):
            mirror.classify(padded[..., ::-1])


def test_only_the_pixels_that_the_model_gets_are_sent(client):
    wanted = Wanted(32, 32, 0, 1, "pad")
    assert frame_for(NOISE, wanted).data.shape == (30, 32, 3)
    with client.alloc(NOISE.size) as shared:
        array = shared.array("uint8", NOISE.shape)
        assert np.shares_memory(frame_for(array, wanted).data, array)


def test_boxes_are_in_the_callers_pixels_however_few_were_sent(client, tmp_path):
    square = NOISE[:, :600]
    Image.fromarray(square).save(tmp_path / "a.jpg")
    with ObjectDetector("box", client=client) as detector:
        for image in (square, tmp_path / "a.jpg"):
            assert detector.detect(image)[0].box == pytest.approx((150, 150, 300, 450))
        part = to_frame(NOISE).crop((100, 40, 420, 360))
        assert detector.detect(part)[0].box == pytest.approx((180, 120, 260, 280))


def test_a_client_that_does_not_ask_is_told_only_the_size_and_the_range(client):
    with client.prepare("box") as session:
        assert decode(session.prepared) == (32, 32, 0, 1)


def test_a_client_takes_the_channel_that_its_engine_allows(client):
    with ObjectDetector("no-lane", client=client) as detector:
        assert len(detector.detect(NOISE)) == 1
    with pytest.raises(InvalidInput, match="takes only the channel 'zmq'"):
        ObjectDetector("no-lane", client=client, channel="lane")
