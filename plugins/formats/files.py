"""A model file's bytes, for the readers of every format."""

import mmap
from pathlib import Path


def contents(path: Path) -> memoryview:
    """Map the file, so that a reader touches only the pages that it needs."""
    with path.open("rb") as file:
        empty = not path.stat().st_size
        return memoryview(b"" if empty else mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
