"""Matching the layers of two runs, and judging each difference by what went into the layer."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

import numpy as np

from inferd.sdk import InvalidInput
from inferd.sdk.dump._format import StoredLayer, StoredTensor
from inferd.sdk.dump._records import statistics
from inferd.tools.commands.dump import rounding
from inferd.tools.commands.dump.folder import Run
from inferd.tools.commands.dump.metrics import Metrics, measure, pairs, real

_Key = tuple[str, str, int]


class Verdict(Enum):
    SAME = "same"
    CLOSE = "close"  # within the tolerance, which integers of one scale do not get
    ROUNDING = "rounding"
    AFTER_ROUNDING = "follows rounding"
    DIVERGES = "diverges"
    AFTER_DIVERGENCE = "follows divergence"


@dataclass(frozen=True)
class Tolerances:
    floats: float = 1e-4  # the largest error, over the largest magnitude in the reference
    quantised: float = 0.1  # the relative Euclidean distance, between two scales or types


@dataclass(frozen=True)
class Difference:
    count: int  # of the values that are not equal
    beyond: bool  # the tolerance
    steps: int | None = None  # the largest, between integers of one scale
    metrics: Metrics | None = None
    note: str = ""


@dataclass(frozen=True)
class Row:
    """One output of a layer that both runs have."""

    index: int  # of the layer, as in the names of its files
    name: str
    operator: str
    values: int
    verdict: Verdict
    difference: Difference
    not_finite: str  # the runs in which it has NaN or Inf: "A", "B", "A and B" or ""
    other_inputs: list[str]  # if it diverges: those that differ too, and not by rounding
    unmatched: list[StoredLayer]  # what it reads from, that only one run has


@dataclass(frozen=True)
class Comparison:
    a: Run
    b: Run
    rows: list[Row]
    only_a: list[StoredLayer]
    only_b: list[StoredLayer]
    not_finite: dict[str, StoredLayer]  # each run's first layer with NaN or Inf, matched or not

    def first(self, *verdicts: Verdict) -> Row | None:
        return next((row for row in self.rows if row.verdict in verdicts), None)

    @property
    def diverges(self) -> bool:
        return self.first(Verdict.DIVERGES) is not None


@dataclass
class _Upstream:
    """What is known of the tensors so far, by name."""

    diverged: set[str] = field(default_factory=set)
    rounded: dict[str, float] = field(default_factory=dict)  # the largest error that rounding left
    unmatched: dict[str, StoredLayer] = field(default_factory=dict)  # the layer that wrote it


def compare(a: Run, b: Run, tolerances: Tolerances) -> Comparison:
    """The run with more layers leads: it knows more of the way from one tensor to the next."""
    outputs_a, outputs_b = dict(_outputs(a)), dict(_outputs(b))
    if not outputs_a.keys() & outputs_b.keys():
        cause = "no output has the same name in both" if outputs_a and outputs_b else "dump outputs"
        raise InvalidInput(f"{a.folder} and {b.folder} have nothing to compare: {cause}")
    faulty = {t for _, t in (*outputs_a.values(), *outputs_b.values()) if _is_not_finite(t)}
    across = any(map(rounding.is_npu, a.layers)) != any(map(rounding.is_npu, b.layers))
    rows, upstream = [], _Upstream()
    for key, (layer, tensor) in max(outputs_b, outputs_a, key=_whole_layers).items():
        name, reads = tensor.record.name, layer.record.reads
        diverged = not upstream.diverged.isdisjoint(reads)
        rounded = max((upstream.rounded.get(each, 0) for each in reads), default=0)
        unmatched = [upstream.unmatched[each] for each in reads if each in upstream.unmatched]
        if key in outputs_a and key in outputs_b:
            (in_a, x), (in_b, y) = outputs_a[key], outputs_b[key]
            difference = _difference(x, y, tolerances)
            verdict = _judge(difference, in_a, in_b, diverged, rounded)
            diverged = verdict in (Verdict.DIVERGES, Verdict.AFTER_DIVERGENCE)
            by_rounding = verdict in (Verdict.ROUNDING, Verdict.AFTER_ROUNDING)
            metrics = difference.metrics
            rounded = metrics.max_absolute_error if metrics and by_rounding else 0.0
            others = _other_inputs(in_a, in_b, tolerances) if verdict is Verdict.DIVERGES else []
            rows.append(
                Row(
                    layer.record.index,
                    name if len(layer.outputs) > 1 else layer.record.name,
                    layer.record.operator,
                    int(np.prod(y.record.shape)),
                    verdict,
                    difference,
                    " and ".join(side for side, t in (("A", x), ("B", y)) if t in faulty),
                    [each for each in others if not upstream.rounded.get(each)],
                    unmatched,
                )
            )
        elif not layer.record.part_of:
            upstream.unmatched[name] = layer
            if across and layer.record.operator == rounding.OPERATOR:  # fused, so it rounds unseen
                rounded = rounding.reach(rounding.OPERATOR, rounded, tensor.record.scale)
        if not layer.record.part_of:
            upstream.rounded[name] = rounded
            (upstream.diverged.add if diverged else upstream.diverged.discard)(name)
    firsts = {
        side: next((layer for layer, tensor in outputs.values() if tensor in faulty), None)
        for side, outputs in (("A", outputs_a), ("B", outputs_b))
    }
    alone = _unmatched(outputs_a, outputs_b), _unmatched(outputs_b, outputs_a)
    return Comparison(a, b, rows, *alone, {side: each for side, each in firsts.items() if each})


_Outputs = dict[_Key, tuple[StoredLayer, StoredTensor]]


def _outputs(run: Run) -> Iterator[tuple[_Key, tuple[StoredLayer, StoredTensor]]]:
    """By the tensor's name, and by how often that has come before."""
    seen: Counter[tuple[str, str]] = Counter()
    for layer in run.layers:
        for tensor in layer.outputs:
            name = layer.record.name if layer.record.part_of else "", tensor.record.name
            yield (*name, seen[name]), (layer, tensor)
            seen[name] += 1


def _whole_layers(outputs: _Outputs) -> int:
    return sum(not layer.record.part_of for layer, _ in outputs.values())


def _unmatched(mine: _Outputs, theirs: _Outputs) -> list[StoredLayer]:
    return list(dict.fromkeys(layer for key, (layer, _) in mine.items() if key not in theirs))


def _is_not_finite(tensor: StoredTensor) -> bool:
    if np.dtype(tensor.record.dtype).kind != "f":
        return False
    found = statistics(tensor.array())
    return bool(found.nan or found.negative_inf or found.positive_inf)


def _judge(
    difference: Difference, a: StoredLayer, b: StoredLayer, diverged: bool, rounded: float
) -> Verdict:
    """`diverged` and `rounded` are about the layer's inputs."""
    if not difference.beyond:
        return Verdict.CLOSE if difference.count else Verdict.SAME
    if diverged:
        return Verdict.AFTER_DIVERGENCE
    operator, explained = b.record.operator, None
    if difference.steps and rounding.is_npu(a) != rounding.is_npu(b):
        npu, cpu = (a, b) if rounding.is_npu(a) else (b, a)
        operator, explained = cpu.record.operator, rounding.recomputes(npu, cpu)
        if not rounded and operator == rounding.OPERATOR and explained is not False:
            return Verdict.ROUNDING if difference.steps == 1 else Verdict.DIVERGES
    if explained is None and rounded and difference.metrics and not difference.note:
        reach = rounding.reach(operator, rounded, b.outputs[0].record.scale)
        explained = difference.metrics.max_absolute_error <= reach
    return Verdict.AFTER_ROUNDING if explained else Verdict.DIVERGES


def _other_inputs(a: StoredLayer, b: StoredLayer, tolerances: Tolerances) -> list[str]:
    theirs = {tensor.record.name: tensor for tensor in b.inputs}
    both = ((x, theirs[x.record.name]) for x in a.inputs if x.record.name in theirs)
    return [x.record.name for x, y in both if _difference(x, y, tolerances).beyond]


def _difference(a: StoredTensor, b: StoredTensor, tolerances: Tolerances) -> Difference:
    x, y = a.record, b.record
    kinds = {np.dtype(x.dtype).kind, np.dtype(y.dtype).kind}
    size = int(np.prod(y.shape))
    if [n for n in x.shape if n != 1] != [n for n in y.shape if n != 1]:
        return Difference(size, True, note=f"its shapes are {x.shape} and {y.shape}")
    if len(kinds) > 1 and kinds & set("SUc"):
        return Difference(size, True, note=f"its types are {x.dtype} and {y.dtype}")
    if kinds & set("SU"):
        count = sum(int(np.count_nonzero(p != q)) for p, q in pairs(a, b))
        return Difference(count, count > 0)
    metrics, peak = measure(a, b) or (None, 0.0)
    if kinds <= set("biu") and (x.scale, x.zero_point) == (y.scale, y.zero_point):
        count = steps = 0
        for p, q in pairs(a, b):
            count += int(np.count_nonzero(p != q))
            gaps = np.maximum(p, q).astype(np.uint64) - np.minimum(p, q).astype(np.uint64)
            steps = max(steps, int(gaps.max()))
        return Difference(count, count > 0, steps, metrics)
    count = misplaced = 0
    for p, q in ((real(a, p), real(b, q)) for p, q in pairs(a, b)):
        unequal = (p != q) & ~(np.isnan(p) & np.isnan(q))
        count += int(np.count_nonzero(unequal))
        misplaced += int(np.count_nonzero(unequal & ~(np.isfinite(p) & np.isfinite(q))))
    if misplaced or metrics is None:
        note = f"NaN or Inf differ in {misplaced} places" if misplaced else ""
        return Difference(count, misplaced > 0, None, metrics, note)
    if step := max(x.scale or 0, y.scale or 0):
        # The distance is 0 by definition if the reference is next to nothing.
        far = not 0 < metrics.relative_euclidean_distance <= tolerances.quantised
        beyond = far and metrics.max_absolute_error > step
    else:
        beyond = metrics.max_absolute_error > tolerances.floats * peak
    return Difference(count, beyond, None, metrics)
