"""From a camera's frame to boxes, against the same job in one process with OpenCV and LiteRT."""

import importlib
import importlib.util
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import Client, Service, Session, vision
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns
from inferd.tools.bench.runtimes import open_tflite

WIDTH, HEIGHT = 1920, 1080
THRESHOLD = 0.05  # low enough for three boxes in the picture
CLASSIFIERS = ("mobilenet_v2_1.0_224_quant", "mobilenet_v1_0.25_224_quant")
AGAINST = "OpenCV and LiteRT in process"

CASCADE = f"""
from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl
from inferd.sdk.vision.steps import Classifier, ClassifierOptions, Detector, read_frame

@plugin_interface_impl(name="cascade", version=1, api="1.0")
class Cascade(Plugin):
    stateless = True

    def load(self, context):
        self.detector = Detector(context, "detector")
        self.classifier = Classifier(context, "classifier", ClassifierOptions(antialias=False))

    def sync_process(self, request):
        frame = read_frame(request)
        found = self.detector.detect(frame, request, threshold={THRESHOLD}, max_results=3)
        kinds = [self.classifier.classify(frame.crop(each.box), request, 1) for each in found]
        return Response(request.encode(list(zip(found, kinds))))
"""


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.data is None or importlib.util.find_spec("cv2") is None:
        skip("the camera figures", "give --data, and run: pip install opencv-python-headless")
        return
    models = settings.data / "public/vision"
    yolo, rounds = models / "yolov8n_192.tflite", settings.count(20)
    engines: dict[str, Any] = {"boxes": {"plugin": vision.DETECTION_PLUGIN, "model": yolo}}
    for name in CLASSIFIERS:
        pair = {"detector": yolo, "classifier": models / f"{name}.tflite"}
        engines[name] = {"plugin": "cascade", "models": pair}
    with tempfile.TemporaryDirectory() as plugins:
        Path(plugins, "cascade.py").write_text(CASCADE)
        with (
            Service(config={"plugin_path": [plugins], "engines": engines}) as service,
            Client(service.dir) as client,
            client.alloc(WIDTH * HEIGHT * 3 // 2) as buffer,
        ):
            rival = _InProcess(yolo, buffer.array("uint8", (-1, WIDTH)))
            rival.show(models / "cats_and_dogs.jpg")
            frame = vision.Frame(buffer, "nv12", WIDTH, HEIGHT)
            with vision.ObjectDetector("boxes", client=client) as detector:
                ours = partial(detector.detect, frame, threshold=THRESHOLD)
                times = take_turns({"ours": ours, "rival": rival.detect}, rounds, 10)
            against = (AGAINST, times["rival"])
            yield times["ours"].figure("1080p NV12 frame to boxes", against)
            for name in CLASSIFIERS:
                theirs = partial(rival.cascade, _interpreter(models / f"{name}.tflite"))
                with client.prepare(name) as session:
                    cascade = partial(_ask, session, frame)
                    assert len(cascade()) == len(theirs()) == 3, "the jobs differ"
                    times = take_turns({"ours": cascade, "rival": theirs}, rounds, 5)
                title = f"boxes, and three crops through {name}"
                yield times["ours"].figure(title, (AGAINST, times["rival"]))


def _ask(session: Session, frame: vision.Frame) -> Any:
    return session.infer(*frame.values())


class _InProcess:
    """What a careful engineer writes by hand. Like the engines, it has one thread."""

    def __init__(self, yolo: Path, nv12: NDArray[np.uint8]) -> None:
        self._cv = importlib.import_module("cv2")
        self._cv.setNumThreads(1)
        self._yolo, self._nv12 = _interpreter(yolo), nv12
        self._scale, self._zero = self._yolo.get_output_details()[0]["quantization"]

    def show(self, picture: Path) -> None:
        """Put it in front of the camera."""
        cv = self._cv
        planar = cv.cvtColor(
            cv.resize(cv.imread(str(picture)), (WIDTH, HEIGHT)), cv.COLOR_BGR2YUV_I420
        )
        self._nv12[:HEIGHT] = planar[:HEIGHT]
        self._nv12[HEIGHT:] = planar[HEIGHT:].reshape(2, -1).T.reshape(-1, WIDTH)

    def detect(self) -> tuple[NDArray[np.uint8], list[Any]]:
        cv = self._cv
        rgb = cv.cvtColor(self._nv12, cv.COLOR_YUV2RGB_NV12)
        square = np.full((1, 192, 192, 3), 114, np.uint8)
        square[0, 42:150] = cv.resize(rgb, (192, 108))
        output = self._yolo.run((square ^ 128).view(np.int8))[0]
        scores = (output[4:].max(axis=0).astype(np.float32) - self._zero) * self._scale
        likely = output[:, scores >= THRESHOLD]
        scores, classes = scores[scores >= THRESHOLD], likely[4:].argmax(axis=0)
        boxes = (likely[:4].T.astype(np.float32) - self._zero) * (self._scale * WIDTH)
        boxes[:, :2] -= boxes[:, 2:] / 2 + (0, 420)
        kept = cv.dnn.NMSBoxesBatched(boxes, scores, classes, THRESHOLD, 0.45)
        return rgb, [(classes[at], scores[at], boxes[at]) for at in kept]

    def cascade(self, classifier: Any) -> list[Any]:
        rgb, found = self.detect()
        things = []
        for each in found[:3]:
            x, y, width, height = each[2].astype(int)
            crop = rgb[max(y, 0) : y + height, max(x, 0) : x + width]
            things.append((each, classifier.run(self._cv.resize(crop, (224, 224))[None]).argmax()))
        return things


def _interpreter(model: Path) -> Any:
    """With `run`, from one input to one output."""
    litert = open_tflite(model)
    given, taken = litert.get_input_details()[0]["index"], litert.get_output_details()[0]["index"]

    def run(tensor: NDArray[Any]) -> Any:
        litert.set_tensor(given, tensor)
        litert.invoke()
        return litert.get_tensor(taken)

    litert.run = run
    return litert
