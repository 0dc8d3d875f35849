"""Watch a video file or a camera, and print a line of JSON for each frame that was looked at.

    python camera.py DETECTOR CLASSIFIER video.mp4
    python camera.py DETECTOR CLASSIFIER /dev/video0

It serves the plugin `cascade`, and runs a GStreamer pipeline with the element `inferd` in it. The
element gives each frame of a file its own result. Of a camera's, it skips those that the models
have no time for.
"""

import argparse
import json
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from inferd.sdk import Service

MESSAGE = re.compile(rb'\(element\): inferd, .*?frame=\(guint64\)(\d+),.*? json=\(string\)"(.*)";')


def unescape(printed: bytes) -> bytes:
    """GStreamer puts a backslash before punctuation, and prints other bytes in octal."""

    def restore(escape: re.Match[bytes]) -> bytes:
        return escape[2] or bytes([int(escape[1], 8)])

    return re.sub(rb"\\(?:([0-7]{3})|(.))", restore, printed)


def watch(service: Service, source: Path) -> int:
    uri = f"v4l2://{source}" if source.is_char_device() else source.as_uri()
    steps = f"uridecodebin uri={uri} ! videoconvert ! queue ! inferd engine=camera".split()
    command = ["gst-launch-1.0", "-m", *steps, f"dir={service.dir}", "!", "fakesink"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as gstreamer:
        for line in gstreamer.stdout:
            if message := MESSAGE.search(line):
                things = json.loads(unescape(message[2]))["detections"]
                print(json.dumps({"frame": int(message[1]), "things": things}), flush=True)
            elif line.startswith(b"WARNING"):  # such as a worker's crash, which costs one result
                sys.stderr.buffer.write(line)
    return gstreamer.returncode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("detector", "classifier", "source"):
        parser.add_argument(name, type=Path)
    given = parser.parse_args()
    if subprocess.call(["gst-inspect-1.0", "inferd"], stdout=subprocess.DEVNULL):
        parser.error("GStreamer has no element inferd; install it as docs/gstreamer.md says")
    models = {"detector": given.detector, "classifier": given.classifier}
    config = {
        "plugin_path": [Path(__file__).parent / "plugins"],
        "engines": {"camera": {"plugin": "cascade", "models": models}},
    }
    with Service(config=config) as service:
        return watch(service, given.source.resolve())


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        sys.exit(main())
