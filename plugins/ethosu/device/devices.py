"""The two Ethos-U devices. Each compiles a plain model, and turns a program into a job."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.device import delegate, delegated, driver, estimates
from inferd.plugins.ethosu.device.adapting import adapted, has_inner_parts
from inferd.plugins.ethosu.device.compiled import (
    ARENA,
    CONSTANTS,
    FAST,
    OPERATOR,
    Program,
    Regions,
    programs,
)
from inferd.plugins.ethosu.device.regions import Refused, needs
from inferd.plugins.ethosu.device.tracing import Origin
from inferd.plugins.ethosu.emulator.machine import Emulator
from inferd.plugins.formats.files import contents
from inferd.plugins.tflite.reader import parse
from inferd.sdk import Client, InvalidInput
from inferd.sdk.kinds import (
    Device,
    Graph,
    LoadFailed,
    Node,
    Profile,
    Target,
    Tensor,
    register_device,
)
from inferd.sdk.npu import UNCHECKED, Codegen, Compilation, VelaSettings, check_accelerator

log = logging.getLogger("inferd")


class Job(Protocol):
    """Command words, bound to their memory regions.

    The jobs of a model share their arena. In a TFLite model, one leaves values there for the next
    that no tensor stands for. The fast scratch keeps nothing.
    """

    @property
    def regions(self) -> Regions: ...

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
        #: Results that one part has handed out, and that a later one has yet to finish.
        self.unfinished: WeakValueDictionary[Tensor, NDArray[Any]] = WeakValueDictionary()
        self._vela: dict[str, Any] = {}
        self.programs: Mapping[Node, Program] = {}  # the parts of a .pte file
        self._jobs: dict[Node, Job] = {}

    def open(self, target: Target) -> None:
        self._vela = dict(target.vela)
        with loading():
            VelaSettings.of(self._vela)
            if target.accelerator is not None:
                self.accelerator = check_accelerator(target.accelerator)

    def rewrite(self, graph: Graph, target: Target) -> bytes | None:
        if graph.framework not in ("tflite", "pte"):
            raise LoadFailed(
                f"an Ethos-U runs TFLite models and .pte files, and this one is {graph.framework}"
            )
        with loading():
            self.programs = delegated.programs(graph)
            compiled = [*self.programs.values(), *programs(graph)]
        built_for = {program.payload.accelerator.name for program in compiled}
        if self.accelerator and (others := built_for - {self.accelerator}):
            raise LoadFailed(f"it is compiled for {min(others)}, not for {self.accelerator}")
        if graph.framework == "pte":
            if not self.programs:
                raise LoadFailed(
                    "nothing in it is delegated to an Ethos-U. Export it with EthosUPartitioner, "
                    'or set device = "cpu"'
                )
            self.takes_delegate = bool(target.delegate)
            return None
        if built_for:
            return self._adapt(graph, target, None)
        if target.delegate and not self.accelerator:
            return None
        if not self.accelerator:
            raise LoadFailed(
                "it is not compiled yet, so the engine needs an `accelerator`, "
                'such as "ethos-u65-256"'
            )
        with loading(), Client(target.service_dir) as client, Codegen(client) as codegen:
            compilation = self._compile(codegen, graph, self.accelerator)
        if compilation.report.check.startswith(UNCHECKED) and self._vela.get("check", True):
            log.warning("%s is %s", target.source, compilation.report.check)
        self.origin = Origin(graph, compilation)
        return self._adapt(parse(compilation.model), target, compilation.model)

    def estimate(self, whole: Graph, part: Graph) -> Profile | None:
        return estimates.profile(self.origin, whole, part)

    def job(self, node: Node, graph: Graph) -> Job:
        """The sessions of a stateful model each load the node, and share its job."""
        if not self._jobs:
            nodes = [each for each in graph.nodes if each.operator == OPERATOR]
            found = self.programs or dict(zip(nodes, programs(graph), strict=True))
            self._jobs = dict(zip(found, self._bind([*found.values()]), strict=True))
        return self._jobs[node]

    def _compile(self, codegen: Codegen, graph: Graph, accelerator: str) -> Compilation:
        return codegen.compile(graph.path.read_bytes(), accelerator, self._vela)

    def _adapt(self, graph: Graph, target: Target, compiled: bytes | None) -> bytes | None:
        """A delegate gets a model whole if that has a single operator, or inner NPU parts."""
        nested = has_inner_parts(compiled or contents(graph.path))
        if nested and not target.delegate:
            raise LoadFailed(
                "it has NPU parts in a loop, a branch or a second signature, which need a "
                "`delegate`"
            )
        self.takes_delegate = bool(target.delegate) and len(graph.nodes) > 1 and not nested
        if target.delegate and not self.takes_delegate:
            return compiled
        return adapted(graph, compiled) or compiled

    def _bind(self, programs: Sequence[Program]) -> Sequence[Job]:
        raise NotImplementedError


class EmulatedJob:
    """It keeps a copy of the memory that its last run began with, to run again for a dump."""

    def __init__(self, program: Program, arena: NDArray[np.uint8]) -> None:
        apart = {region: np.zeros(size, np.uint8) for region, size in program.apart.items()}
        self.regions, self._program = {ARENA: arena, **apart}, program
        self.earlier = {region: memory.copy() for region, memory in self.regions.items()}
        self._emulator = self._on(self.regions)
        self._emulator.prepare()  # so that damage shows now, and no request is slow

    def run(self) -> None:
        for region, memory in self.regions.items():
            self.earlier[region][:] = memory
        self._emulator.run()

    @cached_property
    def replay(self) -> Emulator:
        """Works on `earlier`."""
        twin = self._on(self.earlier)
        twin.weights = self._emulator.weights  # decoding them takes longer than ten runs
        return twin

    def _on(self, regions: Regions) -> Emulator:
        program = self._program
        fast = np.zeros(program.fast_size, np.uint8) if program.fast_size else regions[ARENA]
        constants = program.constants.toreadonly()
        return Emulator(program.payload, {CONSTANTS: constants, FAST: fast, **regions})


@register_device(name="ethos-u-emulator", api="1.0")
class Emulated(Npu):
    """An Ethos-U in numpy: exact, and slow."""

    def open(self, target: Target) -> None:
        super().open(target)
        if target.delegate:
            raise LoadFailed("a `delegate` would run in place of the emulator; set only one")

    def _bind(self, programs: Sequence[Program]) -> Sequence[Job]:
        arena = _arena_for(programs)
        return [EmulatedJob(program, arena) for program in programs]


@register_device(name="ethos-u", api="1.0")
class Hardware(Npu):
    """An Ethos-U65 or Ethos-U85 behind the mainline Linux driver, or a vendor's delegate."""

    _driver: driver.Driver | None = None
    _delegate: tuple[str, Mapping[str, Any]]  # not the target, whose cycle would delay closing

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
            self._delegate = target.delegate, target.delegate_options
            return
        Device.open(self, target)
        self._driver = found = driver.Driver(driver.find()[0])
        if self.accelerator not in (None, found.accelerator.name):
            raise LoadFailed(f"the NPU is an {found.accelerator.name}, not an {self.accelerator}")
        self.accelerator = found.accelerator.name
        if found.sram_size:  # Vela assumes 384 kB, whatever the board has
            self._vela.setdefault("arena_cache_size", found.sram_size)

    def _compile(self, codegen: Codegen, graph: Graph, accelerator: str) -> Compilation:
        """Operators whose commands the mainline driver would refuse go to the CPU."""
        while True:
            compilation = super()._compile(codegen, graph, accelerator)
            ignored = tuple(self._vela.get("ignore_ops", ()))
            kinds = set(_refused(graph, compilation) if self._driver else ()) - set(ignored)
            if not kinds:
                return compilation
            self._vela["ignore_ops"] = (*ignored, *sorted(kinds))

    def _bind(self, programs: Sequence[Program]) -> Sequence[Job]:
        if self._driver is None:
            arena, alone = _arena_for(programs), len(programs) == 1 or bool(self.programs)
            return [delegate.Job(each, arena, alone, *self._delegate) for each in programs]
        try:
            sizes = driver.sizes_for(programs)
        except Refused as error:
            remedy = "Give the engine the model that it came from"
            if self.programs:
                remedy = "Export it again, with that operator left on the CPU"
            raise LoadFailed(f"{error}. {remedy}") from None
        return [driver.Job(self._driver, *each) for each in zip(programs, sizes, strict=True)]


def _arena_for(programs: Sequence[Program]) -> NDArray[np.uint8]:
    return np.zeros(max(each.arena_size for each in programs), np.uint8)


def _refused(source: Graph, compilation: Compilation) -> Iterator[str]:
    parts = programs(parse(compilation.model))
    for program, origins in zip(parts, compilation.sources(), strict=False):
        try:
            needs(program.payload)
        except Refused as error:
            if error.offset in origins:
                yield source.nodes[origins[error.offset]].operator
