"""The Frigate bridge, against a plain ZeroMQ detector that has LiteRT in its own process.

The caller sends frames of the model's size one after another, as Frigate does.
"""

import json
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import zmq

from inferd.sdk import Service
from inferd.tools.bench.measure import Figure, Settings, helper, take_turns
from inferd.tools.bench.runtimes import open_tflite
from tests.support import detectors

_BRIDGE = """
import sys
from inferd.tools.cli import main
main(["bridge", "frigate", "it", "--dir", sys.argv[1], "--endpoint", sys.argv[2]])
"""

# For an SSD whose outputs are boxes, classes, scores and their count.
_PLAIN = """
import json, sys
import numpy as np, zmq
from ai_edge_litert.interpreter import Interpreter
model = Interpreter(sys.argv[1], num_threads=1)
model.allocate_tensors()
given = model.get_input_details()[0]["index"]
taken = [each["index"] for each in model.get_output_details()]
socket = zmq.Context().socket(zmq.REP)
socket.bind(sys.argv[2])
print(flush=True)
while True:
    header, pixels = socket.recv_multipart()
    header = json.loads(header)
    model.set_tensor(given, np.frombuffer(pixels, header["dtype"]).reshape(header["shape"]))
    model.invoke()
    boxes, classes, scores, count = (model.get_tensor(index)[0] for index in taken)
    rows, count = np.zeros((20, 6), "float32"), min(int(count), 20)
    rows[:count, 0], rows[:count, 1] = classes[:count], scores[:count]
    rows[:count, 2:] = boxes[:count]
    socket.send(rows.tobytes())
"""


def measure(settings: Settings) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory(prefix="inferd-bench-") as folder:
        for side in (320, 640):
            with mock.patch.multiple(detectors, WIDTH=side, HEIGHT=side):
                model = detectors.ssd(Path(folder, "ssd.tflite"), range(4))
            yield from _compare(f"an SSD of {side} pixels with no layers", model, settings, 50)
    if settings.data is not None:
        model = settings.data.absolute() / "public/vision/coco_ssd_mobilenet_v1.tflite"
        yield from _compare(model.stem, model, settings, 4)


def _compare(title: str, model: Path, settings: Settings, each: int) -> Iterator[Figure]:
    shape = open_tflite(model).get_input_details()[0]["shape"].tolist()
    header = json.dumps({"shape": shape, "dtype": "uint8", "model_type": "ssd"}).encode()
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    engine = {"plugin": "object-detection", "model": model}
    with ExitStack() as stack:
        service = stack.enter_context(Service(config={"engines": {"it": engine}}))
        context, calls = stack.enter_context(zmq.Context()), {}
        for name, code, source in (("ours", _BRIDGE, service.dir), ("plain", _PLAIN, model)):
            endpoint = f"ipc://{service.dir}/{name}"
            stack.enter_context(helper(code, source, endpoint)).stdout.readline()
            socket = stack.enter_context(context.socket(zmq.REQ))
            socket.linger, socket.rcvtimeo = 0, 30_000
            socket.connect(endpoint)
            calls[name] = partial(_ask, socket, header, pixels)
        ours, plain = (call()[0] for call in calls.values())
        if plain[1] > 0.5:  # the engine leaves out what is unlikely
            np.testing.assert_allclose(ours, plain, atol=1e-5)
        times = take_turns(calls, settings.count(6), each)
    yield times["ours"].figure(f"Frigate, {title}", ("a plain ZeroMQ detector", times["plain"]))


def _ask(socket: zmq.Socket, header: bytes, pixels: np.ndarray) -> np.ndarray:
    socket.send_multipart([header, pixels.tobytes()])
    return np.frombuffer(socket.recv(), np.float32).reshape(20, 6)
