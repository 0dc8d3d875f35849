"""What processes hold over time, and whether that grows."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

from inferd.runtime.server.usage import size_of


class Usage(NamedTuple):
    rss: int
    private: int  # without shared pages, which come and go with the pools
    descriptors: int
    mappings: int
    shared: int  # bytes of mapped segments
    processes: int  # itself and, for a worker, its descendants

    @classmethod
    def of(cls, process: psutil.Process, role: str) -> Self:
        rss, size = process.memory_info().rss, size_of(process.pid)
        maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
        ranges = (line.split()[0].split("-") for line in maps if "/memfd:inferd " in line)
        shared = sum(int(end, 16) - int(start, 16) for start, end in ranges)
        below = len(process.children(recursive=True)) if role == "worker" else 0
        private = size.private if size else 0
        return cls(rss, private, process.num_fds(), len(maps), shared, 1 + below)

    @classmethod
    def total(cls, parts: Sequence["Usage"]) -> Self:
        return cls(*(sum(part[index] for part in parts) for index in range(len(cls._fields))))


# How far a floor may rise under load. Allocators and pools take a while to find their level.
_DRIFT = {"private": 2**21, "descriptors": 24, "mappings": 48, "shared": 2**26, "processes": 2}
# And how far the idle service may end above where it began.
_RESIDUE = {"descriptors": 2, "shared": 0, "processes": 0}
# And what a worker may add to that, if it has left a shared process for one of its own.
_MOVED = {"descriptors": 16, "shared": 0, "processes": 1}
# A new template grows while it imports, which on a busy machine can fill a short run's calm.
_IMPORT_TIME = 5.0

_MODULES = {f"inferd.runtime.{role}" for role in ("server", "template", "worker")}

Series = list[tuple[float, Usage]]


def service_processes(supervisor: psutil.Process) -> list[tuple[str, psutil.Process]]:
    found = [("supervisor", supervisor)]
    for child in supervisor.children():
        with suppress(psutil.Error):
            modules = _MODULES.intersection(child.cmdline())
            found += [(module.rpartition(".")[2], child) for module in modules]
    return found


def measure(processes: list[tuple[str, psutil.Process]]) -> dict[tuple[str, int], Usage]:
    found = {}
    for role, process in processes:
        # A process that is ending has no mappings, and its list of descriptors belongs to root.
        # Another user's fails before that, with PermissionError.
        with suppress(psutil.Error, FileNotFoundError, ProcessLookupError):
            if (usage := Usage.of(process, role)).mappings:
                found[role, process.pid] = usage
    return found


class History:
    def __init__(self) -> None:
        self.by_process: dict[tuple[str, int], Series] = defaultdict(list)
        self.by_role: dict[str, Series] = defaultdict(list)

    def add(self, when: float, sample: dict[tuple[str, int], Usage]) -> None:
        for key, usage in sample.items():
            self.by_process[key].append((when, usage))
        for role in dict.fromkeys(role for role, _ in sample):
            parts = [usage for key, usage in sample.items() if key[0] == role]
            self.by_role[role].append((when, Usage.total(parts)))

    def growth(self, shortest_life: float) -> Iterator[str]:
        """A leak raises a process's floor in each quarter of its life but the first, a warm-up."""
        for (role, pid), series in self.by_process.items():
            if role == "template":
                series = [each for each in series if each[0] > series[0][0] + _IMPORT_TIME]
            if len(series) < 8 or (life := series[-1][0] - series[0][0]) < shortest_life:
                continue
            quarters: list[list[Usage]] = [[], [], [], []]
            for when, usage in series:
                quarters[min(int(4 * (when - series[0][0]) / life), 3)].append(usage)
            for name, drift in _DRIFT.items() if all(quarters) else ():
                floors = [min(getattr(usage, name) for usage in each) for each in quarters[1:]]
                if all(after - before > drift / 2 for before, after in itertools.pairwise(floors)):
                    steps = ", ".join(map(str, floors))
                    yield f"{_LABELS.get(name, name)} of {role} {pid} kept growing: {steps}"


def residue(before: Usage, after: Usage, moved: int = 0) -> Iterator[str]:
    for name, allowed in _RESIDUE.items():
        first, last = getattr(before, name), getattr(after, name)
        if last > first + allowed + moved * _MOVED[name]:
            yield f"{_LABELS.get(name, name)} of the idle service went from {first} to {last}"


_LABELS = {"private": "private memory (bytes)", "shared": "shared memory (bytes)"}
