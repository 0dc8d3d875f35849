"""Random uses of what the Ethos-U85 does in a way of its own. Each makes its own inputs."""

import numpy as np

from tests.plugins.ethosu import networks, operators
from tests.plugins.ethosu.networks import SAME, VALID, like


def _input(net, side=9, depth=20):
    shape = 1, net.between(2, side), net.between(2, side), net.between(2, depth)
    return net.input(shape, (0.001, 0) if net.dtype == "int16" else None)


def _plain(net, values):
    """An input that is not quantised."""
    net.inputs.append(net.value(values))
    return net.inputs[-1]


def _convolve(net, x, values, stride=(1, 1), mode=SAME, name="CONV_2D", constant=True, **fields):
    wide, axis = net.dtype == "int16", 3 if name == "DEPTHWISE_CONV_2D" else 0
    w = net.value(values.astype("int8"), 0.01, 0, constant, axis)
    net.inputs += [] if constant else [w]
    depth, kernel = values.shape[axis], values.shape[1:3]
    bias = net.random.integers(-2000, 2000, depth).astype("int64" if wide else "int32")
    size = [
        -(-(n - (k - 1) * mode) // s) for n, k, s in zip(x.shape[1:3], kernel, stride, strict=True)
    ]
    fields |= {"depthMultiplier": 1} if axis else {}
    gain = max(np.sqrt(np.square(values).sum() / depth), 1)
    return net.other(
        name,
        [x, w, net.value(bias, w.scale * x.scale, 0, True)],
        (1, *size, depth),
        (x.scale * w.scale * gain * 2, 0 if wide else net.between(-50, 50)),
        "DepthwiseConv2D" if axis else "Conv2D",
        padding=mode,
        strideH=stride[0],
        strideW=stride[1],
        **fields,
    )


def _two_of_four(net, shape):
    groups = np.tile([0, 0, 1, 1], (np.prod(shape) // 4, 1))
    return net.random.permuted(groups, axis=1).reshape(shape)


def chain(net):
    x = networks.convolution(net, _input(net))
    for _ in range(3):
        x = net.pick(networks.arithmetic, networks.arithmetic, operators.leaky_relu)(net, x)


def sparse_weights(net):
    x = net.input((1, net.between(4, 12), net.between(4, 12), net.pick(16, 48, 128, 200)))
    shape = net.pick(16, 40, 100), *net.pick((1, 1), (3, 3), (2, 5)), x.shape[3]
    values = net.random.integers(-127, 128, shape) * _two_of_four(net, shape)
    _convolve(net, x, values, net.pick((1, 1), (2, 1)))


def fast_weights(net):
    """Vela chooses them where decoding would take longer than computing."""
    x = net.input((1, 2, net.pick(1, 2, 4), net.pick(12, 128, 256)))
    palette = net.random.choice(np.arange(-127, 128), net.pick(3, 15, 255), replace=False)
    shape = net.pick(64, 120), *net.pick((1, 1), (1, 1), (3, 3), (1, 5)), x.shape[3]
    _convolve(net, x, net.random.choice(palette, shape) * net.pick(1, 1, _two_of_four(net, shape)))


def wide_values(net):
    """Sums of 48 bits, and the weight order that goes with them."""
    net.dtype, net.limits = "int16", np.iinfo("int16")
    x, kernel = _input(net, depth=net.pick(20, 90)), [net.pick(1, 3, 9) for _ in "yx"]
    stride = [net.between(1, 3) for _ in "yx"]
    for name, shape in (
        ("CONV_2D", (net.between(1, 40), *kernel, x.shape[3])),
        ("DEPTHWISE_CONV_2D", (1, *kernel, x.shape[3])),
    ):
        _convolve(net, x, net.random.integers(-127, 128, shape), stride, name=name)


def long_strides(net):
    """Each kernel element is an operation, which continues the sums of the one before."""
    x = net.input((1, net.between(9, 16), net.between(9, 16), net.between(1, 20)))
    stride, kernel = [net.between(4, 6), net.between(1, 5)], [net.between(2, 3) for _ in "yx"]
    values = net.random.integers(-127, 128, (net.between(1, 20), *kernel, x.shape[3]))
    _convolve(net, x, values, stride, net.pick(SAME, VALID))
    size = [(n - k) // s + 1 for n, k, s in zip(x.shape[1:3], kernel, stride, strict=True)]
    fields = {"strideH": stride[0], "strideW": stride[1], "padding": VALID}
    fields |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    name = net.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")
    net.other(name, [x], (1, *size, x.shape[3]), like(x), "Pool2D", **fields)


def weights_as_input(net):
    x = _input(net, 5)
    values = net.random.integers(-127, 128, (net.between(1, 20), 2, 2, x.shape[3]))
    _convolve(net, x, values, mode=VALID, constant=False)


def large_average(net):
    x = net.input((1, net.between(9, 14), net.between(9, 14), net.between(1, 20)))
    kernel = [net.between(9, n) for n in x.shape[1:3]]
    shape = (1, x.shape[1] - kernel[0] + 1, x.shape[2] - kernel[1] + 1, x.shape[3])
    fields = {"filterHeight": kernel[0], "filterWidth": kernel[1], "strideH": 1, "strideW": 1}
    net.other("AVERAGE_POOL_2D", [x], shape, like(x), "Pool2D", padding=VALID, **fields)


def resize(net):
    x, corners = _input(net, 6), net.pick(False, True)
    size = [(n - corners) * net.pick(1, 2, 4) + corners for n in x.shape[1:3]]
    how = {"alignCorners": corners, "halfPixelCenters": not corners and net.pick(False, True)}
    shape = (1, *size, x.shape[3])
    net.other("RESIZE_BILINEAR", [x, net.numbers(size)], shape, like(x), "ResizeBilinear", **how)


def resize_to_any_size(net):
    x, size = _input(net), [net.between(2, 20) for _ in "yx"]
    inputs, shape = [x, net.numbers(size)], (1, *size, x.shape[3])
    how = net.pick({"alignCorners": True}, {"halfPixelCenters": True})
    net.other("RESIZE_NEAREST_NEIGHBOR", inputs, shape, like(x), "ResizeNearestNeighbor", **how)


def transpose(net):
    x = net.pick(networks.convolution, operators.absolute)(net, _input(net))
    order = [0, *net.pick([2, 1, 3], [1, 3, 2], [2, 3, 1], [3, 1, 2], [3, 2, 1])]
    net.other("TRANSPOSE", [x, net.numbers(order)], x.sample.transpose(order).shape, like(x))


def reverse(net):
    x = _input(net, depth=40)
    for axis in (1, 2, 3):
        net.other("REVERSE_V2", [x, net.numbers([axis])], x.shape, like(x))


def extremes(net):
    x, axis = _input(net), net.between(1, 3)
    x.sample[...] &= -32  # so that there are ties
    shape = np.delete(x.shape, axis)
    net.other("ARG_MAX", [x, net.numbers(axis)], shape, (), "ArgMax", 0, "int32", outputType=2)
    inputs, shape = [x, net.numbers([axis])], np.insert(shape, axis, 1)
    net.other("REDUCE_MIN", inputs, shape, like(x), "Reducer", keepDims=True)


def choose(net):
    x = _input(net)
    y, truths = net.input(x.shape, like(x)), []
    y.sample[:, ::2] = x.sample[:, ::2]
    for name in ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"):
        truths.append(net.other(name, [x, y], x.shape, (), dtype="bool"))
    truths[0] = net.other("LOGICAL_NOT", truths[:1], x.shape, (), dtype="bool")
    both = net.other("LOGICAL_AND", [truths[0], truths[3]], x.shape, (), dtype="bool")
    net.other("LOGICAL_OR", [truths[2], truths[4]], x.shape, (), dtype="bool")
    net.other("SELECT", [both, x, y], x.shape, like(x))


def integer_arithmetic(net):
    shape = (1, 3, 4, net.between(1, 20))
    a = _plain(net, net.random.integers(-(2**20), 2**20, shape, "int32"))
    b = _plain(net, net.random.choice(np.array([-700, -3, -1, 2, 9, 1000], "int32"), shape))
    for name in ("Div", "Mul", "Sub"):
        net.other(name.upper(), [a, b], shape, (), name, dtype="int32")
    net.other("CAST", [a], shape, (), dtype=net.pick("int8", "int16"))


def gather(net):
    x, count = net.input((net.between(2, 9), net.between(1, 30))), net.between(1, 12)
    rows = net.random.integers(0, x.shape[0], count, net.pick("int32", "int64"))
    rows = net.value(rows, constant=True)
    net.other("GATHER", [x, rows], (count, x.shape[1]), like(x), "Gather")


def scatter(net):
    x = net.input((net.between(2, 9), net.between(1, 30)), (0.1, 0))
    shape = x.shape[0] + 3, x.shape[1]
    rows = net.numbers(net.random.permutation(shape[0])[: x.shape[0], None])
    net.other("SCATTER_ND", [rows, x, net.numbers(shape)], shape, like(x))


#: Each, and words that the disassembly has when the NPU does it.
ALL = {
    chain: "in chaining buffer",
    sparse_weights: ", sparse",
    fast_weights: ", fast",
    wide_values: "int16",
    long_strides: "in the accumulators",
    weights_as_input: "NULL_POOL",
    large_average: "SUM_POOL",
    resize: "RESIZE_BILINEAR",
    resize_to_any_size: "RESIZE_NEAREST",
    transpose: "transposed to",
    reverse: "reversed in C",
    extremes: "ARGMAX",
    choose: "AND_NOT",
    integer_arithmetic: "DIV",
    gather: "to gather",
    scatter: "to scatter",
}
