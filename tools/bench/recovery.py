"""How soon a killed worker is noticed and replaced, and what many clients cost."""

import itertools
import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from queue import SimpleQueue
from statistics import median
from time import perf_counter

import numpy as np

from inferd.sdk import Client, Service
from inferd.tools.bench.footprint import TINY, until_line
from inferd.tools.bench.measure import Figure, Settings, skip, take_turns
from inferd.tools.commands.common.inputs import made_up

FEW, MANY = 20, 200


def measure(settings: Settings) -> Iterator[Figure]:
    yield from _kills(settings.count(20))
    if settings.data is None:
        skip("the restart of a model", "give --data")
    else:
        yield _model_kills(settings.data / TINY, settings.count(20))
    yield from _many_clients(settings)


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
    name, against = "kill to next answer of a tiny model", "import numpy, zmq and LiteRT"
    return Figure(name, median(answer), "ms", None, against, median(fresh), 0.35)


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
    yield Figure("kill to callback", median(callback), "ms", at_most=20)
    against = "a cold worker start"
    yield Figure("kill to next answer", median(answer), "ms", None, against, median(cold), 2)


def _many_clients(settings: Settings) -> Iterator[Figure]:
    """Two services, so that both can be timed by turns. Every client calls, one after another."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with ExitStack() as stack:

        def callers(count: int) -> Callable[[], None]:
            config = {"engines": {"probe": {"plugin": "probe"}}}
            folder = stack.enter_context(Service(config=config)).dir
            clients = [stack.enter_context(Client(folder)) for _ in range(count)]
            sessions = itertools.cycle([client.prepare("probe") for client in clients])
            return lambda: next(sessions).process(b"x").free()

        times = take_turns({"few": callers(FEW), "many": callers(MANY)}, settings.count(10), 1000)
    few = (f"{FEW} clients", times["few"])
    yield times["many"].figure(f"a request among {MANY} clients", few, at_most=1.5)
