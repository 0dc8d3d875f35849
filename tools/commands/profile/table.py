"""A profile for a person to read."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from heapq import nlargest

from rich.console import RenderableType
from rich.filesize import decimal
from rich.table import Column, Table
from rich.text import Text

from inferd.runtime.shared.log import printable
from inferd.tools.commands.profile.summary import Summary

_LABELS = {"preprocessing": "pre-processing", "rest": "the rest"}
_LONGEST_NAME = 60
_KINDS, _PARTS = 5, 10


def render(summary: Summary, top: int) -> Iterator[RenderableType]:
    pace = f"{summary['rate']:g} a second" if summary["rate"] else "back to back"
    head = "{engine} ({plugin}): {requests} requests over {channel}".format(**summary)
    yield _text(f"{head}, {pace}")
    yield _text(f"input: {summary['input']}")
    total = summary["total"]
    rows = [
        [_LABELS.get(name, name), *_spread(each), f"{each['mean'] / total['mean']:.0%}"]
        for name, each in [*summary["phases"].items(), ("total", total)]
    ]
    yield from _table(["time in ms", ">mean", ">p50", ">p99", ">share"], rows)
    if summary["parts"]:
        yield from _parts(summary["parts"])
    if summary["operators"]:
        yield from _operators(summary, top)
    methods = defaultdict(list)
    for part in summary["parts"]:
        if part["method"]:
            methods[part["method"]].append(part["name"])
    for method, names in methods.items():
        yield from ("", _text(f"{', '.join(names)}: {method}"))
    memory = summary["memory"]
    sizes = {name: decimal(size) for name, size in memory.items()}
    workers = "its worker" if memory["workers"] == 1 else f"its {memory['workers']} workers"
    rows = [
        [sizes["engine"], f"the engine's share of the machine: {workers}, and files in memory"],
        [sizes["files"], "its files, in the store"],
        [sizes["private"], "what memory_limit counts: one worker, with pages that others share"],
    ]
    yield from _table([">memory", ""], rows)


def _parts(parts: Sequence[Summary]) -> Iterator[RenderableType]:
    slowest = nlargest(_PARTS, parts, lambda part: part["run"]["mean"] * part["runs_per_request"])
    rows = [
        [
            part["name"],
            *_spread(part["run"]),
            f"{part['runs_per_request']:.3g}",
            "-" if (its := part["operators_seconds"]) is None else _ms(its, part["estimated"]),
        ]
        for part in parts
        if part in slowest
    ]
    title = "part" if len(rows) == len(parts) else f"slowest {len(rows)} of {len(parts)} parts"
    yield from _table([title, ">mean", ">p50", ">p99", ">runs a request", ">its operators"], rows)


def _operators(summary: Summary, top: int) -> Iterator[RenderableType]:
    operators, several = summary["operators"], len(summary["parts"]) > 1
    whole = sum(each["seconds"] for each in operators) or 1
    rows = [
        [
            _ms(each["seconds"], each["estimated"]),
            f"{each['seconds'] / whole:.1%}",
            each["operator"],
            *[each["part"]] * several,
            _short(each["name"]),
        ]
        for each in operators[:top]
    ]
    title = f"slowest {len(rows)} of {len(operators)}"
    yield from _table([">ms", ">share", "operator", *["part"] * several, title], rows)
    kinds: Counter[str] = Counter()
    for each in operators:
        kinds[each["operator"]] += each["seconds"]
    shares = (f"{kind} {seconds / whole:.0%}" for kind, seconds in kinds.most_common(_KINDS))
    yield _text(f"by kind: {', '.join(shares)}")


def _short(name: str) -> str:
    """Converters' names differ at their ends."""
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def _spread(seconds: Mapping[str, float]) -> list[str]:
    return [_ms(seconds[key]) for key in ("mean", "p50", "p99")]


def _ms(seconds: float, estimated: bool = False) -> str:
    return f"{'~' * estimated}{seconds * 1000:,.3f}"


def _text(text: str) -> Text:
    return Text(printable(text))


def _table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[RenderableType]:
    """A column whose title starts with ">" holds numbers."""
    heads = [
        Column(each[1:], justify="right", no_wrap=True)
        if each.startswith(">")
        else Column(each, overflow="fold")
        for each in columns
    ]
    table = Table(*heads, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(_text, row))
    yield from ("", table)
