"""Small int8 models."""

import numpy as np
from ai_edge_litert.schema_py_generated import Padding

from tests.support.tflite import Graph


def _image(graph, name, size, depth):
    return graph.tensor(name, [1, size, size, depth], "int8", scale=0.25, zero_point=-3)


def _convolve(graph, x, name, size, depth, seed):
    rng, y = np.random.default_rng(seed), _image(graph, name, size, depth)
    shape = [depth, 3, 3, depth]
    weights = graph.tensor(f"{name}/w", shape, "int8", rng.integers(-127, 128, shape), scale=2**-10)
    bias = graph.tensor(f"{name}/b", [depth], "int32", rng.integers(-99, 99, depth), scale=2**-12)
    how = {"strideW": 1, "strideH": 1, "padding": Padding.SAME}
    graph.operator("CONV_2D", [x, weights, bias], [y], "Conv2D", **how)
    return y


def chain(path, *operators, size=8, depth=8, seed=0):
    """One operator after the other: CONV_2D, or any that has one input and no options."""
    graph = Graph()
    first = x = _image(graph, "x", size, depth)
    for index, operator in enumerate(operators or ["CONV_2D"]):
        if operator == "CONV_2D":
            x = _convolve(graph, x, f"t{index}", size, depth, seed + index)
        else:
            graph.operator(operator, [x], [x := _image(graph, f"t{index}", size, depth)])
    return graph.save(path, [first], [x])


def two_ways(path, name="a"):
    """Two inputs and two outputs, listed against the order in which the operators use them."""
    graph = Graph()
    a, b, most = _image(graph, name, 6, 8), _image(graph, "b", 6, 1), _image(graph, "most", 6, 8)
    features = _convolve(graph, a, "features", 6, 8, seed=0)
    graph.operator("MAXIMUM", [features, b], [most])
    return graph.save(path, [b, a], [most, features])
