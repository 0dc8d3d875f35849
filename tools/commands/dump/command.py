"""`inferd dump`."""

from pathlib import Path

import click

from inferd.runtime.shared.log import printable
from inferd.sdk import InferdError
from inferd.tools.commands.common import options
from inferd.tools.commands.common.output import whole
from inferd.tools.commands.dump import capture, page, report, show
from inferd.tools.commands.dump.compare import Comparison, Tolerances, compare
from inferd.tools.commands.dump.folder import open_run


class _Trouble(click.ClickException):
    exit_code = 2  # since 1 is a finding


@click.group(commands=[capture.command, show.command])
def command() -> None:
    """Dump a model's layers, and find where two runs part."""


@command.command("compare")
@click.argument("a", type=click.Path(path_type=Path))
@click.argument("b", type=click.Path(path_type=Path))
@click.option("--csv", "csv_file", metavar="FILE", help="Write every metric as CSV.")
@click.option("--html", "html_file", metavar="FILE", help="Write a page with the errors plotted.")
@click.option(
    "--tolerance",
    default=Tolerances.floats,
    type=options.Number(0),
    show_default=True,
    help="Between floats: the largest error, over the largest magnitude in B.",
)
@click.option(
    "--quantised-tolerance",
    default=Tolerances.quantised,
    type=options.Number(0),
    show_default=True,
    help="Between two scales, or integers and floats: the relative Euclidean distance.",
)
@show.operations
def compare_command(
    a: Path,
    b: Path,
    csv_file: str | None,
    html_file: str | None,
    tolerance: float,
    quantised_tolerance: float,
    operations: bool,
) -> None:
    """Compare the dump A with the reference B, layer by layer.

    Exits 0 if nothing diverges, 1 if something does, and 2 if the dumps cannot be compared.
    A FILE of - is standard output, in place of the table.
    """
    try:
        runs = open_run(a, operations), open_run(b, operations)
        found = compare(*runs, Tolerances(tolerance, quantised_tolerance))
        _write(found, csv_file, html_file)
    except (InferdError, OSError) as error:
        raise _Trouble(printable(str(error))) from None
    if found.diverges:
        raise SystemExit(1)


def _write(found: Comparison, csv_file: str | None, html_file: str | None) -> None:
    for name, render in ((csv_file, report.as_csv), (html_file, page.as_html)):
        if name:
            with click.open_file(name, "wb") if name == "-" else whole(Path(name)) as file:
                file.write(render(found).encode())
    if "-" not in (csv_file, html_file):
        report.show(*report.as_text(found))
