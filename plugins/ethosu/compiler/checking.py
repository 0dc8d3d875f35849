"""Comparing a build, on the emulator, with its source on LiteRT's reference kernels.

The two round a few operators differently, and over a whole model such steps add up until they hide
a fault. So the reference runs one operator at a time, and goes on from the emulator's value
wherever the emulator shows a layer that agrees. A layer that it does not show, because Vela has
fused it, is carried on three times: as it is, and nudged both ways. How far those drift apart is
what rounding can explain at the next layer that shows.

Layers are pieced together from Vela's database, which can mislead. A single layer that differs is
therefore believed only if it is an output, or if the next layer differs too.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.ethosu.compiler.forked import memory_file
from inferd.plugins.ethosu.device import variables
from inferd.plugins.ethosu.device.adapting import adapted, has_inner_parts
from inferd.plugins.ethosu.device.compiled import OPERATOR, shape_of
from inferd.plugins.ethosu.device.devices import Emulated
from inferd.plugins.ethosu.device.editor import Editor
from inferd.plugins.ethosu.device.kernel import Part
from inferd.plugins.ethosu.device.tracing import Origin
from inferd.plugins.tflite import cutter
from inferd.plugins.tflite.litert import LiteRtReference
from inferd.plugins.tflite.reader import parse
from inferd.sdk import InferdError, InvalidInput
from inferd.sdk.kinds import Graph, Kernel, Node, Target, Tensor
from inferd.sdk.npu import UNCHECKED, Compilation

Array = NDArray[Any]

# A sample covers this share of its type's range. Loud noise saturates many models.
_SPREADS = (1.0, 0.15)

# The steps by which an operator may differ, if not by one. LiteRT has its own arithmetic for these.
_STEPS = {"UNIDIRECTIONAL_SEQUENCE_LSTM": 12}

# These give the same bits on both sides, so that no nudge is needed where they do not show.
_EXACT = frozenset(
    """ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS MAXIMUM MAX_POOL_2D
    MINIMUM MIRROR_PAD PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RESHAPE RESIZE_NEAREST_NEIGHBOR SLICE
    SPLIT SPLIT_V SQUEEZE STRIDED_SLICE TILE TRANSPOSE UNPACK""".split()  # noqa: SIM905
)

_OUT_OF_BOUNDS = re.compile(r"it (reads|writes) bytes|lies outside the arena")


class _Diverges(Exception):
    pass


def with_names(source: bytes, graph: Graph) -> bytes | None:
    """A copy in which each layer can be found by its name. None if that holds for `source`."""
    made = [tensor for node in graph.nodes for tensor in node.outputs]
    names = Counter(tensor.spec.name for tensor in made)
    unclear = [t for t in made if not t.spec.name or names[t.spec.name] > 1]
    if set(unclear) <= set(graph.outputs):
        return None
    editor = Editor(source, additions=len(unclear))
    for tensor in unclear:
        editor.name_tensor(tensor.index, f"tensor {tensor.index}")
    return editor.finish()


def check(source: bytes, build: Compilation) -> tuple[bool, str]:
    """Whether the build may be used, and the verdict in words."""
    if has_inner_parts(build.model):
        return True, f"{UNCHECKED}: it has NPU parts in a loop, a branch or a second signature"
    try:
        with ExitStack() as files:
            device = Emulated()
            device.origin = Origin(parse(source), build)
            reference, compiled = _Model(source, files), _Model(build.model, files)
            for seed, spread in enumerate(_SPREADS):
                start = dict(_samples(reference, np.random.default_rng(seed), spread))
                shown = _emulate(compiled, device, start)
                layers = _Comparison(reference, shown).run(start)
    except _Diverges as error:
        return False, str(error)
    except InferdError as error:
        if _OUT_OF_BOUNDS.search(str(error)):
            return False, f"it does not keep to its memory: {error}"
        return True, f"{UNCHECKED}: {str(error)[:200]}"
    return True, f"agrees with the CPU in {layers} layers, on {len(_SPREADS)} random inputs"


class _Model:
    """Its state counts as further inputs and outputs. Their keys are the same on both sides."""

    def __init__(self, data: bytes, files: ExitStack) -> None:
        data = adapted(parse(data), data) or data
        file = files.enter_context(memory_file())
        file.write(data)
        file.flush()
        self.graph = graph = parse(data, Path(f"/proc/self/fd/{file.fileno()}"))
        state = {
            node.options: node.outputs[0]
            for node in graph.nodes
            if node.operator == variables.OPERATOR and node.options.startswith(b"declare")
        }
        self.inputs: dict[object, Tensor] = {**dict(enumerate(graph.inputs)), **state}  # type: ignore[dict-item]
        self.outputs: dict[object, Tensor] = {**dict(enumerate(graph.outputs)), **state}  # type: ignore[dict-item]

    def steps(self) -> Iterator[tuple[Node, list[Tensor], Sequence[Tensor]]]:
        """Each node, with what it reads and what it writes. An assignment writes its variable."""
        for node in self.graph.nodes:
            taken = [t for t in node.inputs if t and t.data is None and not t.variable]
            if node.operator != variables.OPERATOR:
                yield node, list(dict.fromkeys(taken)), node.outputs
            elif node.options == b"read":
                yield node, taken, node.outputs
            elif node.options == b"assign":
                yield node, taken[1:], taken[:1]

    def kernel(self, node: Node, taken: Sequence[Tensor], made: Sequence[Tensor]) -> Kernel:
        """One operator on the CPU."""
        if node.operator == variables.OPERATOR:
            return _Move(node, made[0])
        part = replace(self.graph, nodes=[node], inputs=taken, outputs=made)
        with cutter.in_memory(self.graph, part) as alone:
            return LiteRtReference().load(alone, cast(Target, None))  # it has no settings


@dataclass
class _Move(Kernel):
    """Reads or assigns a variable."""

    node: Node
    to: Tensor

    def run(self, inputs: Sequence[Any], empty: object) -> list[Array]:
        value = inputs[0] if inputs else cast(Tensor, self.node.inputs[1]).value
        return [np.asarray(value).reshape(shape_of(self.to))]


def _samples(
    model: _Model, random: np.random.Generator, spread: float
) -> Iterator[tuple[object, Array]]:
    """Plain 32-bit and 64-bit integers are most likely indices, for which zero is safe."""
    for key, tensor in model.inputs.items():
        spec, shape = tensor.spec, shape_of(tensor)
        if spec.dtype in ("int8", "uint8", "int16"):
            limits, zero = np.iinfo(spec.dtype), spec.zero_point
            values = random.uniform(limits.min - zero, limits.max - zero, shape)
            yield key, np.asarray(zero + spread * values).round().astype(spec.dtype)
        elif spec.dtype.startswith("float"):
            yield key, random.normal(0, 4 * spread, shape).astype(spec.dtype)
        elif spec.dtype in np.sctypeDict:
            yield key, np.zeros(shape, spec.dtype)
        else:
            raise InvalidInput(f"there are no random values of {spec.dtype}")


def _emulate(model: _Model, device: Emulated, start: Mapping[object, Array]) -> dict[object, Array]:
    """The layers that show, by name, and the outputs, by key."""
    if strange := model.inputs.keys() - start.keys():
        raise InvalidInput(f"its source has no {model.inputs[strange.pop()].spec.name!r}")
    values = {tensor: start[key] for key, tensor in model.inputs.items()}
    shown: dict[object, Array] = {}
    for node, taken, made in model.steps():
        if node.operator == OPERATOR:
            part, given = Part(node, model.graph, device), [*map(values.get, node.inputs)]  # type: ignore[arg-type]
            results: Sequence[Array] = part.run(given, np.empty)
            for layer in part.layers(given) or ():
                if not layer.part_of:
                    shown.update((spec.name, value) for spec, value in layer.outputs)
        else:
            results = model.kernel(node, taken, made).run([values[t] for t in taken], np.empty)
            shown.update((t.spec.name, values[t]) for t in taken if t.spec.name not in shown)
            shown.update(zip((t.spec.name for t in node.outputs), results, strict=False))
        values.update(zip(made, results, strict=True))
    return shown | {key: values[t] for key, t in model.outputs.items() if t in values}


@dataclass
class _Value:
    array: Array
    nudged: Sequence[Array] = ()  # none if the NPU has exactly `array`
    suspicion: str = ""  # how a layer before it differs
    unseen: Sequence[str] = ()  # the latest layers that led to it, and that do not show


class _Comparison:
    def __init__(self, model: _Model, shown: Mapping[object, Array]) -> None:
        self._model, self._random, self._agreed = model, np.random.default_rng(0), 0
        made = [tensor for node in model.graph.nodes for tensor in node.outputs]
        state = set(model.inputs.values())  # which has the name of a value that it takes
        names = Counter(tensor.spec.name for tensor in made if tensor not in state)
        self._layers = {
            tensor: shown[name]
            for tensor in made
            if (name := tensor.spec.name) and name in shown and names[name] == 1
            if tensor not in state
        }
        self._outputs = {t: shown[key] for key, t in model.outputs.items() if key in shown}

    def run(self, start: Mapping[object, Array]) -> int:
        """Returns the number of layers that agree."""
        values = {tensor: _Value(start[key]) for key, tensor in self._model.inputs.items()}
        steps = list(self._model.steps())
        last_writers = {tensor: node for node, _, made in steps for tensor in made}
        for node, taken, made in steps:
            given = [values[tensor] for tensor in taken]
            runs = [[each.array for each in given]]
            if any(each.nudged for each in given):
                runs += [[e.nudged[way] if e.nudged else e.array for e in given] for way in (0, 1)]
            kernel = self._model.kernel(node, taken, made)
            results = [_afresh(kernel, inputs) for inputs in runs]
            suspicion = next((each.suspicion for each in given if each.suspicion), "")
            unseen = [layer for each in given for layer in each.unseen][-3:]
            for tensor, (array, *nudged) in zip(made, zip(*results, strict=True), strict=True):
                final = tensor in self._outputs and last_writers[tensor] is node
                value = _Value(array, nudged, suspicion, unseen)
                values[tensor] = self._judge(node, tensor, value, final)
        return self._agreed

    def _judge(self, node: Node, tensor: Tensor, value: _Value, final: bool) -> _Value:
        """The value to go on with."""
        steps = _STEPS.get(node.operator, 1) if tensor.spec.scale else 0
        layer = f"{node.operator} {node.name!r}"
        found = self._outputs[tensor] if final else self._layers.get(tensor)
        if found is not None and value.array.dtype.kind in "biuf":
            difference = _difference(found, value, steps)
            if not difference:
                self._agreed += 1
                return _Value(found.reshape(value.array.shape))
            problem = f"{layer} {difference}"
            if value.unseen:
                problem += f", and takes in {', '.join(dict.fromkeys(value.unseen))}"
            if final or value.suspicion:
                raise _Diverges(value.suspicion or problem)
            value.suspicion = problem
        value.unseen = [*value.unseen, layer]
        if steps and node.operator not in _EXACT and value.array.dtype.kind in "iu":
            limits, dtype = np.iinfo(value.array.dtype), value.array.dtype
            nudge = self._random.choice([-steps, steps], value.array.shape)
            up, down = value.nudged or [value.array] * 2
            moved = up + nudge, down - nudge
            value.nudged = [np.clip(each, limits.min, limits.max).astype(dtype) for each in moved]
        return value


def _afresh(kernel: Kernel, inputs: Sequence[Array]) -> Sequence[Array]:
    results = kernel.run(inputs, np.empty)
    kernel.reset()
    return results


def _difference(found: Array, value: _Value, steps: int) -> str:
    """Nothing, if rounding explains it."""
    expected = value.array
    if found.size != expected.size:
        return f"has the shape {found.shape}, not {expected.shape}"

    def distance(other: Array) -> Array:
        with np.errstate(invalid="ignore"):  # between infinities
            gaps: Array = np.abs(other.reshape(-1).astype(float) - expected.reshape(-1))
        return np.nan_to_num(gaps)

    drifts = [distance(each).max(initial=0) for each in value.nudged if each.size == expected.size]
    errors = distance(found)
    wrong = np.count_nonzero(errors > steps + 2 * max(drifts, default=0))
    return f"differs in {wrong} of {errors.size} values, by up to {errors.max():g}" if wrong else ""
