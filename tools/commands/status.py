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

from inferd.runtime.shared.log import printable
from inferd.runtime.shared.page import percentile
from inferd.sdk import Client, InferdError
from inferd.tools.commands.common import options
from inferd.tools.commands.common.screen import table_console
from inferd.tools.commands.common.target import CONNECT_TIME

Status = dict[str, Any]

_COLOURS = {"ready": "green", "failed": "red", "restarting": "red", "loading": "yellow"}
_ACTIONS = 5  # the latest of those that kept the budget
_SPARE_COLUMNS = ("runs on", "workers", "p99", "queued", "sessions")  # in the order that they go


@click.command()
@click.option("--watch", is_flag=True, help="Refresh every second, until Ctrl-C.")
@options.folder
@options.as_json
def command(watch: bool, folder: str | None, as_json: bool) -> None:
    """Show engines, workers and memory.

    Exits 0 if the service is healthy, 1 if it does not answer, and 3 if an engine cannot answer
    or serves older files than are configured.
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
        console = table_console()
        console.print(render(status, console.width))
    if not status["healthy"]:
        raise SystemExit(3)


def _watch(client: Client, status: Status) -> None:
    console = Console()
    with Live(render(status, console.width), console=console, auto_refresh=False) as live:
        taken = time.monotonic()
        while True:
            time.sleep(1)
            try:
                before, status, then, taken = status, client.status(), taken, time.monotonic()
            except InferdError as error:
                live.update(Text(printable(str(error)), "red"), refresh=True)
            else:
                same_server = before["server"]["pid"] == status["server"]["pid"]
                earlier = before if same_server else None
                live.update(render(status, console.width, earlier, taken - then), refresh=True)


def render(status: Status, width: int, before: Status | None = None, seconds: float = 1.0) -> Group:
    """With an earlier status, rates and latencies are those since; otherwise, since the start."""
    rate = "req/s" if before else "requests"
    columns = ("workers", "sessions", rate, "p50", "p99", "queued", "restarts", "memory", "CPU")
    rows, errors = [], [Text(printable(status["problem"]), "red")] if status["problem"] else []
    for name, engine in status["engines"].items():
        earlier = before["engines"].get(name) if before else None
        requests = engine["requests"] - (earlier["requests"] if earlier else 0)
        cells = (
            " ".join(str(worker["pid"]) for worker in engine["workers"]) or "-",
            str(engine["sessions"]),
            f"{max(requests, 0) / (seconds if before else 1):.0f}",
            *_percentiles(engine, earlier),
            str(engine["queued"]),
            str(engine["restarts"]),
            decimal(engine["memory"]) if engine["memory"] else "-",
            _cpu(engine, earlier, seconds if before else None),
        )
        state = Text(engine["state"], _COLOURS.get(engine["state"], ""))
        runs_on = printable(f"{engine['backend'] or engine['plugin']}, {engine['device']}")
        rows.append([Text(name), state, Text(runs_on), *map(Text, cells)])
        if engine["problem"]:
            errors.append(Text(printable(f"{name} is not healthy: {engine['problem']}"), "red"))
        if engine["apart"]:
            errors.append(Text(printable(f"{name} runs apart: {engine['apart']}"), "yellow"))
        for label, key in (("last error", "error"), ("last failed request", "request_error")):
            if engine[key] and engine[key] not in (engine["problem"] or ""):
                errors.append(Text(printable(f"{name}, {label}: {engine[key]}"), "yellow"))
    budget = status["budget"]
    for action in budget["actions"][-_ACTIONS:]:
        errors.append(Text(printable(f"{duration(action['age'])} ago, {action['text']}"), "yellow"))
    buffers, template = status["buffers"], status["template"]["pid"]
    heading = Text(
        f"supervisor {status['supervisor']['pid']}, server {status['server']['pid']}, "
        + (f"template {template}, " if template else "")
        + f"{buffers['live']} live buffers of {decimal(buffers['bytes'])}, "
        f"memory {decimal(status['memory'])} with {decimal(max(budget['free'], 0))} left, "
        f"CPU {_cpu(status, before, seconds if before else None)}"
    )
    engines = _fitted(("engine", "state", "runs on", *columns), rows, width)
    return Group(heading, engines, *_streams(status), *_turns(status), *errors, *_holders(status))


def _fitted(columns: tuple[str, ...], rows: list[list[Text]], width: int) -> Table:
    """A narrow screen, such as a serial console, shows fewer columns and keeps those whole."""
    cells = {name: [row[index] for row in rows] for index, name in enumerate(columns)}
    for spare in _SPARE_COLUMNS:
        widths = [max([len(name), *map(len, column)]) for name, column in cells.items()]
        if sum(widths) + 2 * (len(widths) - 1) > width:
            del cells[spare]
    table = _table(*cells)
    for row in zip(*cells.values(), strict=True):
        table.add_row(*row)
    return table


def _turns(status: Status) -> list[Table]:
    table = _table("resource", "engine", "now", "turns", "held", "mean wait")
    for name, engine in status["engines"].items():
        for turns in filter(None, (worker["turns"] for worker in engine["workers"])):
            count = turns["count"]
            times = map(duration, (turns["held"], turns["waited"] / count)) if count else "--"
            table.add_row(
                *map(Text, (engine["resource"] or "-", name, turns["state"], str(count), *times))
            )
    return [table] if table.rows else []


def _streams(status: Status) -> list[Table]:
    """List the engines that have streamed, or have dropped requests for `latest_only`."""
    table = _table("engine", "streams", "first chunk p50", "p99", "superseded")
    for name, engine in status["engines"].items():
        first = engine["first_chunk"]
        if first["buckets"] or engine["streams"] or engine["superseded"]:
            times = (duration(first[key]) if first[key] else "-" for key in ("p50", "p99"))
            table.add_row(Text(name), str(engine["streams"]), *times, str(engine["superseded"]))
    return [table] if table.rows else []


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
    return ["-" if each is None else duration(each) for each in found]


def _cpu(now: Status, earlier: Status | None, seconds: float | None) -> str:
    """Show the share of one core over `seconds`, or else the time so far."""
    used = now["cpu_seconds"] - (earlier["cpu_seconds"] if earlier else 0)
    if seconds is not None:
        return f"{max(used, 0) / seconds:.0%}"
    return duration(used) if used else "-"


def duration(seconds: float) -> str:
    """Show a time to three figures, and never with an exponent."""
    if seconds >= 999.5:
        return f"{seconds:,.0f} s"
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{round(seconds * 1000, 3):.3g} ms"
