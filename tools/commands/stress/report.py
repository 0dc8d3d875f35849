"""The verdict of a stress run, as text, data and a picture."""

from pathlib import Path
from typing import Any

from rich.filesize import decimal

from inferd.runtime.shared.log import printable
from inferd.tools.commands.common.output import whole
from inferd.tools.commands.stress.chaos import kills
from inferd.tools.commands.stress.run import Result

_PANELS = {
    "rss": "RSS, MB",
    "descriptors": "descriptors",
    "mappings": "mappings",
    "shared": "shared, MB",
    "processes": "processes",
}


def as_dict(result: Result) -> dict[str, Any]:
    return {
        "verdict": "fail" if result.problems else "pass",
        "problems": result.problems,
        "seconds": result.seconds,
        "requests": sum(result.counts.values()),
        "endings": result.counts,
        "streams": result.streams,
        "evictions": result.evictions,
        "kills": kills(result.blows),
        "blows": result.blows,
        "idle_service": {"before": result.before._asdict(), "after": result.after._asdict()},
    }


def as_text(result: Result) -> str:
    endings = ", ".join(f"{count:,} {kind}" for kind, count in result.counts.items())
    lines = [f"{sum(result.counts.values()):,} requests in {result.seconds:.0f} s: {endings}"]
    if any(result.streams.values()):
        lines.append("streams: " + ", ".join(f"{n:,} {k}" for k, n in result.streams.items()))
    if result.evictions:
        lines.append(f"engines unloaded for lack of memory: {result.evictions:,} or more")
    if result.blows:
        lines.append(", ".join(f"{blow}: {n}" for blow, n in sorted(result.blows.items())))
    for label, idle in (("before", result.before), ("after", result.after)):
        lines.append(
            f"idle service {label}: RSS {decimal(idle.rss)}, {idle.descriptors} descriptors, "
            f"{idle.mappings} mappings, {decimal(idle.shared)} shared, {idle.processes} processes"
        )
    lines += map(printable, result.problems)
    return "\n".join([*lines, "FAIL" if result.problems else "PASS"])


def plot(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 10), layout="constrained")
    panels = figure.subplots(len(_PANELS), sharex=True)
    for axes, (name, label) in zip(panels, _PANELS.items(), strict=True):
        scale = 1e6 if label.endswith("MB") else 1
        for role, series in result.history.by_role.items():
            values = [getattr(usage, name) / scale for _, usage in series]
            axes.plot([when for when, _ in series], values, label=role, linewidth=1)
        axes.set_ylabel(label)
        axes.set_ylim(bottom=0)
    panels[-1].set_xlabel("seconds")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    figure.suptitle("inferd stress: totals over the processes of each role")
    with whole(path) as file:
        figure.savefig(file, format=path.suffix[1:])
