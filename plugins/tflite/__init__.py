"""TFLite models: the framework that reads and cuts them. `litert` has the backends."""

from pathlib import Path
from typing import BinaryIO

from inferd.plugins.tflite import cutter, reader
from inferd.sdk.kinds import Framework, Graph, register_framework


@register_framework(name="tflite", api="1.0")
class TfLite(Framework):
    """Reads TFLite models, and cuts them between backends."""

    def read(self, path: Path) -> Graph:
        return reader.parse(reader.contents(path), path)

    def cut(self, whole: Graph, part: Graph, file: BinaryIO) -> None:
        cutter.write(whole, part, file)
