"""What every head is, and the checks that heads share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.plugin import TensorSpec
from inferd.sdk.vision._heads.subject import Outputs, Subject, Training

Floats = NDArray[np.float32]

# Some exports have boxes in pixels and some as fractions of the input, and neither says so. No
# fraction is this large, and no model's boxes all lie within so few pixels of the corner.
MOST_OF_A_FRACTION = 4


class Unfit(Exception):
    """The outputs cannot be this head's. With no text, they do not even have its shapes."""


class Found(NamedTuple):
    """Candidates, with places in the pixels of the model's input."""

    boxes: NDArray[np.floating[Any]]  # left, top, right, bottom
    scores: Floats
    classes: NDArray[np.intp]
    points: Floats | None = None  # for each candidate and each of its keypoints: x, y, score


class Head(ABC):
    """Reads one family's outputs. Making one proves it on the trial picture, or raises `Unfit`."""

    name: ClassVar[str]  # as the option `head` has it
    form: ClassVar[str]  # its outputs, in words

    training: Training
    threshold: float  # the defaults of the options
    iou: float | None = None

    #: How many classes there are, if the model shows it.
    classes: int | None = None
    #: False if the trial leaves another meaning open, so that the file or the user must name it.
    certain = True

    @abstractmethod
    def __init__(self, subject: Subject) -> None: ...

    @abstractmethod
    def decode(self, outputs: Outputs, threshold: float) -> Found:
        """The candidates that reach `threshold`. Values that are impossible raise `Unfit`."""


def as_scores(values: Floats, spec: TensorSpec) -> Floats:
    """These real values of the tensor, which must lie between 0 and 1 but for its rounding."""
    slack = 2 * (spec.scale or 0) + 0.001
    low, high = values.min(initial=0), values.max(initial=0)
    if not -slack <= low <= high <= 1 + slack:
        raise Unfit(f"it gave a score of {low if low < -slack else high:.3g}")
    return values if low >= 0 and high <= 1 else values.clip(0, 1)


def are_whole(values: Floats, spec: TensorSpec) -> bool:
    """Whether these real values of the tensor can be the numbers of classes."""
    slack = spec.scale or 0
    return bool((abs(values - np.rint(values)) <= slack).all() and (values >= -slack).all())


def as_classes(values: Floats, spec: TensorSpec, count: int | None) -> NDArray[np.intp]:
    """These real values of the tensor, which must be the numbers of `count` classes."""
    if not are_whole(values, spec):
        raise Unfit("it gave classes that are not whole numbers")
    numbers: NDArray[np.intp] = np.rint(values).astype(np.intp)
    if count and numbers.max(initial=0) >= count:
        raise Unfit(f"it gave the class {numbers.max()}, and has only {count}")
    return numbers


def check_steps(spec: TensorSpec) -> None:
    """A tensor that holds both pixels and scores cannot be quantised."""
    if spec.scale and spec.scale > 0.5:
        raise Unfit(
            f"its steps of {spec.scale:.3g} leave nothing of a score, so it needs exporting with "
            "its boxes as fractions, or with an output of floats"
        )


def check_labels(classes: int, labels: Sequence[str]) -> None:
    """The classes that a head counts must be those that the file names, if it names any."""
    if classes < 1:
        raise Unfit("it has no room for a class")
    if labels and len(labels) != classes:
        raise Unfit(f"it has {classes} classes, and its metadata names {len(labels)}")


def check_mostly_empty(scores: Floats, low: float) -> None:
    """There are far more candidates than things, so most of their best `scores` are `low`."""
    if len(scores) >= 10 and np.median(scores) > low:
        raise Unfit("most of its candidates find something in a picture of nothing")


def shows_objectness(scores: Floats) -> bool:
    """Whether the first column is high for most of the candidates that have another high."""
    others = scores[:, 1:].max(axis=1, initial=0) > 0.5
    return bool(others.any() and np.mean(scores[others, 0] > 0.5) > 0.5)


def seldom_faint(scores: Floats) -> bool:
    """Whether most candidates have a score that training has not pushed down to nothing.

    Classes that count only with an objectness are trained only where there is a thing. On the trial
    picture, the median of their best is 0.06 or more in public models, and YOLOv8's is 0.00001.
    """
    return bool(np.median(scores.max(axis=1)) > 0.01)


def check_inside(boxes: Floats, size: tuple[int, int]) -> None:
    """Boxes in pixels may reach over the input's edge, but most have their centres within it."""
    outside = abs((boxes[:, :2] + boxes[:, 2:]) / size - 1) > 1.1
    if np.count_nonzero(outside.any(axis=1)) > 0.2 * len(boxes):
        raise Unfit("its boxes lie outside the picture")


def corners(boxes: NDArray[Any]) -> Floats:
    """Rows that start with a centre and a size, as left, top, right and bottom."""
    centres, halves = boxes[:, :2], boxes[:, 2:4] / 2
    return np.concatenate([centres - halves, centres + halves], axis=1, dtype=np.float32)


def inverted(boxes: NDArray[Any]) -> NDArray[np.bool_]:
    """Which rows would end before they start, if they were left, top, right and bottom."""
    found: NDArray[np.bool_] = (boxes[:, 2] < boxes[:, 0]) | (boxes[:, 3] < boxes[:, 1])
    return found


def whole_input(size: tuple[int, int]) -> Floats:
    """What turns the four fractions of a box into pixels."""
    return np.array(size * 2, np.float32)
