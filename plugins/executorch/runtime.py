"""Running a method on ExecuTorch's own runtime, through its Python bindings."""

import ctypes
import threading
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from inferd.plugins.executorch.reader import CONTROL, VIEW, Method
from inferd.plugins.executorch.values import TYPES, Value
from inferd.plugins.runtimes import one_line
from inferd.sdk import InvalidInput
from inferd.sdk.extras import require
from inferd.sdk.kinds import Empty, Graph, Kernel, LoadFailed

_pool_lock = threading.Lock()
_pool_size = 0


def versions() -> dict[str, str]:
    _bindings()
    return {name: version(name) for name in ("executorch", "torch")}


def load(graph: Graph, threads: int) -> Kernel:
    assert isinstance(graph, Method)
    _check_support(graph)
    _size_pool(threads)
    return MethodKernel(graph)


@cache
def _bindings() -> Any:
    """The module behind `executorch.runtime`, which would import the whole exporter too."""
    require("torch", "executorch")  # whose libraries the module links against
    module = require("executorch.extension.pybindings._C", "executorch")
    # The bindings do not link the quantised kernels, which register themselves as they load.
    for library in Path(module.__file__).parents[2].glob("lib/libexecutorch_kernels_quantized.so"):
        ctypes.CDLL(str(library))
    return module


def _check_support(graph: Method) -> None:
    """The runtime itself would raise an error's number, and print the names."""
    bindings = _bindings()
    known = {VIEW, *CONTROL.values(), *bindings._get_operator_names()}
    known |= set(filter(bindings._is_available, {n.operator for n in graph.nodes if n.delegate}))
    if lacking := dict.fromkeys(
        each.operator for each in graph.nodes if each.operator not in known
    ):
        raise LoadFailed(f"ExecuTorch's runtime cannot run {', '.join(lacking)}")
    if len(graph.data_files) > 1:
        names = " and ".join(each.name for each in graph.data_files)
        raise LoadFailed(f"ExecuTorch's runtime takes one .ptd file, and it needs {names}")
    for end in (*graph.inputs, *graph.outputs):
        if end.spec.dtype not in TYPES.values():
            raise LoadFailed(f"{end.spec.name!r} has the type {end.spec.dtype}, unlike numpy")


def _size_pool(threads: int) -> None:
    """A process has one pool, and a loaded model keeps a pointer to it."""
    global _pool_size
    with _pool_lock:
        if not _pool_size:
            _bindings()._unsafe_reset_threadpool(threads)
            require("torch", "executorch").set_num_threads(threads)
            _pool_size = threads
    if threads != _pool_size:
        raise LoadFailed(f"ExecuTorch has threads = {_pool_size} in this process, not {threads}")


class MethodKernel(Kernel):
    def __init__(self, graph: Method) -> None:
        self._graph, self._torch, bindings = graph, require("torch", "executorch"), _bindings()
        try:
            self._program = bindings._load_program(
                str(graph.path),
                program_verification=bindings.Verification.InternalConsistency,
                data_path=next(map(str, graph.data_files), None),
            )
            self._method = self._program.load_method(graph.name)
        except RuntimeError as error:
            raise LoadFailed(f"ExecuTorch says: {one_line(error)}; the log has more") from None

    def run(self, inputs: Sequence[Any], empty: Empty) -> list[NDArray[Any]]:
        given = list(map(self._native, self._graph.inputs, inputs))
        try:
            outputs = self._method(given, clone_outputs=False)
        except RuntimeError as error:
            raise InvalidInput(
                f"the model cannot run on these inputs: {one_line(error)}; the log has more"
            ) from None
        results = []
        for value, output in zip(self._graph.outputs, outputs, strict=True):
            array = output.numpy() if value.is_tensor else np.asarray(output)
            results.append(empty(array.shape, value.spec.dtype))
            results[-1][...] = array
        return results

    def _native(self, value: Value, array: NDArray[Any]) -> Any:
        """A copy, in the order that the method expects. It may write to its inputs."""
        if not value.is_tensor:
            return array.item()
        if not value.is_fixed and any(map(int.__gt__, array.shape, value.bounds)):
            raise InvalidInput(
                f"input {value.spec.name!r} has the shape {array.shape}, and the model is "
                f"exported for at most {value.bounds}"
            )
        # Made by torch, since the runtime aborts on the strides of numpy's empty arrays.
        dtype = getattr(self._torch, value.spec.dtype)
        tensor = self._torch.empty_permuted(array.shape, value.order, dtype=dtype)
        tensor.numpy()[...] = array
        return tensor
