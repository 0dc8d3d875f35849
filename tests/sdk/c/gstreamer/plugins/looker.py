"""A vision plugin that tells what it was given, and that a request can steer."""

import time
from pathlib import Path

import numpy as np
from msgspec import Struct

from inferd.sdk.plugin import Plugin, Response, TensorSpec, plugin_interface_impl
from inferd.sdk.vision.steps import ImageInput, InputOptions, read_question

ODD = {
    'a "text"\\': "line\nbreak\0 é 🎥",
    "numbers": [1, 2.0, 0.1, -1e300, float("nan"), np.float32(0.5), np.int16([[1], [-2]])],
    "others": [None, True, b"\xff\0", {7: {}}, []],
    "things": [
        {"label": "beyond", "box": np.float32([-5, 1.6, 1e9, 8])},
        {"box": [1, 2, 3, 4]},
        {"label": "nowhere", "box": [1, 2, float("inf"), 4]},
        "no map",
    ],
}


class Steering(Struct):
    gate: str = ""  # while this file exists, a request makes GATE.reached and waits
    answer: str = ""


def mapping_of(array):
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        start, end = (int(each, 16) for each in span.split("-"))
        if start <= array.ctypes.data < end:
            return name[0].removeprefix("/memfd:"), int(inode)
    raise AssertionError


@plugin_interface_impl(name="looker", version=1, api="1.0")
class Looker(Plugin):
    stateless = True

    def load(self, context):
        self.input = ImageInput(TensorSpec("x", "uint8", (1, 2, 7, 3)), InputOptions())

    def sync_process(self, request):
        frame, steering = read_question(request, Steering)
        while steering.gate and Path(steering.gate).exists():
            Path(f"{steering.gate}.reached").touch()
            time.sleep(0.002)
        seen = {
            "pixels": self.input.tensor(frame)[0],
            "memory": mapping_of(frame.data),
            "things": [{"label": "all", "score": 0.5, "box": [0, 0, frame.width, frame.height]}],
        }
        answers = {"": seen, "odd": ODD, "list": [seen], "complex": {"z": np.complex64([1j])}}
        return Response(request.encode(answers[steering.answer]))
