"""`inferd deploy`."""

import re
from pathlib import Path
from typing import Any

import click

from inferd.plugins.ethosu.compiler.vela import is_tosa, read_model
from inferd.plugins.ethosu.device.compiled import programs
from inferd.runtime.config import reading as configuration
from inferd.runtime.loader.registry import Registry
from inferd.runtime.shared.log import printable
from inferd.sdk import InvalidInput
from inferd.sdk.kinds import Deployment
from inferd.tools.commands import npu
from inferd.tools.commands.common.files import read_raw
from inferd.tools.commands.common.output import refuse_overwrite, write_files

_HARMLESS = ("cache_dir", "config", "folder", "check")


@click.command()
@click.argument("model", type=npu.FILE)
@npu.accelerator_option(required=False)
@click.option(
    "--format",
    "kind",
    default="static_lib",
    show_default=True,
    help="static_lib, shared_lib, or another deployment plugin.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default=".",
    help="The folder for the files [default: this one].",
)
@click.option("--name", help="What the files and C symbols start with [default: MODEL's stem].")
@npu.compile_options
def command(
    model: Path, accelerator: str | None, kind: str, output: Path, name: str | None, **how: Any
) -> None:
    """Package a model as a library and a header, for firmware that calls the Ethos-U driver.

    MODEL is compiled as by `inferd npu compile`, unless it is already. $CC builds the library.
    """
    config = configuration.load(configuration.ConfigSource.of(how["config"], {}, []))
    registry = Registry(config.plugin_path, cautious=True)
    deployment = registry.find(Deployment, kind)
    data = read_raw(model, npu.MAX_MODEL)
    if not is_tosa(data) and (found := programs(read_model(data))):
        _check_compiled(found[0].payload.accelerator.name, accelerator, how)
    elif accelerator is None:
        raise click.UsageError("The model is not compiled yet, so give --accelerator.")
    else:
        done = npu.compile_model(data, accelerator, **how)
        npu.print_report(done.report)
        data = done.model
    files = deployment.package(data, name or _identifier(model.stem), registry.find)
    placed = {output / file: contents for file, contents in files.items()}
    refuse_overwrite(placed, [model])
    write_files(placed)
    for path in placed:
        click.echo(f"wrote   {printable(str(path))}")


def _check_compiled(target: str, wanted: str | None, how: dict[str, Any]) -> None:
    if wanted not in (None, target):
        raise InvalidInput(f"the model is compiled for the {target}, and not for the {wanted}")
    for key, value in how.items():
        if value is not None and key not in _HARMLESS:
            option = key.replace("_", "-")
            raise InvalidInput(f"the model is compiled already, so --{option} cannot apply")


def _identifier(stem: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", stem).strip("_")
    return (name if name[:1].isalpha() else f"model_{name}").rstrip("_")[:64]
