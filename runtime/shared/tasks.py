"""Reading the kernel's folder for a process or a thread, which proc(5) describes."""

import os
from contextlib import suppress
from pathlib import Path

from inferd.runtime.config.room import read

# These count the fields of `stat` that follow the name.
STATE, MINOR_FAULTS = 0, 7
OWN_TIME, REAPED_TIME, COMMAND_LINE = slice(11, 13), slice(13, 15), slice(45, 47)


def threads_of(pid: int | None) -> list[Path]:
    """List their folders, the oldest first. Any of them may be gone when it is read."""
    with suppress(OSError):
        return list(Path(f"/proc/{pid}/task").iterdir())
    return []


def stat_of(folder: str | Path) -> list[bytes]:
    return read(f"{folder}/stat").rpartition(b")")[2].split()


def seconds(ticks: list[bytes]) -> float:
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")
