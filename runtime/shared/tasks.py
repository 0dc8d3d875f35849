"""Reading the kernel's folder for a process or a thread, which proc(5) describes."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from inferd.runtime.config.room import read

# These count the fields of `stat` that follow the name.
OWN_TIME, REAPED_TIME, COMMAND_LINE = slice(11, 13), slice(13, 15), slice(45, 47)
_MINOR_FAULTS = slice(7, 8)

_WAKES = re.compile(rb"\nvoluntary_ctxt_switches:\s+(\d+)")


def threads_of(pid: int | None) -> list[Path]:
    """List their folders, the oldest first."""
    with suppress(OSError):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def named(pid: int | None, prefix: bytes) -> list[Path]:
    """Find threads by the start of their name, which a new one inherits from its creator."""
    return [each for each in threads_of(pid) if _read(each, "comm").startswith(prefix)]


def stat_of(folder: str | Path) -> list[bytes]:
    return _read(folder, "stat").rpartition(b")")[2].split()


def seconds(ticks: Iterable[bytes]) -> float:
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


def page_faults(folder: str | Path) -> int:
    return sum(map(int, stat_of(folder)[_MINOR_FAULTS]))


def wakes(thread: Path) -> int:
    """Count the times that a thread has gone to sleep."""
    return sum(map(int, _WAKES.findall(_read(thread, "status"))))


def cpu_waits(pid: int | None) -> dict[str, float]:
    """Read each thread's wait for a CPU. A kernel without CONFIG_SCHED_INFO reports none."""
    found = {each.name: _read(each, "schedstat").split() for each in threads_of(pid)}
    return {thread: int(fields[1]) / 1e9 for thread, fields in found.items() if fields}


def _read(folder: str | Path, name: str) -> bytes:
    """A thread may end at any moment, and then has nothing to tell."""
    with suppress(OSError):
        return read(f"{folder}/{name}")
    return b""
