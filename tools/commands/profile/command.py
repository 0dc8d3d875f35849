"""`inferd profile`."""

from pathlib import Path
from typing import Any

import click

from inferd.ipc.messages import ChannelName, sendable
from inferd.tools.commands.common import options
from inferd.tools.commands.common.inputs import paths_in
from inferd.tools.commands.common.output import refuse_overwrite, whole
from inferd.tools.commands.common.screen import table_console
from inferd.tools.commands.common.target import connect
from inferd.tools.commands.profile import table, trace
from inferd.tools.commands.profile.recording import MOST_REQUESTS, SECONDS, add_operators, record
from inferd.tools.commands.profile.requests import sender
from inferd.tools.commands.profile.summary import summarise
from inferd.tools.commands.run import model_options, model_settings


@click.command()
@click.argument("target", metavar="MODEL_OR_ENGINE")
@click.argument("inputs", nargs=-1, metavar="[INPUT]...")
@click.option(
    "-n",
    "--requests",
    "count",
    type=click.IntRange(1, 10_000),
    help=f"How many to time [default: {MOST_REQUESTS}, or as many as fit in {SECONDS:g} s].",
)
@click.option(
    "--rate", type=options.Number(0.01), help="Requests a second [default: back to back]."
)
@click.option(
    "--top",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    help="Operators to list. With 0 they are not timed, and a live engine does not pause.",
)
@click.option(
    "--trace", "trace_file", type=click.Path(path_type=Path), help="Save a trace for Perfetto."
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
    count: int | None,
    rate: float | None,
    top: int,
    trace_file: Path | None,
    timeout: float,
    channel: ChannelName,
    config: str | None,
    folder: str | None,
    as_json: bool,
    **model: Any,
) -> None:
    """Show where a request's time and an engine's memory go.

    MODEL_OR_ENGINE and INPUT are as for `inferd run`. With no INPUT, one is made up.
    """
    refuse_overwrite([trace_file], [target, config, *paths_in(inputs)])
    settings = model_settings(target, config, inputs, **model)
    with connect(target, config, folder, settings) as (client, engine):
        client.timeout = timeout
        with client.prepare(engine, channel=channel) as session:
            requests = sender(session, inputs)
            recording = record(session, requests, count, rate)
            if top:
                add_operators(recording, session, requests.send)
            plugin = session.info.plugin
    about = {"engine": engine, "plugin": plugin, "channel": channel, "rate": rate}
    summary = {**about, "input": sendable(requests.input), **summarise(recording)}
    if as_json:
        options.print_json(summary)
    else:
        console = table_console(120)
        for piece in table.render(summary, top):
            console.print(piece)
    if trace_file:
        with whole(trace_file) as file:
            file.write(trace.encode(engine, recording))
