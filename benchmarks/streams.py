"""Streams: how many chunks pass in a second, and how soon a cancel frees the engine."""

import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter, sleep

import numpy as np

from inferd.sdk import Client, Service, Session
from inferd.tools.bench.measure import Figure, Settings, Times

CHUNK_TIME = 0.01
SIZES = {"a word": 0, "64 KiB": 2**16, "1 MiB": 2**20}

PLUGIN = """
import time
import numpy as np
from inferd.sdk.plugin import Plugin, Response, decode, plugin_interface_impl

@plugin_interface_impl(name="chunks", version=1, api="1.0")
class Chunks(Plugin):
    def stream_process(self, request):
        count, size, seconds = decode(request.msg)
        value = np.ones(size, np.uint8) if size else "word"
        for _ in range(count):
            if seconds:
                time.sleep(seconds)
            yield Response(request.encode(value))
"""


def measure(settings: Settings) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "chunks.py").write_text(PLUGIN)
        config = {"plugin_path": [folder], "engines": {"chunks": {"plugin": "chunks"}}}
        with Service(config=config) as service, Client(service.dir) as client:
            for channel in ("zmq", "lane"):
                session, rival = (client.prepare("chunks", channel=channel) for _ in range(2))
                for name, size in SIZES.items():
                    rate = _rate(session, settings.count(500 if size else 5000), size)
                    yield Figure(f"streams: chunks of {name}, {channel}", rate, "/s")
                times = Times(_after_a_cancel(session, rival) for _ in range(settings.count(100)))
                chunk = "one chunk", Times([CHUNK_TIME * 1e6])
                yield times.figure(f"streams: from a cancel to the next stream, {channel}", chunk)


def _rate(session: Session, count: int, size: int) -> float:
    """The median of five streams. The reader touches every page of a chunk."""
    rates = []
    for _ in range(5):
        start = perf_counter()
        for chunk in session.stream(count, size, 0):
            if size:
                chunk[::4096].sum()
        rates.append(count / (perf_counter() - start))
    return float(np.median(rates))


def _after_a_cancel(session: Session, rival: Session) -> float:
    """Cancel at any moment of a chunk, and time the first chunk of a stream that was waiting."""
    with session.stream(10**6, 0, CHUNK_TIME) as running:
        next(running)
        with rival.stream(1, 0, 0) as waiting:
            sleep(random.uniform(0, CHUNK_TIME))
            start = perf_counter()
            running.close()
            next(waiting)
            return (perf_counter() - start) * 1e6
