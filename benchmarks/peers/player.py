"""What every contender's script runs, in its own environment: as the server, or as one client.

A client reads commands, one to a line, and checks every answer against the model's in process.
"""

import itertools
import json
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from time import monotonic, sleep
from typing import NamedTuple

import models
import numpy as np
from models import Run, Tensors

TIMEOUT = 10  # seconds, for any one call


class Place(NamedTuple):
    variant: str
    folder: Path
    port: int
    files: list[Path]  # the models, each served under its stem
    batch: int  # the most requests that run as one
    seat: int  # of a client among those that run at once


Connect = Callable[[Place, Path], AbstractContextManager[Run]]
Errors = tuple[type[Exception], ...]


def play(serve: Callable[[Place], None] | None, connect: Connect, outages: Errors = ()) -> None:
    """`outages` are the errors of a server that is not there yet, or has lost its worker."""
    role, variant, folder, port, batch, seat, *files = sys.argv[1:]
    place = Place(variant, Path(folder), int(port), [*map(Path, files)], int(batch), int(seat))
    if serve and role == "serve":
        serve(place)
        return
    with ExitStack() as stack:
        client = _Client(place, lambda file: stack.enter_context(connect(place, file)), outages)
        print("null", flush=True)
        for line in sys.stdin:
            command, *arguments = json.loads(line)
            print(json.dumps(getattr(client, command)(*arguments)), flush=True)


class _Client:
    def __init__(self, place: Place, connect: Callable[[Path], Run], outages: Errors) -> None:
        self._place, self._connect, self._outages = place, connect, outages
        self._calls: dict[Path, Run] = {}
        self._cases = {}
        for file in place.files:
            cases = models.cases(file)
            if place.variant == "by hand":
                cases = [_joined(cases)]
            self._cases[file] = itertools.cycle(cases[place.seat :] + cases[: place.seat])

    def reach(self, patience: float) -> float | None:
        """Ask each model until it has answered once. Gives the time then, if that is in time."""
        until = monotonic() + patience
        for file in self._place.files:
            while True:
                with suppress(*self._outages):
                    if file not in self._calls:
                        self._calls[file] = self._connect(file)
                    self._ask(file)
                    break
                if monotonic() > until:
                    return None
                sleep(0.005)
        return monotonic()

    def warm(self, count: int) -> None:
        """Call each model some more. One with a state now answers otherwise, so none is checked."""
        for file in self._place.files * count:
            self._calls[file](next(self._cases[file])[0])

    def repeat(self, seconds: float, period: float) -> list[float]:
        """Gives the duration of each call. With no `period`, they are back to back."""
        (file,), times, start = self._place.files, [], monotonic()
        while monotonic() < start + seconds:
            if period:
                sleep(period - (monotonic() - start) % period)
            times.append(self._ask(file))
        return times

    def _ask(self, file: Path) -> float:
        call, (inputs, expected) = self._calls[file], next(self._cases[file])
        start = monotonic()
        outputs = call(inputs)
        taken = monotonic() - start
        for got, wanted in zip(outputs, expected, strict=True):
            if not _same(got, wanted, rounded=self._place.batch > 1):
                raise AssertionError(f"{file.name} answered {got!r} in place of {wanted!r}")
        return taken


def _same(got: np.ndarray, wanted: np.ndarray, rounded: bool) -> bool:
    """The size of a batch may change how floats are rounded."""
    if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
        return False
    return got.tobytes() == wanted.tobytes() or (rounded and abs(got - wanted).max() < 1e-4)


def _joined(cases: list[tuple[Tensors, Tensors]]) -> tuple[Tensors, ...]:
    sides = zip(*cases, strict=True)
    return tuple([np.concatenate(each) for each in zip(*side, strict=True)] for side in sides)
