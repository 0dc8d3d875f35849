"""How much memory the machine and the service's cgroup have, and have left."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

OVERDRAFT = 0.1  # of the setting `memory`, for the length of a request

_MACHINE = re.compile(rb"Mem(?:Total|Available): +(\d+)")
_NUMBERS = re.compile(rb"^(\w+):?\s+(\d+)", re.MULTILINE)

# For each version of cgroups: its folder, the limit, the use, and the prefix in `memory.stat`.
_CGROUP_V1 = "/sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""


class Room(NamedTuple):
    """What is left under one limit. At a `hard` one, the kernel kills."""

    free: int
    total: int
    name: str
    hard: bool = True

    @property
    def spare(self) -> int:
        """The service may take this much. A margin gives its remedies time to work."""
        return self.free - min(self.total // 20, 128 * 2**20) * self.hard

    @property
    def usable(self) -> int:
        """With no remedy left, a load or a result may take this much, part of the margin too."""
        return self.free - min(self.total // 50, 48 * 2**20) * self.hard

    @property
    def before_the_end(self) -> int:
        """A running request may take this much."""
        return self.usable + (0 if self.hard else int(OVERDRAFT * self.total))


def hard_rooms() -> list[Room]:
    total, free = (1024 * int(each) for each in _MACHINE.findall(read("/proc/meminfo")))
    return [Room(free, total, "the machine"), *_cgroup_rooms(total)]


def kernel_score(importance: int, steady: int = 0, total: int = 1) -> int:
    """Give the oom_score_adj of a worker, whose `steady` bytes it has shown to need.

    The kernel adds a process's size in thousandths of its limit, and kills the highest. With that
    part taken off, it goes by importance and then by growth, as the server does.
    """
    return max(1000 - 400 * importance - 1000 * steady // total, 0)


def _cgroup_rooms(machine: int) -> Iterator[Room]:
    membership = b""
    with suppress(OSError):
        membership = read("/proc/self/cgroup")
    for folder, limits, current, prefix in _cgroups(membership):
        with suppress(OSError, KeyError):
            texts = (read(f"{folder}/{name}").strip() for name in limits)
            limit = min((int(text) for text in texts if text.isdigit()), default=machine)
            if limit < machine:
                stat = numbers(f"{folder}/memory.stat")
                cached = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                used = int(read(f"{folder}/{current}")) - cached
                yield Room(limit - used, limit, "the service's cgroup")


@lru_cache(1)
def _cgroups(membership: bytes) -> list[tuple[str, tuple[str, ...], str, str]]:
    """A limit may be on any ancestor. In a container, the root of the mount is our own group."""
    found: list[tuple[str, tuple[str, ...], str, str]] = []
    for line in os.fsdecode(membership).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            root, limits, current, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
            groups = Path(path), *Path(path).parents
            found += [(f"{root}{group}", limits, current, prefix) for group in groups]
    return found


def read(path: str | Path) -> bytes:
    """Read a short file of the kernel's, with three system calls."""
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 16384)
    finally:
        os.close(fd)


def numbers(path: str) -> dict[str, int]:
    return {name.decode(): int(value) for name, value in _NUMBERS.findall(read(path))}
