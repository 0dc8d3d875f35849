"""ONNX Runtime's `InferenceSession`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from inferd.ipc.errors import InvalidInput
from inferd.ipc.messages import TensorSpec
from inferd.sdk.client import Client
from inferd.sdk.compat._served import Served, run, unsupported
from inferd.sdk.session import Session

_ELEMENTS = {"float32": "float", "float64": "double", "str": "string"}
_CPU = "CPUExecutionProvider"


@dataclass(frozen=True)
class NodeArg:
    """An input or output. A free dimension is its name, or None."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Stands in for `onnxruntime.InferenceSession`. It is safe across threads.

    The engine's settings decide how the model runs, so the runtime's other arguments are ignored.

    Args:
        path_or_bytes: The model. An engine must serve a file with the same content.
        client: By default it has one of its own, to the installed service.
    """

    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes,
        sess_options: object = None,
        providers: object = None,
        provider_options: object = None,
        *,
        client: Client | None = None,
        **ignored: object,
    ) -> None:
        if not isinstance(path_or_bytes, str | os.PathLike | bytes):
            raise TypeError(f"path_or_bytes cannot be of the type {type(path_or_bytes).__name__}")
        self._options = sess_options
        self._served = Served(path_or_bytes, client)
        self._file = self._served.description
        if self._file.get("format") != "onnx":
            self.close()
            raise InvalidInput("path_or_bytes is not an ONNX model")

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: object = None,
    ) -> list[Any]:
        """Give the named outputs, or all of them. The engine computes all in either case."""
        session = self._session()
        known = [spec.name for spec in session.outputs]
        if unknown := [name for name in output_names or () if name not in known]:
            raise InvalidInput(f"output_names has {unknown}; the outputs are {known}")
        if not isinstance(input_feed, Mapping):
            raise TypeError(f"input_feed is a dict by name, not {type(input_feed).__name__}")
        outputs = run(session, {name: _plain(value) for name, value in input_feed.items()})
        return [outputs[known.index(name)] for name in output_names] if output_names else outputs

    def get_inputs(self) -> list[NodeArg]:
        """List the inputs, without those whose values the model has."""
        return [*map(self._argument, self._session().inputs)]

    def get_outputs(self) -> list[NodeArg]:
        """List the outputs."""
        return [*map(self._argument, self._session().outputs)]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """List the inputs whose values the model has, and which `run` may replace."""
        values = self._file["values"]
        return [NodeArg(name, **values[name]) for name in self._file["overridable"]]

    def get_modelmeta(self) -> ModelMetadata:
        """Give what the file says of itself, such as `custom_metadata_map`."""
        about = self._file["about"]
        return ModelMetadata(**about | {"custom_metadata_map": {**about["custom_metadata_map"]}})

    def get_providers(self) -> list[str]:
        """Name the CPU's, since the caller's arrays are there wherever the model runs."""
        return [_CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {_CPU: {}}

    def get_session_options(self) -> object:
        return self._options

    def disable_fallback(self) -> None:
        pass  # no run falls back to another provider

    def close(self) -> None:
        """Release the engine now. Otherwise that happens when this object is dropped."""
        self._served.close()

    enable_fallback = unsupported("enable_fallback", "list the engine's `providers` in order")
    set_providers = unsupported("set_providers", "set the engine's `providers`")
    io_binding = unsupported("io_binding", "use `run`")
    run_with_iobinding = unsupported("run_with_iobinding", "use `run`")
    run_with_ort_values = unsupported("run_with_ort_values", "use `run`")
    run_async = unsupported("run_async", "call `run` on a thread")
    end_profiling = unsupported("end_profiling", "use `inferd profile`")

    def _session(self) -> Session:
        return self._served.session(lambda _: True)

    def _argument(self, spec: TensorSpec) -> NodeArg:
        """The engine knows the sizes that its runtime has inferred, and the file the names."""
        stated = self._file["values"].get(spec.name, {})
        kind = stated.get("type") or f"tensor({_ELEMENTS.get(spec.dtype, spec.dtype)})"
        sizes, names = spec.shape or (), dict(enumerate(stated.get("shape", ())))
        shape = [names.get(axis) if size is None else size for axis, size in enumerate(sizes)]
        return NodeArg(spec.name, kind, shape)


def _plain(value: Any) -> Any:
    """A program that still imports ONNX Runtime may feed its `OrtValue`."""
    return value.numpy() if type(value).__name__ == "OrtValue" else value
