"""`inferd plugins explain`. It asks a real worker, so it shows what is and not what should be."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import msgspec

from inferd.runtime.config.declarations import plugin_of
from inferd.runtime.config.tables import suggest
from inferd.runtime.shared.log import printable
from inferd.sdk import Client, EngineNotFound, InvalidInput, Service
from inferd.sdk.plugin import Placement, Plan
from inferd.tools.commands.common import options
from inferd.tools.commands.common.target import CONNECT_TIME, is_model
from inferd.tools.commands.plugins.common import print_table, settings_of


@click.command()
@click.argument("target", metavar="MODEL_OR_ENGINE")
@options.device
@options.accelerator
@options.config
@options.folder
@options.as_json
def command(
    target: str, config: str | None, folder: str | None, as_json: bool, **given: str | None
) -> None:
    """Show which backend runs each operator of a model, and why.

    A model file, or an engine of --config, gets a private service. Any other name is an engine of
    the running service.
    """
    changes = {key: value for key, value in given.items() if value is not None}
    with ExitStack() as stack:
        if config or is_model(target) or Path(target).is_file():
            target, settings = _settings(target, config, changes)
            os.environ.setdefault("INFERD_LOG", "critical")  # the notes or the error say it all
            folder = str(stack.enter_context(Service(config=settings)).dir)
        elif changes:
            raise click.UsageError("a running engine keeps its device; name a model or --config")
        client = stack.enter_context(Client(folder, timeout=600))
        client.status(CONNECT_TIME)
        session = client.prepare(target)
        if session.info.plugin != "model":
            raise InvalidInput(f"to explain an engine of {session.info.plugin!r}, give --config")
        with session.get_option("plan") as answer:
            plan = msgspec.json.decode(bytes(answer), type=Plan)
    if as_json:
        options.print_json(plan)
    else:
        _show(target, plan)


def _settings(target: str, config: str | None, changes: dict[str, str]) -> tuple[str, Any]:
    settings = settings_of(config)
    engines = settings["engines"]
    if target not in engines:
        if not (is_model(target) or Path(target).is_file()):
            raise EngineNotFound(f"{config} has no engine {target!r}; {suggest(target, engines)}")
        engines[Path(target).name] = {"model": target}
        target = Path(target).name
    if not (model := engines[target]["model"]):
        raise InvalidInput(f"the engine {target!r} has no model")
    if plugin_of(model) != "model" and engines[target].get("plugin") != "model":
        raise InvalidInput(f"{model} is a manifest; explain the model file that it names")
    engines[target].update(changes, plugin="model", version=None, options={}, workers=1)
    engines[target]["max_batch"] = 1  # which may be meant for another plugin
    return target, settings


def _show(name: str, plan: Plan) -> None:
    count, parts = len(plan.operators), len({each.part for each in plan.operators})
    how = "in one piece" if parts <= 1 else f"cut into {parts} parts"
    operators = f"{count} operator{'' if count == 1 else 's'}"
    click.echo(printable(f"{name}: {plan.framework} on {plan.device}, {operators}, {how}") + "\n")
    rows = [
        (each.part, each.operator, each.layout, each.backend, _why(each), each.name)
        for each in plan.operators
    ]
    print_table([("part", "operator", "layout", "backend", "scores", "name"), *rows])
    for note in plan.notes:
        click.echo(f"note: {printable(note)}")


def _why(placement: Placement) -> str:
    return ", ".join(
        f"{name} {score}" + (f" (by {key})" if (key := placement.overrides.get(name)) else "")
        for name, score in sorted(placement.scores.items(), key=lambda item: -item[1])
    )
