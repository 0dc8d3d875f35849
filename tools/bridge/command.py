"""`inferd bridge`. Each protocol is a module."""

import click

from inferd.tools.bridge import frigate
from inferd.tools.bridge.wyoming import command as wyoming


@click.group(commands={"frigate": frigate.command, "wyoming": wyoming.command})
def command() -> None:
    """Serve engines to programs that speak another protocol."""
