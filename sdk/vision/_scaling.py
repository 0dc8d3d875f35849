"""What numbers a model takes for black and white, and writing pixels as those numbers."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.kinds import LoadFailed, TensorSpec
from inferd.sdk.metadata import Metadata
from inferd.sdk.vision._images import Pixels
from inferd.sdk.vision._options import InputOptions, Range
from inferd.sdk.vision._resizing import opencv

#: Writes pixels into a part of a tensor that has their shape.
Writer = Callable[[Pixels, NDArray[Any]], object]

USUAL_RANGES = ((0.0, 255.0), (0.0, 1.0), (-1.0, 1.0))

_LEVELS = np.arange(256)
_IMAGENET_BGR = (103.9, 116.8, 123.7)  # the mean pixel, in the order of Caffe's models


def scaling_of(
    spec: TensorSpec, options: InputOptions, metadata: Metadata
) -> tuple[Range, NDArray[np.float64]]:
    """The range to show, and the real values of black and of white, for one channel or three."""
    if options.range:
        extremes = _extremes(options.range, options.mean, options.std)
        if not _fits(spec, extremes):
            raise LoadFailed(
                f"the options `range`, `mean` and `std` give values from {extremes.min():.4g} to "
                "{:.4g}, and the model's input spans {:.4g} to {:.4g}".format(
                    extremes.max(), *_span(spec)
                )
            )
        return options.range, extremes
    # uint8 with no scale takes pixels as they are, whatever its metadata says.
    raw = spec.dtype == "uint8" and not spec.scale
    if not raw and {len(metadata.mean), len(metadata.std)} <= {1, 3} and all(metadata.std):
        extremes = _extremes(USUAL_RANGES[0], metadata.mean, metadata.std)
        if (extremes == extremes[:, :1]).all():
            extremes = extremes[:, :1]
        if np.isfinite(extremes).all() and _fits(spec, extremes):
            black, white = extremes[:, 0].tolist() if extremes.size == 2 else USUAL_RANGES[0]
            return (black, white), extremes
    stated = USUAL_RANGES[0] if raw else _stated_range(spec)
    return stated, _extremes(stated, 0, 1)


def _extremes(
    span: Range, mean: float | Sequence[float], std: float | Sequence[float]
) -> NDArray[np.float64]:
    values: NDArray[np.float64] = (np.array(span)[:, None] - np.array(mean)) / np.array(std)
    return values


def _stated_range(spec: TensorSpec) -> Range:
    """A quantised input spans the values that its converter saw, and so may state the range."""
    why = "does not say how its pixels are scaled"
    if np.dtype(spec.dtype).kind != "f" and spec.scale:
        low, high = _span(spec)
        for black, white in USUAL_RANGES:
            if math.dist((low, high), (black, white)) <= 0.02 * (white - black):
                return black, white
        why = f"spans {low:.4g} to {high:.4g}, which is no usual scaling of pixels"
    raise LoadFailed(
        f"the model's input ({spec.dtype}) {why}. Set the option `range` to the values of black "
        "and white in training, such as [0, 1], [-1, 1] or [0, 255], and `mean` and `std` if any"
    )


def _fits(spec: TensorSpec, extremes: NDArray[Any]) -> bool:
    """False for a scaling under which quantisation would leave little of a picture."""
    if np.dtype(spec.dtype).kind == "f":
        return True
    low, high = _span(spec)
    kept = np.ptp(extremes.clip(low, high), axis=0)
    return bool((kept >= 0.6 * np.ptp(extremes, axis=0)).all() and kept.max() >= (high - low) / 16)


def _span(spec: TensorSpec) -> Range:
    limits, scale = np.iinfo(spec.dtype), spec.scale or 1
    return (limits.min - spec.zero_point) * scale, (limits.max - spec.zero_point) * scale


def has_bgr_means(extremes: NDArray[np.float64]) -> bool:
    """Whether the scaling subtracts ImageNet's mean pixel with blue first."""
    black, white = extremes
    return len(black) == 3 and math.dist(255 * black / (black - white), _IMAGENET_BGR) < 4


def levels_of(spec: TensorSpec, extremes: NDArray[np.float64]) -> NDArray[Any]:
    """What the input takes for each of the 256 levels, with a column for each of `extremes`."""
    levels = np.linspace(extremes[0], extremes[1], 256)
    if np.dtype(spec.dtype).kind == "f":
        return levels.astype(spec.dtype)
    limits, steps = np.iinfo(spec.dtype), levels / (spec.scale or 1) + spec.zero_point
    # Converters round a scale of 2 / 255 to 1 / 128, and mean one step for each level.
    if limits.bits == 8 and np.abs(steps.T - limits.min - _LEVELS).max() <= 1.001:
        steps = np.broadcast_to(_LEVELS[:, None] + limits.min, steps.shape)
    return np.array(np.floor(steps + 0.5).clip(limits.min, limits.max), spec.dtype)


def writer_of(levels: NDArray[Any]) -> Writer:
    """The fastest way to look pixels up in `levels`, which has one column or one for each byte."""
    cv, (black, *_), (white, *_) = opencv(), levels[0].tolist(), levels[-1].tolist()
    alike = (levels == levels[:, :1]).all()
    if alike and levels.dtype == np.float32:
        gain = (white - black) / 255
        return lambda pixels, out: cv.addWeighted(pixels, gain, pixels, 0, black, out, cv.CV_32F)
    if levels.itemsize == 1 and (black + _LEVELS == levels.T).all():
        sign = np.uint8(black & 0x80)
        return lambda pixels, out: np.bitwise_xor(pixels, sign, out.view(np.uint8))
    # A table only moves bits, so a type of the same size can stand in for one that OpenCV lacks.
    kind = {1: np.uint8, 2: np.uint16, 4: np.float32, 8: np.float64}[levels.itemsize]
    table = np.ascontiguousarray(levels[:, :1] if alike else levels).view(kind)[None]
    return lambda pixels, out: cv.LUT(pixels, table, out.view(kind))
