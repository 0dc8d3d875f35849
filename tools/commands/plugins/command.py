"""`inferd plugins`."""

import click

from inferd.runtime.loader.inspection import TIMEOUT
from inferd.runtime.shared.log import start_logging
from inferd.tools.commands.common import options
from inferd.tools.commands.plugins import check, explain, new, overview


@click.group(
    invoke_without_command=True,
    commands={"check": check.command, "explain": explain.command, "new": new.command},
)
@options.config
@click.option(
    "--timeout",
    type=options.Number(0, min_open=True),
    default=TIMEOUT,
    show_default=True,
    help="Seconds that a plugin may take to import.",
)
@options.as_json
@click.pass_context
def command(context: click.Context, config: str | None, timeout: float, as_json: bool) -> None:
    """List plugins and devices, and say why any plugin is rejected.

    INFERD_LOG=trace shows every step of loading.
    """
    if context.invoked_subcommand is not None:
        context.default_map = {context.invoked_subcommand: {"config": config, "as_json": as_json}}
        return
    start_logging("plugins")
    survey = overview.survey(config, timeout)
    if as_json:
        options.print_json(survey)
    else:
        overview.show(survey)
