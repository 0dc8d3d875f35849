"""A model that is replaced again and again while a client on each channel calls it."""

import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from inferd.runtime.server.usage import size_of
from inferd.sdk import Client, InferdError, Service, Session
from inferd.tools.bench.measure import Figure, Settings, skip
from inferd.tools.commands.common.inputs import made_up


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.model is None:
        skip("the reload figures", "give --model or --data")
        return
    content, count = settings.model.read_bytes(), settings.count(1000)
    stop, sizes = threading.Event(), []
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as threads:
        (model := Path(folder, "model.tflite")).write_bytes(content)
        with Service([model]) as service, Client(service.dir) as client:
            sessions = (client.prepare("model"), client.prepare("model", channel="lane"))
            callers = [threads.submit(_call, session, stop) for session in sessions]
            try:
                for index in range(count):
                    model.write_bytes(content + index.to_bytes(4))  # another hash, the same model
                    if client.reload()["replaced"]:
                        sizes.append(_memory(client))
            finally:
                stop.set()
            endings = sum((caller.result() for caller in callers), Counter[bool]())
    name = f"failed or wrong, of {endings.total():,} requests through {len(sizes)} reloads"
    yield Figure(name, endings[False], "")
    tenth = count // 10 or 1
    growth = (min(sizes[-tenth:]) - min(sizes[tenth : 2 * tenth])) / (len(sizes) - 2 * tenth)
    yield Figure("the service's growth in each, after the first tenth", growth, "B")


def _call(session: Session, stop: threading.Event) -> Counter[bool]:
    inputs = [made_up(spec, np.random.default_rng(0)) for spec in session.inputs]

    def answer() -> list[bytes]:
        return [array.tobytes() for array in session.infer_named(*inputs).values()]

    expected, endings = answer(), Counter[bool]()
    while not stop.is_set():
        try:
            endings[answer() == expected] += 1
        except InferdError:
            endings[False] += 1
    return endings


def _memory(client: Client) -> int:
    """Of the processes that outlive a reload. Their PSS would move with the workers."""
    status = client.status()
    pids = (status[role]["pid"] for role in ("supervisor", "server", "template"))
    return sum(size.private for pid in pids if pid and (size := size_of(pid)))
