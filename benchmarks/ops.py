"""The continuous operators, against the numpy calls that do the same."""

from collections.abc import Callable, Iterator

import numpy as np

from inferd.sdk.ops import basic
from inferd.tools.bench.measure import Figure, Settings, take_turns

COUNT = 2**20

Call = Callable[[], object]


def measure(settings: Settings) -> Iterator[Figure]:
    for name, (ours, plain) in _pairs().items():
        times = take_turns({"ours": ours, "plain": plain}, settings.count(20), 10)
        against = ("numpy", times["plain"])
        yield times["ours"].figure(f"ops: {name}, 1M float32", against)


def _pairs() -> dict[str, tuple[Call, Call]]:
    a, b, dst = np.random.default_rng(0).uniform(-4, 4, (3, COUNT)).astype(np.float32)
    pixels, integers = (a * 16 + 128).astype(np.uint8), np.empty(COUNT, np.int8)
    return {
        "add": (lambda: basic.add(dst, a, b), lambda: np.add(a, b, out=dst)),
        "mul": (lambda: basic.mul(dst, a, b), lambda: np.multiply(a, b, out=dst)),
        "div": (lambda: basic.div(dst, a, b), lambda: np.divide(a, b, out=dst)),
        "max": (lambda: basic.max(dst, a, b), lambda: np.maximum(a, b, out=dst)),
        "muls": (lambda: basic.muls(dst, a, 3), lambda: np.multiply(a, 3, out=dst)),
        "axpy": (lambda: basic.axpy(dst, a, 3), lambda: np.add(dst, a * 3, out=dst)),
        "abs": (lambda: basic.abs(dst, a), lambda: np.absolute(a, out=dst)),
        "exp": (lambda: basic.exp(dst, a), lambda: np.exp(a, out=dst)),
        "relu": (lambda: basic.relu(dst, a), lambda: np.maximum(a, 0, out=dst)),
        "copy": (lambda: basic.copy(dst, a), lambda: np.copyto(dst, a)),
        "cast from uint8": (lambda: basic.cast(dst, pixels), lambda: np.copyto(dst, pixels)),
        "cast to int8": (
            lambda: basic.cast(integers, a),
            lambda: np.copyto(integers, np.rint(a).clip(-128, 127), "unsafe"),
        ),
        "reduce_sum": (lambda: basic.reduce_sum(dst, a), a.sum),
        "reduce_max": (lambda: basic.reduce_max(dst, a), a.max),
    }
