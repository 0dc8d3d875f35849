"""`inferd bench`: speed and size, as ratios to baselines that are taken in the same run."""

import importlib
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click
from rich.table import Table
from rich.text import Text

from inferd.tools.bench.measure import Figure, Settings
from inferd.tools.commands.common import options
from inferd.tools.commands.common.screen import table_console


def command_for(package: str, names: Sequence[str]) -> click.Command:
    """Make a command whose sections are modules that have `measure(settings)`, giving figures."""

    @click.command()
    @click.argument("sections", nargs=-1, type=click.Choice(names))
    @click.option(
        "--model",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A TFLite model to measure, in place of those in --data.",
    )
    @click.option(
        "--data",
        envvar="INFERD_TEST_DATA",
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        help="A folder of public models [default: $INFERD_TEST_DATA].",
    )
    @click.option("--quick", is_flag=True, help="Take few samples. The figures are rough.")
    @options.as_json
    def bench(
        sections: tuple[str, ...], model: Path | None, data: Path | None, quick: bool, as_json: bool
    ) -> None:
        """Measure inferd on this machine, in private services. Run nothing else meanwhile."""
        os.environ.setdefault("INFERD_LOG", "critical")  # workers are killed on purpose
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # for baselines, as in a worker
        settings = Settings(model, data, quick)
        model = settings.model
        if model and not (model.is_file() and model.suffix.lower() == ".tflite"):
            raise click.UsageError(f"{model} is no .tflite file; name one with --model")
        figures: list[Figure] = []
        for section in sections or names:
            click.echo(f"measuring {section}", err=True)
            figures += importlib.import_module(f"{package}.{section}").measure(settings)
        _show(figures, as_json)

    return bench


command = command_for("inferd.tools.bench", ("calls", "footprint", "recovery"))


def _show(figures: list[Figure], as_json: bool) -> None:
    if as_json:
        machine = {"cpus": len(os.sched_getaffinity(0)), "python": platform.python_version()}
        rows = [{**asdict(each), "ratio": each.ratio} for each in figures]
        options.print_json({"machine": machine, "figures": rows})
        return
    table = Table("figure", "value", "p99", "against", "ratio", box=None)
    for each in figures:
        table.add_row(
            Text(each.name),
            _amount(each.value, each.unit),
            _amount(each.p99, each.unit),
            Text(f"{each.against}: {_amount(each.baseline, each.unit)}" if each.against else ""),
            _amount(each.ratio, "x"),
        )
    table_console().print(table)


def _amount(value: float | None, unit: str) -> str:
    if value is None:
        return ""
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f} {unit}"
