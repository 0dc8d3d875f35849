"""Giving back the pages of a model's file that only loading has needed."""

import ctypes
import gc
import mmap
import os
import threading
from pathlib import Path

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


def release_pages(file: Path) -> None:
    """Take the file's pages out of this process. Its mappings stay, so a run can read them again.

    A runtime has copied most weights into a layout of its own by the time that it has loaded.
    """
    if threading.active_count() > 1:
        gc.collect()  # or another thread's collection might free a mapping that is listed here
    name = b" " + os.fsencode(file.resolve())
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, permissions, _ = line.split(maxsplit=2)
        if line.endswith(name) and permissions == b"r--s":  # a private one may have changes
            start, end = (int(each, 16) for each in span.split(b"-"))
            _madvise(start, end - start, mmap.MADV_DONTNEED)
