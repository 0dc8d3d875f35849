"""A comparison as sentences, as a table and as CSV. `page` has the HTML."""

import csv
import dataclasses
import io
from collections.abc import Iterator, Sequence

from rich.console import Console, RenderableType
from rich.table import Column, Table
from rich.text import Text

from inferd.runtime.shared.log import printable
from inferd.sdk.dump._format import StoredLayer
from inferd.tools.commands.dump.compare import Comparison, Row, Verdict
from inferd.tools.commands.dump.metrics import Metrics

HEADINGS = ["#", "layer", "operator", "verdict", "differing", "steps", "max error", "rel. L2"]
HEADINGS += ["cosine"]

_COLOURS = {
    Verdict.ROUNDING: "yellow",
    Verdict.AFTER_ROUNDING: "yellow",
    Verdict.DIVERGES: "bold red",
    Verdict.AFTER_DIVERGENCE: "red",
}


def verdict(comparison: Comparison) -> str:
    row = comparison.first(Verdict.DIVERGES)
    if row is None:
        return f"No layer diverges, of {len(comparison.rows)} compared."
    return f"First layer that diverges: {_title(row.index, row.operator, row.name)}"


def findings(comparison: Comparison) -> Iterator[str]:
    """What there is to say besides the verdict."""
    if row := comparison.first(Verdict.DIVERGES):
        difference = row.difference
        counted = f"{difference.count} of its {row.values} values differ"
        counted += f", by up to {difference.steps} steps" if difference.steps else ""
        yield f"In layer {row.index}, {printable(difference.note) or counted}."
        for name in row.other_inputs:
            yield f"Its input {printable(name)} differs too."
        for layer in row.unmatched:
            yield f"The cause may be in {_name(layer)}, which feeds it and is in only one run."
        kernels = {*comparison.a.kernels, *comparison.b.kernels}
        if "litert-xnnpack" in kernels and len(kernels) > 1:
            yield "XNNPACK rounds in a way of its own. Compare dumps of the reference kernels."
    if row := comparison.first(Verdict.ROUNDING, Verdict.AFTER_ROUNDING):
        yield (
            f"Known rounding difference, first in {_title(row.index, row.operator, row.name)}: "
            "the NPU rounds twice in fully connected layers, which moves a value by one step."
        )
    for side, layer in comparison.not_finite.items():
        yield f"First layer with NaN or Inf in {side}: {_name(layer)}"
    for side, layers in (("A", comparison.only_a), ("B", comparison.only_b)):
        for layer in layers:
            yield f"Not matched, only in {side}: {_name(layer)}"


def sources(comparison: Comparison) -> Iterator[str]:
    for side, run in (("A", comparison.a), ("B", comparison.b)):
        yield printable(f"{side}: {run}")


def cells(row: Row) -> list[str]:
    """One for each of `HEADINGS`."""
    difference, metrics = row.difference, row.difference.metrics
    figures = ["", "", ""]
    if metrics is not None:
        errors = metrics.max_absolute_error, metrics.relative_euclidean_distance
        figures = [*(f"{each:.3g}" for each in errors), f"{metrics.cosine_similarity:.6f}"]
    return [
        str(row.index),
        printable(row.name),
        printable(row.operator),
        row.verdict.value + (", NaN/Inf" if row.not_finite else ""),
        f"{difference.count}/{row.values}",
        "" if difference.steps is None else str(difference.steps),
        *figures,
    ]


def as_text(comparison: Comparison) -> list[RenderableType]:
    rows = [(cells(row), _COLOURS.get(row.verdict, "")) for row in comparison.rows]
    outcome = Text(verdict(comparison), "bold red" if comparison.diverges else "bold green")
    lines = [*map(Text, sources(comparison))]
    return [*lines, "", table(HEADINGS, rows), "", outcome, *map(Text, findings(comparison))]


def table(headings: Sequence[str], rows: Sequence[tuple[list[str], str]]) -> Table:
    """A number, a layer's name, two more columns of text, and figures."""
    columns = [Column(each, no_wrap=True, justify="right") for each in headings]
    for column in columns[1:4]:
        column.justify = "left"
    made = Table(*columns, box=None, pad_edge=False)
    for (number, name, *rest), style in rows:
        made.add_row(*map(Text, (number, shorten(name), *rest)), style=style)
    return made


def shorten(name: str) -> str:
    """TFLite joins the names of everything that it has fused. The first says most."""
    return name if len(name) <= 40 else f"{name[:37]}..."


def show(*parts: RenderableType) -> None:
    console = Console(width=240)  # to fit a narrow terminal, rich would cut figures short
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, Text))


def as_csv(comparison: Comparison) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    measures = [each.name for each in dataclasses.fields(Metrics)]
    counts = ("values", "differing", "steps", "nan_or_inf_in", "note")
    writer.writerow(["index", "layer", "operator", "verdict", *counts, *measures])
    for row in comparison.rows:
        found = row.difference
        names = row.index, _inert(row.name), _inert(row.operator), row.verdict.value
        figures = dataclasses.astuple(found.metrics) if found.metrics else [""] * len(measures)
        counted = row.values, found.count, found.steps, row.not_finite, found.note
        writer.writerow([*names, *counted, *figures])
    for side, layers in (("A", comparison.only_a), ("B", comparison.only_b)):
        for record in (layer.record for layer in layers):
            names = record.index, _inert(record.name), _inert(record.operator), f"only in {side}"
            writer.writerow([*names, *[""] * (len(counts) + len(measures))])
    return text.getvalue()


def _inert(name: str) -> str:
    """Text that no spreadsheet runs, even one that splits the line at semicolons."""
    parts = printable(name).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple("=+-@")) else p for p in parts)


def _name(layer: StoredLayer) -> str:
    return _title(layer.record.index, layer.record.operator, layer.record.name)


def _title(index: int, operator: str, name: str) -> str:
    return printable(f"#{index} {operator} {name}")
