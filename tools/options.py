"""Options that several commands share."""

from typing import Any

import click
import msgspec

folder = click.option(
    "--dir", "folder", metavar="FOLDER", help="The service's socket folder [default: $INFERD_DIR]."
)
config = click.option("--config", metavar="FILE", help="A TOML configuration.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
channel = click.option(
    "--channel", type=click.Choice(["zmq", "lane"]), default="zmq", show_default=True
)


def print_json(value: Any) -> None:
    """NaN and infinities, which JSON lacks, print as null, and bytes as base64."""
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
