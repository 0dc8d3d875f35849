"""`inferd bench`: speed and size, as ratios to baselines that are taken in the same run."""

import importlib
import os
import platform
from dataclasses import asdict
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from inferd.tools.bench.measure import Figure, Settings
from inferd.tools.commands.common import options
from inferd.tools.commands.common.screen import table_console

# Each is a module here with `measure(settings) -> Iterator[Figure]`.
SECTIONS = (
    "calls",
    "latency",
    "footprint",
    "recovery",
    "scheduling",
    "batching",
    "reloads",
    "codegen",
    "emulator",
    "ops",
    "media",
    "camera",
    "voice",
    "c_client",
)


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS))
@click.option(
    "--model",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A TFLite model [default: models/vww_96_int8.tflite in --data].",
)
@click.option(
    "--data",
    envvar="INFERD_TEST_DATA",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder of test data [default: $INFERD_TEST_DATA].",
)
@click.option("--quick", is_flag=True, help="Take few samples. The figures are rough.")
@options.as_json
def command(
    sections: tuple[str, ...], model: Path | None, data: Path | None, quick: bool, as_json: bool
) -> None:
    """Measure inferd on this machine, in private services. Run nothing else meanwhile."""
    os.environ.setdefault("INFERD_LOG", "critical")  # workers are killed on purpose
    model = model or (data and data / "models/vww_96_int8.tflite")
    if model and not (model.is_file() and model.suffix.lower() == ".tflite"):
        raise click.UsageError(f"{model} is no .tflite file; name one with --model")
    settings = Settings(model, data, quick)
    figures: list[Figure] = []
    for section in sections or SECTIONS:
        click.echo(f"measuring {section}", err=True)
        figures += importlib.import_module(f"{__package__}.{section}").measure(settings)
    if as_json:
        machine = {"cpus": len(os.sched_getaffinity(0)), "python": platform.python_version()}
        rows = [{**asdict(each), "ratio": each.ratio, "met": each.met} for each in figures]
        options.print_json({"machine": machine, "figures": rows})
    else:
        table_console().print(_table(figures))


def _table(figures: list[Figure]) -> Table:
    table = Table("figure", "value", "p99", "against", "ratio", "target", "", box=None)
    for each in figures:
        bound, sign = (each.at_least, "≥") if each.at_most is None else (each.at_most, "≤")
        table.add_row(
            Text(each.name),
            _amount(each.value, each.unit),
            _amount(each.p99, each.unit),
            Text(f"{each.against}: {_amount(each.baseline, each.unit)}" if each.against else ""),
            _amount(each.ratio, "x"),
            "" if bound is None else f"{sign} {_amount(bound, 'x' if each.against else each.unit)}",
            {True: "[green]met", False: "[red]missed", None: ""}[each.met],
        )
    return table


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
