"""`inferd dump show`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
import msgspec
import numpy as np

from inferd.runtime.shared.log import printable
from inferd.sdk import InvalidInput
from inferd.sdk.dump._format import StoredLayer, StoredTensor, safe_name
from inferd.sdk.dump._records import statistics
from inferd.tools.commands.common import options
from inferd.tools.commands.common.output import naming, whole
from inferd.tools.commands.dump import report
from inferd.tools.commands.dump.folder import open_run

_HEADINGS = ["#", "layer", "operator", "tensor", "type", "shape", "min", "max", "mean"]
_HEADINGS += ["NaN", "Inf", "scale", "zero"]

_Entry = tuple[StoredLayer, str, int, StoredTensor]

operations = click.option(
    "--operations", is_flag=True, help="Include the NPU's operations inside each layer."
)


@click.command("show")
@click.argument("folder", type=click.Path(path_type=Path), metavar="DIR")
@click.option("--layer", "names", multiple=True, help="Only these, by name or number.")
@click.option("--inputs", is_flag=True, help="Include the layers' inputs and weights.")
@operations
@click.option("--export", type=click.Path(path_type=Path), help="Save .npy files in this folder.")
@options.as_json
def command(
    folder: Path,
    names: tuple[str, ...],
    inputs: bool,
    operations: bool,
    export: Path | None,
    as_json: bool,
) -> None:
    """List the layers of the dumped request in DIR, with statistics of their stored values."""
    run = open_run(folder, operations)
    if unknown := set(names).difference(*map(_names, run.layers)):
        raise InvalidInput(f"{run.folder} has no layer {' or '.join(map(repr, sorted(unknown)))}")
    layers = [each for each in run.layers if not names or _names(each).intersection(names)]
    entries = list(_entries(layers, inputs))
    if export is not None:
        _export(entries, export)
    described = [_describe(*entry) for entry in entries]
    if as_json:
        options.print_json({"folder": printable(str(run.folder)), "tensors": described})
    else:
        click.echo(printable(str(run)) + "\n")
        report.show(report.table(_HEADINGS, [(_cells(each), "") for each in described]))


def _names(layer: StoredLayer) -> set[str]:
    return {str(layer.record.index), layer.record.name, layer.record.part_of} - {""}


def _entries(layers: Sequence[StoredLayer], inputs: bool) -> Iterator[_Entry]:
    for layer in layers:
        for at, tensor in enumerate(layer.inputs if inputs or not layer.outputs else ()):
            yield layer, "input", at, tensor
        for at, tensor in enumerate(layer.outputs):
            yield layer, "output", at, tensor


def _describe(layer: StoredLayer, side: str, at: int, tensor: StoredTensor) -> dict[str, Any]:
    record = tensor.record
    return {
        "index": layer.record.index,
        "layer": layer.record.name,
        "operator": layer.record.operator,
        "kernels": layer.record.kernels,
        "tensor": f"{side} {at}",
        "name": record.name,
        "dtype": np.dtype(record.dtype).name,
        "shape": record.shape,
        "scale": record.scale,
        "zero_point": record.zero_point,
        **msgspec.structs.asdict(statistics(tensor.array())),
    }


def _cells(entry: dict[str, Any]) -> list[str]:
    def figure(key: str) -> str:
        value = entry[key]
        return f"{value:.4g}" if isinstance(value, float) else "" if value is None else str(value)

    return [
        *(printable(str(entry[key])) for key in ("index", "layer", "operator", "tensor", "dtype")),
        "x".join(map(str, entry["shape"])) or "-",
        *map(figure, ("min", "max", "mean", "nan")),
        str(entry["negative_inf"] + entry["positive_inf"]),
        figure("scale"),
        figure("zero_point") if entry["scale"] else "",
    ]


def _export(entries: Sequence[_Entry], folder: Path) -> None:
    with naming(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for layer, side, at, tensor in entries:
            name = f"{layer.record.index:04}.{safe_name(layer.record.name)}.{side}{at}.npy"
            with whole(folder / name) as file:
                np.save(file, tensor.array())
