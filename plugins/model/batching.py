"""Running several requests as one, stacked along the first axis of every tensor."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput, LimitExceeded, LoadFailed
from inferd.sdk.plugin import Model, TensorSpec

Arrays = Sequence[NDArray[Any]]

# These take one scale from all of their input. A trial shows that too, unless it saturates.
_MIXING = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM")

# What a trial may give to other free dimensions, and the bounds of integers, which may be indices.
_SIZES = (16, 1, 64, 224, 1280, 3, 32, 80, 128, 512, 640, 16000)
_BOUNDS = (256, 10, 2, 1)
_MAX_ELEMENTS = 2**22  # of one row of a trial

_ROUNDING = 1e-3  # of an output's largest value. A runtime may sum a batch in another order.


def stacking_key(model: Model, values: Sequence[Any]) -> object:
    """Equal for requests that can be stacked, and None for one that cannot be with any."""
    if len(values) != len(model.inputs):  # the trial shows nothing about fewer or further inputs
        return None
    if not all(isinstance(each, np.ndarray) and each.ndim for each in values):
        return None
    rows = {len(each) for each in values}
    return tuple((a.dtype, a.shape[1:]) for a in values) if len(rows) == 1 and all(rows) else None


def run_stacked(model: Model, requests: Sequence[Arrays]) -> list[Arrays]:
    """Each request's own rows. Raises `InvalidInput` if any of them is at fault."""
    bounds = [0, *accumulate(len(each[0]) for each in requests)]
    outputs = model.run([np.concatenate(each) for each in zip(*requests, strict=True)])
    for spec, output in zip(model.outputs, outputs, strict=True):
        if not isinstance(output, np.ndarray) or output.shape[:1] != (bounds[-1],):
            raise InvalidInput(f"its output {spec.name!r} does not have a row for each row given")
    return [[each[start:end] for each in outputs] for start, end in pairwise(bounds)]


def check_batching(model: Model) -> None:
    if reason := _objection(model) or _trial(model):
        raise LoadFailed(f"this model cannot have a `max_batch`: {reason}")


def _objection(model: Model) -> str | None:
    if model.stateful:
        return "it keeps state from one request to the next"
    if not model.inputs:
        return "it has no inputs"
    for spec in model.inputs:
        if not spec.shape or spec.shape[0] is not None:
            return f"its input {spec.name!r} has no free first axis"
    for each in model.plan.operators:
        if each.operator.endswith(_MIXING):
            return (
                f"its rows are not independent: the dynamic quantisation in {each.name!r} takes "
                "one scale from all of them"
            )
    return None


def _trial(model: Model) -> str | None:
    """Compare a row alone with the same row among neighbours that are unlike it."""
    random, problem = np.random.default_rng(0), ""
    free = any(None in (spec.shape or ())[1:] for spec in model.inputs)
    for size, bound in product(_SIZES if free else [1], _BOUNDS):
        try:
            rows = [[_row(spec, size, bound, random) for spec in model.inputs] for _ in range(3)]
            alone = [model.run(row) for row in rows]
        except (InvalidInput, LimitExceeded) as error:
            problem = problem or str(error)
            continue
        try:
            return _compare(model, rows, alone)
        except InvalidInput as error:
            return f"in a batch, {error}"
    return f"no trial input fits it, so its rows cannot be shown to be independent ({problem})"


def _compare(model: Model, rows: Sequence[Arrays], alone: Sequence[Arrays]) -> str | None:
    pairs = [*zip(alone, run_stacked(model, rows), strict=True)]
    for other in _unlike(rows[1]):
        try:
            model.run(other)
        except InvalidInput:
            continue
        first, _, last = run_stacked(model, [rows[0], other, rows[2]])
        pairs += [(alone[0], first), (alone[2], last)]
    for wanted, got in pairs:
        for spec, a, b in zip(model.outputs, wanted, got, strict=True):
            if not _same(a, b):
                return (
                    f"its rows are not independent: in a trial, a row of {spec.name!r} "
                    "changed with its neighbours"
                )
    return None


def _row(spec: TensorSpec, size: int, bound: int, random: "np.random.Generator") -> NDArray[Any]:
    shape, dtype = (1, *(n or size for n in (spec.shape or ())[1:])), np.dtype(spec.dtype)
    if None in (spec.shape or ())[1:] and np.prod(shape, dtype=float) > _MAX_ELEMENTS:
        raise LimitExceeded(f"{spec.name!r} would be too large")
    if dtype.kind in "fc":
        return random.random(shape).astype(dtype)
    values = random.integers(0, 2 if dtype.kind == "b" else bound, shape)
    if bound > 1:
        values.flat[:1] = 1  # a mask of nothing but zeros gives no meaningful answer
    return values.astype(dtype)


def _unlike(row: Arrays) -> Iterator[Arrays]:
    """NaN leaves its mark on whatever is computed from it, however small its share."""
    yield [np.zeros_like(each) for each in row]
    if any(each.dtype.kind == "f" or each.dtype.itemsize < 4 for each in row):
        for factor, end in ((1e4, "max"), (-1e4, "min"), (np.nan, "max")):
            yield [_extreme(each, factor, end) for each in row]


def _extreme(array: NDArray[Any], factor: float, end: str) -> NDArray[Any]:
    if array.dtype.kind == "f":
        return np.asarray(array * factor, array.dtype)
    if array.dtype.kind in "iu" and array.dtype.itemsize < 4:
        return np.full_like(array, getattr(np.iinfo(array.dtype), end))
    return array


def _same(a: NDArray[Any], b: NDArray[Any]) -> bool:
    if np.shape(a) != b.shape or b.dtype.kind not in "fc":
        return np.array_equal(a, b)
    scale = np.abs(a[np.isfinite(a)]).max(initial=0)
    return np.allclose(a, b, rtol=0, atol=_ROUNDING * scale, equal_nan=True)
