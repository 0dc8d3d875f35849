"""What the sections of the benchmark share."""

import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep

import click
import psutil

from inferd.sdk import Service


@dataclass(frozen=True)
class Settings:
    """What the command line says: `--model`, `--data` and `--quick`."""

    own_model: Path | None
    data: Path | None
    quick: bool

    @property
    def model(self) -> Path | None:
        """The user's model, or else a small public one."""
        return self.own_model or (self.data and self.data / "models/vww_96_int8.tflite")

    def count(self, full: int) -> int:
        """How many samples to take, where a full run takes `full`."""
        return max(full // 10, 2) if self.quick else full


@dataclass(frozen=True)
class Figure:
    """One measurement. `against` names its baseline, which was taken in the same run."""

    name: str
    value: float
    unit: str
    p99: float | None = None
    against: str | None = None
    baseline: float | None = None

    @property
    def ratio(self) -> float | None:
        return None if self.baseline is None else self.value / self.baseline


class Times(list[float]):
    """Durations in microseconds."""

    @property
    def p50(self) -> float:
        return statistics.median(self)

    @property
    def p99(self) -> float:
        return sorted(self)[int(len(self) * 0.99)]

    def figure(self, name: str, against: tuple[str, "Times"] | None = None) -> Figure:
        label, baseline = (against[0], against[1].p50) if against else (None, None)
        return Figure(name, self.p50, "µs", self.p99, label, baseline)


def take_turns(
    calls: Mapping[str, Callable[[], object]],
    rounds: int,
    each: int,
    gap: float = 0.0,
    warm_up: bool = True,
) -> dict[str, Times]:
    """Time the calls in alternating runs, so that a drifting machine affects them all alike."""
    times = {name: Times() for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            for _ in range(warm_up * (1 + each // 10)):  # each run starts cold
                call()
            for _ in range(each):
                if gap:
                    sleep(gap)
                start = perf_counter()
                call()
                times[name].append((perf_counter() - start) * 1e6)
    return times


@contextmanager
def helper(code: str, *arguments: object) -> Iterator["subprocess.Popen[str]"]:
    """A Python process that runs `code`, and lives until the block ends."""
    command = [sys.executable, "-P", "-c", code, *map(str, arguments)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            yield child
        finally:
            child.kill()


def pids_of(service: Service) -> list[int]:
    return [service.pid, *(each.pid for each in psutil.Process(service.pid).children())]


def skip(what: str, why: str) -> None:
    click.echo(f"skipped {what}: {why}", err=True)
