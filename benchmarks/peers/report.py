"""The comparison as Markdown tables and a plot."""

from pathlib import Path

Figures = dict[str, dict[str, float]]  # by case, then by contender

SERVERS = ("triton http", "triton grpc", "mosec http")
_STEADY = "{}, copied in, back to back (µs)"
_PACED = "{}, copied in, 30 a second (µs)"

# Our channel, the case, the peers of which the best counts, and how many times better to be.
TARGETS = (
    ("zmq", _STEADY.format("150 KB"), SERVERS, 1.3),
    ("zmq", _STEADY.format("6.2 MB"), SERVERS, 3),
    ("lane", _STEADY.format("150 KB"), SERVERS, 10),
    ("lane", _STEADY.format("64 B"), ("iceoryx2 blocking",), 1.5),
    ("lane", _STEADY.format("64 B"), ("iceoryx2 polling",), 1 / 3.5),
    ("zmq", _PACED.format("150 KB"), SERVERS, 1),
    ("lane", _PACED.format("150 KB"), SERVERS, 1),
    ("lane", "150 KB, copied in, four clients (requests/s)", SERVERS, 6),
    ("zmq", "idle PSS (MB)", SERVERS[:2], 1 / 0.9),
)


def tables(figures: Figures) -> str:
    names = list(figures["idle PSS (MB)"])
    every = [["Case", *names]]
    every += [[case, *(_number(row.get(name)) for name in names)] for case, row in figures.items()]
    targets = [["Channel", "Case", "Best peer", "Times better", "Target", ""]]
    for channel, case, peers, wanted in TARGETS:
        ours, more_is_better = figures[case][f"inferd {channel}"], "requests/s" in case
        gains = {peer: (figures[case][peer] / ours) ** (1 - 2 * more_is_better) for peer in peers}
        best = min(gains, key=gains.__getitem__)
        verdict = "met" if gains[best] >= wanted else "missed"
        targets.append([channel, case, best, f"{gains[best]:.2f}", f"{wanted:.3g}", verdict])
    return f"{_table(targets)}\n{_table(every)}"


def plot(figures: Figures, path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "peers"})
    figure = Figure((10, 5.5), layout="constrained")
    panels = figure.subplots(2, 3, sharex=True, sharey=True)
    for row, pace in zip(panels, (_STEADY, _PACED), strict=True):
        for axes, size in zip(row, ("64 B", "150 KB", "6.2 MB"), strict=True):
            times = figures[pace.format(size)]
            colours = ["#1f6fb2" if "inferd" in name else "#aaaaaa" for name in times]
            bars = axes.barh(list(times), list(times.values()), color=colours, log=True)
            axes.bar_label(bars, [_number(each) for each in times.values()], padding=2)
            axes.set_title(pace.format(size), fontsize=10)
    panels[0][0].set_xlim(1, 100_000)
    panels[0][0].invert_yaxis()
    figure.suptitle("Median round trip. Shorter is better; the scale is logarithmic.")
    figure.savefig(path, metadata={"Date": None})


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,.{int(value < 100)}f}"


def _table(rows: list[list[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""])
