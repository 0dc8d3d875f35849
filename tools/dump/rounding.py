"""The one known difference between an Ethos-U and LiteRT's reference kernels.

A fully connected layer scales its sums by a multiplier below 1. LiteRT rounds the product once.
The NPU rounds twice, which gives the other neighbour when the product is within the multiplier of
a tie. Later layers then get other inputs, and a fault in one of them must not hide behind that.
"""

import numpy as np

from inferd.sdk.dump._format import StoredLayer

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

    None if the dumps lack what that takes: inputs, and one scale for each tensor.
    """
    if cpu.record.operator != OPERATOR or not npu.inputs or len(cpu.inputs) < 2:
        return None
    given, (own, weights, *biases), made = npu.inputs[0], cpu.inputs, npu.outputs[0]
    x, w, y = given.record, weights.record, made.record
    if not (x.scale and w.scale and y.scale and len(w.shape) == 2 and x.dtype[1:] in ("i1", "u1")):
        return None
    if (x.name, x.size) != (own.record.name, own.record.size):
        return None
    rows = given.array().reshape(-1, w.shape[1]).astype(np.float64) - x.zero_point
    sums = np.stack([rows @ (each - np.float64(w.zero_point)) for each in weights.array()], axis=1)
    sums += sum(bias.array().reshape(-1) for bias in biases)
    multiplier = x.scale * w.scale / y.scale
    exact = sums.reshape(-1) * multiplier + y.zero_point
    got, other = made.array().reshape(-1), cpu.outputs[0].array().reshape(-1)
    # The activation's limits are not in a dump. If they were reached, they are its extremes.
    exact = exact.clip(min(got.min(), other.min()), max(got.max(), other.max()))
    return bool(np.abs(got - exact).max() <= 0.5 + min(multiplier, 0.5) + _SLACK)
