"""Driving the plugins in rigs/rig.py."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from queue import SimpleQueue

from inferd.sdk import Client, decode
from tests.support import wait_until, worker_pid

PLUGINS = str(Path(__file__).with_name("rigs"))


def config(settings=None, **engines):
    """An engine's plugin is "rig" unless it names another."""
    tables = {name: {"plugin": "rig", **table} for name, table in engines.items()}
    return {"plugin_path": [PLUGINS], "engines": tables, **(settings or {})}


def submit(session, *values, **how):
    with session.client.encode(*values) as request:
        return session.submit(request, **how)


def answer(future):
    with future.result() as result:
        return decode(result)[0]


def engine_status(client, name):
    return client.status()["engines"][name]


def wait_delivered(client, engine):
    """Until libzmq's I/O threads, ours and then the worker's, have passed on what was sent."""

    def asleep(pid):
        stats = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/stat"))
        return all(") S " in stat for stat in stats if "(ZMQbg/IO" in stat)

    worker = worker_pid(client, engine)
    wait_until(lambda: asleep("self") and asleep(worker))


class Gate:
    """Holds a request inside the plugin."""

    def __init__(self, path):
        self.path = str(path)

    def hold(self, session, then=None, **how):
        future = submit(session, "gate", self.path, then, **how)
        self.wait_reached()
        return future

    def wait_reached(self):
        wait_until(Path(f"{self.path}.reached").exists)

    def open(self):
        Path(self.path).touch()


class Listening(Client):
    """A client that keeps its death notices."""

    def __init__(self, folder, **how):
        self.events = SimpleQueue()
        super().__init__(folder, self.events.put, **how)

    def next_event(self):
        return self.events.get(timeout=30)

    def no_more_events(self):
        self.close()  # which runs the callbacks that are queued
        return self.events.empty()


@contextmanager
def script(code, *arguments, **how):
    """A Python process with the SDK's names imported and `dir` set. It dies with the block."""
    prelude = "import os, sys\nfrom inferd.sdk import *\ndir = sys.argv[1]\n"
    command = [sys.executable, "-P", "-u", "-c", prelude + code, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **how
    ) as child:
        try:
            yield child
        finally:
            child.kill()
