"""Pipelines with the element `inferd`, against the same pipelines without it."""

import re
import resource
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from inferd.sdk import Client, Service
from inferd.sdk.vision import Frame, ObjectDetector
from inferd.tools.bench.measure import Figure, Settings, Times, skip, take_turns

SIZES = {"VGA": (640, 480), "1080p": (1920, 1080)}
FILE_FRAMES, LIVE_FRAMES = 100, 90


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.data is None:
        skip("gstreamer", "give --data")
        return
    if subprocess.call("gst-inspect-1.0 inferd >/dev/null", shell=True):
        skip("gstreamer", "build the element, and name its folder in GST_PLUGIN_PATH")
        return
    model = settings.data / "public/vision/yolov8n_192.tflite"
    config = {"engines": {"boxes": {"plugin": "object-detection", "model": model, "preload": True}}}
    with Service(config=config) as service, tempfile.TemporaryDirectory() as folder:
        element = f"inferd engine=boxes dir={service.dir}"
        for name, (width, height) in SIZES.items():
            size = f"width={width},height={height}"
            film = Path(folder, "film.avi")
            frames = f"videotestsrc num-buffers={FILE_FRAMES} ! video/x-raw,format=I420,{size}"
            _launch(f"{frames} ! jpegenc ! avimux ! filesink location={film}")
            decoder = f"filesrc location={film} ! avidemux ! jpegdec ! queue"
            wall, _ = _compare(decoder, element, FILE_FRAMES, settings.count(3))
            yield wall[0].figure(f"{name} MJPEG file, a frame", ("no element", wall[1]))
            alone = ("`detect` on a shared frame, and no video", _detect(service, width, height))
            yield wall[0].figure(f"{name} MJPEG file, a frame", alone)
            camera = f"videotestsrc is-live=true pattern=black num-buffers={LIVE_FRAMES}"
            camera += f" ! video/x-raw,format=NV12,{size},framerate=30/1"
            _, cpu = _compare(camera, element, LIVE_FRAMES, 1)
            yield cpu[0].figure(f"{name} live, gst-launch's CPU a frame", ("no element", cpu[1]))


def _detect(service: Service, width: int, height: int) -> Times:
    with (
        Client(service.dir) as client,
        ObjectDetector("boxes", client=client, channel="lane") as detector,
        client.alloc(width * height * 3 // 2) as pixels,
    ):
        frame = Frame(pixels, "i420", width, height)
        return take_turns({"": lambda: detector.detect(frame)}, 1, FILE_FRAMES)[""]


def _compare(
    source: str, element: str, frames: int, rounds: int
) -> tuple[tuple[Times, Times], tuple[Times, Times]]:
    """Give the wall and the CPU time of a frame, each with the element and without it."""
    wall, cpu = (Times(), Times()), (Times(), Times())
    for _ in range(rounds):
        for side, steps in enumerate((f"{source} ! {element}", source)):
            seconds = _launch(f"{steps} ! fakesink")
            wall[side].append(seconds[0] / frames * 1e6)
            cpu[side].append(seconds[1] / frames * 1e6)
    return wall, cpu


def _launch(pipeline: str) -> tuple[float, float]:
    """Give the seconds that it played for, and the CPU seconds of its whole process."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    printed = subprocess.check_output(["gst-launch-1.0", *pipeline.split()], text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    ((minutes, seconds),) = re.findall(r" 0:(\d\d):(\d\d\.\d+)$", printed, re.MULTILINE)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return 60 * int(minutes) + float(seconds), cpu
