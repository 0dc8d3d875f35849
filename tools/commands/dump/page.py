"""A comparison as one HTML page, with no script and nothing to load."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from html import escape

from inferd.tools.commands.dump import report
from inferd.tools.commands.dump.compare import Comparison, Row, Verdict

_WIDTH, _HEIGHT = 1000, 260
_LEFT, _TOP, _FLOOR, _ZERO = 56, 14, 196, 218  # the scale ends at the floor, above a line for 0

_MORE = {
    "mean_absolute_error": "mean error",
    "root_mean_square_error": "RMS error",
    "max_relative_error": "max rel.",
    "mean_relative_error": "mean rel.",
    "accumulated_relative_error": "sum rel.",
    "kullback_leibler_divergence": "KL",
    "mean_a": "mean A",
    "deviation_a": "std A",
    "mean_b": "mean B",
    "deviation_b": "std B",
}

_STYLE = """
:root { color-scheme: light dark; --line: #8884; --faint: #808890 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 1240px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.25em; border-left: 5px solid var(--mark); padding-left: .6em }
h2 { font-size: 1.05em; margin-top: 1.8em }
h1, li, p { overflow-wrap: anywhere }
p { color: var(--faint); margin: .2em 0 }
.SAME, .CLOSE { --mark: #2e9460 }
.ROUNDING, .AFTER_ROUNDING { --mark: #c08410 }
.DIVERGES, .AFTER_DIVERGENCE { --mark: #d8403c }
svg { width: 100% }
svg text { fill: var(--faint); font-size: 11px }
svg line { stroke: var(--line) }
svg polyline { fill: none; stroke: var(--faint) }
circle { fill: var(--mark); stroke: var(--mark); stroke-width: 1.5 }
.CLOSE circle, .AFTER_ROUNDING circle, .AFTER_DIVERGENCE circle { fill: Canvas }
p span { margin-right: 1.4em; white-space: nowrap }
p svg { width: 14px; vertical-align: -2px }
div { overflow-x: auto }
table { border-collapse: collapse; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: .3em .6em; border-bottom: 1px solid var(--line); white-space: nowrap }
th, td { text-align: right }
tr > :nth-child(n+2):nth-child(-n+4) { text-align: left }
td:nth-child(4) { color: var(--mark); font-weight: 600 }
tr.DIVERGES { background: #d8403c22 }
tr:target { outline: 2px solid var(--mark); outline-offset: -2px }
"""


def as_html(comparison: Comparison) -> str:
    rows = comparison.rows
    outcome = Verdict.DIVERGES if comparison.diverges else Verdict.SAME
    legend = (
        f'<span class="{each.name}"><svg viewBox="-7 -7 14 14"><circle r="4"/></svg> '
        f"{each.value}</span>"
        for each in Verdict
        if comparison.first(each)
    )
    headings = "".join(f"<th>{each}</th>" for each in (*report.HEADINGS, *_MORE.values()))
    lines = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>inferd dump compare</title><style>{_STYLE}</style>",
        f'<h1 class="{outcome.name}">{_text(report.verdict(comparison))}</h1>',
        *(f"<p>{_text(line)}</p>" for line in report.sources(comparison)),
        "<ul>",
        *(f"<li>{_text(line)}</li>" for line in report.findings(comparison)),
        "</ul><h2>Relative Euclidean distance by layer</h2>",
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="The error of each layer">',
        *_plot(rows),
        f"</svg><p>{' '.join(legend)}</p>",
        f"<h2>Layers</h2><div><table><tr>{headings}</tr>",
        *(_row(at, row) for at, row in enumerate(rows)),
        "</table></div></html>",
    ]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return escape(text).encode("ascii", "xmlcharrefreplace").decode()


def _row(at: int, row: Row) -> str:
    number, name, *rest = report.cells(row)
    metrics = dataclasses.asdict(row.difference.metrics) if row.difference.metrics else {}
    rest += [f"{metrics[key]:.3g}" if metrics else "" for key in _MORE]
    return (
        f'<tr id="r{at}" class="{row.verdict.name}"><td>{number}</td>'
        f'<td title="{_text(name)}">{_text(report.shorten(name))}</td>'
        f"{''.join(f'<td>{_text(cell)}</td>' for cell in rest)}</tr>"
    )


def _error(row: Row) -> float:
    """Infinite for a difference that has no measure, which is then drawn at the top."""
    found = row.difference
    distance = found.metrics.relative_euclidean_distance if found.metrics else 0
    return math.inf if found.beyond and (found.note or not distance > 0) else distance


def _plot(rows: Sequence[Row]) -> Iterator[str]:
    errors = [_error(row) for row in rows]
    powers = [math.log10(each) for each in errors if 0 < each < math.inf]
    high = math.ceil(max([*powers, 0] if math.inf in errors else powers or [0]))
    low = min(math.floor(min(powers, default=0)), high - 2)

    def height(error: float) -> float:
        if not error > 0:
            return _ZERO
        return _TOP + (high - min(math.log10(error), high)) / (high - low) * (_FLOOR - _TOP)

    for level in (0, *(10.0**power for power in range(high, low - 1, -((high - low) // 8 + 1)))):
        y = round(height(level), 1)
        yield f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{level:g}</text>'
    pitch = (_WIDTH - _LEFT) / len(rows)
    points = [(round(_LEFT + (at + 0.5) * pitch, 1), height(e)) for at, e in enumerate(errors)]
    yield f'<polyline points="{" ".join(f"{x},{y:.1f}" for x, y in points)}"/>'
    for at, (row, (x, y)) in enumerate(zip(rows, points, strict=True)):
        if at % math.ceil(30 / pitch) == 0:
            yield f'<text x="{x}" y="{_ZERO + 22}" text-anchor="middle">{row.index}</text>'
        radius = 6 if row.verdict is Verdict.DIVERGES else max(min(pitch / 2, 4), 1.5)
        label = _text(" ".join(report.cells(row)[:4]))
        yield (
            f'<a href="#r{at}" class="{row.verdict.name}">'
            f'<circle cx="{x}" cy="{y:.1f}" r="{radius:.1f}"><title>{label}</title></circle></a>'
        )
    yield f'<text x="{(_LEFT + _WIDTH) / 2}" y="{_HEIGHT - 3}" text-anchor="middle">layer</text>'
