"""Operators' times for LiteRT, whose Python interface has no profiler.

Each operator is cut out as a model of its own, and runs on the values that those before it gave.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from inferd.plugins.tflite import cutter, reader
from inferd.sdk import InferdError
from inferd.sdk.kinds import Graph, Kernel, Node, OperatorTime, Profile, Tensor

#: A kernel, and what repeats its latest run without copying inputs or outputs.
Loaded = tuple[Kernel, Callable[[], object]]

_LEAST_RUNS, _MOST_RUNS, _SECONDS = 3, 9, 0.01  # for each operator
_METHOD = (
    "LiteRT's Python interface has no profiler, so each operator was timed as a model of its "
    "own, with the same kernels and with warm caches."
)

# What XNNPACK may merge into one operation. Timed apart, one of the two would look slow.
_CLAMPS = ("RELU", "RELU6", "RELU_N1_TO_1")
_PAIRS = {("PAD", "CONV_2D"), ("PAD", "DEPTHWISE_CONV_2D"), ("LOGISTIC", "MUL")}


def profile(path: Path, inputs: Sequence[Any], load: Callable[[Graph], Loaded]) -> Profile:
    graph = reader.read(path)  # numbered as it is stored
    values: dict[Tensor, Any] = dict(zip(graph.inputs, inputs, strict=True))
    pieces = list(_pieces(graph))
    uses = Counter(tensor for part, _ in pieces for tensor in part.inputs)
    times, left_out = [], Counter[str]()
    for part, operator in pieces:
        try:
            results, seconds = _time(graph, part, values, load)
        except (InferdError, TypeError, ValueError):
            left_out[operator] += 1
        else:
            values.update(zip(part.outputs, results, strict=True))
            times.append(OperatorTime(part.nodes[-1].name, operator, seconds))
        uses.subtract(part.inputs)
        values = {tensor: value for tensor, value in values.items() if uses[tensor]}
    missing = f" These cannot run alone, and are left out: {', '.join(left_out)}."
    return Profile(_METHOD + missing * bool(left_out), times)


def _pieces(graph: Graph) -> Iterator[tuple[Graph, str]]:
    """What is timed at once, with the name of its operators."""
    readers: dict[Tensor | None, list[str]] = defaultdict(list)
    for node in graph.nodes:
        for tensor in node.inputs:
            readers[tensor].append(node.operator)
    put_off: dict[Tensor | None, list[Node]] = {}  # the nodes that make a tensor, for its readers
    unpacking = reader.unpacking(graph)
    for node in graph.nodes:
        before = {each for tensor in node.inputs for each in put_off.get(tensor, ())}
        nodes = [*sorted(before, key=lambda each: each.index), node]
        if node in unpacking or _merges(node, readers):
            put_off[node.outputs[0]] = nodes
        else:
            read = dict.fromkeys(t for each in nodes for t in each.inputs if t and t not in put_off)
            given = [tensor for tensor in read if tensor.data is None and not tensor.variable]
            operator = "+".join(each.operator for each in nodes if each not in unpacking)
            yield replace(graph, nodes=nodes, inputs=given, outputs=node.outputs), operator


def _merges(node: Node, readers: Mapping[Tensor | None, list[str]]) -> bool:
    if len(node.outputs) != 1 or len(following := readers.get(node.outputs[0], [])) != 1:
        return False
    return following[0] in _CLAMPS or (node.operator, following[0]) in _PAIRS


def _time(
    whole: Graph, part: Graph, values: dict[Tensor, Any], load: Callable[[Graph], Loaded]
) -> tuple[Sequence[Any], float]:
    """Zeros stand for the results of an operator that was left out."""
    inputs = [
        values[t] if t in values else np.zeros([n or 1 for n in t.spec.shape or ()], t.spec.dtype)
        for t in part.inputs
    ]
    with cutter.in_memory(whole, part) as alone:
        kernel, invoke = load(alone)
    results = kernel.run(inputs, np.empty)
    times: list[float] = []
    while len(times) < (_MOST_RUNS if sum(times) < _SECONDS else _LEAST_RUNS):
        start = perf_counter()
        invoke()
        times.append(perf_counter() - start)
    return results, min(times)  # the others may have lost the core
