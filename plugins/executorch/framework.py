"""The framework that reads and cuts `.pte` files. `backends` run them."""

from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

from inferd.plugins.executorch import cutter, reader
from inferd.plugins.executorch.files import Program, reading
from inferd.plugins.formats.files import contents
from inferd.sdk.kinds import Framework, Graph, register_framework


@register_framework(name="pte", api="1.0")
class Pte(Framework):
    """Reads ExecuTorch's programs, and cuts them between an NPU and the CPU."""

    _signature: str | None = None

    def select(self, path: Path, signature: str | None) -> None:
        """The runtime takes a method by its name, so the file need not be written again."""
        self._signature = signature

    def read(self, path: Path) -> Graph:
        return reader.read(path, self._signature)

    def parts(self, path: Path, source: Path) -> Iterable[Path]:
        with reading():
            return list(reader.data_files(Program(contents(path)), source))

    def cut(self, whole: Graph, part: Graph, file: BinaryIO) -> None:
        assert isinstance(whole, reader.Method) and isinstance(part, reader.Method)
        cutter.write(whole, part, file)
