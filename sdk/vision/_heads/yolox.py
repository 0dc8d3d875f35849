"""YOLOX. It scores as YOLOv5 does, and by default leaves the decoding of boxes to its caller."""

from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.scorer import real
from inferd.sdk.vision._heads import grid
from inferd.sdk.vision._heads.head import Floats, Unfit, check_steps, corners
from inferd.sdk.vision._heads.subject import Subject, Training
from inferd.sdk.vision._heads.yolov5 import YoloV5

_STRIDES = ((8, 16, 32), (8, 16, 32, 64))


class YoloX(YoloV5):
    name = "yolox"
    form = (
        "an offset from the cell, the logarithm of a size, an objectness and a score for each "
        "class, for each cell of its grids"
    )
    training = Training("pad-end", 114, 255, "bgr")

    def __init__(self, subject: Subject) -> None:
        trial, tables = grid.tables(subject, self.training)
        possible = [grid.grid(trial.size, strides) for strides in _STRIDES]
        matches = [
            (table, cells)
            for table in tables
            for cells in possible
            if len(table.rows(trial.outputs)) == len(cells.centres) and not table.by_column
        ]
        if len(matches) != 1:
            raise Unfit
        ((self._table, cells),) = matches
        if self._table.is_split(trial.outputs):  # then this one may hold nothing but scores
            raise Unfit
        check_steps(self._table.spec)
        rows = real(self._table.rows(trial.outputs), self._table.spec)
        self._cells: grid.Grid | None = cells
        with suppress(Unfit):  # it was exported with --decode_in_inference
            self._table, cells, self._unit, rows = grid.fit(subject, self.training)
            self._cells, self.certain = None, False
        if self._table.by_column:
            raise Unfit
        self._check_scores(subject, rows, cells)
        if self._cells is None:
            self._check_objectness(subject, rows[:, 4:])
            return
        boxes = rows[:, :4]
        near = (abs(boxes[:, :2] - 0.5) < 3).all(axis=1) & (abs(boxes[:, 2:]) < 6).all(axis=1)
        centred = (abs(np.median(boxes[:, :2], axis=0) - 0.5) < 0.6).all()
        if near.mean() < 0.9 or not centred or not rows.any() or grid.rising(boxes, cells).any():
            raise Unfit("its boxes are not small offsets from their cells")
        # Offsets that have all been through a sigmoid are decoded in other ways. Quantising can
        # round those to 0.
        step = self._table.spec.scale or 0
        self.certain = bool(boxes.min() <= -2 * step or boxes.max() > 1 + step)

    def _boxes(self, rows: Floats, candidates: NDArray[np.intp]) -> Floats:
        if self._cells is None:
            return super()._boxes(rows, candidates)
        centres, strides = self._cells.centres[candidates], self._cells.strides[candidates]
        with np.errstate(over="ignore"):  # a box that is not finite is reported later
            sizes = np.exp(rows[:, 2:4]) * strides
        return corners(np.hstack([centres + (rows[:, :2] - 0.5) * strides, sizes]))
