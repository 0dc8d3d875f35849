"""The two Ethos-U devices. Each compiles a plain model, and turns a program into a job."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu import driver
from inferd.plugins.ethosu.compiled import ARENA, CONSTANTS, FAST, Program, programs
from inferd.plugins.ethosu.emulator import Emulator
from inferd.plugins.ethosu.tracing import Origin
from inferd.sdk import Client, InvalidInput
from inferd.sdk.kinds import Device, Graph, LoadFailed, Node, Target, register_device
from inferd.sdk.npu import Codegen, VelaSettings, check_accelerator


class Job(Protocol):
    """Command words, bound to their memory regions.

    The jobs of a model share their arena, where one leaves values for the next that no tensor of
    the model stands for. The fast scratch keeps nothing.
    """

    @property
    def arena(self) -> NDArray[np.uint8]: ...

    def run(self) -> None: ...


@contextmanager
def loading() -> Iterator[None]:
    """While a model loads, no request is there to be at fault."""
    try:
        yield
    except InvalidInput as error:
        raise LoadFailed(str(error)) from None


class Npu(Device):
    def __init__(self) -> None:
        self.accelerator: str | None = None
        self.origin: Origin | None = None  # of a model that was compiled here
        self._vela: dict[str, Any] = {}
        self._jobs: dict[Node, Job] = {}

    def open(self, target: Target) -> None:
        self._vela = dict(target.vela)
        with loading():
            VelaSettings.of(self._vela)
            if target.accelerator is not None:
                self.accelerator = check_accelerator(target.accelerator)

    def rewrite(self, graph: Graph, target: Target) -> bytes | None:
        if graph.framework != "tflite":
            raise LoadFailed(f"an Ethos-U runs TFLite models, and this one is {graph.framework}")
        with loading():
            built_for = {program.payload.accelerator.name for program in programs(graph)}
        if self.accelerator and (others := built_for - {self.accelerator}):
            raise LoadFailed(f"it is compiled for {min(others)}, not for {self.accelerator}")
        if built_for or (target.delegate and not self.accelerator):
            return None
        if not self.accelerator:
            raise LoadFailed(
                "it is not compiled yet, so the engine needs an `accelerator`, "
                'such as "ethos-u65-256"'
            )
        with loading(), Client(target.service_dir) as client, Codegen(client) as codegen:
            compilation = codegen.compile(graph.path.read_bytes(), self.accelerator, self._vela)
        self.origin = Origin(graph, compilation)
        return compilation.model

    def job(self, node: Node, program: Program) -> Job:
        """The sessions of a stateful model each load the node, and share its job."""
        if node not in self._jobs:
            self._jobs[node] = self._bind(program)
        return self._jobs[node]

    def _bind(self, program: Program) -> Job:
        raise NotImplementedError


class EmulatedJob:
    """It keeps a copy of the memory that its last run began with, to run again for a dump."""

    def __init__(self, program: Program, arena: NDArray[np.uint8]) -> None:
        self.arena, self.earlier, self._program = arena, arena.copy(), program
        self._emulator = self._on(arena)

    def run(self) -> None:
        self.earlier[:] = self.arena
        self._emulator.run()

    @cached_property
    def replay(self) -> Emulator:
        """Works on `earlier`."""
        twin = self._on(self.earlier)
        twin.weights = self._emulator.weights  # decoding them takes longer than ten runs
        return twin

    def _on(self, arena: NDArray[np.uint8]) -> Emulator:
        program = self._program
        fast = np.zeros(program.fast_size, np.uint8) if program.fast_size else arena
        constants = program.constants.toreadonly()
        return Emulator(program.payload, {CONSTANTS: constants, ARENA: arena, FAST: fast})


@register_device(name="ethos-u-emulator", api="1.0")
class Emulated(Npu):
    """An Ethos-U55 or Ethos-U65 in numpy: exact, and slow."""

    _arena: NDArray[np.uint8] | None = None

    def open(self, target: Target) -> None:
        super().open(target)
        if target.delegate:
            raise LoadFailed("a `delegate` would run in place of the emulator; set only one")
        if self.accelerator and "u85" in self.accelerator:
            raise LoadFailed(f"the emulator does not implement the {self.accelerator}")

    def _bind(self, program: Program) -> Job:
        if self._arena is None:
            self._arena = np.zeros(program.arena_size, np.uint8)
        job = EmulatedJob(program, self._arena)
        job.run()  # decodes the weights, so that damage shows now and the first request is not slow
        return job


@register_device(name="ethos-u", api="1.0")
class Hardware(Npu):
    """An Ethos-U65 or Ethos-U85 behind the mainline Linux driver, or a vendor's delegate."""

    _driver: driver.Driver | None = None

    def absence(self) -> str | None:
        if driver.find():
            return None
        return (
            f"no device in {driver.CLASS} has the driver {driver.NAME}. For a vendor's driver, set "
            '`delegate`; without an NPU, set device = "ethos-u-emulator"'
        )

    def open(self, target: Target) -> None:
        super().open(target)
        if target.delegate:
            return
        Device.open(self, target)
        self._driver = found = driver.Driver(driver.find()[0])
        if self.accelerator not in (None, found.accelerator.name):
            raise LoadFailed(f"the NPU is an {found.accelerator.name}, not an {self.accelerator}")
        self.accelerator = found.accelerator.name
        if found.sram_size:  # Vela assumes 384 kB, whatever the board has
            self._vela.setdefault("arena_cache_size", found.sram_size)

    def _bind(self, program: Program) -> Job:
        if self._driver is None:
            raise LoadFailed("with a `delegate`, the ethos-u operators must be left to LiteRT")
        return driver.Job(self._driver, program)
