"""Seeded random networks, each with its own reference.

Convolutions, poolings, sums and products are computed by `integers`. Any other operator is run
alone on LiteRT's reference kernels.
"""

import copy
from dataclasses import dataclass

import flatbuffers
import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from tests.plugins.ethosu import integers
from tests.support.tflite import Graph

SAME, VALID = 0, 1
ACTIVATIONS = {0: (-np.inf, np.inf), 1: (0, np.inf), 2: (-1, 1), 3: (0, 6)}  # by TFLite's number


@dataclass(eq=False)
class Value:
    index: int
    name: str
    sample: np.ndarray  # what it is for the network's sample input
    scale: float | None
    zero_point: int
    constant: bool = False

    @property
    def shape(self):
        return self.sample.shape


class Watched:
    """Stands for a request that is being dumped. It is its own session."""

    dumping, empty = True, staticmethod(np.empty)

    def __init__(self):
        self.session, self.layers = self, []

    def report(self, layers):
        self.layers += layers


class Network:
    def __init__(self, seed, dtype="int8"):
        self.random, self.graph = np.random.default_rng(seed), Graph()
        self.dtype, self.limits = dtype, np.iinfo(dtype)
        self.inputs, self.steps = [], []

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def between(self, low, high):
        return int(self.random.integers(low, high + 1))

    def noise(self, shape):
        return self.random.integers(self.limits.min, self.limits.max + 1, shape).astype(self.dtype)

    def some_quantisation(self):
        middle = (self.limits.min + self.limits.max + 1) // 2
        return self.random.uniform(0.01, 0.08), middle + self.between(-100, 100)

    def value(self, sample, scale=None, zero_point=0, constant=False, axis=0):
        name = f"t{len(self.graph.graph.tensors)}"
        scale = None if scale is None else np.float32(scale).astype(float)
        stored = sample if constant else None
        index = self.graph.tensor(name, sample.shape, sample.dtype, stored, scale, zero_point, axis)
        return Value(index, name, sample, scale, zero_point, constant)

    def input(self, shape, quantisation=None):
        self.inputs.append(self.value(self.noise(shape), *quantisation or self.some_quantisation()))
        return self.inputs[-1]

    def numbers(self, values):
        return self.value(np.array(values, "int32"), constant=True)

    def exact(self, name, inputs, compute, quantisation, options=None, activation=0, **fields):
        """`compute` takes the inputs that are not constants, without their zero points."""
        scale, zero_point = np.float32(quantisation[0]), quantisation[1]
        steps = [
            integers.divide(end / scale, 1) if np.isfinite(end) else end
            for end in ACTIVATIONS[activation]
        ]
        low, high = np.clip(np.add(steps, zero_point), self.limits.min, self.limits.max)

        def reference(*arrays):
            centred = [a.astype(int) - v.zero_point for a, v in zip(arrays, inputs, strict=True)]
            return [np.clip(compute(*centred) + zero_point, low, high).astype(self.dtype)]

        output = self.value(reference(*(each.sample for each in inputs))[0], scale, zero_point)
        if activation:
            fields["fusedActivationFunction"] = activation
        self.graph.operator(
            name, [each.index for each in inputs], [output.index], options, **fields
        )
        self.steps.append((name, inputs, [output], reference, 0))
        return output

    def other(self, name, inputs, shape, quantisation, options=None, slack=0, dtype=None, **fields):
        """With a list of shapes, there are several outputs. `slack` is the error to allow."""
        shapes = shape if isinstance(shape, list) else [shape]
        outputs = [
            self.value(np.zeros(each, dtype or self.dtype), *quantisation) for each in shapes
        ]
        ends = [each.index for each in inputs], [each.index for each in outputs]
        model = copy.copy(self.graph.model)
        model.subgraphs = [alone := copy.copy(self.graph.graph)]
        alone.operators = [self.graph.operator(name, *ends, options, **fields)]
        alone.inputs, alone.outputs = list({v.index for v in inputs if not v.constant}), ends[1]
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), b"TFL3")
        interpreter = Interpreter(
            model_content=bytes(builder.Output()),
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        )
        interpreter.allocate_tensors()

        def reference(*arrays):
            for value, array in zip(inputs, arrays, strict=True):
                if not value.constant:
                    interpreter.set_tensor(value.index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(each.index) for each in outputs]

        for output, sample in zip(outputs, reference(*(v.sample for v in inputs)), strict=True):
            assert sample.shape == output.shape, name
            output.sample = sample
        self.steps.append((name, inputs, outputs, reference, slack))
        return outputs[0]

    def save(self, path):
        """Whatever nothing reads is an output."""
        read = {value for _, inputs, *_ in self.steps for value in inputs}
        self.outputs = [v for _, _, outputs, *_ in self.steps for v in outputs if v not in read]
        ends = ([each.index for each in side] for side in (self.inputs, self.outputs))
        return self.graph.save(path, *ends)

    def check(self, model):
        """Compare every output, and every layer that the model shows. Returns the layers' names."""
        others = [self.noise(v.shape).astype(v.sample.dtype) | v.sample for v in self.inputs]
        model.run(others)  # leaves something behind
        results = model.run([each.sample for each in self.inputs], request := Watched())
        whole = [layer for layer in request.layers if not layer.part_of]
        shown = {spec.name: array for layer in whole for spec, array in layer.outputs}
        given = dict(zip(self.outputs, results, strict=True))
        values = {}
        for name, inputs, outputs, reference, slack in self.steps:
            expected = reference(*(values.get(each, each.sample) for each in inputs))
            for output, right in zip(outputs, expected, strict=True):
                values[output] = right
                for found in (shown.get(output.name), given.get(output)):
                    if found is not None:
                        assert (found.dtype, found.shape) == (right.dtype, right.shape), name
                        error = np.abs(found.astype(float) - right).max()
                        assert error <= slack, f"{name} {output.name} is off by {error}"
                        values[output] = found
        return set(shown)


def like(x):
    return x.scale, x.zero_point


def _fitting(net, real):
    """A quantisation that clips a few of these numbers."""
    low, high = min(np.quantile(real, 0.01), 0), max(np.quantile(real, 0.99), 0.01)
    scale = float(np.float32((high - low) / 255))
    return scale, int(net.limits.min - round(low / scale))


def _window(net, x, most, dilations=(1,)):
    kernel = [net.pick(1, 3, net.between(1, most)) for _ in "yx"]
    stride, dilation = [net.pick(1, 1, 2, 3) for _ in "yx"], [net.pick(*dilations) for _ in "yx"]
    fits = all((k - 1) * d < n for k, d, n in zip(kernel, dilation, x.shape[1:], strict=False))
    mode = net.pick(SAME, VALID) if fits else SAME
    same = integers.same_padding(x.shape[1:], kernel, stride, dilation)
    fields = {"padding": mode, "strideH": stride[0], "strideW": stride[1]}
    return kernel, stride, same if mode == SAME else [(0, 0)] * 2, dilation, fields


def weights(net, x, shape, axis=0, by_channel=True):
    """Weights and a bias. Their spread decides which of its codings the compiler uses."""
    spread = net.pick(1, 3, 10, 40, 200)
    values = np.clip(np.round(net.random.normal(0, spread, shape)), -127, 127)
    values *= net.random.random(shape) < net.pick(1, 1, 0.5, 0.05)
    if net.pick(False, False, True):
        values = net.random.choice(net.random.integers(-127, 128, net.between(2, 40)), shape)
    zero_point, signed = (0, True) if net.dtype == "int8" else (net.between(127, 128), False)
    scale = net.random.uniform(1, 3, shape[axis] if signed and by_channel else None)
    scale /= max(np.sqrt(np.square(values).sum() / shape[axis]), 10)
    w = net.value((values + zero_point).astype(net.dtype), scale, zero_point, True, axis)
    bias = net.random.integers(-2000, 2000, shape[axis]).astype("int32")
    return w, net.value(bias, w.scale * x.scale, 0, True)


def _weighted(net, name, x, w, bias, accumulate, options, **fields):
    product = x.scale * w.scale
    if net.dtype == "uint8":  # TFLite's older kernels multiply the scales as float32
        product = float(np.float32(product))
    total = accumulate(x.sample.astype(int) - x.zero_point, w.sample.astype(int) - w.zero_point)
    scale, zero_point = _fitting(net, (total + bias.sample) * product)

    def compute(x, w, bias):
        return integers.times(accumulate(x, w) + bias, product / scale)

    activation = net.pick(0, 0, 1, 2, 3)
    return net.exact(
        name, [x, w, bias], compute, (scale, zero_point), options, activation, **fields
    )


def convolution(net, x, depthwise=False):
    kernel, stride, padding, dilation, fields = _window(net, x, 11, (1, 1, 1, 2, 2, 3))
    fields |= {"dilationHFactor": dilation[0], "dilationWFactor": dilation[1]}
    depth, outputs = x.shape[3], net.pick(net.between(1, 20), net.between(1, 70))

    def accumulate(x, w):
        w = w.transpose(3, 1, 2, 0) if depthwise else w
        return integers.convolve(x[0], w, stride, padding, dilation, depthwise)[None]

    if depthwise:
        fields["depthMultiplier"] = many = net.pick(1, 1, 1, 2) if depth > 1 else net.between(1, 9)
        w, bias = weights(net, x, (1, *kernel, depth * many), 3)
        return _weighted(
            net, "DEPTHWISE_CONV_2D", x, w, bias, accumulate, "DepthwiseConv2D", **fields
        )
    w, bias = weights(net, x, (outputs, *kernel, depth))
    return _weighted(net, "CONV_2D", x, w, bias, accumulate, "Conv2D", **fields)


def depthwise(net, x):
    return convolution(net, x, True)


def fully_connected(net, x):
    size = net.pick(x.shape[3], x.sample.size) if x.sample.size < 3000 else x.shape[3]
    w, bias = weights(net, x, (net.between(1, 50), size), by_channel=net.pick(False, True))
    y = _weighted(
        net, "FULLY_CONNECTED", x, w, bias, lambda x, w: x.reshape(-1, size) @ w.T, "FullyConnected"
    )
    return reshape(net, y, (1, *x.shape[1:3], -1) if size == x.shape[3] else (1, 1, 1, -1))


def reshape(net, x, shape):
    shape = x.sample.reshape(shape).shape
    return net.other("RESHAPE", [x, net.numbers(shape)], shape, like(x))


def pooling(net, x):
    kernel, stride, padding, _, fields = _window(net, x, 8)
    fields |= {"filterHeight": kernel[0], "filterWidth": kernel[1]}
    name = net.pick("MAX_POOL_2D", "AVERAGE_POOL_2D")

    def compute(values):
        if name == "MAX_POOL_2D":
            return integers.largest(values[0], kernel, stride, padding)[None]
        stored = values[0] + x.zero_point  # which decides the way that halves round
        return integers.average(stored, kernel, stride, padding)[None] - x.zero_point

    return net.exact(name, [x], compute, like(x), "Pool2D", net.pick(0, 0, 1), **fields)


def partner(net, x, quantisation=None):
    """A second operand: an earlier layer, a constant or an input, which may be broadcast."""
    earlier = [v for _, _, made, *_ in net.steps for v in made if v.shape == x.shape]
    earlier = [
        v for v in earlier if v.sample.dtype == net.dtype and quantisation in (None, like(v))
    ]
    if earlier and net.pick(True, True, False):
        return net.pick(*earlier)
    shape = net.pick(x.shape, (1, 1, 1, 1), [net.pick(size, 1) for size in x.shape])
    quantisation = quantisation or net.pick(like(x), net.some_quantisation())
    if net.pick(False, True):
        return net.input(shape, quantisation)
    return net.value(net.noise(shape), *quantisation, constant=True)


def arithmetic(net, x):
    a, b = net.random.permutation([x, partner(net, x)])
    name = net.pick("Add", "Add", "Sub", "Mul")
    real_a, real_b = ((v.sample.astype(int) - v.zero_point) * v.scale for v in (a, b))
    sign = -1 if name == "Sub" else 1
    scale, zero_point = _fitting(net, real_a * real_b if name == "Mul" else real_a + sign * real_b)

    def compute(p, q):
        if name == "Mul":
            return integers.times(p * q, a.scale * b.scale / scale)
        return integers.add(p, sign * q, a.scale, b.scale, scale)

    return net.exact(name.upper(), [a, b], compute, (scale, zero_point), name, net.pick(0, 0, 1, 3))


CORE = (convolution, convolution, depthwise, pooling, arithmetic, arithmetic, fully_connected)


def network(seed, kinds=CORE, dtype="int8", length=6, side=24):
    """Now and then it branches from an earlier layer, which gives it several outputs."""
    net = Network(seed, dtype)
    depth = net.pick(1, 3, net.between(1, 40))
    made = [net.input((1, net.between(1, side), net.between(1, side), depth))]
    for _ in range(length):
        x = net.pick(made[-1], made[-1], made[-1], net.pick(*made))
        made.append(net.pick(*kinds)(net, x))
    return net
