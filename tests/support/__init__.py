"""What the tests share."""

import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]


def wait_until(condition, timeout=30.0):
    """Return the condition's first true value.

    The pauses grow, since a look at a service's status takes milliseconds of CPU time.
    """
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < timeout, f"still not so after {timeout} s"
        time.sleep(min(0.005 + waited / 10, 0.02))
    return value


def inferd(*arguments, **how):
    """Run the command line to its end."""
    command = [sys.executable, "-P", "-m", "inferd.tools", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **how)


def worker_pid(client, engine):
    """The pid of the engine's first ready worker, once there is one."""

    def ready():
        workers = client.status()["engines"][engine]["workers"]
        return [worker["pid"] for worker in workers if worker["state"] == "ready"]

    return wait_until(ready)[0]


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
