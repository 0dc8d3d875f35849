"""TFLite models: the framework that reads and cuts them. `litert` has the backends."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from inferd.plugins.formats.files import contents
from inferd.plugins.formats.flat import Table
from inferd.plugins.tflite import cutter, description, metadata, reader
from inferd.sdk.kinds import Framework, Graph, LoadFailed, register_framework
from inferd.sdk.metadata import Metadata


@register_framework(name="tflite", api="1.0")
class TfLite(Framework):
    """Reads TFLite models, and cuts them between backends."""

    def read(self, path: Path) -> Graph:
        return reader.read(path)

    def select(self, path: Path, signature: str | None) -> Iterable[bytes | memoryview] | None:
        """By default `serving_default`, or the only one, or else the main subgraph."""
        data = contents(path)
        with reader.reading(data):
            model = Table.root(data)
            known, main = reader.signatures(model), reader.main_signature(model)
            if signature is None:
                signature = description.default_signature(model)
            elif signature not in known:
                raise LoadFailed(f"it has no signature {signature!r}, but {list(known) or 'none'}")
            chosen = known.get(signature)
            if chosen is None or (main and main.position == chosen.position):
                return None
            return cutter.front_for(model, chosen), data

    def metadata(self, path: Path) -> Metadata:
        return metadata.read(path)

    def describe(self, path: Path) -> Mapping[str, Any]:
        return description.describe(Table.root(contents(path)))

    def cut(self, whole: Graph, part: Graph, file: BinaryIO) -> None:
        cutter.write(whole, part, file)
