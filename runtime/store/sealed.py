"""Sealed copies of files. `snapshot` says what they are for."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, NamedTuple

from inferd.ipc.segment import physical_memory

_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SEAL


class SealedFile(NamedTuple):
    fd: int
    sha256: str


def take(path: str) -> SealedFile:
    found = Path(path).stat()
    if not stat.S_ISREG(found.st_mode):
        raise OSError(errno.EINVAL, "It is not a file", path)
    if found.st_size > physical_memory() // 2:
        raise OSError(errno.EFBIG, "It is larger than half of the machine's memory", path)
    with Path(path).open("rb") as source, blank() as copy:
        shutil.copyfileobj(source, copy)
        return _seal(copy)


def hold(chunks: Iterable[bytes | memoryview]) -> SealedFile:
    with blank() as copy:
        copy.writelines(chunks)
        return _seal(copy)


def blank() -> BinaryIO:
    return os.fdopen(os.memfd_create("inferd-model", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "wb")


def _seal(copy: BinaryIO) -> SealedFile:
    copy.flush()
    fcntl.fcntl(copy, fcntl.F_ADD_SEALS, _SEALS)
    sha256 = digest(path_of(copy.fileno()))
    return SealedFile(os.dup(copy.fileno()), sha256)


def path_of(fd: int) -> Path:
    return Path(f"/proc/self/fd/{fd}")


def digest(path: Path) -> str:
    import hashlib  # it loads OpenSSL, which a worker that starts from a snapshot does without

    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def digest_if_any(path: str) -> str | None:
    try:
        return digest(Path(path)) if Path(path).is_file() else None
    except OSError:
        return None
