"""What a process holds and has used, and how much room is left for it, as the kernel reports it."""

import os
import re
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_NUMBERS = re.compile(rb"^(\w+):?\s+(\d+)", re.MULTILINE)
_SIZES = re.compile(rb"\n(?:FDSize|VmSize|RssAnon|RssShmem|VmData|VmSwap):\s+(\d+)")
# Other processes' memory is mapped read-only, and our own has our name.
_OWN_SHARED = rb" rw.s .* /(?:dev/zero|dev/shm/|SYSV|memfd:(?!inferd))"
_SEGMENT = "/memfd:inferd (deleted)"  # in /proc/PID/fd
_MINOR_FAULTS, _CHILDREN_TIME = 7, slice(13, 15)  # of the fields in `stat` that follow the name

# For each version of cgroups: its folder, the limit, the use, and the prefix in `memory.stat`.
_CGROUP_V1 = "/sys/fs/cgroup/memory", ("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"
_CGROUP_V2 = "/sys/fs/cgroup", ("memory.max", "memory.high"), "memory.current", ""


class Size(NamedTuple):
    private: int  # anonymous memory, resident or swapped out
    shared: int  # resident, and mostly clients' segments
    mapped: int
    data: int
    table: int  # of descriptors. It doubles whenever it is full, and never shrinks.


class Room(NamedTuple):
    free: int
    total: int
    name: str  # of what sets the total
    shared: bool = True  # so that running out harms other processes


def size_of(pid: int) -> Size | None:
    """Cheap enough to ask all the time. None if the process is ending."""
    with suppress(OSError, ValueError):
        found = _SIZES.findall(_read(f"/proc/{pid}/status"))
        table, mapped, anonymous, shared, data, swapped = map(int, found)
        return Size((anonymous + swapped) * 1024, shared * 1024, mapped * 1024, data * 1024, table)
    return None


def own_shared_of(pid: int) -> int:
    """Resident shared memory that its plugin has made, as by `mmap.mmap(-1, size)`."""
    with suppress(OSError):
        if re.search(_OWN_SHARED, Path(f"/proc/{pid}/maps").read_bytes()):  # `smaps` is slow
            details = Path(f"/proc/{pid}/smaps").read_bytes()
            sizes = re.findall(_OWN_SHARED + rb"(?s:.*?)\nRss: +(\d+)", details)
            return 1024 * sum(map(int, sizes))
    return 0


def descriptors_of(pid: int) -> tuple[int, int]:
    """How many it has open, and how many of those are not segments, which have their own limits."""
    targets = []
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as entries:
        for entry in entries:
            with suppress(OSError):
                targets.append(os.readlink(entry))  # noqa: PTH115
    return len(targets), len(targets) - targets.count(_SEGMENT)


def descriptor_limit(pid: int) -> int:
    with suppress(OSError):
        return resource.prlimit(pid, resource.RLIMIT_NOFILE)[0]
    return sys.maxsize


def share_of(pid: int) -> int:
    """Its proportional set size without shared memory, which is counted where it is made."""
    with suppress(OSError, KeyError):
        found = _numbers(f"/proc/{pid}/smaps_rollup")
        return (found["Pss"] - found["Pss_Shmem"]) * 1024
    return 0


def cpu_seconds(pid: int) -> float:
    with suppress(OSError):
        return time.clock_gettime(~pid << 3 | 2)  # the clock of clock_getcpuclockid(3)
    return 0.0


def cpu_seconds_of_reaped(pid: int) -> float:
    """Of the children that it has waited for."""
    with suppress(OSError):
        return sum(map(int, _stat(f"/proc/{pid}")[_CHILDREN_TIME])) / os.sysconf("SC_CLK_TCK")
    return 0.0


def page_faults(pid: int) -> tuple[int, int]:
    """Those of libzmq's I/O threads, and all. They tell which thread has taken new memory."""
    with suppress(OSError):
        theirs = 0
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):  # a plugin's thread may end meanwhile
                if _read(task / "comm").startswith(b"ZMQbg/IO"):
                    theirs += int(_stat(task)[_MINOR_FAULTS])
        return theirs, int(_stat(f"/proc/{pid}")[_MINOR_FAULTS])
    return 0, 0


def room_for(pid: int, size: Size) -> Room:
    """Under the limit that it would meet first."""
    machine = _numbers("/proc/meminfo")
    total = machine["MemTotal"] * 1024
    rooms = [Room(machine["MemAvailable"] * 1024, total, "the machine"), *_cgroup_rooms(total)]
    for kind, used, flag in (
        (resource.RLIMIT_AS, size.mapped, "-v"),
        (resource.RLIMIT_DATA, size.data, "-d"),
    ):
        with suppress(OSError):
            if (limit := resource.prlimit(pid, kind)[0]) != resource.RLIM_INFINITY:
                rooms.append(Room(limit - used, limit, f"its ulimit {flag}", shared=False))
    return min(rooms)


def _cgroup_rooms(machine: int) -> Iterator[Room]:
    """A limit may be on any ancestor. In a container, the root of the mount is our own group."""
    lines: list[str] = []
    with suppress(OSError):
        lines = os.fsdecode(_read("/proc/self/cgroup")).splitlines()
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        root, limits, current, prefix = _CGROUP_V1 if controllers else _CGROUP_V2
        for group in (Path(path), *Path(path).parents):
            folder = f"{root}{group}"
            with suppress(OSError, KeyError):
                texts = (_read(f"{folder}/{name}").strip() for name in limits)
                limit = min((int(text) for text in texts if text.isdigit()), default=machine)
                if limit < machine:
                    stat = _numbers(f"{folder}/memory.stat")
                    cache = stat[f"{prefix}inactive_file"] + stat[f"{prefix}active_file"]
                    used = int(_read(f"{folder}/{current}")) - cache
                    yield Room(limit - used, limit, "the service's cgroup")


def _read(path: str | Path) -> bytes:
    fd = os.open(path, os.O_RDONLY)
    try:
        return os.read(fd, 16384)
    finally:
        os.close(fd)


def _numbers(path: str) -> dict[str, int]:
    return {name.decode(): int(value) for name, value in _NUMBERS.findall(_read(path))}


def _stat(folder: str | Path) -> list[bytes]:
    return _read(f"{folder}/stat").rpartition(b")")[2].split()
