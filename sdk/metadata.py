"""What a model file says about itself, beside its graph."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

__all__ = ["Calibration", "Metadata"]


class Calibration(Struct):
    """A score becomes `scale * sigmoid(slope * transform(score) + offset)`."""

    transform: Literal["identity", "log", "logit"]
    default: float  # for a class with no sigmoid, and for a score below its least
    #: By class: nothing, or the scale, the slope, the offset and perhaps the least score.
    sigmoids: Sequence[Sequence[float]]


class Metadata(Struct, kw_only=True):
    """A `Framework` reads it. What the file leaves unsaid is None or empty."""

    #: The exporter's own table, such as ONNX's `metadata_props`, with its values decoded.
    notes: Mapping[str, Any] = {}
    labels: Sequence[str] = ()  # by class
    calibration: Calibration | None = None  # of a classifier's or an SSD's scores
    #: The input takes `(pixel - mean) / std`, for pixels from 0 to 255. One value, or three.
    mean: Sequence[float] = ()
    std: Sequence[float] = ()
    channels: Literal["rgb", "bgr"] | None = None
    fit: Literal["stretch", "crop", "pad"] | None = None  # for a picture of other proportions
    size: tuple[int, int] | None = None  # the width and height to use where the input's are free
    output_shapes: Sequence[tuple[int | None, ...]] = ()
    #: "classify", "detect", "pose", "semantic" for a class for each pixel, or the exporter's word.
    task: str | None = None
    head: str | None = None  # as the option of that name has it
    classes: int | None = None  # how many a detector has, if its outputs do not show it
    #: For "ssd": which outputs are the boxes, the classes, the scores and the count.
    order: Sequence[int] = ()
    rows_per_box: int = 1  # for "ssd": each of them has one of the box's best classes
    keypoints: tuple[int, int] | None = None  # how many a pose has, and the values of each: 2 or 3
