"""Round trips of one synchronous client to a plugin that reads one byte."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import zmq

from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings, helper, take_turns

SMALL, FRAME = 150_000, 1920 * 1080 * 3

_ECHO = """
import sys, zmq
sock = zmq.Context().socket(zmq.ROUTER)
sock.bind(sys.argv[1])
while True:
    sender, message = sock.recv(), sock.recv()
    sock.send(sender, zmq.SNDMORE)
    sock.send(message)
"""
_BURN = """
import os
parent = os.getppid()
print(flush=True)
while os.getppid() == parent:
    sum(range(9999))
"""


def measure(settings: Settings) -> Iterator[Figure]:
    with ExitStack() as stack:
        service = stack.enter_context(Service(config={"engines": {"probe": {"plugin": "probe"}}}))
        client = stack.enter_context(Client(service.dir))

        def caller(size: int, **how: Any) -> Callable[[], None]:
            session = stack.enter_context(client.prepare("probe", **how))
            data = stack.enter_context(client.alloc(size))
            return lambda: session.process(data).free()

        calls = {"echo": stack.enter_context(_bare_echo(service.dir))}
        for channel in ("zmq", "lane"):
            calls[channel] = caller(SMALL, channel=channel)
            calls[f"{channel} frame"] = caller(FRAME, channel=channel)
        times = take_turns(calls, settings.count(40), 250)
        echo = ("bare ZeroMQ echo", times["echo"])
        yield times["zmq"].figure("zmq, back to back", echo)
        yield times["lane"].figure("lane, back to back", echo)
        for channel in ("zmq", "lane"):
            small = ("150 KB", times[channel])
            yield times[f"{channel} frame"].figure(f"{channel}, 6.2 MB", small)

        paced = {name: calls[name] for name in ("echo", "zmq", "lane")}
        times = take_turns(paced, settings.count(10), 10, gap=1 / 30)
        for channel in ("zmq", "lane"):
            echo = ("bare ZeroMQ echo", times["echo"])
            yield times[channel].figure(f"{channel}, 30 requests a second", echo)

        busy = {"lane": calls["lane"], "sleeps": caller(SMALL, channel="lane", poll=False)}
        for _ in os.sched_getaffinity(0):
            burner = stack.enter_context(helper(_BURN))
            assert burner.stdout is not None
            burner.stdout.readline()
        times = take_turns(busy, settings.count(40), 250)
        never = ("a lane that never polls", times["sleeps"])
        yield times["lane"].figure("lane, every core busy", never)


@contextmanager
def _bare_echo(folder: Path) -> Iterator[Callable[[], None]]:
    address, message = f"ipc://{folder}/echo", bytes(64)
    with helper(_ECHO, address), zmq.Context() as context, context.socket(zmq.DEALER) as sock:
        sock.linger = 0
        sock.connect(address)

        def call() -> None:
            sock.send(message)
            sock.recv()

        yield call
