"""What the kernel reports of the threads of a shared worker."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inferd.runtime.server.usage import stat_of

_WAKES = re.compile(rb"\nvoluntary_ctxt_switches:\s+(\d+)")
_TIME = slice(11, 13)  # of the fields in `stat` that follow the name


def of_worker(pid: int | None, number: int) -> list[Path]:
    """Find an engine's thread, and after it those that it has started, which inherit its name."""
    found = []
    with suppress(OSError):
        for task in Path(f"/proc/{pid}/task").iterdir():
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


def cpu_seconds(tasks: Iterable[Path]) -> float:
    ticks = 0
    for task in tasks:
        with suppress(OSError):
            ticks += sum(map(int, stat_of(task)[_TIME]))
    return ticks / os.sysconf("SC_CLK_TCK")
