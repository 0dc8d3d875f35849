"""Watch a video file or a camera, and print a line of JSON for each frame that was looked at.

    python camera.py DETECTOR CLASSIFIER video.mp4
    python camera.py DETECTOR CLASSIFIER /dev/video0

GStreamer decodes, and its frames are read straight into shared memory. When frames come faster than
the models run, `latest_only` drops those that would only grow old in a queue.
"""

import argparse
import itertools
import json
import subprocess
import sys
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from inferd.sdk import Client, DataInfo, InferdError, Service, Session, Superseded, decode
from inferd.sdk.vision import Frame


def pipeline(source: Path, width: int, height: int) -> list[str]:
    """It writes NV12 frames at the video's own pace. Other proportions get black borders."""
    uri = f"v4l2://{source}" if source.is_char_device() else source.as_uri()
    form = f"format=NV12,width={width},height={height},pixel-aspect-ratio=1/1,colorimetry=bt601"
    steps = f"uridecodebin uri={uri} ! videoconvert ! videoscale ! video/x-raw,{form}"
    return ["gst-launch-1.0", "-q", *steps.split(), "!", "fdsink", "sync=true"]


def report(number: int, answer: Future[DataInfo]) -> None:
    try:
        with answer.result() as result:
            print(json.dumps({"frame": number, "things": decode(result)[0]}), flush=True)
    except Superseded:
        pass
    except InferdError as error:  # such as a worker's crash; the next frame gets a new worker
        print(f"frame {number}: {error}", file=sys.stderr)


def watch(client: Client, session: Session, source: Path, width: int, height: int) -> int:
    pending = deque[tuple[int, Future[DataInfo]]]()
    command = pipeline(source, width, height)
    with subprocess.Popen(command, stdout=subprocess.PIPE) as gstreamer:
        for number in itertools.count():
            # Freeing a buffer is safe at once: it is not used again until the worker is done.
            with client.alloc(width * height * 3 // 2) as pixels:
                if gstreamer.stdout.readinto(pixels.data) < pixels.length:
                    break
                with client.encode(*Frame(pixels, "nv12", width, height).values()) as request:
                    pending.append((number, session.submit(request)))
            while pending and (pending[0][1].done() or len(pending) == session.max_in_flight):
                report(*pending.popleft())
    while pending:
        report(*pending.popleft())
    return gstreamer.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("detector", "classifier", "source"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(1280, 720), metavar=("W", "H"))
    given = parser.parse_args()
    if given.size[0] % 4 or given.size[1] % 2:  # or GStreamer would pad the rows
        parser.error("the width must be a multiple of 4, and the height of 2")
    models = {"detector": given.detector, "classifier": given.classifier}
    config = {
        "plugin_path": [Path(__file__).parent / "plugins"],
        "engines": {"camera": {"plugin": "cascade", "models": models}},
    }
    with (
        Service(config=config) as service,
        Client(service.dir) as client,
        client.prepare("camera", latest_only=True) as session,
    ):
        return watch(client, session, given.source.resolve(), *given.size)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        sys.exit(main())
