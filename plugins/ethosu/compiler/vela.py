"""Vela as a jit plugin: a model in; the compiled TFLite model, a report and a database out.

This makes the calls that the `vela` command makes, on buffers instead of files.
"""

import math
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from inferd.plugins.ethosu.compiler import checking, hiding, ini
from inferd.plugins.ethosu.compiler.forked import memory_file, run_forked
from inferd.plugins.ethosu.compiler.pitfalls import UNNAMED, miscompiled, misfed
from inferd.plugins.ethosu.device.compiled import OPERATOR, shape_of
from inferd.plugins.executorch.files import IDENTIFIER as PTE
from inferd.plugins.formats import flat
from inferd.plugins.tflite import reader
from inferd.plugins.tflite.litert import library
from inferd.sdk import DeadlineExceeded, InvalidInput, LimitExceeded, LoadFailed
from inferd.sdk.extras import require
from inferd.sdk.kinds import Files, Graph, Jit, register_jit
from inferd.sdk.npu import (
    UNCHECKED,
    Compilation,
    CpuOperator,
    Report,
    Table,
    VelaSettings,
    check_accelerator,
)

_REFUSAL = re.compile(
    r"^Warning \(supported operators\) operator: (\w+), ofm: '(.*?)'\nReason: (.*?)(?:\n\n|\Z)",
    re.MULTILINE | re.DOTALL,
)
_DEFAULTS = re.compile(r"Warning: No (configuration file|system configuration|memory mode) spec")
_BATCH = re.compile(r"^Tensor '.*' has a dynamic signature in axis 0.*", re.MULTILINE)
_MOST_NAMED = 8  # operators in one error message
_CHECK_SECONDS = 60.0  # half of an engine's default `load_timeout`

#: What a verdict starts with if the check was cut short, so that another try may give another.
UNFINISHED = f"{UNCHECKED} this time"


class WrongBuild(InvalidInput):
    """The check has refused what Vela made."""


@register_jit(name="vela", api="1.0")
class Vela(Jit):
    """Takes one TFLite or TOSA file. The settings are `accelerator` and those of `VelaSettings`.

    It gives up at `deadline`, on the monotonic clock, and when the process `caller` ends.
    """

    @classmethod
    def init(cls) -> Mapping[str, str]:
        require("ethosu.regor", "npu")
        require("ethosu.vela.architecture_features", "npu")
        return {"ethos-u-vela": require("ethosu.vela", "npu").__version__}

    def compile(self, sources: Files, settings: Mapping[str, Any]) -> Files:
        if len(sources) != 1:
            raise InvalidInput(f"Vela compiles one model at a time, not {len(sources)}")
        (model,) = sources.values()
        table = dict(settings)
        accelerator = check_accelerator(table.pop("accelerator", None))
        deadline, caller = table.pop("deadline", math.inf), table.pop("caller", 0)
        checked = VelaSettings.of(table)
        if checked.config:
            used = f"System_Config.{checked.system_config}", f"Memory_Mode.{checked.memory_mode}"
            checked = msgspec.structs.replace(checked, config=ini.plain(checked.config, *used))
        if is_tosa(model):
            return self._compile_tosa(model, accelerator, checked, deadline, caller)
        source = read_model(model)
        if any(node.operator == OPERATOR for node in source.nodes):
            raise InvalidInput("this model is compiled already; give the one that it came from")
        _check_options(model)
        with _reading(model):
            avoided = miscompiled(source, model, accelerator)
            given = hiding.hide(model, source, avoided)
        ignored = (*checked.ignore_ops, *([hiding.KIND] if avoided else []))
        told = msgspec.structs.replace(checked, ignore_ops=ignored)
        try:
            result, log = run_forked(lambda: _run(given, accelerator, told), deadline, caller)
        except InvalidInput as error:
            if "could not run on NPU" in str(error):  # it had accepted the operator at first
                raise InvalidInput(
                    f"{error}. Leave that kind on the CPU with `ignore_ops`"
                ) from None
            raise
        compiled, figures, tables = result
        compiled = hiding.reveal(compiled)
        kept = {n.index: f"Vela compiles {each.value} wrongly" for n, each in avoided.items()}
        database = msgspec.convert(tables, dict[str, Table])
        on_cpu = _cpu_operators(source, database, log, checked.ignore_ops, kept)
        if not figures["npu_operations"]:
            raise InvalidInput(f"nothing in this model can run on {accelerator}: {_list(on_cpu)}")
        if on_cpu and checked.strict:
            raise InvalidInput(f"`strict` is set, and these stay on the CPU: {_list(on_cpu)}")
        _check_shapes(source, read_model(compiled))
        report = self._report(accelerator, checked, figures, log, on_cpu)
        if checked.check:
            builds = [(model, _files(compiled, report, tables))]
            with _reading(model):
                named = checking.with_names(model, source)
            if named:  # names do not change what Vela makes of a layer
                builds.insert(0, (named, self.compile({"": named}, {**settings, "check": False})))
            report = msgspec.structs.replace(report, check=_verdict(builds, deadline, caller))
        return _files(compiled, report, tables)

    def _compile_tosa(
        self, model: bytes, accelerator: str, settings: VelaSettings, deadline: float, caller: int
    ) -> Files:
        """Vela takes such a graph whole, or fails."""
        if settings.ignore_ops:
            raise InvalidInput(
                "a TOSA graph has no CPU to fall back on, so it takes no `ignore_ops`"
            )
        result, log = run_forked(lambda: _run(model, accelerator, settings), deadline, caller)
        compiled, figures, tables = result
        if not figures["npu_operations"]:
            raise InvalidInput(f"nothing in this model can run on {accelerator}")
        if others := [n.operator for n in read_model(compiled).nodes if n.operator != OPERATOR]:
            raise InvalidInput(f"Vela left {', '.join(others)} on the CPU, which TOSA cannot have")
        report = self._report(accelerator, settings, figures, log, [])
        check = f"{UNCHECKED}: LiteRT, which the check compares with, does not read TOSA"
        return _files(compiled, msgspec.structs.replace(report, check=check), tables)

    def _report(
        self,
        accelerator: str,
        settings: VelaSettings,
        figures: Mapping[str, Any],
        log: str,
        on_cpu: list[CpuOperator],
    ) -> Report:
        warnings, sram = _warnings(log), figures["memory"].get("Sram", 0)
        if settings.arena_cache_size is not None and sram > settings.arena_cache_size:
            warnings.append(f"It takes {sram} bytes of SRAM, more than arena_cache_size.")
        return Report(
            vela_version=self.init()["ethos-u-vela"],
            accelerator=accelerator,
            cpu_operators=on_cpu,
            warnings=warnings,
            check=f"{UNCHECKED}: `check` is off",
            **figures,
        )


def is_tosa(model: bytes) -> bool:
    return model[4:8] == b"TOSA"


def _files(compiled: bytes, report: Report, tables: object) -> Files:
    return {
        "model.tflite": compiled,
        "report.json": msgspec.json.encode(report),
        "debug.json": msgspec.json.encode(tables),
    }


def _verdict(builds: Sequence[tuple[bytes, Files]], deadline: float, caller: int) -> str:
    """That of the first build, if none is refused. In a fork, for LiteRT aborts on some models."""

    def check_all() -> list[tuple[bool, str]]:
        return [checking.check(source, Compilation(files)) for source, files in builds]

    limit = min(deadline, time.monotonic() + _CHECK_SECONDS)
    try:
        library()
        outcomes, _ = run_forked(check_all, limit, caller, "the check")
    except DeadlineExceeded:
        if limit == deadline:
            raise
        return f"{UNFINISHED}: that took more than {_CHECK_SECONDS:g} seconds"
    except (InvalidInput, LimitExceeded) as error:  # a crash may be for want of memory too
        return f"{UNFINISHED}: {error}"
    except LoadFailed as error:
        return f"{UNCHECKED}: {error}"
    if faults := [verdict for usable, verdict in outcomes if not usable]:
        raise WrongBuild(
            f"on the emulator, Vela's result is not what the CPU computes: {faults[0]}. Leave "
            "such operators on the CPU with `ignore_ops`"
        )
    return str(outcomes[0][1])


def read_model(model: bytes) -> Graph:
    if model[4:8] == PTE:
        raise InvalidInput(
            "a .pte file is compiled as it is exported. Give the .tosa file that the exporter's "
            "`dump_intermediate_artifacts_to` keeps"
        )
    with _reading(model):
        return reader.parse(model)


@contextmanager
def _reading(model: bytes) -> Iterator[None]:
    try:
        with reader.reading(model):
            yield
    except LoadFailed as error:
        raise InvalidInput(f"cannot read the model: {error}") from None


def _check_options(model: bytes) -> None:
    with _reading(model):
        subgraphs = flat.Table.root(memoryview(model)).tables(reader.SUBGRAPHS)
        apart = any(reader.has_options_apart(each.tables(reader.NODES)) for each in subgraphs)
    if apart:
        raise InvalidInput("it keeps a custom operator's options after its tables; Vela loses them")


def _check_shapes(source: Graph, compiled: Graph) -> None:
    before, after = _signature(source), _signature(compiled)
    if before != after:
        raise InvalidInput(f"Vela changed the inputs and outputs from {before} to {after}")
    if node := misfed(source, compiled):
        raise InvalidInput(
            f"Vela changed the shape that {node.operator} {node.name!r} reads on the CPU. Name the "
            "kind of operator that reshapes the same tensor in `ignore_ops`"
        )


def _signature(graph: Graph) -> list[list[tuple[object, ...]]]:
    """What callers rely on."""
    return [
        [(t.spec.dtype, shape_of(t), t.spec.scale, t.spec.zero_point) for t in tensors]
        for tensors in (graph.inputs, graph.outputs)
    ]


def _run(model: bytes, accelerator: str, settings: VelaSettings) -> tuple[Any, ...]:
    from ethosu import regor
    from ethosu.vela.architecture_features import ArchitectureFeatures

    with memory_file() as file:
        file.write((settings.config or "").encode())
        file.flush()
        arch = ArchitectureFeatures(
            vela_config_files=[f"/proc/self/fd/{file.fileno()}"] if settings.config else None,
            accelerator_config=accelerator,
            system_config=settings.system_config or ArchitectureFeatures.DEFAULT_CONFIG,
            memory_mode=settings.memory_mode or ArchitectureFeatures.DEFAULT_CONFIG,
            max_blockdep=ArchitectureFeatures.MAX_BLOCKDEP,
            verbose_config=False,
            arena_cache_size=settings.arena_cache_size,
        )
        config = Path(arch.vela_config_files[0]).read_text(encoding="utf-8")
    system = ini.write(
        architecture={"macs": arch.num_macs_per_cycle, "cores": arch.ncores},
        vela={"system_config_name": arch.system_config, "memory_mode_name": arch.memory_mode},
    )
    ignored = ",".join(settings.ignore_ops).upper().replace("ARG_MAX", "ARGMAX")
    options = ini.write(
        compiler={"enable_db": "true", "output_format": "TFLite", "cop_format": "COP1"},
        scheduler={
            "optimize": settings.optimise,
            "arena_size_limit": arch.arena_cache_size,
            "cpu_tensor_alignment": settings.cpu_tensor_alignment,
            "tensor_allocator": settings.tensor_allocator,
        },
        graph={"ignore_ops": ignored} if ignored else {},
    )
    family = f"EthosU{accelerator[7:9]}"
    form = "TOSA" if is_tosa(model) else "TFLITE"
    result = regor.compile(family, model, form, system + config, options, verbose=True)
    perf = result.perf_report
    figures = {
        "system_config": arch.system_config,
        "memory_mode": arch.memory_mode,
        "memory": {
            name: memory.peakUsage
            for name, memory in sorted(perf.memories.items())
            if name.lower() not in ("shram", "lutram")  # inside the NPU
        },
        "npu_operations": perf.npuOps,
        "macs": perf.macCount,
        "cycles": perf.totalCycles,
        "seconds": perf.totalCycles / arch.core_clock,
    }
    tables = sorted(result.opt_database.tables.items())
    return result.model, figures, {name: Table(each.header, each.data) for name, each in tables}


def _cpu_operators(
    source: Graph,
    tables: Mapping[str, Table],
    log: str,
    ignored: Sequence[str],
    kept: Mapping[int, str],
) -> list[CpuOperator]:
    """The database says which operators stay on the CPU, and only the log says why.

    `kept` has the operators that were hidden from Vela, by index, each with the reason.
    """
    told = {_bare(kind): ["ignore_ops names it"] for kind in ignored}
    reasons: dict[tuple[str, str], list[str]] = {}
    for operator, name, why in _REFUSAL.findall(log):
        reasons.setdefault((_bare(operator), name), []).extend(why.strip().splitlines())
    origins = {row["id"]: row for row in tables["source"].rows()}
    nodes = {(n.index, each.spec.name or UNNAMED): n for n in source.nodes for each in n.outputs}
    found = []
    for row in tables["perf"].rows():
        if row["operator"] != "Passthrough":
            continue
        origin, name = origins[row["source_id"]], row["name"]
        index = int(origin["ext_key"])
        node = nodes.get((index, name or UNNAMED))  # none for one inside a loop or a branch
        operator = node.operator if node else origin["operator"]
        kind = _bare("CUSTOM" if node and node.custom else operator)
        unsaid = "Unsupported opType" if kind == hiding.KIND else "no reason given"
        lines = told.get(kind) or reasons.get((kind, name), [unsaid])
        lines = [kept[index]] if node and index in kept else lines
        found.append(CpuOperator(index, operator, name, "; ".join(dict.fromkeys(lines))))
    return sorted(found, key=lambda each: each.index)


def _bare(operator: str) -> str:
    """Vela writes ARG_MAX as ArgMax in its database."""
    return operator.replace("_", "").upper()


def _warnings(log: str) -> list[str]:
    """The report names the defaults that were used, so Vela's warnings about them are left out."""
    log = _BATCH.sub("The free batch size is fixed at 1.", _REFUSAL.sub("", log))
    lines = (line.strip() for line in log.splitlines())
    return list(dict.fromkeys(line for line in lines if line and not _DEFAULTS.match(line)))


def _list(operators: list[CpuOperator]) -> str:
    more = len(operators) - _MOST_NAMED
    named = ". ".join(str(each).rstrip(".") for each in operators[:_MOST_NAMED])
    return f"{named}. And {more} more" if more > 0 else named or "it has no operator to compute"
