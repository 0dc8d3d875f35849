"""`inferd status`."""

import time
from contextlib import suppress
from typing import Any

import click
from rich.console import Console, Group
from rich.filesize import decimal
from rich.live import Live
from rich.table import Table
from rich.text import Text

from inferd.runtime.log import printable
from inferd.runtime.page import percentile
from inferd.sdk import Client, InferdError
from inferd.tools import options
from inferd.tools.target import CONNECT_TIME

Status = dict[str, Any]

_COLOURS = {"ready": "green", "failed": "red", "restarting": "red", "loading": "yellow"}


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@options.folder
@options.as_json
def command(watch: bool, folder: str | None, as_json: bool) -> None:
    """Show engines, workers and memory.

    Exits 0 if the service is healthy, 1 if it does not answer, and 3 if an engine is down.
    """
    if watch and as_json:
        raise click.UsageError("--watch draws a screen, and cannot be combined with --json")
    with Client(folder, timeout=CONNECT_TIME) as client:
        status = client.status()
        if watch:
            with suppress(KeyboardInterrupt):
                _watch(client, status)
            return
    if as_json:
        options.print_json(status)
    else:
        console = Console()
        console.width = console.width if console.is_terminal else 160
        console.print(render(status))
    if not status["healthy"]:
        raise SystemExit(3)


def _watch(client: Client, status: Status) -> None:
    with Live(render(status), auto_refresh=False) as live:
        taken = time.monotonic()
        while True:
            time.sleep(1)
            try:
                before, status, then, taken = status, client.status(), taken, time.monotonic()
            except InferdError as error:
                live.update(Text(printable(str(error)), "red"), refresh=True)
            else:
                same_server = before["server"]["pid"] == status["server"]["pid"]
                live.update(render(status, before if same_server else None, taken - then))
                live.refresh()


def render(status: Status, before: Status | None = None, seconds: float = 1.0) -> Group:
    """With an earlier status, rates and latencies are those since; otherwise, since the start."""
    rate = "req/s" if before else "requests"
    columns = ("workers", "sessions", rate, "p50", "p99", "queued", "restarts")
    engines = _table("engine", "state", "runs on", *columns)
    errors = []
    for name, engine in status["engines"].items():
        earlier = before["engines"].get(name) if before else None
        requests = engine["requests"] - (earlier["requests"] if earlier else 0)
        engines.add_row(
            Text(name),
            Text(engine["state"], _COLOURS.get(engine["state"], "")),
            Text(printable(f"{engine['backend'] or engine['plugin']}, {engine['device']}")),
            " ".join(str(worker["pid"]) for worker in engine["workers"]) or "-",
            str(engine["sessions"]),
            f"{max(requests, 0) / (seconds if before else 1):.0f}",
            *_percentiles(engine, earlier),
            str(engine["queued"]),
            str(engine["restarts"]),
        )
        for label, key in (("last error", "error"), ("last failed request", "request_error")):
            if engine[key]:
                errors.append(Text(printable(f"{name}, {label}: {engine[key]}"), "yellow"))
    buffers = status["buffers"]
    heading = Text(
        f"supervisor {status['supervisor']['pid']}, server {status['server']['pid']}, "
        f"{buffers['live']} live buffers of {decimal(buffers['bytes'])}"
    )
    return Group(heading, engines, *errors, *_holders(status))


def _holders(status: Status) -> list[Table]:
    table = _table("client", "user", "sessions", "buffers", "their size", "held for its results")
    for client in status["clients"]:
        if client["sessions"] or client["buffers"]["live"]:
            counts = (client["pid"], client["uid"], client["sessions"], client["buffers"]["live"])
            sizes = (client["buffers"]["bytes"], client["reserved"])
            table.add_row(*map(str, counts), *map(decimal, sizes))
    return [table] if table.rows else []


def _table(*columns: str) -> Table:
    return Table(*columns, box=None, pad_edge=False)


def _percentiles(engine: Status, earlier: Status | None) -> list[str]:
    old = dict(earlier["latency"]["buckets"]) if earlier else {}
    buckets = [(limit, count - old.get(limit, 0)) for limit, count in engine["latency"]["buckets"]]
    found = (percentile(buckets, share) for share in (0.5, 0.99))
    return ["-" if each is None else f"{each * 1000:.3g} ms" for each in found]
