"""`inferd dump run`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from inferd.runtime.shared.log import printable
from inferd.sdk import InferdError, InvalidInput, Session, dump
from inferd.sdk.task import Wish
from inferd.tools.commands.common import options, tasks
from inferd.tools.commands.common.inputs import read_request
from inferd.tools.commands.common.output import naming
from inferd.tools.commands.common.target import connect, is_model

_REFERENCE = {"heuristic::litert-reference::*": 10_000}


@click.command("run")
@click.argument("target", metavar="MODEL_OR_ENGINE")
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, metavar="DIR")
@options.device
@options.accelerator
@click.option("--xnnpack", is_flag=True, help="Use XNNPACK, as the service does by default.")
@click.option("--layer", "layers", multiple=True, metavar="NAME", help="Only these layers.")
@options.timeout
@options.config
@options.folder
def command(
    target: str,
    inputs: tuple[str, ...],
    output: Path,
    device: str | None,
    accelerator: str | None,
    xnnpack: bool,
    layers: tuple[str, ...],
    timeout: float,
    config: str | None,
    folder: str | None,
) -> None:
    """Run one inference, and write each layer's inputs and outputs below DIR.

    A model file gets a private service, with LiteRT's reference kernels on the CPU. An engine, of
    --config or of the running service, runs as it is configured. INPUT is as for `inferd run`.
    """
    if is_model(target) and config:
        raise click.UsageError("with --config, name one of its engines and not a model file")
    if not is_model(target) and (device or accelerator or xnnpack):
        raise click.UsageError("--device, --accelerator and --xnnpack are for a model file")
    settings = {
        "plugin": tasks.plugin_of(Path(target), inputs, {}) if is_model(target) else None,
        "device": device,
        "accelerator": accelerator,
        "heuristics": None if xnnpack else _REFERENCE,
        "load_timeout": timeout,
        "hang_timeout": timeout,
    }
    given = {key: value for key, value in settings.items() if value is not None}
    with connect(target, config, folder, given) as (client, name):
        client.timeout = timeout
        with client.prepare(name) as session:
            written = _dump(partial(_infer, session, inputs), output, layers)
    if not written:
        which = f"has no layer named {' or '.join(layers)}" if layers else "publishes no layers"
        raise InvalidInput(f"the engine {name!r} {which}")
    for parent, count in sorted(Counter(path.parent for path in written).items()):
        click.echo(printable(f"{count} files in {parent}"))


def _infer(session: Session, inputs: tuple[str, ...]) -> None:
    if task := tasks.of(session.info.plugin):
        for name, result in tasks.run(task, session, inputs, Wish("zmq", top_k=1)):
            click.echo(tasks.as_text(task, name, result))
        return
    with read_request(session, inputs) as request:
        session.process(request).free()


def _dump(run: Callable[[], None], output: Path, layers: tuple[str, ...]) -> set[Path]:
    """Returns the files that are new."""
    with naming(output):
        output.mkdir(parents=True, exist_ok=True)
    files = "*/*/*/*/*/*"
    before = set(output.glob(files))
    wanted: dict[str, Any] = {"layer": layers} if layers else {}
    table = {"dump_path": output, "dump_mode": "all", "dump_list": [wanted]}
    _check(dump.aclmdl_init_dump())
    try:
        _check(dump.aclmdl_set_dump({"dump": table}))
        run()
    finally:
        code = dump.aclmdl_finalize_dump()
    _check(code)
    return set(output.glob(files)) - before


def _check(code: int) -> None:
    if code:
        raise InferdError(dump.last_error())
