"""What a process holds and has used, as the kernel reports it."""

import os
import re
import resource
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from inferd.runtime.config.room import numbers, read
from inferd.runtime.shared import tasks

_SIZES = re.compile(rb"\n(?:FDSize|VmSize|RssAnon|RssShmem|VmData|VmSwap):\s+(\d+)")
# Other processes' memory is mapped read-only, and our own has our name.
_OWN_SHARED = rb" rw.s .* /(?:dev/zero|dev/shm/|SYSV|memfd:(?!inferd))"
_SEGMENT = "/memfd:inferd (deleted)"  # in /proc/PID/fd


class Size(NamedTuple):
    private: int  # anonymous memory, resident or swapped out
    shared: int  # resident, and mostly clients' segments
    mapped: int
    data: int
    table: int  # of descriptors. It doubles whenever it is full, and never shrinks.
    swapped: int = 0  # of `private`


class Pages(NamedTuple):
    """Both leave out shared memory, which is counted where it is made."""

    share: int  # its proportional set size
    own: int  # what its end would give back


def size_of(pid: int) -> Size | None:
    """This is cheap enough to ask all the time. It gives None if the process is ending."""
    with suppress(OSError, ValueError):
        found = _SIZES.findall(read(f"/proc/{pid}/status"))
        mapped, anonymous, shared, data, swapped = (int(each) * 1024 for each in found[1:])
        return Size(anonymous + swapped, shared, mapped, data, int(found[0]), swapped)
    return None


def own_shared_of(pid: int) -> int:
    """Give the resident shared memory that its plugin has made, as by `mmap.mmap(-1, size)`."""
    with suppress(OSError):
        if re.search(_OWN_SHARED, Path(f"/proc/{pid}/maps").read_bytes()):  # `smaps` is slow
            details = Path(f"/proc/{pid}/smaps").read_bytes()
            sizes = re.findall(_OWN_SHARED + rb"(?s:.*?)\nRss: +(\d+)", details)
            return 1024 * sum(map(int, sizes))
    return 0


def descriptors_of(pid: int) -> tuple[int, int]:
    """Count all that it has open, and those that are not segments, which have their own limits."""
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


def pages_of(pid: int) -> Pages:
    """This walks its page tables, so it takes time."""
    with suppress(OSError, KeyError):
        found = numbers(f"/proc/{pid}/smaps_rollup")
        share, private = found["Pss"] - found["Pss_Shmem"], found["Private_Dirty"]
        return Pages(share * 1024, min(private, found["Pss_Anon"]) * 1024)
    return Pages(0, 0)


def cpu_seconds(pid: int) -> float:
    with suppress(OSError):
        return time.clock_gettime(~pid << 3 | 2)  # the clock of clock_getcpuclockid(3)
    return 0.0


def cpu_seconds_of_reaped(pid: int) -> float:
    """Give the CPU time of the children that it has waited for."""
    return tasks.seconds(tasks.stat_of(f"/proc/{pid}")[tasks.REAPED_TIME])


def page_faults(pid: int) -> tuple[int, int]:
    """Count those of libzmq's I/O threads, and all. They tell who has taken new memory."""
    theirs = sum(map(tasks.page_faults, tasks.named(pid, b"ZMQbg/IO")))
    return theirs, tasks.page_faults(f"/proc/{pid}")


def address_room(pid: int, size: Size) -> int:
    """Give the bytes that it can still allocate under `ulimit -v` and `ulimit -d`."""
    left = [sys.maxsize]
    for kind, used in ((resource.RLIMIT_AS, size.mapped), (resource.RLIMIT_DATA, size.data)):
        with suppress(OSError):
            if (limit := resource.prlimit(pid, kind)[0]) != resource.RLIM_INFINITY:
                left.append(limit - used)
    return min(left)
