"""Files that exist only in this process's memory, for libraries that want a path."""

import os
import shutil
from functools import cache
from pathlib import Path
from typing import BinaryIO


def blank() -> BinaryIO:
    return os.fdopen(os.memfd_create("inferd-model"), "wb")


def path_of(fd: int) -> Path:
    return Path(f"/proc/self/fd/{fd}")


@cache
def executable(path: Path) -> Path:
    """Give a path whose bytes may be mapped as code, even if the file is on a `noexec` mount."""
    if not os.statvfs(path).f_flag & os.ST_NOEXEC:
        return path
    with path.open("rb") as source, blank() as copy:
        shutil.copyfileobj(source, copy)
        return path_of(os.dup(copy.fileno()))
