"""Engines that share a resource: a critical one's wait, the shares of equals, and a turn's cost.

A job sleeps, as a worker does while a device runs it, and answers with the moment of its start.
"""

import random
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from inferd.sdk import Client, Service, Session
from inferd.tools.bench.measure import Figure, Settings, Times, helper, take_turns

JOB = 0.005
EQUALS = {"short": 0.002, "middle": JOB, "long": 0.02}

_PLUGIN = """
import struct, time
from inferd.sdk.plugin import Plugin, Response, plugin_interface_impl

@plugin_interface_impl(name="device", version=1, api="1.0")
class Device(Plugin):
    stateless = True

    def load(self, context):
        self.seconds = context.options["seconds"]

    def sync_process(self, request):
        start = time.monotonic()
        time.sleep(self.seconds)
        return Response(struct.pack("d", start))
"""

_FLOOD = """
import collections, sys
from inferd.sdk import Client
session = Client(sys.argv[1]).prepare(sys.argv[2])
futures = collections.deque(session.submit(b"x") for _ in range(8))
print(flush=True)
while True:
    futures.popleft().result().free()
    futures.append(session.submit(b"x"))
"""


def measure(settings: Settings) -> Iterator[Figure]:
    engines = {
        "critical": _engine(0.001, importance="critical"),
        "second": _engine(JOB),
        "background": _engine(JOB, importance="background"),
        **{name: _engine(seconds) for name, seconds in EQUALS.items()},
        "plain": {"plugin": "probe"},
        "turning": {"plugin": "probe", "resource": "npu"},
    }
    with ExitStack() as stack:
        plugins = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (plugins / "device.py").write_text(_PLUGIN)
        service = Service(config={"plugin_path": [plugins], "engines": engines})
        client = stack.enter_context(Client(stack.enter_context(service).dir))
        yield from _waits(client, service.dir, settings)
        yield from _shares(client, service.dir, settings)
        calls = {name: partial(_call, client.prepare(name)) for name in ("plain", "turning")}
        times = take_turns(calls, settings.count(10), 20, gap=0.01)
    yield times["turning"].figure("a paced call with a turn", ("no resource", times["plain"]))


def _engine(seconds: float, **settings: str) -> dict[str, Any]:
    return {"plugin": "device", "resource": "npu", "options": {"seconds": seconds}, **settings}


def _call(session: Session) -> None:
    session.process(b"x").free()


@contextmanager
def _flood(folder: Path, *engines: str) -> Iterator[None]:
    with ExitStack() as stack:
        for flooder in [stack.enter_context(helper(_FLOOD, folder, name)) for name in engines]:
            assert flooder.stdout is not None
            flooder.stdout.readline()
        yield


def _turns(client: Client, *engines: str) -> list[dict[str, Any]]:
    status = client.status()["engines"]
    return [status[name]["workers"][0]["turns"] for name in engines]


def _waits(client: Client, folder: Path, settings: Settings) -> Iterator[Figure]:
    """From the client's call until its job starts, at moments that fall anywhere in another's."""
    waits, chance, rivals = Times(), random.Random(0), ("middle", "second", "background")
    with client.prepare("critical") as session, _flood(folder, *rivals):
        for _ in range(settings.count(800)):
            time.sleep(chance.uniform(0.001, 0.001 + 2 * JOB))
            called = time.monotonic()
            with session.process(b"x") as result:
                waits.append((struct.unpack("d", bytes(result))[0] - called) * 1e6)
    name = "a critical engine's wait under a flood, p99"
    yield Figure(name, waits.p99, "µs", None, "one job", JOB * 1e6)


def _shares(client: Client, folder: Path, settings: Settings) -> Iterator[Figure]:
    with _flood(folder, *EQUALS):
        before, start = _turns(client, *EQUALS), time.monotonic()
        time.sleep(settings.count(40) / 10)
        after, elapsed = _turns(client, *EQUALS), time.monotonic() - start
    shares = [100 * (b["held"] - a["held"]) / elapsed for a, b in zip(before, after, strict=True)]
    yield Figure(
        "the largest of 3 equals' shares", max(shares), "%", None, "the smallest", min(shares)
    )
    yield Figure("the resource is in use", sum(shares), "%")
