"""Showing that a model keeps the rows of a batch apart.

The file's notes and its operators can rule that out. If they do not, a trial compares rows alone
with the same rows in batches. A row that comes out the same proves nothing if every row does, as
when a detector finds nothing in noise. So the outputs must be seen to follow the inputs.
That is evidence and not proof: rows may still mix for values or sizes that the trial does not have.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.model import operators
from inferd.plugins.model.batching import Arrays, run_stacked
from inferd.sdk import InvalidInput, LimitExceeded, LoadFailed
from inferd.sdk.metadata import Metadata
from inferd.sdk.plugin import Model, TensorSpec

# What a trial may give to other free dimensions, and the bounds of integers, which may be indices.
_SIZES = (16, 1, 64, 224, 1280, 3, 32, 80, 128, 512, 640, 16000)
_BOUNDS = (256, 10, 2, 1)
_MAX_ROW, _MAX_BATCH = 2**22, 2**24  # elements of a trial's inputs

# A runtime may sum a batch in another order. These are shares of the largest value that an element
# has had, and of the largest in its output. The second alone would hide a score beside a box.
_ROUNDING, _CANCELLATION = 1e-3, 1e-5


class _Unproven(Exception):
    """The reason why a model cannot run in batches."""


def proven_rows(model: Model, metadata: Metadata, max_batch: int) -> int:
    """How many rows, up to `max_batch`, the model has been shown to keep apart."""
    try:
        _check_file(model, metadata)
        return _trial(model, max_batch)
    except _Unproven as reason:
        raise LoadFailed(f"this model cannot have a `max_batch`: {reason}") from None


def _check_file(model: Model, metadata: Metadata) -> None:
    if model.stateful:
        raise _Unproven("it keeps state from one request to the next")
    if not model.inputs:
        raise _Unproven("it has no inputs")
    for spec in model.inputs:
        if not spec.shape or spec.shape[0] is not None:
            raise _Unproven(f"its input {spec.name!r} has no free first axis")
    if isinstance(export := metadata.notes.get("args"), dict) and export.get("nms"):
        raise _Unproven(
            "its metadata says that it was exported with `nms`, which fills only as many rows as "
            "the export had"
        )
    if use := operators.find(model, operators.DYNAMIC_QUANTISATION):
        raise _Unproven(
            f"its rows are not independent: the dynamic quantisation in {use.name!r} takes "
            "one scale from all of them"
        )
    if use := operators.find(model, operators.SELECTIONS | operators.BRANCHES):
        raise _Unproven(
            f"what its {use.operator} in {use.name!r} does depends on the values, so no trial "
            "can show that its rows are independent"
        )


def _trial(model: Model, max_batch: int) -> int:
    rows, alone = _usual_rows(model)
    try:
        together = run_stacked(model, rows)
        unlike, unlike_alone = list[Arrays](), list[Arrays]()
        for row in _unlike(rows[1]):
            with suppress(InvalidInput):
                unlike_alone += run_stacked(model, [row])
                unlike.append(row)
        limits = [*map(_tolerance, zip(*alone, strict=True))]

        def compare(wanted: Sequence[Arrays], got: Sequence[Arrays]) -> None:
            for own, stacked in zip(wanted, got, strict=True):
                for spec, a, b, limit in zip(model.outputs, own, stacked, limits, strict=True):
                    if _differs(a, b, limit).any():
                        raise _Unproven(
                            f"its rows are not independent: in a trial, a row of {spec.name!r} "
                            "changed with its place or its neighbours"
                        )

        compare(alone, together)
        for row in unlike:
            compare(alone[::2], run_stacked(model, [rows[0], row, rows[2]])[::2])
        # Each place of a full batch gets the two rows that show most, one after the other.
        other, other_alone = _most_telling(model, [*rows, *unlike], [*alone, *unlike_alone], limits)
        limits = [*map(_tolerance, zip(*alone, other_alone, strict=True))]
        count = min(max_batch, max(_MAX_BATCH // sum(each.size for each in rows[0]), 3))
        pair, pair_alone = [rows[0], other] * count, [alone[0], other_alone] * count
        for first in (0, 1):
            compare(pair_alone[first:][:count], run_stacked(model, pair[first:][:count]))
    except (InvalidInput, LimitExceeded) as error:
        raise _Unproven(f"in a batch, {error}") from None
    return count


def _usual_rows(model: Model) -> tuple[list[Arrays], list[Arrays]]:
    """Three seeded rows that the model takes, and its outputs for each of them alone."""
    random, problem = np.random.default_rng(0), ""
    free = any(None in (spec.shape or ())[1:] for spec in model.inputs)
    for size, bound in product(_SIZES if free else [1], _BOUNDS):
        try:
            rows: list[Arrays] = [
                [_row(spec, size, bound, random) for spec in model.inputs] for _ in range(3)
            ]
            return rows, [model.run(row) for row in rows]
        except (InvalidInput, LimitExceeded) as error:
            problem = problem or str(error)
    raise _Unproven(
        f"no trial input fits it, so its rows cannot be shown to be independent ({problem})"
    )


def _most_telling(
    model: Model, rows: Sequence[Arrays], alone: Sequence[Arrays], limits: Arrays
) -> tuple[Arrays, Arrays]:
    """A row that changes much of the first one's outputs, and its own outputs.

    Every output must have changed with some row, but for a class that is chosen from scores which
    did. If the model compares values, an element that stayed zero may lie on a path never tried.
    """
    finite = [at for at, row in enumerate(rows) if not any(map(_has_nan, row))]
    changes = [[*map(_differs, alone[0], alone[at], limits)] for at in finite]
    gated = operators.find(model, operators.COMPARISONS) or operators.has_custom(model)
    seen = [np.any(each, axis=0) for each in zip(*changes, strict=True)]
    chooses = operators.find(model, operators.CHOICES) and any(each.any() for each in seen)
    for spec, first, changed in zip(model.outputs, alone[0], seen, strict=True):
        if chooses and first.size == 1 and first.dtype.kind != "f":
            continue
        if not changed.any() or (gated and (~changed & (first == 0)).any()):
            what = "had an element that was 0" if changed.any() else "was the same"
            raise _Unproven(
                f"its output {spec.name!r} {what} for every trial input, so its rows cannot be "
                "shown to be independent"
            )
    # The usual rows come first and are preferred, since extreme ones magnify rounding.
    shares = [sum(each.mean() for each in outputs) for outputs in changes]
    best = next(at for at, share in zip(finite, shares, strict=True) if share >= 0.9 * max(shares))
    return rows[best], alone[best]


def _row(spec: TensorSpec, size: int, bound: int, random: "np.random.Generator") -> NDArray[Any]:
    shape, dtype = (1, *(n or size for n in (spec.shape or ())[1:])), np.dtype(spec.dtype)
    if None in (spec.shape or ())[1:] and np.prod(shape, dtype=float) > _MAX_ROW:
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


def _has_nan(array: NDArray[Any]) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _tolerance(samples: Arrays) -> NDArray[Any]:
    """How far each element of an output may move by rounding alone."""
    if len({each.shape for each in samples}) > 1:
        raise InvalidInput("the shape of an output depends on the values")
    if samples[0].dtype.kind not in "fc":
        return np.zeros(samples[0].shape, bool)
    sizes = np.nan_to_num(np.abs(samples), posinf=0).max(axis=0)
    floor = max(_CANCELLATION, float(np.finfo(sizes.dtype).eps)) * sizes.max(initial=0)
    return np.asarray(_ROUNDING * sizes + floor)


def _differs(a: NDArray[Any], b: NDArray[Any], limit: NDArray[Any]) -> NDArray[np.bool_]:
    if a.shape != b.shape:
        return np.ones(a.shape, bool)
    if a.dtype.kind not in "fc":
        return np.asarray(a != b)
    return np.asarray(~np.isclose(a, b, rtol=0, atol=limit, equal_nan=True))
