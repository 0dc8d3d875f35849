"""The comparison as a Markdown table and a plot."""

from math import inf
from pathlib import Path
from statistics import median
from typing import NamedTuple

Samples = dict[str, dict[str, list[float | None]]]  # by row and contender; None is no answer

COLUMNS = {
    "process": "In process",
    "inferd zmq": "inferd, ZeroMQ",
    "inferd lane": "inferd, lane",
    "triton": "Triton",
    "mosec http": "mosec",
}
# These are listed below the table, and take no part in the ratios.
ASIDES = {
    "inferd shared": "inferd, one shared worker",
    "iceoryx2 blocking": "iceoryx2, blocking",
    "iceoryx2 polling": "iceoryx2, polling",
    "mosec fork": "mosec, forked",
}
CHANNELS, PEERS = ("inferd zmq", "inferd lane"), ("triton", "mosec http")


class Row(NamedTuple):
    title: str
    unit: str
    added: bool = False  # to the figure in process
    more_is_better: bool = False


ROWS = {
    "paced": Row("vww_96_int8 at 30 a second, time added", "µs", added=True),
    "cpu": Row("vww_96_int8 at 30 a second, CPU time added", "µs", added=True),
    "steady": Row("vww_96_int8 back to back, time added", "µs", added=True),
    "batches": Row("MiniLM, eight clients, batched", "answers/s", more_is_better=True),
    "memory": Row("Ten models, memory", "MB"),
    "kill": Row("A killed worker to the next answer", "ms"),
    "restart": Row("A killed worker, if the peer is restarted at once", "ms"),
    "trivial": Row("A trivial plugin, 150 KB, back to back", "µs"),
}


def figures(row: Row, samples: dict[str, list[float | None]]) -> dict[str, float]:
    """The median for each column, of its best variant. What is added is taken turn by turn."""
    medians = {}
    for name, values in samples.items():
        numbers = [inf if each is None else each for each in values]
        if row.added and name != "process":
            numbers = [each - own for each, own in zip(numbers, samples["process"], strict=True)]
        medians[name] = median(numbers)
    best = max if row.more_is_better else min
    variants = {
        column: [value for name, value in medians.items() if name.startswith(column)]
        for column in COLUMNS | ASIDES
    }
    return {column: best(values) for column, values in variants.items() if values}


def table(samples: Samples) -> str:
    lines = [["Case", *COLUMNS.values(), "ZeroMQ, times better", "Lane, times better"]]
    asides = []
    for row, values in _rows(samples):
        cells = [_cell(row, column, values) for column in COLUMNS]
        gains = [_gain(row, values, channel) for channel in CHANNELS]
        lines.append([f"{row.title} ({row.unit})", *cells, *gains])
        asides += [
            f"- {row.title}: {_cell(row, name, values)} {row.unit} for {ASIDES[name]}"
            for name in ASIDES
            if name in values
        ]
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([head, "|---" * len(lines[0]) + "|", *body, "", *asides, ""])


def plot(samples: Samples, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peers", "font.size": 9})
    rows = _rows(samples)
    height = (len(rows) + 1) // 2
    figure = Figure((10, 2.1 * height))
    figure.set_layout_engine("constrained", hspace=0.12, wspace=0.04)
    for number, (row, values) in enumerate(rows, 1):
        axes = figure.add_subplot(height, 2, number)
        shown = [name for name in values if not (row.added and name == "process")]
        bars = axes.barh(
            [(COLUMNS | ASIDES)[name] for name in shown],
            [values[name] if 0 < values[name] < inf else 0 for name in shown],
            color=[_colour(name) for name in shown],
        )
        axes.bar_label(bars, [_cell(row, name, values) for name in shown], padding=3)
        note = f"{row.unit}; {'more' if row.more_is_better else 'less'} is better"
        if row.added:
            note += f"; the model in process takes {_cell(row, 'process', values)}"
        axes.set_title(row.title, loc="left", fontsize=10, fontweight="bold")
        axes.set_xlabel(note, loc="left")
        axes.set_xticks([])
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None})


def _rows(samples: Samples) -> list[tuple[Row, dict[str, float]]]:
    return [(row, figures(row, samples[key])) for key, row in ROWS.items() if key in samples]


def _gain(row: Row, values: dict[str, float], channel: str) -> str:
    ours, peers = values[channel], [values[peer] for peer in PEERS]
    if min(ours, *peers) <= 0:
        return "lost in the noise"
    if min(peers) == inf:
        return "no peer recovers" if ours < inf else "none recovers"
    gain = ours / max(peers) if row.more_is_better else min(peers) / ours
    return f"{gain:.2f}"


def _cell(row: Row, column: str, values: dict[str, float]) -> str:
    if (value := values.get(column)) is None:
        return ""
    sign = "+" if row.added and column != "process" else ""
    return "no answer" if value == inf else f"{value:{sign},.0f}"


def _colour(column: str) -> str:
    return "#1f6fb2" if "inferd" in column else "#444444" if column == "process" else "#aaaaaa"
