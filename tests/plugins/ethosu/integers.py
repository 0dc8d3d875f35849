"""Quantised arithmetic as TFLite defines it. It shares no code, and no method, with the emulator.

Arrays are int64, with their zero points removed, and indexed by row, column and channel.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view


def fraction(real):
    """A multiplier below 2**31, and the power of two that goes with multiplier / 2**31."""
    mantissa, exponent = math.frexp(real)
    multiplier = math.floor(mantissa * 2**31 + 0.5)
    return (multiplier // 2, exponent + 1) if multiplier == 2**31 else (multiplier, exponent)


def divide(values, divisor):
    """To the nearest, and halves away from zero."""
    return np.sign(values) * ((2 * np.abs(values) + divisor) // (2 * divisor))


def times(values, real):
    """Multiply by one real number, or by one for each channel. It rounds twice."""
    multiplier, exponent = np.array([fraction(each) for each in np.atleast_1d(real)]).T
    product = values * 2 ** np.maximum(exponent, 0) * multiplier
    return divide((product + 2**30) // 2**31, 2 ** np.maximum(-exponent, 0))


def add(a, b, scale_a, scale_b, scale_out):
    common = 2 * max(scale_a, scale_b)
    total = times(a * 2**20, scale_a / common) + times(b * 2**20, scale_b / common)
    return times(total, common / (2**20 * scale_out))


def same_padding(shape, kernel, stride, dilation=(1, 1)):
    """Before and after, for rows and for columns."""
    totals = [
        max((math.ceil(size / s) - 1) * s + (k - 1) * d + 1 - size, 0)
        for size, k, s, d in zip(shape, kernel, stride, dilation, strict=False)
    ]
    return [(total // 2, total - total // 2) for total in totals]


def windows(x, kernel, stride, padding, dilation=(1, 1), fill=0):
    """Two more axes: the kernel's row and column."""
    x = np.pad(x, [*padding, (0, 0)], constant_values=fill)
    extent = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    every = sliding_window_view(x, extent, (0, 1))
    return every[:: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]


def convolve(x, weights, stride, padding, dilation=(1, 1), depthwise=False):
    """Weights are indexed by output channel, row, column and input channel."""
    seen = windows(x, weights.shape[1:3], stride, padding, dilation)
    if depthwise:
        seen = seen.repeat(len(weights) // x.shape[2], axis=2)
        return np.einsum("hwoyx,oyx->hwo", seen, weights[..., 0])
    return np.einsum("hwiyx,oyxi->hwo", seen, weights)


def largest(x, kernel, stride, padding):
    return windows(x, kernel, stride, padding, fill=-(2**31)).max(axis=(3, 4))


def average(x, kernel, stride, padding):
    """Padding does not count."""
    total, count = (windows(v, kernel, stride, padding).sum(axis=(3, 4)) for v in (x, x * 0 + 1))
    return divide(total, count)
