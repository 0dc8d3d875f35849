"""The private memory of this process."""

import mmap
import os
from pathlib import Path

STATM = Path("/proc/self/statm")


def private_memory(statm: int | None = None) -> int:
    """Resident bytes that no file backs. A caller that asks often keeps `STATM` open."""
    text = STATM.read_bytes() if statm is None else os.pread(statm, 128, 0)
    _, resident, shared = map(int, text.split()[:3])
    return (resident - shared) * mmap.PAGESIZE
