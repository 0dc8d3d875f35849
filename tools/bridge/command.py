"""`inferd bridge`. Each protocol is a module."""

import click

from inferd.tools.bridge import frigate, wyoming


@click.group(commands={"frigate": frigate.command, "wyoming": wyoming.command})
def command() -> None:
    """Serve engines to programs that speak another protocol."""
