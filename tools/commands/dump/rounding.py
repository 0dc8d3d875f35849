"""The one known difference between an Ethos-U and LiteRT's reference kernels.

A fully connected layer scales its sums by a multiplier below 1. LiteRT rounds the product once.
The NPU rounds twice, which gives the other neighbour when the product is within the multiplier of
a tie. Later layers then get other inputs, and a fault in one of them must not hide behind that.
"""

import numpy as np
from numpy.typing import NDArray

from inferd.sdk.dump._format import StoredLayer, StoredTensor

OPERATOR = "FULLY_CONNECTED"

# By how much an operator can magnify an error. The first are slopes; the last is an estimate.
_GAINS = {"SOFTMAX": 0.5, "LOGISTIC": 0.25, "GELU": 1.13, "HARD_SWISH": 1.5, "ADD": 2, "SUB": 2}
_GAINS |= dict.fromkeys(("TANH", "RELU", "RELU6", "ELU", "ABS", "QUANTIZE", "DEQUANTIZE"), 1)
_OTHER_GAIN = 8

_SLACK = 1e-3  # of a step, for multipliers that were derived in float32


def is_npu(layer: StoredLayer) -> bool:
    return layer.record.kernels.startswith("ethos-u")


def reach(operator: str, error: float, scale: float | None) -> float:
    """The largest error of an output that this error of its inputs explains, in real numbers."""
    return (_GAINS.get(operator, _OTHER_GAIN) * error + (scale or 0)) * (1 + _SLACK)


def recomputes(npu: StoredLayer, cpu: StoredLayer) -> bool | None:
    """Whether the CPU's weights take the NPU's input to the NPU's output, but for rounding.

    None if the dumps cannot tell, as when they lack inputs.
    """
    if cpu.record.operator != OPERATOR or not npu.inputs or len(cpu.inputs) < 2:
        return None
    given, (own, weights, *_), made = npu.inputs[0], cpu.inputs, npu.outputs[0]
    x, w, y = given.record, weights.record, made.record
    if not (x.scale and y.scale and len(w.shape) == 2 and x.dtype[1:] in ("i1", "u1")):
        return None
    if (x.name, x.size) != (own.record.name, own.record.size):
        return None
    got, other = (
        each.array().reshape(-1) - np.float64(y.zero_point) for each in (made, cpu.outputs[0])
    )
    # The activation's limits are not in a dump. If they were reached, they are its extremes.
    low, high, sums = min(got.min(), other.min()), max(got.max(), other.max()), _sums(given, cpu)
    if w.scale:
        multiplier = x.scale * w.scale / y.scale
        exact = (sums * multiplier).clip(low, high)
        return bool(np.abs(got - exact).max() <= 0.5 + min(multiplier, 0.5) + _SLACK)
    # Nor are scales by channel. The CPU's own sums and results put a bound on each multiplier.
    before = _sums(own, cpu)
    known = (low < other) & (other < high) & (before != 0)
    moved = (np.abs(other[known]) + 1) * np.abs(sums[known] / before[known] - 1)
    return False if (np.abs(got - other)[known] > moved + 2).any() else None


def _sums(given: StoredTensor, layer: StoredLayer) -> NDArray[np.float64]:
    _, weights, *biases = layer.inputs
    w = weights.record
    rows = given.array().reshape(-1, w.shape[1]).astype(np.float64) - given.record.zero_point
    sums = np.stack([rows @ (each - np.float64(w.zero_point)) for each in weights.array()], axis=1)
    sums += sum(bias.array().reshape(-1) for bias in biases)
    return sums.reshape(-1)
