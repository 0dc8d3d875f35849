"""`inferd unload`."""

import click

from inferd.sdk import Client
from inferd.tools.commands.common import options
from inferd.tools.commands.common.target import CONNECT_TIME


@click.command()
@click.argument("engine")
@options.folder
def command(engine: str, folder: str | None) -> None:
    """Give back an engine's memory, until it is next called."""
    with Client(folder) as client:
        client.status(CONNECT_TIME)
        client.unload(engine)
