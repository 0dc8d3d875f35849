"""Running several requests as one, stacked along the first axis of every tensor."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.sdk import InvalidInput
from inferd.sdk.plugin import Model, Request

Arrays = Sequence[NDArray[Any]]


def stacking_key(model: Model, values: Sequence[Any]) -> object:
    """Equal for requests that can be stacked, and None for one that cannot be with any."""
    if len(values) != len(model.inputs):  # the trial shows nothing about fewer or further inputs
        return None
    if not all(isinstance(each, np.ndarray) and each.ndim for each in values):
        return None
    rows = {len(each) for each in values}
    return tuple((a.dtype, a.shape[1:]) for a in values) if len(rows) == 1 and all(rows) else None


def stacks(group: Mapping[Request, Arrays], max_rows: int) -> Iterator[dict[Request, Arrays]]:
    """Requests with one key, in turn, with at most `max_rows` rows among those that go together."""
    stack, rows = dict[Request, Arrays](), 0
    for request, values in group.items():
        if stack and rows + len(values[0]) > max_rows:
            yield stack
            stack, rows = {}, 0
        stack[request] = values
        rows += len(values[0])
    yield stack


def run_stacked(model: Model, requests: Sequence[Arrays]) -> list[Arrays]:
    """Each request's own rows. Raises `InvalidInput` if any of them is at fault."""
    bounds = [0, *accumulate(len(each[0]) for each in requests)]
    outputs = model.run([np.concatenate(each) for each in zip(*requests, strict=True)])
    for spec, output in zip(model.outputs, outputs, strict=True):
        if not isinstance(output, np.ndarray) or output.shape[:1] != (bounds[-1],):
            raise InvalidInput(f"its output {spec.name!r} does not have a row for each row given")
    return [[each[start:end] for each in outputs] for start, end in pairwise(bounds)]
