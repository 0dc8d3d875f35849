"""`inferd serve`."""

import os
import sys

import click

from inferd.tools.commands.common import options


@click.command()
@click.argument("models", nargs=-1, metavar="[MODEL_OR_FOLDER]...")
@click.option("--process", metavar="NAME", help="Let these models share one worker of this name.")
@options.config
@options.folder
def command(
    models: tuple[str, ...], process: str | None, config: str | None, folder: str | None
) -> None:
    """Run the service until SIGTERM or Ctrl-C.

    A model's engine is named after the file's stem.
    """
    if not models and config is None:
        raise click.UsageError("name a model, a folder of models or a --config file")
    if process is not None and not (process and models):
        raise click.UsageError("--process needs a name and models; a file has `process` for it")
    named = {"config": config, "dir": folder, "process": process}
    given = [f"--{name}={value}" for name, value in named.items() if value]
    # A fresh interpreter under the same pid, so that the supervisor holds none of our imports.
    os.execv(
        sys.executable,
        [sys.executable, "-P", "-m", "inferd.runtime.supervisor", *given, "--", *models],
    )
