"""What the kernel reports of the threads of a shared worker."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inferd.runtime.shared import tasks

_WAKES = re.compile(rb"\nvoluntary_ctxt_switches:\s+(\d+)")


def of_worker(pid: int | None, number: int) -> list[Path]:
    """Find an engine's thread, and after it those that it has started, which inherit its name."""
    found = []
    for task in tasks.threads_of(pid):
        with suppress(OSError):
            if (task / "comm").read_bytes().startswith(b"%d:" % number):
                found.append(task)
    return found


def main(pid: int | None) -> Path:
    return Path(f"/proc/{pid}/task/{pid}")


def wakes(task: Path) -> int:
    """Count the times that a thread has gone to sleep."""
    with suppress(OSError):
        return sum(map(int, _WAKES.findall((task / "status").read_bytes())))
    return 0


def cpu_seconds(threads: Iterable[Path]) -> float:
    ticks = []
    for task in threads:
        with suppress(OSError):
            ticks += tasks.stat_of(task)[tasks.OWN_TIME]
    return tasks.seconds(ticks)
