"""Operators' times for LiteRT, whose Python interface has no profiler.

Each operator is cut out as a model of its own, and runs on the values that those before it gave.
"""

import os
import statistics
from collections import Counter
from collections.abc import Callable, Sequence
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

_MOST_RUNS, _SECONDS = 9, 0.005  # for each operator
_METHOD = (
    "LiteRT's Python interface has no profiler, so each operator was timed as a model of its "
    "own, with the same kernels. It then has warm caches, and is fused with no other."
)


def profile(path: Path, inputs: Sequence[Any], load: Callable[[Graph], Loaded]) -> Profile:
    graph = reader.parse(reader.contents(path), path)  # numbered as it is stored
    values: dict[Tensor, Any] = dict(zip(graph.inputs, inputs, strict=True))
    readers = Counter(tensor for node in graph.nodes for tensor in node.inputs)
    unpacking: dict[Tensor | None, list[Node]] = {}  # XNNPACK does that once, as it loads
    times, left_out = [], Counter[str]()
    for node in graph.nodes:
        before = [each for tensor in node.inputs for each in unpacking.get(tensor, ())]
        taken = [t for t in node.inputs if t and t.data is None and t not in unpacking]
        if node.operator in ("DEQUANTIZE", "DENSIFY") and not taken:
            unpacking[node.outputs[0]] = [*before, node]
            continue
        given = [tensor for tensor in dict.fromkeys(taken) if not tensor.variable]
        nodes = [*dict.fromkeys(before), node]
        part = replace(graph, nodes=nodes, inputs=given, outputs=node.outputs)
        try:
            results, seconds = _time(graph, part, values, load)
        except (InferdError, TypeError, ValueError):
            left_out[node.operator] += 1
        else:
            values.update(zip(node.outputs, results, strict=True))
            times.append(OperatorTime(node.name, node.operator, seconds))
        readers.subtract(node.inputs)
        values = {tensor: value for tensor, value in values.items() if readers[tensor]}
    missing = f" These cannot run alone, and are left out: {', '.join(left_out)}."
    return Profile(_METHOD + missing * bool(left_out), times)


def _time(
    whole: Graph, part: Graph, values: dict[Tensor, Any], load: Callable[[Graph], Loaded]
) -> tuple[Sequence[Any], float]:
    """Zeros stand for the results of an operator that was left out."""
    inputs = [
        values[t] if t in values else np.zeros([n or 1 for n in t.spec.shape or ()], t.spec.dtype)
        for t in part.inputs
    ]
    with open(os.memfd_create("inferd-model"), "wb") as file:  # noqa: PTH123
        cutter.write(whole, part, file)
        file.flush()
        kernel, invoke = load(replace(part, path=Path(f"/proc/self/fd/{file.fileno()}")))
    results = kernel.run(inputs, np.empty)
    times: list[float] = []
    while len(times) < _MOST_RUNS and sum(times) < _SECONDS:
        start = perf_counter()
        invoke()
        times.append(perf_counter() - start)
    return results, statistics.median(times)
