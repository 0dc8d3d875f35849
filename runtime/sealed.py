"""Sealed copies of models.

A model file can be overwritten at any time, with anything. So the first worker loads a copy, and
once that has worked the service keeps it for all later workers.
"""

import fcntl
import os
import shutil
from pathlib import Path
from typing import NamedTuple

from inferd.ipc.errors import LoadFailed

_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SEAL

Stamp = tuple[str, int, int]


class SealedFile(NamedTuple):
    fd: int
    sha256: str


def take(model: str) -> SealedFile:
    if not Path(model).is_file():
        raise LoadFailed(f"the model {model} is not a file")
    fd = os.memfd_create("inferd-model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        with Path(model).open("rb") as source, os.fdopen(fd, "wb", closefd=False) as copy:
            shutil.copyfileobj(source, copy)
    except OSError as error:
        raise LoadFailed(f"cannot read the model {model}: {error.strerror}") from None
    fcntl.fcntl(fd, fcntl.F_ADD_SEALS, _SEALS)
    return SealedFile(fd, digest(path_of(fd)))


def path_of(fd: int) -> Path:
    return Path(f"/proc/self/fd/{fd}")


def digest(path: Path) -> str:
    import hashlib  # it loads OpenSSL, which a worker with no model does without

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(file: str) -> Stamp:
    """Enough to tell whether a plugin's file has changed."""
    try:
        found = Path(file).stat()
    except OSError:
        return file, 0, 0
    return file, found.st_mtime_ns, found.st_size
