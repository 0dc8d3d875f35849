"""Random uses of the other operators that Vela puts on an NPU. Each takes and gives four axes."""

import numpy as np

from tests.plugins.ethosu.networks import SAME, VALID, like, partner, reshape, weights


def _resized(x, axis, size):
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _small(net, x):
    """For an operator that makes its input larger."""
    shape = (1, min(x.shape[1], 7), min(x.shape[2], 7), min(x.shape[3], 20))
    return x if shape == x.shape else net.input(shape)


def relu(net, x):
    name = net.pick("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1")
    return net.other(name, [x], x.shape, net.pick(like(x), net.some_quantisation()))


def squash(net, x):
    name, scale, middle = net.pick(("LOGISTIC", 1 / 256, 0), ("TANH", 1 / 128, 128))
    return net.other(name, [x], x.shape, (scale, net.limits.min + middle))


def table(net, x):
    name = net.pick("HARD_SWISH", "GELU", "ELU", "EXP")
    return net.other(
        name, [x], x.shape, net.some_quantisation(), "Gelu" if name == "GELU" else None
    )


def positive(net, x):
    x = net.other("LOGISTIC", [x], x.shape, (1 / 256, net.limits.min))
    return net.other(net.pick("RSQRT", "LOG"), [x], x.shape, net.some_quantisation())


def leaky_relu(net, x):
    alpha, quantisation = net.pick(0.1, 0.3, 1.5, -0.5), net.pick(like(x), net.some_quantisation())
    return net.other(
        "LEAKY_RELU", [x], x.shape, quantisation, "LeakyRelu", int(alpha < 0), alpha=alpha
    )


def prelu(net, x):
    zero_point = net.limits.min + net.pick(0, 128)
    alpha = net.value(net.noise((1, 1, x.shape[3])), net.pick(0.003, 0.02), zero_point, True)
    return net.other("PRELU", [x, alpha], x.shape, net.some_quantisation())


def absolute(net, x):
    return net.other("ABS", [x], x.shape, net.pick(like(x), net.some_quantisation()))


def quantize(net, x):
    other = "uint8" if net.dtype == "int8" else "int8"
    if net.pick(False, True):
        x = net.other("QUANTIZE", [x], x.shape, (x.scale * 1.3, net.between(0, 127)), dtype=other)
    return net.other("QUANTIZE", [x], x.shape, net.some_quantisation())


def softmax(net, x):
    quantisation = 1 / 256, net.limits.min
    return net.other("SOFTMAX", [x], x.shape, quantisation, "Softmax", beta=net.pick(1.0, 0.5, 2.0))


def extreme(net, x):
    return net.other(
        net.pick("MINIMUM", "MAXIMUM"), [x, partner(net, x, like(x))], x.shape, like(x)
    )


def squared_difference(net, x):
    return net.other("SQUARED_DIFFERENCE", [x, partner(net, x)], x.shape, (0.2, net.limits.min))


def reduce(net, x):
    name = net.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
    axes = net.pick([1, 2], [1, 2], [1], [2], [3])
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    quantisation = like(x) if "_" in name else net.pick(like(x), net.some_quantisation())
    slack = int(name == "SUM")  # Vela has it rounded once
    inputs = [x, net.numbers(axes)]
    return net.other(name, inputs, shape, quantisation, "Reducer", slack, keepDims=True)


def arg_max(net, x):
    net.other("ARG_MAX", [x, net.numbers(3)], x.shape[:3], (), "ArgMax", 0, "int32", outputType=2)
    return x


def concatenate(net, x):
    axis = net.between(1, 3)
    parts = [x, net.input(_resized(x, axis, net.pick(16, net.between(1, 9))), like(x))]
    parts = [*net.random.permutation(parts), *net.pick([], [x])]
    shape = _resized(x, axis, sum(each.shape[axis] for each in parts))
    return net.other("CONCATENATION", parts, shape, like(x), "Concatenation", axis=axis)


def split(net, x):
    axis = int(np.argmax(x.shape))
    first = net.between(1, max(x.shape[axis] - 1, 1))
    sizes = [size for size in (first, x.shape[axis] - first) if size]
    shapes, inputs = [_resized(x, axis, n) for n in sizes], [net.numbers(sizes), net.numbers(axis)]
    return net.other("SPLIT_V", [x, *inputs], shapes, like(x), "SplitV", numSplits=len(sizes))


def pack(net, x):
    axis, rows = net.between(1, 3), reshape(net, x, (1, -1, x.shape[3]))
    shape = np.stack([rows.sample] * 2, axis).shape
    return net.other("PACK", [rows, rows], shape, like(x), "Pack", valuesCount=2, axis=axis)


def pad(net, x):
    mirror = net.pick(False, False, True)
    sizes = [[0, 0]] + [
        [net.between(0, min(n - 1, 2) if mirror else 2) for _ in "ab"] for n in x.shape[1:]
    ]
    sizes[3] = net.pick([0, 0], sizes[3])
    shape, inputs = np.pad(x.sample, sizes).shape, [x, net.numbers(sizes)]
    if mirror:
        return net.other("MIRROR_PAD", inputs, shape, like(x), "MirrorPad", mode=net.pick(0, 1))
    if net.pick(False, False, True):
        return net.other(
            "PADV2", [*inputs, net.value(net.noise(1), *like(x), True)], shape, like(x)
        )
    return net.other("PAD", inputs, shape, like(x))


def strided_slice(net, x):
    begin = [net.between(0, (size - 1) // 2) for size in x.shape]
    end = [net.between(size // 2 + 1, size) for size in x.shape]
    step = net.pick([1] * 4, [1] * 4, [1, net.pick(1, 2), 3, 1])
    shape = x.sample[tuple(map(slice, begin, end, step))].shape
    inputs = [x, *map(net.numbers, (begin, end, step))]
    return net.other("STRIDED_SLICE", inputs, shape, like(x), "StridedSlice")


def transpose(net, x):
    order = [0, *net.random.permutation([1, 2, 3])]
    return net.other("TRANSPOSE", [x, net.numbers(order)], x.sample.transpose(order).shape, like(x))


def reverse(net, x):
    """Vela leaves this on the CPU."""
    return net.other("REVERSE_V2", [x, net.numbers([net.between(1, 2)])], x.shape, like(x))


def tile(net, x):
    x, counts = _small(net, x), [1, *(net.between(1, 3) for _ in "yxc")]
    return net.other("TILE", [x, net.numbers(counts)], np.tile(x.sample, counts).shape, like(x))


def resize(net, x):
    x, name = _small(net, x), net.pick("ResizeBilinear", "ResizeNearestNeighbor")
    corners, centres = net.pick((False, False), (True, False), (False, True))
    factor = 2 if centres else net.pick(2, 2, 4, 8)
    size = [(n - corners) * factor + corners for n in x.shape[1:3]]
    return net.other(
        "RESIZE_BILINEAR" if name == "ResizeBilinear" else "RESIZE_NEAREST_NEIGHBOR",
        [x, net.numbers(size)],
        (1, *size, x.shape[3]),
        like(x),
        name,
        alignCorners=corners,
        halfPixelCenters=centres,
    )


def transposed_convolution(net, x):
    x, stride, mode = _small(net, x), net.pick(1, 2, 2), net.pick(SAME, VALID)
    kernel, depth = [net.between(stride, 5) for _ in "yx"], net.between(1, 20)
    size = [n * stride + (k - stride) * mode for n, k in zip(x.shape[1:3], kernel, strict=True)]
    w, bias = weights(net, x, (depth, *kernel, x.shape[3]))
    shape, fields = (1, *size, depth), {"padding": mode, "strideH": stride, "strideW": stride}
    inputs = [net.numbers(shape), w, x, bias]
    return net.other(
        "TRANSPOSE_CONV", inputs, shape, net.some_quantisation(), "TransposeConv", **fields
    )


def matrix_product(net, x):
    x, columns, flipped = _small(net, x), net.between(1, 9), net.pick(False, True)
    sizes = (columns, x.shape[3]) if flipped else (x.shape[3], columns)
    y, shape = net.input((*x.shape[:2], *sizes)), (*x.shape[:3], columns)
    quantisation = x.scale * y.scale * 400, 0
    return net.other("BATCH_MATMUL", [x, y], shape, quantisation, "BatchMatMul", adjY=flipped)


def through_floats(net, x):
    """Vela leaves these on the CPU."""
    real = net.other("DEQUANTIZE", [x], x.shape, (), dtype="float32")
    return net.other(
        "QUANTIZE", [net.other("FLOOR", [real], x.shape, (), dtype="float32")], x.shape, like(x)
    )


ALL = (
    *(relu, squash, table, positive, leaky_relu, prelu, absolute, quantize, softmax, extreme),
    *(squared_difference, reduce, arg_max, concatenate, split, pack, pad, strided_slice, transpose),
    *(reverse, tile, resize, transposed_convolution, matrix_product, through_floats),
)


def lstm(net, x):
    """Three axes, and two variables. It has no reference of its own."""
    units, sizes = 7, [x.shape[2]] * 4 + [7] * 4
    gates = [net.value(net.noise((units, size)), 0.004, 0, True) for size in sizes]
    biases = [net.value(np.zeros(units, "int32"), 0.004 * x.scale, 0, True) for _ in range(4)]
    hidden = net.value(np.zeros((1, units), "int8"), 0.006, -5)
    cell = net.value(np.zeros((1, units), "int16"), 2**-12)
    y = net.value(np.zeros((*x.shape[:2], units), "int8"), *like(hidden))
    for variable in (hidden, cell):
        net.graph.graph.tensors[variable.index].isVariable = True
    inputs = [x, *gates, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    indices, kind = [v.index if v else -1 for v in inputs], "UnidirectionalSequenceLSTM"
    node = net.graph.operator(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", indices, [y.index], kind, fusedActivationFunction=4
    )
    inner = [net.value(np.zeros(0, "float32")) for _ in range(4)]
    node.intermediates = [v.index for v in (*inner, net.value(np.zeros(0, "int8"), *like(hidden)))]
    return y
