"""ONNX models: the frameworks that read them, and ONNX Runtime as their backend."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from inferd.plugins.formats.files import contents
from inferd.plugins.onnx import description, metadata, ort, reader, weights
from inferd.plugins.onnx.kernel import OnnxKernel
from inferd.plugins.onnx.session import library
from inferd.sdk.kinds import (
    Backend,
    Framework,
    Graph,
    Kernel,
    LoadFailed,
    Node,
    Target,
    register_backend,
    register_framework,
)
from inferd.sdk.metadata import Metadata


@register_framework(name="onnx", api="1.0")
class Onnx(Framework):
    """Reads ONNX models, each of which goes to one backend whole."""

    def read(self, path: Path) -> Graph:
        """Only the operators. The backend describes the tensors."""
        with reader.reading():
            messages = reader.nodes(contents(path))
            nodes = [reader.describe(index, each) for index, each in enumerate(messages)]
        return Graph("onnx", path, nodes, (), ())

    def metadata(self, path: Path) -> Metadata:
        return metadata.read(path)

    def describe(self, path: Path) -> Mapping[str, Any]:
        return description.of_onnx(contents(path))

    def parts(self, path: Path, source: Path) -> Iterable[Path]:
        with reader.reading():
            pieces = weights.with_weights(path, source) or ()
            compiled = weights.precompiled(contents(path))
        files = {each.file for each in pieces if isinstance(each, weights.Outside)}
        return sorted(files | {weights.beside(source, name) for name in compiled})

    def gather(self, path: Path, source: Path) -> Iterable[bytes | memoryview] | None:
        with reader.reading():
            pieces = weights.with_weights(path, source)
        fits = pieces and sum(map(len, pieces)) <= weights.MAX_SIZE
        return weights.chunks(pieces) if pieces and fits else None


@register_framework(name="ort", api="1.0")
class Ort(Framework):
    """Reads models in ONNX Runtime's own format."""

    def read(self, path: Path) -> Graph:
        with reader.reading():
            return Graph("ort", path, ort.nodes(contents(path)), (), ())

    def describe(self, path: Path) -> Mapping[str, Any]:
        return description.of_ort(contents(path))


@register_backend(name="onnxruntime", api="1.0")
class OnnxRuntime(Backend):
    """ONNX Runtime, on the CPU or with the engine's providers."""

    frameworks = ("onnx", "ort")

    @classmethod
    def init(cls) -> Mapping[str, str]:
        return {"onnxruntime": library().__version__}

    def score(self, node: Node, target: Target) -> int | None:
        return 100

    def load(self, graph: Graph, target: Target) -> Kernel:
        if target.delegate:
            raise LoadFailed("a `delegate` is for TFLite models")
        return OnnxKernel(graph, target)
