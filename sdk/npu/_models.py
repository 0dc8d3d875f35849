"""What goes into the compilation of a whole model, and what comes out."""

import difflib
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, Struct

from inferd.ipc.arguments import expect
from inferd.ipc.errors import InvalidInput

ACCELERATORS = (
    *(f"ethos-u55-{macs}" for macs in (32, 64, 128, 256)),
    *(f"ethos-u65-{macs}" for macs in (256, 512)),
    *(f"ethos-u85-{macs}" for macs in (128, 256, 512, 1024, 2048)),
)

#: What `Report.check` starts with if a build was not compared with the CPU.
UNCHECKED = "not checked"

# These go into the text of Vela's own configuration, where a line break would start a new key.
_Section = Annotated[str, Meta(pattern=r"\A[\w.-]{1,128}\Z")]
_Operator = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_]{1,64}\Z")]


class VelaSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The [settings](../npu.md#settings) of a compilation.

    All but `strict` and `check` are options of the `vela` command, with the same defaults.
    """

    optimise: Literal["Performance", "Size"] = "Performance"
    arena_cache_size: Annotated[int, Meta(ge=0, le=2**40)] | None = None
    system_config: _Section | None = None
    memory_mode: _Section | None = None
    config: Annotated[str, Meta(max_length=2**20)] | None = None
    tensor_allocator: Literal["HillClimb", "LinearAlloc"] = "HillClimb"
    cpu_tensor_alignment: Annotated[int, Meta(ge=16, le=2**16)] = 16
    ignore_ops: Annotated[tuple[_Operator, ...], Meta(max_length=256)] = ()
    strict: bool = False
    check: bool = True

    @classmethod
    def of(cls, given: "Mapping[str, Any] | VelaSettings") -> Self:
        """Check a table such as an engine's `vela`, or raise `InvalidInput`."""
        expect("settings", given, Mapping | VelaSettings, "a dict")
        table = msgspec.structs.asdict(given) if isinstance(given, VelaSettings) else dict(given)
        fields = {each.name: each.type for each in msgspec.inspect.type_info(cls).fields}  # type: ignore[attr-defined]
        for key, value in table.items():
            _choose("Vela setting", key, tuple(fields))
            if isinstance(kind := fields[key], msgspec.inspect.LiteralType):
                _choose(f"vela.{key}", value, kind.values)
        try:
            settings = msgspec.convert(table, cls)
        except msgspec.ValidationError as error:
            problem, _, where = str(error).partition(" - at `$")
            raise InvalidInput(f"vela{where.rstrip('`')}: {problem}") from None
        if settings.cpu_tensor_alignment.bit_count() != 1:
            raise InvalidInput("vela.cpu_tensor_alignment must be a power of two")
        if settings.config is not None:
            if "[" not in settings.config:
                raise InvalidInput("vela.config is the text of an .ini file, not its name")
            if not (settings.system_config and settings.memory_mode):
                raise InvalidInput("vela.config needs `system_config` and `memory_mode` beside it")
        return settings


def check_accelerator(name: object) -> str:
    """Return the name if it is one of `ACCELERATORS`, or raise `InvalidInput`."""
    _choose("accelerator", name, ACCELERATORS)
    return str(name)


def _choose(what: str, given: object, choices: tuple[Any, ...]) -> None:
    if not isinstance(given, str) or given not in choices:
        nearest = difflib.get_close_matches(str(given)[:100], choices, n=1)
        hint = f"did you mean {nearest[0]!r}? " if nearest else ""
        raise InvalidInput(f"unknown {what} {given!r}; {hint}The choices: {', '.join(choices)}")


class CpuOperator(Struct, frozen=True):
    """An operator that Vela left on the CPU."""

    #: Its place among the operators of the source model.
    index: int
    operator: str
    #: The name of its output.
    name: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operator} {self.name!r}: {self.reason}"


class Report(Struct, frozen=True):
    """What Vela says about a compiled model. Cycles and time are its estimates for the NPU."""

    vela_version: str
    accelerator: str
    system_config: str
    memory_mode: str
    #: Peak bytes, by kind of memory: "Sram", "Dram", "OffChipFlash".
    memory: dict[str, int]
    npu_operations: int
    cpu_operators: list[CpuOperator]
    macs: int
    cycles: int
    seconds: float
    warnings: list[str]
    #: What came of comparing it with the CPU, or why that was not done.
    check: str


class Table(Struct, frozen=True):
    """One table of Vela's debug database."""

    header: list[str]
    data: list[list[str]]

    def rows(self) -> list[dict[str, str]]:
        return [dict(zip(self.header, row, strict=False)) for row in self.data]


class Compilation:
    """A compiled model, made from the files that the jit plugin `vela` returns."""

    def __init__(self, files: Mapping[str, bytes], cached: bool = False) -> None:
        #: The bytes of the compiled TFLite file.
        self.model = files["model.tflite"]
        #: Its memory, its time, what stays on the CPU, and what came of the check.
        self.report = msgspec.json.decode(files["report.json"], type=Report)
        #: True if it came from the service's cache.
        self.cached = cached
        self._debug = files["debug.json"]

    @cached_property
    def debug(self) -> dict[str, Table]:
        """Vela's debug database, by table."""
        return msgspec.json.decode(self._debug, type=dict[str, Table])

    def sources(self) -> list[dict[int, int]]:
        """Which operator of the source model each NPU operation comes from.

        There is one dict for each command stream, in the order of the `ethos-u` operators. A key
        is the byte offset of an operation's command, counted from the stream's first word.
        """
        index = {row["id"]: int(row["ext_key"]) for row in self.debug["source"].rows()}
        source = {row["id"]: row["source_id"] for row in self.debug["optimised"].rows()}
        streams: dict[str, dict[int, int]] = {r["id"]: {} for r in self.debug["cmdstream"].rows()}
        for row in self.debug["queue"].rows():
            found = index.get(source.get(row["optimised_id"], ""), -1)
            if found >= 0:
                streams[row["cmdstream_id"]][int(row["offset"])] = found
        return list(streams.values())
