"""The outputs of detectors: telling the families apart, and reading boxes from each.

    ssd          four outputs: boxes as fractions (top, left, bottom, right), classes, scores, count
    yolov5       (1, 3 x cells, 5 + classes): centre, size, objectness, and a score for each class
    yolov8       (1, 4 + classes, cells): centre, size, and a score for each class
    end-to-end   (1, boxes, 6): left, top, right, bottom, score, class

Other detectors have outputs of the same rank with other meanings. A YOLO head is therefore
recognised by its exact number of cells, which follows from the size of its input.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed, describe
from inferd.sdk.metadata import Metadata
from inferd.sdk.plugin import PluginError, TensorSpec
from inferd.sdk.scorer import real

Family = Literal["ssd", "yolov5", "yolov8", "end-to-end"]
Outputs = Sequence[NDArray[Any]]
Found = tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.intp]]  # boxes, scores, classes

_HINT = 'set the option `head` to "ssd", "yolov5", "yolov8" or "end-to-end", if it is one of them'
_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32))  # the usual grids, and those of P6 and P2
_POSE = 56  # rows of a YOLOv8 head with one class and 17 keypoints

# Exports have boxes in pixels or in fractions of the input, and do not say which. No fraction is
# this large, and no model's boxes all lie within so few pixels of the corner.
_MOST_OF_A_FRACTION = 4


@dataclass(frozen=True)
class Head:
    family: Family
    specs: Sequence[TensorSpec]
    size: tuple[int, int]  # of the input
    classes: int | None
    order: Sequence[int] = ()  # ssd: which outputs are the boxes, classes, scores and count
    by_column: bool = False  # each candidate is a column of the output, and not a row

    def decode(self, outputs: Outputs, threshold: float) -> Found:
        """Those that reach `threshold`. A box is (left, top, right, bottom) in the input."""
        if self.family == "ssd":
            boxes, classes, scores, count = (real(outputs[i], self.specs[i]) for i in self.order)
            (keep,) = np.nonzero(scores.ravel()[: round(count.item())] >= threshold)
            corners = boxes.reshape(-1, 4)[keep][:, [1, 0, 3, 2]] * np.array(
                self.size * 2, np.float32
            )
            return corners, scores.ravel()[keep], np.rint(classes.ravel()[keep]).astype(np.intp)
        spec, table = self.specs[0], outputs[0][0].T if self.by_column else outputs[0][0]
        # Candidates are picked while they are still quantised. Objectness bounds YOLOv5's score.
        best = real(table[:, 4:].max(axis=1) if self.family == "yolov8" else table[:, 4], spec)
        if not best.max(initial=0) <= 1.1 + (spec.scale or 0):
            raise PluginError(f"the model gave a score of {best.max():g}, unlike {self.family}")
        (keep,) = np.nonzero(best >= threshold)
        rows, scores = real(table[keep], spec), best[keep]
        places = table[:, :4] if self.family == "end-to-end" else table[:, :2]
        if keep.size and real(places.max(keepdims=True), spec).item() <= _MOST_OF_A_FRACTION:
            rows[:, :4] *= self.size * 2
        if self.family == "end-to-end":
            return rows[:, :4], scores, np.rint(rows[:, 5]).astype(np.intp)
        centres, halves = rows[:, :2], rows[:, 2:4] / 2
        corners = np.concatenate([centres - halves, centres + halves], axis=1)
        if self.family == "yolov8":
            return corners, scores, rows[:, 4:].argmax(axis=1)
        scores = scores * rows[:, 5:].max(axis=1)
        sure = scores >= threshold
        return corners[sure], scores[sure], rows[sure, 5:].argmax(axis=1)


def recognise(
    specs: Sequence[TensorSpec],
    size: tuple[int, int],
    metadata: Metadata,
    family: Family | None,
    sample: Callable[[], Outputs],
) -> Head:
    """`family` is the user's word. `sample` runs the model, for what its file does not show."""
    gives = "the model gives " + " and ".join(map(describe, specs))
    if metadata.task not in (None, "detect") and family is None:
        raise LoadFailed(f"the model's metadata says that it is for {metadata.task!r}; {_HINT}")
    family = family or metadata.head
    if family == "ssd":
        order = metadata.order or _ssd_order([each.shape for each in sample()], gives)
        return Head("ssd", specs, size, metadata.classes, order)
    if len(specs) != 1 or len(specs[0].shape or "any") != 3:
        raise LoadFailed(f"{gives}, which is no head that inferd can tell for certain; {_HINT}")
    spec = specs[0]
    batch, rows, columns = spec.shape if spec.shape and all(spec.shape) else sample()[0].shape
    assert rows is not None and columns is not None
    if (spec.scale or 0) > 0.5:
        raise LoadFailed(
            f"the model's output has steps of {spec.scale:.3g}, which leave nothing of a score; "
            "export it with its boxes as fractions, or with an output of floats"
        )
    cells = [
        sum(size[0] * size[1] // stride**2 for stride in strides)
        for strides in _STRIDES
        if size[0] % strides[-1] == size[1] % strides[-1] == 0
    ]
    wide, long = columns in cells, rows / 3 in cells
    if family is None and wide != long and (rows != _POSE or metadata.task):
        family = "yolov8" if wide else "yolov5"
    elif family is None and columns == 6 and rows not in cells and _are_boxes(spec, sample()[0]):
        family = "end-to-end"
    if family is None or batch != 1:
        raise LoadFailed(f"{gives}, which is no head that inferd can tell for certain; {_HINT}")
    if family == "end-to-end":
        if columns != 6:
            raise LoadFailed(f"{gives}, and the head end-to-end has rows of 6")
        return Head(family, specs, size, len(metadata.labels) or None)
    # With the option, a head may be one that a later tool has transposed.
    by_column = (
        wide or rows not in cells if family == "yolov8" else columns / 3 in cells and not long
    )
    classes = (rows if by_column else columns) - (4 if family == "yolov8" else 5)
    if classes < 1:
        raise LoadFailed(f"{gives}, which leaves no room for a class in the head {family}")
    if metadata.labels and len(metadata.labels) != classes:
        raise LoadFailed(
            f"{gives}, which the head {family} has with {classes} classes, and its metadata names "
            f"{len(metadata.labels)}"
        )
    return Head(family, specs, size, classes, by_column=by_column)


def _are_boxes(spec: TensorSpec, output: NDArray[Any]) -> bool:
    """Whether the rows can be nothing but corners, falling scores and classes."""
    left, top, right, bottom, scores, classes = real(output[0], spec).T
    return bool(
        np.count_nonzero(right > left) >= 10
        and (right >= left).all()
        and (bottom >= top).all()
        and (np.diff(scores, prepend=1, append=0) <= 0).all()
        and (abs(classes - np.rint(classes)) <= (spec.scale or 0)).all()
    )


def _ssd_order(shapes: Sequence[tuple[int, ...]], gives: str) -> Sequence[int]:
    """As the converters of TensorFlow 1 and 2 have it."""
    match shapes:
        case [(1, _, 4), (1, _), (1, _), (1,)]:
            return 0, 1, 2, 3
        case [(1, _), (1, _, 4), (1,), (1, _)]:
            return 1, 3, 0, 2
    raise LoadFailed(f"{gives}, and the head ssd has boxes, classes, scores and a count")
