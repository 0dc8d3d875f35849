"""What the service costs when it has nothing to do, and how soon it first answers."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import psutil

from inferd.sdk import Client, Service
from inferd.tools.bench.measure import Figure, Settings

_CONFIG = {"engines": {"probe": {"plugin": "probe"}}}

_FIRST_ANSWER = f"""
from inferd.sdk import Client, Service
with Service(config={_CONFIG}) as service, Client(service.dir) as client:
    client.prepare("probe").process(b"x").free()
    print(flush=True)
"""


def measure(settings: Settings) -> Iterator[Figure]:
    with Service(config=_CONFIG) as service, Client(service.dir) as client:
        with client.prepare("probe") as session:
            session.process(b"x").free()
            supervisor = psutil.Process(service.pid)
            processes = [supervisor, *supervisor.children()]
            time.sleep(0.5)
            seconds = settings.count(100) / 10
            before = sum(map(_cpu_seconds, processes))
            time.sleep(seconds)
            busy = (sum(map(_cpu_seconds, processes)) - before) / seconds
            pss = sum(process.memory_full_info().pss for process in processes)
        yield Figure("idle: supervisor, server and a worker, PSS", pss / 1e6, "MB", at_most=55)
        yield Figure("idle with a session open, CPU", busy * 100, "%", at_most=0.1)
    pairs = [
        (_until_line(_FIRST_ANSWER), _until_line("import numpy, zmq; print(flush=True)"))
        for _ in range(settings.count(9))
    ]
    ours, imports = map(median, zip(*pairs, strict=True))
    against = "import numpy, zmq"
    yield Figure("start to first answer", ours, "ms", None, against, imports, at_most=5)


def _cpu_seconds(process: psutil.Process) -> float:
    """From the scheduler's nanoseconds. psutil's figure moves in steps of 10 ms."""
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def _until_line(code: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        if not child.stdout.readline():
            raise subprocess.CalledProcessError(child.wait(), code)
        return (time.perf_counter() - start) * 1000
