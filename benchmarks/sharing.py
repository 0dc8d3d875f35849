"""What sharing a worker costs in time, against a process for each engine."""

import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from time import perf_counter, sleep

import numpy as np

from inferd.sdk import Client, Service, WorkerDied
from inferd.tools.bench.footprint import SETTLING
from inferd.tools.bench.measure import Figure, Settings, Times, helper, skip, take_turns

_MODELS = {"wake": "voice/alexa_v0.1.onnx", "busy": "vision/mobilenet_v2_1.0_224_quant.tflite"}
_WAYS = {"apart": None, "shared": "both"}
_PACE = 0.01  # seconds between a wake word's calls

_BUSY = """
import sys
import numpy as np
from inferd.sdk import Client
session = Client(sys.argv[1]).prepare("busy")
picture = np.ones((1, 224, 224, 3), np.uint8)
print(session.infer(picture).size, flush=True)
while True:
    session.infer(picture)
"""


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.data is None:
        skip("sharing", "give --data")
        return
    files = {name: settings.data / "public" / file for name, file in _MODELS.items()}
    beside, recovery = ({way: Times() for way in _WAYS} for _ in range(2))
    with ExitStack() as stack:
        clients, calls = {}, {}
        for way, process in _WAYS.items():
            tables = {
                n: {"model": f, "process": process, "preload": True} for n, f in files.items()
            }
            service = stack.enter_context(Service(config={"engines": tables}))
            clients[way] = stack.enter_context(Client(service.dir))
            session = stack.enter_context(clients[way].prepare("wake"))
            calls[way] = partial(session.infer, np.ones((1, 16, 96), np.float32))
        alone = take_turns(calls, settings.count(20), 200)
        for way in [*_WAYS] * settings.count(4):
            with helper(_BUSY, clients[way].dir) as busy:
                assert busy.stdout is not None and busy.stdout.readline()
                beside[way] += take_turns({way: calls[way]}, 1, 100, _PACE)[way]
        for way in [*_WAYS] * settings.count(3):
            sleep(SETTLING)
            (worker,) = clients[way].status()["engines"]["wake"]["workers"]
            os.kill(worker["pid"], signal.SIGKILL)
            start = perf_counter()
            with suppress(WorkerDied):
                calls[way]()
            calls[way]()
            recovery[way].append((perf_counter() - start) * 1e6)
    for name, times in (
        ("a wake word beside a busy MobileNet", beside),
        ("a wake word alone, back to back", alone),
        ("kill to next answer", recovery),
    ):
        yield times["shared"].figure(f"{name}, shared", ("apart", times["apart"]))
    tails = {way: times.p99 for way, times in beside.items()}
    name = "the 99th percentile beside a busy MobileNet, shared"
    yield Figure(name, tails["shared"], "µs", None, "apart", tails["apart"])
