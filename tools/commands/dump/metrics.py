"""The measures of Ascend's accuracy comparison, in float64 and a slice at a time.

`a` is the tested tensor and `b` the reference. Places where either is not finite are left out.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.dump._format import StoredTensor
from inferd.sdk.dump._records import slices

Reals = NDArray[np.float64]

_COUNT = 2**16
_EPSILON = float(np.finfo(np.float64).eps)
_FLOOR = float(np.finfo(np.float32).eps)


@dataclass(frozen=True)
class Metrics:
    cosine_similarity: float
    max_absolute_error: float
    accumulated_relative_error: float
    relative_euclidean_distance: float
    kullback_leibler_divergence: float
    mean_a: float
    deviation_a: float
    mean_b: float
    deviation_b: float
    mean_absolute_error: float
    root_mean_square_error: float
    max_relative_error: float
    mean_relative_error: float


def real(tensor: StoredTensor, values: NDArray[Any]) -> Reals:
    """What stored values stand for. A complex number is two."""
    record = tensor.record
    if values.dtype.kind == "c":
        return values.astype(np.complex128).view(np.float64)
    reals = values.astype(np.float64)
    return (reals - record.zero_point) * record.scale if record.scale else reals


def pairs(a: StoredTensor, b: StoredTensor) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    return zip(slices(a.array(), _COUNT), slices(b.array(), _COUNT), strict=True)


def _finite(a: StoredTensor, b: StoredTensor) -> Iterator[tuple[Reals, Reals]]:
    for stored_a, stored_b in pairs(a, b):
        x, y = real(a, stored_a), real(b, stored_b)
        usable = np.isfinite(x) & np.isfinite(y)
        if usable.any():
            yield x[usable], y[usable]


@np.errstate(all="ignore")
def measure(a: StoredTensor, b: StoredTensor) -> tuple[Metrics, float] | None:
    """Also the largest magnitude in `b`. None if there is nothing to measure."""
    count, worst, worst_ratio = 0, 0.0, 0.0
    sums, low, high = np.zeros(8), np.full(2, np.inf), np.full(2, -np.inf)
    for x, y in _finite(a, b):
        error = np.abs(x - y)
        ratio = np.where(np.abs(y) > _EPSILON, np.abs(x / y - 1), 0)
        sums += x.sum(), y.sum(), x @ x, y @ y, x @ y, error.sum(), error @ error, ratio.sum()
        low, high = np.minimum(low, (x.min(), y.min())), np.maximum(high, (x.max(), y.max()))
        count += x.size
        worst, worst_ratio = max(worst, float(error.max())), max(worst_ratio, float(ratio.max()))
    if not count:
        return None
    means, (xx, yy, xy, errors, squares, ratios) = sums[:2] / count, sums[2:].tolist()
    spread, weights, information = np.zeros(2), np.zeros(2), 0.0
    for x, y in _finite(a, b):
        spread += np.square(x - means[0]).sum(), np.square(y - means[1]).sum()
        p, q = _weights(x, low[0], high[0]), _weights(y, low[1], high[1])
        weights += p.sum(), q.sum()
        information += float(p @ np.log(p / q))
    if count == 1 or not (xx or yy):
        cosine = 1.0
    else:
        cosine = min(xy / math.sqrt(xx) / math.sqrt(yy), 1.0) if xx and yy else math.nan
    metrics = Metrics(
        cosine_similarity=cosine,
        max_absolute_error=worst,
        accumulated_relative_error=ratios,
        relative_euclidean_distance=math.sqrt(squares / yy) if math.sqrt(yy) > _EPSILON else 0.0,
        kullback_leibler_divergence=max(
            float(information / weights[0] + np.log(weights[1] / weights[0])), 0.0
        ),
        mean_a=float(means[0]),
        deviation_a=math.sqrt(spread[0] / count),
        mean_b=float(means[1]),
        deviation_b=math.sqrt(spread[1] / count),
        mean_absolute_error=errors / count,
        root_mean_square_error=math.sqrt(squares / count),
        max_relative_error=worst_ratio,
        mean_relative_error=ratios / count,
    )
    return metrics, float(max(abs(low[1]), abs(high[1])))


def _weights(values: Reals, low: float, high: float) -> Reals:
    """In proportion to the distribution that a tensor is taken for."""
    return np.maximum((values - low) / (high - low) if high > low else values, _FLOOR)
