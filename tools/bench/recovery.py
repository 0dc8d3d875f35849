"""How soon a killed worker is noticed and replaced."""

import os
import signal
from collections.abc import Iterator
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from time import perf_counter

import numpy as np

from inferd.sdk import Client, Service
from inferd.tools.bench.footprint import TINY, until_line
from inferd.tools.bench.measure import Figure, Settings, skip
from inferd.tools.commands.common.inputs import made_up


def measure(settings: Settings) -> Iterator[Figure]:
    yield from _kills(settings.count(20))
    if model := settings.own_model or (settings.data and settings.data / TINY):
        yield _model_kills(model, settings.count(20))
    else:
        skip("the restart of a model", "give --model or --data")


def _model_kills(model: Path, count: int) -> Figure:
    imports = "import numpy, zmq, ai_edge_litert.interpreter"
    told: SimpleQueue[object] = SimpleQueue()
    fresh, answer = [], []
    with (
        Service([model]) as service,
        Client(service.dir, on_service_dead=told.put) as client,
        client.prepare(model.stem) as session,
    ):
        inputs = [made_up(spec, np.random.default_rng(0)) for spec in session.inputs]
        session.infer(*inputs)
        for _ in range(count):
            fresh.append(until_line(f"{imports}; print(flush=True)"))
            pid = client.status()["engines"][model.stem]["workers"][0]["pid"]
            start = perf_counter()
            os.kill(pid, signal.SIGKILL)
            told.get(timeout=10)
            session.infer(*inputs)
            answer.append((perf_counter() - start) * 1000)
    name, against = f"kill to next answer of {model.stem}", "import numpy, zmq and LiteRT"
    return Figure(name, median(answer), "ms", None, against, median(fresh))


def _kills(count: int) -> Iterator[Figure]:
    """Each round has an engine of its own, whose first start is the baseline."""
    engines = {f"probe{index}": {"plugin": "probe"} for index in range(count)}
    told: SimpleQueue[float] = SimpleQueue()
    cold, callback, answer = [], [], []
    with (
        Service(config={"engines": engines}) as service,
        Client(service.dir, on_service_dead=lambda _: told.put(perf_counter())) as client,
    ):
        for name in engines:
            start = perf_counter()
            with client.prepare(name) as session:
                session.process(b"x").free()
                cold.append((perf_counter() - start) * 1000)
                pid = client.status()["engines"][name]["workers"][0]["pid"]
                start = perf_counter()
                os.kill(pid, signal.SIGKILL)
                callback.append((told.get(timeout=10) - start) * 1000)
                session.process(b"x").free()
                answer.append((perf_counter() - start) * 1000)
    yield Figure("kill to callback", median(callback), "ms")
    against = "a cold worker start"
    yield Figure("kill to next answer", median(answer), "ms", None, against, median(cold))
