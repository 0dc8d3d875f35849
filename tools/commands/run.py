"""`inferd run`."""

import json
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np

from inferd.ipc.messages import ChannelName
from inferd.runtime.config.declarations import installed
from inferd.runtime.shared.log import printable
from inferd.sdk import DataInfo, InvalidInput, Session, TensorSpec, decode
from inferd.sdk.task import Result, Task, Wish
from inferd.tools.commands.common import options, tasks
from inferd.tools.commands.common.inputs import paths_in, read_request
from inferd.tools.commands.common.output import refuse_overwrite, whole, write_files
from inferd.tools.commands.common.target import connect, is_model

F = TypeVar("F", bound=Callable[..., Any])


def model_options(function: F) -> F:
    """The last three arguments of `model_settings`."""
    assignments = click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="OPTION=VALUE",
        help="A model file's plugin, or an option or setting of it, such as labels=labels.txt.",
    )
    return options.device(options.accelerator(assignments(function)))


def model_settings(
    target: str,
    config: str | None,
    inputs: tuple[str, ...],
    device: str | None,
    accelerator: str | None,
    assignments: tuple[str, ...],
) -> dict[str, Any]:
    """Those of the engine that a model file becomes."""
    assigned, declared = _options(assignments), installed().declared.settings
    settings = {key: assigned.pop(key) for key in [*assigned] if key in (*declared, "plugin")}
    given = {"device": device, "accelerator": accelerator, "options": assigned}
    settings.update({name: value for name, value in given.items() if value})
    if is_model(target) and not config:
        if "plugin" not in settings:
            settings["plugin"] = tasks.plugin_of(Path(target), inputs, assigned)
    elif settings:
        raise click.UsageError(
            "--device, --accelerator and --set are for a model file without --config; "
            "an engine has its settings in its configuration"
        )
    return settings


@click.command()
@click.argument("target", metavar="MODEL_OR_ENGINE")
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    help="Save arrays to this .npz, as arr_0, arr_1 and so on.",
)
@click.option(
    "--top-k",
    type=click.IntRange(1),
    help="The most results for an image [default: 5 labels, or every box].",
)
@click.option(
    "--draw",
    type=click.Path(path_type=Path),
    help="Save the image with its results drawn in to this file, such as boxes.jpg.",
)
@model_options
@options.timeout
@options.channel
@options.config
@options.folder
@options.as_json
def command(
    target: str,
    inputs: tuple[str, ...],
    output: Path | None,
    top_k: int | None,
    draw: Path | None,
    device: str | None,
    accelerator: str | None,
    assignments: tuple[str, ...],
    timeout: float,
    channel: ChannelName,
    config: str | None,
    folder: str | None,
    as_json: bool,
) -> None:
    """Run one inference, or find what is in audio and image files.

    A model file, or an engine of --config, gets a private service. Any other name is an engine of
    the running service. An INPUT is a .npy file or raw bytes; NAME=FILE gives it by name. Audio
    goes through keyword spotting and images through classification or detection, one file after
    another.
    """
    settings = model_settings(target, config, inputs, device, accelerator, assignments)
    if draw and len(inputs) != 1:
        raise click.UsageError("--draw takes one image")
    refuse_overwrite([output, draw], [target, config, *paths_in(inputs)])
    with connect(target, config, folder, settings) as (client, engine):
        client.timeout = timeout
        with client.prepare(engine, channel=channel) as session:
            task = tasks.of(plugin := session.info.plugin)
            if draw and not (task and task.draws):
                raise click.UsageError(f"{plugin} gives no boxes for --draw")
            if task:
                if output is not None:
                    raise click.UsageError(f"{plugin} gives no arrays for --output; use --json")
                _show(
                    engine,
                    task,
                    tasks.run(task, session, inputs, Wish(channel, top_k)),
                    draw,
                    as_json,
                )
                return
            results = _infer(session, inputs)
    if output is not None:
        _save(output, results)
    if as_json:
        options.print_json({"engine": engine, "outputs": [_as_json(*each) for each in results]})
    else:
        for spec, value in results:
            click.echo(_as_text(spec, value))


def _options(assignments: tuple[str, ...]) -> dict[str, Any]:
    """Each is a line of TOML, in which a word or a path needs no quotes."""
    lines = []
    for assignment in assignments:
        key, _, value = assignment.partition("=")
        if not value:
            raise click.BadParameter(f"{assignment!r} is not OPTION=VALUE", param_hint="--set")
        try:
            json.dumps(tomllib.loads(f"value = {value}"))  # a date is text too
        except (tomllib.TOMLDecodeError, TypeError):
            if not value.startswith(("[", "{")):
                value = json.dumps(value, ensure_ascii=False)
        lines.append(f"{key} = {value}")
        try:
            tomllib.loads("\n".join(lines))
        except tomllib.TOMLDecodeError as error:
            problem = str(error).partition(" (at ")[0]
            raise click.BadParameter(f"{assignment!r}: {problem}", param_hint="--set") from None
    return tomllib.loads("\n".join(lines))


def _show(
    engine: str, task: Task, results: Iterator[tuple[str, Result]], draw: Path | None, as_json: bool
) -> None:
    found = []
    for name, result in results:
        if draw and result.draw:
            write_files({draw: result.draw(draw)})
        if as_json:
            found.append({"input": name, **result.fields})
        else:
            click.echo(tasks.as_text(task, name, result))
    if as_json:
        options.print_json({"engine": engine, "results": found})


def _infer(session: Session, inputs: tuple[str, ...]) -> list[tuple[TensorSpec, Any]]:
    with read_request(session, inputs) as request, session.process(request) as result:
        try:
            values = decode(result)
        except InvalidInput:  # a plugin may answer with plain bytes
            values = (bytes(result),)
    if len(values) == len(session.outputs):
        return list(zip(session.outputs, values, strict=True))
    return [(TensorSpec(f"output{index}", "", None), each) for index, each in enumerate(values)]


def _save(path: Path, results: list[tuple[TensorSpec, Any]]) -> None:
    for spec, value in results:
        if not isinstance(value, np.ndarray | np.generic | int | float | str):
            raise InvalidInput(f"{spec.name} is a {type(value).__name__}, not an array; use --json")
    with whole(path) as file:
        np.savez(file, *[value for _, value in results])


def _plain(value: Any) -> Any:
    match value:
        case np.ndarray() | np.generic():
            return _plain(value.tolist()) if value.dtype.kind == "c" else value.tolist()
        case complex():
            return [value.real, value.imag]
        case DataInfo():
            return bytes(value)
        case list():
            return [_plain(item) for item in value]
        case dict():
            return {str(key): _plain(item) for key, item in value.items()}
    return value


def _as_json(spec: TensorSpec, value: Any) -> dict[str, Any]:
    if not isinstance(value, np.ndarray):
        return {"name": spec.name, "value": _plain(value)}
    form = {"name": spec.name, "dtype": value.dtype.name, "shape": value.shape}
    scaling = {"scale": spec.scale, "zero_point": spec.zero_point} if spec.scale else {}
    return {**form, **scaling, "value": _plain(value)}


def _as_text(spec: TensorSpec, value: Any) -> str:
    name = printable(spec.name)
    if not isinstance(value, np.ndarray):
        return f"{name}: {_plain(value)!r}"
    lines = [f"{name}: {value.dtype.name} {value.shape}", np.array2string(value, threshold=200)]
    if value.size > 1 and value.size == value.shape[-1] and value.dtype.kind in "iuf":
        best = int(value.argmax())
        score = (float(value.flat[best]) - spec.zero_point) * (spec.scale or 1)
        lines.append(f"highest: index {best}, {score:.4g}")
    return "\n".join(lines)
