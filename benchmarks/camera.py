"""From a camera's frame to boxes, against the same job in one process with OpenCV and LiteRT."""

import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import cv2

from benchmarks._opencv import AGAINST, InProcess, Pixels, in_format
from inferd.sdk import Client, Service, Session, vision
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns

WIDTH, HEIGHT = 1920, 1080
THRESHOLD = 0.05  # low enough for three boxes in the picture
CLASSIFIERS = ("mobilenet_v2_1.0_224_quant", "mobilenet_v1_0.25_224_quant")
BURST = 50  # frames, over which a rate is taken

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
    if settings.data is None:
        skip("the camera figures", "give --data")
        return
    models = settings.data / "public/vision"
    yolo, rounds = models / "yolov8n_192.tflite", settings.count(20)
    engines: dict[str, Any] = {"boxes": {"plugin": "object-detection", "model": yolo}}
    for name in CLASSIFIERS:
        pair = {"detector": yolo, "classifier": models / f"{name}.tflite"}
        engines[name] = {"plugin": "cascade", "models": pair}
    scene = cv2.imread(str(models / "cats_and_dogs.jpg"))
    rgb = cv2.cvtColor(cv2.resize(scene, (WIDTH, HEIGHT)), cv2.COLOR_BGR2RGB)
    with tempfile.TemporaryDirectory() as plugins:
        Path(plugins, "cascade.py").write_text(CASCADE)
        with (
            Service(config={"plugin_path": [plugins], "engines": engines}) as service,
            Client(service.dir) as client,
            client.alloc(WIDTH * HEIGHT * 3 // 2) as buffer,
        ):
            nv12, rival = buffer.array("uint8", (-1, WIDTH)), InProcess(yolo)
            nv12[:] = in_format(rgb, "nv12")
            frame = vision.Frame(buffer, "nv12", WIDTH, HEIGHT, matrix="bt601")
            with vision.ObjectDetector("boxes", client=client) as detector:
                ours = partial(detector.detect, frame, threshold=THRESHOLD)
                theirs = partial(rival.detect, nv12, "nv12", THRESHOLD)
                times = take_turns({"ours": ours, "rival": theirs}, rounds, 10)
                yield times["ours"].figure("1080p NV12 frame to boxes", (AGAINST, times["rival"]))
                yield _rate("NV12 in shared memory", detector, frame, theirs, settings)
                theirs = partial(rival.detect, rgb, "rgb", THRESHOLD)
                yield _rate("an RGB array", detector, rgb, theirs, settings)
            for name in CLASSIFIERS:
                theirs = partial(_cascade, rival, InProcess(models / f"{name}.tflite"), nv12)
                with client.prepare(name) as session:
                    cascade = partial(_ask, session, frame)
                    assert len(cascade()) == len(theirs()) == 3, "the jobs differ"
                    times = take_turns({"ours": cascade, "rival": theirs}, rounds // 2, 5)
                title = f"boxes, and three crops through {name}"
                yield times["ours"].figure(title, (AGAINST, times["rival"]))


def _rate(
    name: str,
    detector: vision.ObjectDetector,
    image: Any,
    rival: Callable[[], object],
    settings: Settings,
) -> Figure:
    def two_in_flight() -> None:
        pending = deque([detector.submit(image, threshold=THRESHOLD)])
        for _ in range(BURST - 1):
            pending.append(detector.submit(image, threshold=THRESHOLD))
            pending.popleft().result()
        pending.pop().result()

    calls = {"ours": two_in_flight, "rival": lambda: [rival() for _ in range(BURST)]}
    times = take_turns(calls, settings.count(7), 1, warm_up=False)
    ours, theirs = (BURST * 1e6 / times[each].p50 for each in calls)
    return Figure(f"1080p frames, two in flight, {name}", ours, "/s", None, AGAINST, theirs)


def _ask(session: Session, frame: vision.Frame) -> Any:
    return session.infer(*frame.values())


def _cascade(detector: InProcess, classifier: InProcess, nv12: Pixels) -> list[Any]:
    rgb, _ = detector.whole(nv12, "nv12")
    things = []
    for each in detector.detect(rgb, "rgb", THRESHOLD)[:3]:
        x, y, width, height = each[2].astype(int)
        crop = rgb[max(y, 0) : y + height, max(x, 0) : x + width]
        things.append((each, classifier.classify(crop, "rgb", 1, cv2.INTER_LINEAR)))
    return things
