"""The output stage at the values where its rounding decides, against Python's integers."""

import numpy as np
import pytest

from inferd.plugins.ethosu.emulator.arithmetic import narrower
from inferd.plugins.ethosu.emulator.operations import Computation, Output, Rounding, Values

ONCE = {
    "natural": lambda p, n: (2 * p + n) // (2 * n),
    "symmetric": lambda p, n: (2 * abs(p) + n) // (2 * n) * (1 if p > 0 else -1),
    "truncate": lambda p, n: abs(p) // n * (1 if p > 0 else -1),
    "floor": lambda p, n: p // n,
}
TWICE = {"double": "symmetric", "double natural": "natural"}


def shifted(product, shift, mode):
    if mode in ONCE:
        return ONCE[mode](product, 2**shift)
    first = min(shift, 31)
    return ONCE[TWICE[mode]](ONCE["natural"](product, 2**first), 2 ** (shift - first))


@pytest.mark.parametrize("mode", [*ONCE, *TWICE])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize(
    ("shifts", "width"), [((28, 40), 20), ((40, 44), 22), ((42, 47), 26), ((50, 63), 39)]
)
def test_every_step_of_the_result_begins_at_the_right_sum(mode, dtype, shifts, width):
    """The widths lead through floats, 64-bit integers and Python's own."""
    random, limits, bound = np.random.default_rng(width), np.iinfo(dtype), 2**width - 1
    zero_point = int(random.integers(100))
    multiplier = np.array([2**30, 3 << 29, 2**31 - 1, *random.integers(2**30, 2**31, 3)])
    shift, bias = random.integers(*shifts, 6, endpoint=True), random.integers(-9999, 9999, 6)
    edges = np.arange(-140, 260, 3.5)[:, None, None] * 2.0**shift / multiplier
    sums = (edges + np.arange(-2, 3)[:, None] - bias).clip(-bound, bound).astype(np.int64)
    exact = np.vectorize(lambda t, b, m, s: shifted((int(t) + int(b)) * int(m), int(s), mode))
    expected = exact(sums, bias, multiplier, shift) + zero_point
    for low in (limits.min, zero_point):
        output = Output(None, Rounding(mode), dtype, (low, limits.max), "none", None)
        values = Values(sums.shape, dtype, zero_point)
        op = Computation(0, "CONV", values, values, output, sums.shape)
        narrow = narrower(op, np.stack([bias, multiplier, shift]), bound, None)
        np.testing.assert_array_equal(narrow(sums.copy()), expected.clip(low, limits.max))
