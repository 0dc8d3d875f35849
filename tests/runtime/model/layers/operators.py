import numpy as np

from inferd.sdk.kinds import Device, Kernel, Layers, register_device, register_layers


class Function(Kernel):
    def __init__(self, run):
        self.run = run


@register_layers(name="Twice", api="1.0")
class Twice(Layers):
    def load(self, node, graph, target):
        return Function(lambda inputs, empty: [doubled(inputs[0], empty)])


def doubled(x, empty):
    return np.multiply(x, 2, out=empty(x.shape, x.dtype))


@register_layers(name="SumAndDifference", api="1.0")
class SumAndDifference(Layers):
    def load(self, node, graph, target):
        def run(inputs, empty):
            a, left_out, b = inputs
            assert left_out is None
            return [a + b, a - b]

        return Function(run)


@register_layers(name="RunningSum", api="1.0")
class RunningSum(Layers):
    stateful = True

    def load(self, node, graph, target):
        seen = []
        return Function(lambda inputs, empty: seen.append(inputs[0].copy()) or [sum(seen)])


@register_layers(name="Faulty", api="1.0")
class Faulty(Layers):
    def load(self, node, graph, target):
        faults = {
            b"shape": lambda x: [x[:, :2]],
            b"dtype": lambda x: [x.astype("float64")],
            b"bare": lambda x: x,
            b"list": lambda x: [x.tolist()],
        }
        return Function(lambda inputs, empty: faults[node.options](*inputs))


@register_layers(name="Tagged", api="1.0")
class Tagged(Twice):
    devices = ("tagging",)


@register_layers(name="Old", api="0.9")
class Old(Twice):
    pass


class TaggedArray(np.ndarray):
    pass


@register_device(name="tagging", api="1.0")
class Tagging(Device):
    def allocator(self, framework):
        return TaggedArray


@register_device(name="absent", api="1.0")
class Absent(Device):
    def absence(self):
        return "no card is plugged in"


@register_device(name="swapping", api="1.0")
class Swapping(Device):
    def rewrite(self, graph, target):
        return target.source.with_name("other.tflite").read_bytes()
