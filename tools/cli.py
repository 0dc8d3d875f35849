"""The `inferd` command. Each subcommand is a module, imported only when it is used."""

import atexit
import gc
import importlib
import os
from typing import Any

import click

from inferd.ipc.errors import ConfigError, InferdError
from inferd.runtime.shared.log import printable

COMMANDS = {
    "serve": "commands.serve",
    "run": "commands.run",
    "profile": "commands.profile.command",
    "status": "commands.status",
    "reload": "commands.reload",
    "unload": "commands.unload",
    "plugins": "commands.plugins.command",
    "bench": "bench.command",
    "stress": "commands.stress.command",
    "npu": "commands.npu",
    "dump": "commands.dump.command",
    "deploy": "commands.deploy",
    "gateway": "gateway.command",
    "bridge": "bridge.command",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"inferd.tools.{COMMANDS[cmd_name]}")
        command: click.Command = module.command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except InferdError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(2 if isinstance(error, ConfigError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="inferd")
@click.option("--dir", "folder", metavar="FOLDER", help="The service's socket folder.")
def main(folder: str | None) -> None:
    """A resident inference service for embedded Linux."""
    atexit.register(gc.freeze)  # Collecting every module's objects is a tenth of a short command.
    if folder:
        os.environ["INFERD_DIR"] = folder
