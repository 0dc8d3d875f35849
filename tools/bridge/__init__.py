"""`inferd bridge`. Each protocol is a module, imported only when it is used."""

import importlib

import click

BRIDGES = ("frigate", "wyoming")


class _Bridges(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(BRIDGES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in BRIDGES:
            return None
        bridge: click.Command = importlib.import_module(f"{__name__}.{cmd_name}").command
        return bridge


@click.group(cls=_Bridges)
def command() -> None:
    """Serve engines to programs that speak another protocol."""
