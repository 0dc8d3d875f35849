"""Running a model in ONNX Runtime, which reads its inputs where they are."""

import platform
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.formats.files import contents
from inferd.plugins.onnx import ort, providers, reader, timing, weights
from inferd.plugins.onnx.session import CPU, library, open_session, options_for
from inferd.plugins.runtimes import one_line
from inferd.sdk import InvalidInput, LimitExceeded
from inferd.sdk.kinds import Empty, Graph, Kernel, Layer, LoadFailed, Profile, Target, TensorSpec
from inferd.sdk.plugin import string_array

_DTYPES = {"float": "float32", "double": "float64", "string": "str"}
_DTYPES |= {name: name for name in ("bool", "float16")}
_DTYPES |= {name: name for bits in (8, 16, 32, 64) for name in (f"int{bits}", f"uint{bits}")}

_WEIGHTS = "the model itself"  # the name under which its own bytes are lent as external data
_IN_PLACE = "session.use_external_initializer_file_buffers_directly"


class OnnxKernel(Kernel):
    lenient = True

    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target = graph, target
        self._data = data = contents(graph.path)
        self._tables: list[Any] = []  # lent to the session, as that data is
        self._is_ort = graph.framework == "ort"
        options = options_for(target, graph.path)
        with reader.reading():
            scalars = ort.scalars(data) if self._is_ort else reader.scalars(data)
            outside = None if self._is_ort else weights.with_weights(graph.path, graph.path)
            # ONNX Runtime keeps a model's bytes, but only with them takes a folder of weights.
            model = graph.path.read_bytes() if outside else self._model(options)
        target = providers.with_own_caches(target, weights.chunks(outside or [data]))
        self._session = session = open_session(model, options, target)
        with reader.reading():  # a name may not be UTF-8
            self.inputs = [_spec(each, scalars) for each in session.get_inputs()]
            self.outputs = [_spec(each, scalars) for each in session.get_outputs()]
            self.optional = [a.name for a in session.get_inputs() if a.type.startswith("optional(")]
            defaults = session.get_overridable_initializers()
            self.defaults = [_spec(each, scalars) for each in defaults if _is_array(each.type)]
        self._names = [spec.name for spec in (*self.inputs, *self.defaults)]
        self._output_names = [spec.name for spec in self.outputs]
        plain_in, self._numbers_out = (
            all(spec.dtype not in ("str", "object") for spec in side)
            for side in (self.inputs, self.outputs)
        )
        self._numbers_in = plain_in and not self.optional and not self.defaults
        errors = library().capi.onnxruntime_pybind11_state
        self._refusals = (
            *(errors.InvalidArgument, errors.Fail, errors.RuntimeException, errors.NotImplemented),
            *(RuntimeError, ValueError, TypeError),
        )

    def _model(self, options: Any) -> bytes | Path:
        """What to load. `options` learn where the rest of it is."""
        path = self._graph.path
        if self._is_ort:
            options.add_session_config_entry("session.load_model_format", "ORT")
            return path
        lend = getattr(options, "add_external_initializers_from_files_in_memory", None)
        on_cpu = set(self._target.providers) <= {CPU}
        if not (lend and on_cpu and (small := weights.without_weights(self._data, _WEIGHTS))):
            return path
        lend([_WEIGHTS], [self._data], [len(self._data)])
        options.add_session_config_entry(_IN_PLACE, "1")
        # It would copy what protobuf has left unaligned. These CPUs read from any address.
        if platform.machine() in ("x86_64", "aarch64") and sys.maxsize > 2**32:
            for name, table in weights.unaligned_tables(self._data).items():
                self._tables.append(library().OrtValue.ortvalue_from_numpy(table))
                options.add_initializer(name, self._tables[-1])
        return small

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        try:
            names = self._names
            fed = dict(zip(names, inputs)) if self._numbers_in else self._fed(inputs)  # noqa: B905
            outputs: list[NDArray[Any]] = self._session.run(self._output_names, fed)
        except self._refusals as error:  # the model has loaded, and has no state to blame
            text = one_line(error)
            if "Failed to allocate memory" in text or "bad_alloc" in text:
                raise LimitExceeded(f"the worker has no memory for these inputs: {text}") from None
            raise InvalidInput(f"the model cannot run on these inputs: {text}") from None
        return outputs if self._numbers_out else list(map(_portable, outputs))

    def trim(self) -> None:
        """The arena shrinks only at the end of a run, so this starts one that stops at once."""
        options, binding = library().RunOptions(), self._session.io_binding()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        options.terminate, options.log_severity_level = True, 4
        binding.bind_output(self._output_names[0])
        with suppress(*self._refusals):
            self._session.run_with_iobinding(binding, options)

    def layers(self, inputs: Sequence[Any]) -> Iterator[Layer] | None:
        return None if self._is_ort else self._layers(inputs)

    def profile(self, inputs: Sequence[Any]) -> Profile:
        """Only a new session can have the profiler on."""

        def start(settings: Mapping[str, str | bool]) -> timing.Started:
            options = {**self._target.session_options, **settings}
            second = OnnxKernel(self._graph, self._target.changed(session_options=options))
            return lambda: second.run(inputs, np.empty), second._session.end_profiling

        return timing.profile(start)

    def _fed(self, inputs: Sequence[Any]) -> dict[str, Any]:
        given = zip(self._names, inputs, strict=False)
        return {
            name: _native(value)
            for at, (name, value) in enumerate(given)
            if value is not None or at < len(self.inputs or ())
        }

    def _layers(self, inputs: Sequence[Any]) -> Iterator[Layer]:
        """From a second run, with no operators fused and with every tensor as an output."""
        model = self._graph.path.read_bytes()
        ends = [
            (reader.names(each, reader.INPUT), reader.names(each, reader.OUTPUT))
            for each in reader.nodes(memoryview(model))
        ]
        shown = {spec.name for spec in self.outputs or ()}
        hidden = [name for _, made in ends for name in made if name not in shown]
        plain = self._target.changed(
            providers=(), provider_library=None, provider_device=None, session_options={}
        )
        options, fed = options_for(plain, self._graph.path), self._fed(inputs)
        options.graph_optimization_level = library().GraphOptimizationLevel.ORT_DISABLE_ALL
        second = open_session(reader.with_outputs(model, hidden), options, plain)
        names = [each.name for each in second.get_outputs() if _is_array(each.type)]
        results = map(_portable, second.run(names, fed))
        values = {
            name: (TensorSpec(name, value.dtype.name, value.shape), value)
            for name, value in zip([*fed, *names], [*fed.values(), *results], strict=True)
            if isinstance(value, np.ndarray)
        }
        for node, sides in zip(self._graph.nodes, ends, strict=True):
            taken, made = ([values[name] for name in side if name in values] for side in sides)
            yield Layer(node.name, node.operator, "onnxruntime-unoptimised", taken, made)


def _native(value: Any) -> Any:
    """ONNX Runtime would end a numpy string at its first zero, and takes no note of byte order."""
    if type(value) is not np.ndarray:
        return list(map(_native, value)) if type(value) is list else value
    if value.dtype.kind == "U":
        return value.astype(object)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def _portable(output: Any) -> Any:
    """Strings come as Python objects. Sequences and maps go on as lists and dicts."""
    if isinstance(output, list):  # whose items are of one type
        return output if output and type(output[0]) is dict else list(map(_portable, output))
    is_text = isinstance(output, np.ndarray) and output.dtype == object
    return string_array(output, str) if is_text else output


def _is_array(kind: str) -> bool:
    return kind.startswith("tensor(") and kind[len("tensor(") : -1] in _DTYPES


def _spec(argument: Any, scalars: Collection[str]) -> TensorSpec:
    name, kind = argument.name, argument.type
    for element in re.findall(r"tensor\((\w+)\)", kind):
        if element not in _DTYPES or "sparse" in kind:
            raise LoadFailed(f"tensor {name!r} has the type {kind}, which numpy lacks")
    if not (match := re.fullmatch(r"(?:optional\()?tensor\((\w+)\)\)?", kind)):
        return TensorSpec(name, "object", None)
    # ONNX Runtime shows a scalar and a tensor of unknown rank alike.
    shape = tuple(size if isinstance(size, int) else None for size in argument.shape)
    return TensorSpec(name, _DTYPES[match[1]], shape if shape or name in scalars else None)
