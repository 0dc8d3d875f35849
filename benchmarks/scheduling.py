"""Priority, fairness and a second worker on an engine that takes 5 ms of CPU, and many clients."""

import itertools
import resource
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, helper, take_turns

FLOODERS = 4
FEW, MANY = 20, 200

# Keeps eight requests in flight, and prints how many have been answered at each SIGUSR1.
_FLOOD = """
import collections, signal, sys
from inferd.sdk import Client
session = Client(sys.argv[1]).prepare(sys.argv[2], priority=-1)
done, futures = 0, collections.deque(session.submit(b"x") for _ in range(8))
signal.signal(signal.SIGUSR1, lambda *_: print(done, flush=True))
print(flush=True)
while True:
    futures.popleft().result().free()
    done += 1
    futures.append(session.submit(b"x"))
"""

Flooders = list["subprocess.Popen[str]"]


def measure(settings: Settings) -> Iterator[Figure]:
    engine = {"plugin": "probe", "options": {"work": 0.005}, "preload": True}
    seconds = settings.count(40) / 10
    config = {"engines": {"one": engine, "two": {**engine, "workers": 2}}}
    with Service(config=config) as service, Client(service.dir) as client:
        with client.prepare("one", priority=1) as session:
            urgent = {"": lambda: session.process(b"x").free()}
            alone = take_turns(urgent, 1, settings.count(400))[""]
            with _flood(service.dir, "one") as flooders:
                loaded = take_turns(urgent, 1, settings.count(400))[""]
                shares = _rates(flooders, seconds)
        with _flood(service.dir, "two") as flooders:
            doubled = sum(_rates(flooders, seconds))
    name, against = "high priority under a flood, p99", "its p50 alone"
    yield Figure(name, loaded.p99, "µs", None, against, alone.p50)
    name = f"the largest of {FLOODERS} flooders' shares"
    yield Figure(name, max(shares), "/s", None, "the smallest", min(shares))
    yield Figure("two workers", doubled, "/s", None, "one worker", sum(shares))
    yield from _many_clients(settings)


@contextmanager
def _flood(folder: Path, engine: str) -> Iterator[Flooders]:
    with ExitStack() as stack:
        flooders = [stack.enter_context(helper(_FLOOD, folder, engine)) for _ in range(FLOODERS)]
        _lines(flooders)
        yield flooders


def _rates(flooders: Flooders, seconds: float) -> list[float]:
    def counts() -> list[int]:
        for flooder in flooders:
            flooder.send_signal(signal.SIGUSR1)
        return list(map(int, _lines(flooders)))

    before, start = counts(), time.monotonic()
    time.sleep(seconds)
    after, elapsed = counts(), time.monotonic() - start
    return [(last - first) / elapsed for first, last in zip(before, after, strict=True)]


def _lines(flooders: Flooders) -> list[str]:
    return [flooder.stdout.readline() for flooder in flooders if flooder.stdout]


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
    yield times["many"].figure(f"a request among {MANY} clients", few)
