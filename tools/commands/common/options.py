"""Options that several commands share."""

import math
from typing import Any

import click
import msgspec


class Number(click.FloatRange):
    """click's own range lets NaN through."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if math.isnan(number := super().convert(value, param, ctx)):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


folder = click.option(
    "--dir", "folder", metavar="FOLDER", help="The service's socket folder [default: $INFERD_DIR]."
)
config = click.option("--config", metavar="FILE", help="A TOML configuration.")
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
channel = click.option(
    "--channel", type=click.Choice(["zmq", "lane"]), default="zmq", show_default=True
)
device = click.option("--device", help="Where a model runs, such as ethos-u [default: cpu].")
accelerator = click.option("--accelerator", help="For an Ethos-U device, such as ethos-u65-256.")
timeout = click.option(
    "--timeout",
    type=Number(0, min_open=True),
    default=120.0,
    show_default=True,
    help="Seconds to load, and for each request.",
)


def print_json(value: Any) -> None:
    """NaN and infinities, which JSON lacks, print as null, and bytes as base64."""
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
