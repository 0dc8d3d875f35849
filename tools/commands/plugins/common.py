"""What the subcommands share."""

from collections.abc import Iterable, Sequence
from typing import Any

import click
import msgspec

from inferd.runtime.config.reading import ConfigSource, load
from inferd.runtime.shared.log import printable


def settings_of(config: str | None) -> dict[str, Any]:
    """A configuration to change and give to a private service, in which nothing preloads."""
    settings: dict[str, Any] = msgspec.to_builtins(
        load(ConfigSource.of(config, {}, [])), enc_hook=int
    )
    for engine in settings["engines"].values():
        engine.update(engine.pop("declared"), preload=False)
    return settings | {"state_dir": None}  # a trial leaves the last good versions alone


def print_table(rows: Iterable[Sequence[object]], indent: str = "") -> None:
    """Columns that are never cut or wrapped, so that the output can be searched."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo(indent + "  ".join(map(str.ljust, row, widths)).rstrip())
