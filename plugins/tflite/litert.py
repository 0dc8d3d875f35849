"""LiteRT as two backends: with XNNPACK or the engine's delegate, and with its reference kernels.

LiteRT owns the memory of its tensors, so each input is copied in once and each output out once.
It reuses that memory within a run, so layers come from a second run, of a copy of the model in
which every tensor is an output.
"""

import importlib
import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Table
from inferd.plugins.runtimes import one_line, spelled
from inferd.plugins.tflite import cutter, reader, timing, types
from inferd.sdk import InvalidInput
from inferd.sdk.extras import require
from inferd.sdk.kinds import (
    Backend,
    Empty,
    Graph,
    Kernel,
    Layer,
    LoadFailed,
    Node,
    Profile,
    Target,
    Tensor,
    register_backend,
)
from inferd.sdk.plugin import string_array

_COPIED_ANYWAY = 4096  # a smaller output travels inside its message
_XNNPACK = "litert-xnnpack"
_LARGER_SIZES, _MOST_ELEMENTS = (64, 1024, 16384), 2**24  # to try for free dimensions

_shape_of = attrgetter("shape")


def library() -> Any:
    """A board's vendor often supplies the older `tflite_runtime`, built for its delegate."""
    try:
        return require("ai_edge_litert.interpreter", "tflite")
    except LoadFailed:
        with suppress(ImportError):
            return importlib.import_module("tflite_runtime.interpreter")
        raise


def _delegates(target: Target) -> bool:
    return bool(target.delegate) and not target.device.takes_delegate


@register_backend(name="litert", api="1.0")
class LiteRt(Backend):
    """LiteRT with XNNPACK, or with the engine's delegate."""

    frameworks = ("tflite",)

    @classmethod
    def init(cls) -> Mapping[str, str]:
        package = library().__package__
        return {package: getattr(sys.modules[package], "__version__", "unknown")}

    def score(self, node: Node, target: Target) -> int | None:
        if _delegates(target) and (not node.custom or node.operator == "ethos-u"):
            return 1000
        return 1 if node.custom else 100  # it has a few custom operators, and cannot list them

    def load(self, graph: Graph, target: Target) -> Kernel:
        delegates = []
        if _delegates(target):
            delegates.append(load_delegate(target.delegate, target.delegate_options))
        return _Interpreter(graph, _XNNPACK, delegates, num_threads=target.threads)


@register_backend(name="litert-reference", api="1.0")
class LiteRtReference(LiteRt):
    """LiteRT's reference kernels: slow, and the same on every CPU."""

    def score(self, node: Node, target: Target) -> int | None:
        return 0 if node.custom else 10

    def load(self, graph: Graph, target: Target) -> Kernel:
        resolver = library().OpResolverType.BUILTIN_REF
        settings = {"num_threads": 1, "experimental_op_resolver_type": resolver}
        return _Interpreter(graph, "litert-reference", [], **settings)


def load_delegate(file: str, options: Mapping[str, object]) -> Any:
    try:
        return library().load_delegate(file, spelled(options))
    except (OSError, AttributeError, ValueError) as error:
        raise LoadFailed(f"cannot load the delegate {file}: {one_line(error)}") from None


class _Interpreter(Kernel):
    """`kernels` names what `settings` select when there is no delegate."""

    def __init__(self, graph: Graph, kernels: str, delegates: list[Any], **settings: Any) -> None:
        types.check(graph)
        self._graph, self._kernels, self._settings = graph, kernels, settings
        self._delegated = bool(delegates)
        self._variables = {t.index for node in graph.nodes for t in node.inputs if t and t.variable}
        model = Table.root(contents(graph.path))
        self._inner_state = graph.stateful and reader.has_inner_state(model)
        self._packed = {t.index for t in graph.outputs if t.spec.dtype in types.PACKED}
        self._narrow = [
            (at, t.spec) for at, t in enumerate(graph.inputs) if t.spec.dtype in types.PACKED
        ]
        self._open(delegates)
        self._first = self._state = {} if delegates else self._read_variables()

    def _open(self, delegates: list[Any]) -> None:
        graph = self._graph
        try:
            interpreter = self._allocated(delegates)
            inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
        except (ValueError, RuntimeError) as error:
            raise LoadFailed(f"LiteRT says: {one_line(error)}") from None
        except SystemError as error:
            if not isinstance(error.__cause__, ImportError):  # it imports numpy's C API only now
                raise
            raise LoadFailed(
                f"{library().__package__} was not built for numpy {np.__version__}; "
                "run: pip install 'numpy<2'"
            ) from None
        self._interpreter, self._resized = interpreter, False
        self.inputs = [*map(types.spec, inputs, graph.inputs)]
        self.outputs = [*map(types.spec, outputs, graph.outputs)]
        self._indices = [detail["index"] for detail in inputs]
        self._stored_shapes = [tuple(each["shape"].tolist()) for each in inputs]
        self._shapes: list[tuple[int, ...]] | None = self._stored_shapes
        self._results = [
            (each["index"], None if spec.dtype == "bytes" else interpreter.tensor(each["index"]))
            for each, spec in zip(outputs, self.outputs, strict=True)
        ]
        # The outputs' indices, if none gains from being written straight into shared memory.
        sizes = [each["shape"].prod() * np.dtype(each["dtype"]).itemsize for each in outputs]
        small = all(0 < size <= _COPIED_ANYWAY for size in sizes) and not self._packed
        self._small = [each["index"] for each in outputs] if small else []

    def _allocated(self, delegates: list[Any]) -> Any:
        """A file stores 1 for each free size, which may be less than a model's window."""
        failures = []
        for shapes in [[], *([] if delegates else _larger_shapes(self._graph))]:
            interpreter = library().Interpreter(
                model_path=str(self._graph.path), experimental_delegates=delegates, **self._settings
            )
            try:
                for detail, shape in zip(interpreter.get_input_details(), shapes, strict=False):
                    interpreter.resize_tensor_input(detail["index"], shape)
                interpreter.allocate_tensors()
            except RuntimeError as error:
                failures.append(str(error))
            else:
                return interpreter
        raise RuntimeError(failures[0])

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        interpreter = self._interpreter
        shapes = [*map(_shape_of, inputs)]
        if shapes != self._shapes:
            self._resize(shapes)
        if self._narrow:
            types.check_ranges(self._narrow, inputs)
        try:
            for index, array in zip(self._indices, inputs):  # noqa: B905
                interpreter.set_tensor(index, array)
            interpreter.invoke()
        except (ValueError, RuntimeError) as error:
            if self._delegated:  # then the device may be at fault
                raise
            raise InvalidInput(f"the model cannot run on these inputs: {one_line(error)}") from None
        if self._small:
            try:
                return [*map(interpreter.get_tensor, self._small)]
            except ValueError:  # one is empty this time
                pass
        return [self._copy_out(index, view_of, empty) for index, view_of in self._results]

    def reset(self) -> bool:
        """`reset_all_variables` would fail on the variables of a signature that has not run."""
        if not self._graph.stateful:
            return True
        if self._shapes is None or self._delegated or self._inner_state:
            return False
        self._write_variables(self._first)
        return True

    def trim(self) -> None:
        """LiteRT's memory only grows, so this takes a new interpreter."""
        graph = self._graph
        given = any(None in (tensor.spec.shape or ()) for tensor in graph.inputs)
        made = any(None in (t.spec.shape or ()) for node in graph.nodes for t in node.outputs)
        if (self._resized or (made and not given)) and not (self._delegated or self._inner_state):
            self._save_variables()
            self._open([])
            self._write_variables(self._state)

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer] | None:
        """A second run would lack the state, and a delegate's device may serve only one user."""
        if self._graph.stateful or any(node.operator == "ethos-u" for node in self._graph.nodes):
            return None
        graph = self._graph
        made = _readable(graph, self._kernels == _XNNPACK)
        own = reader.read(graph.path)  # numbered as it is stored
        with cutter.in_memory(own, replace(own, outputs=made)) as exposed:
            second = _Interpreter(exposed, self._kernels, [], **self._settings)
        results, second._results, second._small = second._results, [], []  # the run copies none
        second.run(inputs, np.empty)
        values = dict(zip(graph.inputs, inputs, strict=True))
        for tensor, (index, view_of) in zip(made, results, strict=True):
            values[tensor] = (
                second._view(index, view_of) if view_of else second._copy_out(index, None, np.empty)
            )
        return _layers(graph, values, self._kernels)

    def profile(self, inputs: Sequence[Any]) -> Profile:
        if self._delegated:
            return Profile("LiteRT's Python interface cannot see inside a delegate.")

        def load(part: Graph) -> timing.Loaded:
            alone = _Interpreter(part, self._kernels, [], **self._settings)
            return alone, alone._interpreter.invoke

        return timing.profile(self._graph.path, inputs, load)

    def _resize(self, shapes: list[tuple[int, ...]]) -> None:
        interpreter = self._interpreter
        self._save_variables()  # allocating sets them to zero
        self._small, self._resized = [], True
        self._shapes = None  # a resize that fails leaves no shape allocated
        try:
            for index, shape in zip(self._indices, shapes, strict=True):
                interpreter.resize_tensor_input(index, shape)
            interpreter.allocate_tensors()
            self._write_variables(self._state)
            if self._delegated and shapes != self._stored_shapes:
                self._check_delegate(shapes)
        except (ValueError, RuntimeError) as error:
            problem = one_line(error)
            raise InvalidInput(f"the model cannot take the shapes {shapes}: {problem}") from None
        self._shapes = shapes

    def _save_variables(self) -> None:
        if self._shapes is not None:
            self._state = self._read_variables()

    def _read_variables(self) -> dict[int, NDArray[Any]]:
        return {index: self._interpreter.get_tensor(index) for index in self._variables}

    def _write_variables(self, values: Mapping[int, NDArray[Any]]) -> None:
        for index, value in values.items():
            self._interpreter.set_tensor(index, value)

    def _check_delegate(self, shapes: list[tuple[int, ...]]) -> None:
        """Some delegates take any shapes, and then compute on those that they were loaded with."""
        resolver = library().OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        plain = library().Interpreter(str(self._graph.path), experimental_op_resolver_type=resolver)
        with suppress(RuntimeError):  # from an operator that only the delegate has
            for index, shape in zip(self._indices, shapes, strict=True):
                plain.resize_tensor_input(index, shape)
            plain.allocate_tensors()
            if _output_shapes(plain) == _output_shapes(self._interpreter):
                return
        raise ValueError(f"its delegate computes only on {self._stored_shapes}")

    def _view(self, index: int, view_of: Any) -> NDArray[Any]:
        try:
            view: NDArray[Any] = view_of()
        except ValueError:  # a tensor that its operator has made empty has no memory to show
            details = self._interpreter.get_output_details()
            (detail, *_) = (each for each in details if each["index"] == index)
            if detail["shape"].all():
                raise
            return np.empty(detail["shape"], detail["dtype"])
        return view

    def _copy_out(self, index: int, view_of: Any, empty: Empty) -> NDArray[Any]:
        if view_of is None:  # strings, which come as Python objects
            return string_array(self._interpreter.get_tensor(index), bytes)
        if index in self._packed:
            return types.unpacked(self._view(index, view_of))
        # LiteRT refuses to run while a view of its memory exists, as one would in a traceback.
        view = self._view(index, view_of)
        if view.nbytes <= _COPIED_ANYWAY:
            return view.copy()
        shape, dtype = view.shape, view.dtype
        del view
        copy = empty(shape, dtype)
        copy[...] = view_of()
        return copy


def _larger_shapes(graph: Graph) -> Iterator[list[list[int]]]:
    """Give shapes for all inputs, with ever larger free sizes. A batch stays 1."""
    stated = [tensor.spec.shape or () for tensor in graph.inputs]
    single = [(1, *each[1:]) if each[1:] and each[0] is None else each for each in stated]
    for size in _LARGER_SIZES if any(None in shape for shape in single) else ():
        shapes = [[size if n is None else n for n in shape] for shape in single]
        if sum(map(math.prod, shapes)) <= _MOST_ELEMENTS:
            yield shapes


def _output_shapes(interpreter: Any) -> list[list[int]]:
    return [each["shape"].tolist() for each in interpreter.get_output_details()]


def _readable(graph: Graph, xnnpack: bool) -> list[Tensor]:
    """XNNPACK unpacks constants into memory of its own, and never writes their tensors."""
    hidden = reader.unpacking(graph) if xnnpack else set()
    made = [tensor for node in graph.nodes if node not in hidden for tensor in node.outputs]
    return [tensor for tensor in made if tensor.spec.dtype in types.PLAIN]


def _layers(graph: Graph, values: dict[Tensor, NDArray[Any]], kernels: str) -> Iterator[Layer]:
    for node in graph.nodes:
        taken = [(t.spec, values.get(t, _constant(t))) for t in node.inputs if t]
        inputs = [(spec, value) for spec, value in taken if value is not None]
        outputs = [(tensor.spec, values[tensor]) for tensor in node.outputs if tensor in values]
        yield Layer(node.name, node.operator, kernels, inputs, outputs)


def _constant(tensor: Tensor) -> NDArray[Any] | None:
    """Sparse, packed and string constants are stored in forms of their own."""
    with suppress(TypeError, ValueError):
        return tensor.value
    return None
