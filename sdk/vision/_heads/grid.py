"""Tables with a candidate for each cell of some grids, as the YOLO families give them.

Each candidate's box lies around its own cell, whatever the picture shows. A trial run therefore
reveals the grids and their order, whether boxes are centres or corners, and their unit.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.plugin import TensorSpec
from inferd.sdk.scorer import real
from inferd.sdk.vision._heads.head import (
    MOST_OF_A_FRACTION,
    Floats,
    Unfit,
    check_steps,
    corners,
    whole_input,
)
from inferd.sdk.vision._heads.subject import Outputs, Subject, Training, Trial

#: The picture as Ultralytics prepares it, and most others with these heads.
YOLO = Training("pad", 114, 1)

_STRIDES = (4, 8, 16, 32, 64, 128)
_MOST_ANCHORS = 6


class Grid(NamedTuple):
    """The cell of each candidate."""

    centres: Floats  # x and y
    strides: Floats  # one column
    anchors: int  # candidates for each cell


class Table(NamedTuple):
    """One output, seen with a row for each candidate."""

    at: int
    spec: TensorSpec
    by_column: bool  # each candidate is a column of the output

    def rows(self, outputs: Outputs) -> NDArray[Any]:
        """Still quantised, and not copied."""
        table: NDArray[Any] = outputs[self.at][0]
        return table.T if self.by_column else table

    def is_split(self, outputs: Outputs) -> bool:
        """Whether another output also has values for each candidate."""
        count, others = len(self.rows(outputs)), [*outputs[: self.at], *outputs[self.at + 1 :]]
        return any(each.ndim < 4 and count in each.shape[1:] for each in others)


class Fitted(NamedTuple):
    """A table whose boxes are centres and sizes that follow a grid."""

    table: Table
    grid: Grid
    unit: Floats  # turns the four values of a box into pixels
    rows: Floats  # of the trial


def tables(subject: Subject, training: Training) -> tuple[Trial, list[Table]]:
    """The trial, and each way to see one of its outputs as rows of a box and more."""
    if not {0, 3} & set(subject.ranks()):
        raise Unfit
    trial = subject.trial(training)
    return trial, [
        Table(at, spec, by_column)
        for at, (spec, output) in enumerate(zip(subject.specs, trial.outputs, strict=True))
        if output.ndim == 3 and len(output) == 1
        for by_column in (False, True)
        if output.shape[1 if by_column else 2] > 4
    ]


def fit(subject: Subject, training: Training) -> Fitted:
    """The one output whose boxes follow a grid. The others are spare."""
    trial, candidates = tables(subject, training)
    fitted, problem = [], ""
    for table in candidates:
        raw = table.rows(trial.outputs)
        if possible := list(grids(trial.size, len(raw))):
            check_steps(table.spec)
            problem = "its boxes are not centres and sizes that follow its grid"
            if found := followed(real(raw[:, :4], table.spec), possible, trial.size, "centres"):
                fitted.append(Fitted(table, *found, real(raw, table.spec)))
    if len(fitted) != 1:
        raise Unfit("more than one of its outputs holds boxes" if fitted else problem)
    return fitted[0]


def grids(size: tuple[int, int], count: int) -> Iterator[Grid]:
    """Every arrangement of cells that has `count` candidates."""
    usable = [each for each in _STRIDES if each <= min(size)]
    for levels in range(1, len(usable) + 1):
        for strides in combinations(usable, levels):
            cells = sum(math.ceil(size[0] / each) * math.ceil(size[1] / each) for each in strides)
            anchors, rest = divmod(count, cells)
            if not rest and 1 <= anchors <= _MOST_ANCHORS:
                for order, together in product({strides, strides[::-1]}, {False, anchors > 1}):
                    yield grid(size, order, anchors, together)


def grid(
    size: tuple[int, int], strides: Sequence[int], anchors: int = 1, together: bool = False
) -> Grid:
    """With `together`, a cell's candidates are neighbours. Otherwise a whole grid repeats."""
    parts = []
    for stride in strides:
        across, down = (np.arange(0, side, stride) + stride / 2 for side in size)
        cells = np.stack(np.broadcast_arrays(across, down[:, None], stride), -1).reshape(-1, 3)
        parts.append(cells.repeat(anchors, 0) if together else np.tile(cells, (anchors, 1)))
    whole = np.concatenate(parts, dtype=np.float32)
    return Grid(whole[:, :2], whole[:, 2:], anchors)


def followed(
    boxes: Floats, possible: Sequence[Grid], size: tuple[int, int], reading: str
) -> tuple[Grid, Floats] | None:
    """The grid that the boxes follow when read as "centres" or as "corners", and their unit.

    A wrong reading can put a large box around its cell too. So all readings compete, and the one
    that puts the middles of the boxes closest to their cells must be the one that was asked for.
    """
    if not possible or not np.isfinite(boxes).all():
        return None
    attempts = []
    for unit in (np.ones(4, np.float32), whole_input(size)):
        pixels = boxes * unit
        from_corner = np.hstack([pixels[:, :2], pixels[:, :2] + pixels[:, 2:]])
        readings = {"centres": corners(pixels), "corners": pixels, "corner and size": from_corner}
        for (name, placed), each in product(readings.items(), possible):
            error = abs((placed[:, :2] + placed[:, 2:]) / 2 - each.centres).mean()
            attempts.append((error, name, placed, each, unit))
    error, name, placed, best, unit = min(attempts, key=lambda attempt: attempt[0])
    starts, ends = placed[:, :2] - best.strides, placed[:, 2:] + best.strides
    around = ((starts <= best.centres) & (best.centres <= ends)).all(axis=1)
    # Boxes that all cover the picture are around their cells, and have not followed anything.
    unmoved = abs(best.centres - best.centres.mean(axis=0)).mean()
    follows = name == reading and around.mean() > 0.9 and error < 0.75 * unmoved
    # A model may decode the centres and leave the sizes to its caller, or give them another unit.
    sides = placed[:, 2:] - placed[:, :2]
    sized = not 0 < sides.max() <= MOST_OF_A_FRACTION and np.median(sides) < 4 * max(size)
    return (best, unit) if follows and sized else None


def rising(columns: Floats, cells: Grid) -> NDArray[np.bool_]:
    """For x and for y, which columns rise with it from cell to cell, as places do.

    Faint scores can drift across a grid too, but fractions that cover it deviate by 0.25 or more.
    """
    values, places = columns - columns.mean(axis=0), cells.centres - cells.centres.mean(axis=0)
    lengths = np.outer(np.linalg.norm(places, axis=0), np.linalg.norm(values, axis=0))
    found: NDArray[np.bool_] = (places.T @ values > 0.7 * lengths) & (values.std(axis=0) > 0.15)
    return found


def check_no_places(columns: Floats, cells: Grid) -> None:
    """Keypoints that are fractions of the input lie between 0 and 1, as scores do."""
    if np.isfinite(columns).all() and (count := np.count_nonzero(rising(columns, cells))):
        raise Unfit(
            f"{count} of its scores follow its grid, as the keypoints of a pose do, which are for "
            "the plugin pose-estimation"
        )
