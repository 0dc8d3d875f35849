"""`inferd npu`, and the compiling that `inferd deploy` shares with it."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import click
import msgspec

from inferd.plugins.ethosu.compiler.vela import read_model
from inferd.plugins.ethosu.device import delegated
from inferd.plugins.ethosu.device.compiled import OPERATOR, Program, programs
from inferd.plugins.ethosu.device.regions import Refused, needs
from inferd.plugins.ethosu.emulator.payload import MAGICS, Payload
from inferd.plugins.ethosu.emulator.stream import decode, named_commands
from inferd.plugins.executorch import reader as pte
from inferd.plugins.executorch.files import IDENTIFIER as PTE
from inferd.plugins.tflite.reader import IDENTIFIER
from inferd.runtime.shared.log import printable
from inferd.sdk import InvalidInput, LoadFailed, Service
from inferd.sdk.kinds import Graph, Node
from inferd.sdk.npu import ACCELERATORS, Codegen, Compilation, Report, VelaSettings
from inferd.tools.commands.common import options
from inferd.tools.commands.common.files import read_raw
from inferd.tools.commands.common.output import refuse_overwrite, write_files
from inferd.tools.commands.common.target import connect

F = TypeVar("F", bound=Callable[..., Any])

MAX_MODEL = 2**29
MAX_CONFIG = 2**20

FILE = click.Path(dir_okay=False, path_type=Path)

_COMPILE_OPTIONS = (
    click.option("--optimise", type=click.Choice(["Performance", "Size"], case_sensitive=False)),
    click.option("--arena-cache-size", type=int, metavar="BYTES", help="The SRAM to aim for."),
    click.option("--system-config", metavar="NAME", help="A System_Config of Vela's .ini file."),
    click.option("--memory-mode", metavar="NAME", help="A Memory_Mode of Vela's .ini file."),
    click.option("--vela-config", type=FILE, help="An .ini file in place of Vela's own."),
    click.option("--tensor-allocator", type=click.Choice(["HillClimb", "LinearAlloc"])),
    click.option("--cpu-tensor-alignment", type=int, metavar="BYTES"),
    click.option(
        "--check/--no-check", default=None, help="Compare the result with the CPU [default: check]."
    ),
    click.option("--cache-dir", metavar="FOLDER", help="Use a private service with this cache."),
    options.config,
    options.folder,
)


def compile_options(function: F) -> F:
    """The keywords of `compile_model`."""
    for option in reversed(_COMPILE_OPTIONS):
        function = option(function)
    return function


def accelerator_option(required: bool) -> Callable[[F], F]:
    choice = click.Choice(ACCELERATORS, case_sensitive=False)
    return click.option("--accelerator", type=choice, required=required)


def compile_model(
    model: bytes,
    accelerator: str,
    *,
    vela_config: Path | None,
    cache_dir: str | None,
    config: str | None,
    folder: str | None,
    **given: Any,
) -> Compilation:
    """In the service that the user names, or else in a private one."""
    if vela_config is not None:
        try:
            given["config"] = read_raw(vela_config, MAX_CONFIG).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise InvalidInput(f"{vela_config} is not UTF-8 text") from None
    settings = VelaSettings.of({key: value for key, value in given.items() if value is not None})
    if sum(each is not None for each in (cache_dir, config, folder)) > 1:
        raise click.UsageError("Give only one of --cache-dir, --config and --dir.")
    with ExitStack() as stack:
        if cache_dir or not (config or folder or os.environ.get("INFERD_DIR")):
            folder = str(stack.enter_context(Service(config={"cache_dir": cache_dir})).dir)
        client, engine = stack.enter_context(connect("npu-codegen", config, folder))
        codegen = stack.enter_context(Codegen(client, engine=engine))
        return codegen.compile(model, accelerator, settings)


def print_report(report: Report) -> None:
    memory = ", ".join(f"{kind} {size:,} bytes" for kind, size in report.memory.items())
    rows = [
        ("target", f"{report.accelerator}, {report.system_config}, {report.memory_mode}"),
        ("memory", memory),
        ("NPU", f"{report.npu_operations} operations, about {report.seconds * 1e3:.3g} ms"),
        ("CPU", f"{len(report.cpu_operators)} operators"),
        *(("", f"{each.index}: {each}") for each in report.cpu_operators),
        ("check", report.check),
        *(("note", each) for each in report.warnings),
    ]
    for label, text in rows:
        click.echo(f"{label:<8}{printable(text)}")


@click.group()
def command() -> None:
    """Compile for Arm Ethos-U NPUs, and read the result."""


@command.command("compile")
@click.argument("model", type=FILE)
@accelerator_option(required=True)
@click.option("-o", "--output", type=FILE, help="[default: MODEL_vela.tflite in this folder]")
@click.option("--ignore-ops", multiple=True, metavar="OP[,OP]", help="Leave these on the CPU.")
@click.option("--strict", is_flag=True, help="Fail if any operator stays on the CPU.")
@compile_options
@options.as_json
def compile_command(
    model: Path,
    accelerator: str,
    output: Path | None,
    ignore_ops: tuple[str, ...],
    as_json: bool,
    **how: Any,
) -> None:
    """Compile a quantised TFLite model or a TOSA graph with Vela.

    The service in --dir or $INFERD_DIR does the work. Without one, a private service does.
    """
    ignored = [name for names in ignore_ops for name in names.replace(",", " ").split()]
    output = output or Path(f"{model.stem}_vela.tflite")
    refuse_overwrite([output], [model, how["vela_config"], how["config"]])
    done = compile_model(read_raw(model, MAX_MODEL), accelerator, ignore_ops=ignored, **how)
    write_files({output: done.model})
    if as_json:
        report = msgspec.structs.asdict(done.report)
        options.print_json({"output": printable(str(output)), "cached": done.cached, **report})
    else:
        print_report(done.report)
        click.echo(f"wrote   {printable(str(output))}{', from the cache' if done.cached else ''}")


@command.command()
@click.argument("file", type=FILE)
@click.option("--registers", is_flag=True, help="List each command, and not only operations.")
@click.option("--signature", metavar="NAME", help="The method of a .pte file [default: forward].")
def disasm(file: Path, registers: bool, signature: str | None) -> None:
    """Print the operations of a driver payload, a compiled TFLite model or a .pte file."""
    data = read_raw(file, MAX_MODEL)
    if data.startswith(MAGICS):
        lines = list(_listing(Payload.parse(data), registers))
    elif data[4:8] == IDENTIFIER:
        graph = read_model(data)
        if not (found := programs(graph)):
            raise InvalidInput("this model is not compiled; run `inferd npu compile` on it first")
        parts = [node for node in graph.nodes if node.operator == OPERATOR]
        lines = list(_model_listing(graph, dict(zip(parts, found, strict=True)), registers))
    elif data[4:8] == PTE:
        lines = list(_pte_listing(file, signature, registers))
    else:
        raise InvalidInput(f"{file} is neither a driver payload nor a TFLite model nor a .pte file")
    click.echo("\n".join(lines))


def _pte_listing(file: Path, signature: str | None, registers: bool) -> Iterator[str]:
    try:
        graph = pte.read(file, signature)
        parts = delegated.programs(graph)
    except LoadFailed as error:
        raise InvalidInput(f"cannot read {file}: {error}") from None
    if not parts:
        raise InvalidInput(f"nothing in {file} is delegated to an Ethos-U")
    return _model_listing(graph, parts, registers)


def _model_listing(graph: Graph, parts: Mapping[Node, Program], registers: bool) -> Iterator[str]:
    for node in graph.nodes:
        if not (program := parts.get(node)):
            yield printable(f"operator {node.index}: {node.operator} {node.name!r}, on the CPU")
            continue
        yield f"operator {node.index}: {node.operator}"
        yield f"region 0  {len(program.constants)} bytes of constants"
        yield f"region 1  {program.arena_size} bytes of arena"
        fast = f"{program.fast_size} bytes of SRAM" if program.fast_size else "the arena"
        yield f"region 2  {fast}"
        yield from (f"region {at}  {size} bytes" for at, size in sorted(program.apart.items()))
        for role, tensors in (("input", program.inputs), ("output", program.outputs)):
            for each in tensors:
                form = f"{each.spec.name!r} {each.spec.dtype} {each.shape}"
                yield f"{role:<10}{form} in region {each.region} at {each.offset:#x}"
        yield from _listing(program.payload, registers)


def _listing(payload: Payload, registers: bool) -> Iterator[str]:
    yield f"stream    {len(payload.stream)} bytes for the {payload.accelerator.name}"
    try:
        if payload.accelerator.product != "u55":  # which has no driver in Linux
            needs(payload)
    except Refused as error:
        yield f"note      {error}"
    yield from map(str, named_commands(payload) if registers else decode(payload))
