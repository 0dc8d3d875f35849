"""How soon a killed worker is noticed and replaced, and what many clients cost."""

import itertools
import os
import resource
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from queue import SimpleQueue
from statistics import median
from time import perf_counter

from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, take_turns

FEW, MANY = 20, 200


def measure(settings: Settings) -> Iterator[Figure]:
    yield from _kills(settings.count(20))
    yield from _many_clients(settings)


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
