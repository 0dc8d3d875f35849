"""Reading and comparing what files and folders hold."""

import errno
import math
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO

CHUNK = 2**18  # small enough to stay in the CPU's cache between reading and hashing
LARGE = 2**22  # a larger file that has no copy is known by its size and times
_BY_TIMES = "size and times: "

# The module that hashlib falls back on. Python 3.12 has renamed it, and a build may leave it out.
_own = import_module(next(filter(find_spec, ("_sha2", "_sha256", "hashlib"))))


def open_file(path: str | Path) -> BinaryIO:
    """Open a regular file. A pipe or a device might never end."""
    if not stat.S_ISREG(Path(path).stat().st_mode):
        raise OSError(errno.EINVAL, "It is not a file", str(path))
    return Path(path).open("rb")


def chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK), b"")


def digest(pieces: Iterable[bytes | memoryview], size: float = math.inf) -> str:
    """Give the SHA-256. `size` is that of all the pieces, if it is known.

    OpenSSL is several times as fast as Python's own code, but keeps 3 MB for as long as the process
    lives. So only a large file loads it.
    """
    total = (_own if size <= LARGE else import_module("hashlib")).sha256()
    for piece in pieces:
        total.update(piece)
    return str(total.hexdigest())


def digest_if_any(path: str | Path) -> str | None:
    try:
        with open_file(path) as file:
            return digest(chunks(file), os.fstat(file.fileno()).st_size)
    except OSError:
        return None


def fingerprint(path: str) -> str | None:
    """Give a text that changes when the file does, without reading a large file."""
    try:
        found = Path(path).stat()
    except OSError:
        return None
    if found.st_size <= LARGE:
        return digest_if_any(path)
    # No program can set the ctime, so it moves even where an image fixes every mtime.
    return f"{_BY_TIMES}{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


def matches(path: str, known: str | None) -> bool:
    """Say whether a file still has this digest or fingerprint, or is still missing."""
    by_times = known is None or known.startswith(_BY_TIMES)
    return known == (fingerprint(path) if by_times else digest_if_any(path))


def same_bytes(one: str | Path, other: str | Path) -> bool:
    """Compare up to the first difference. `filecmp` would remember answers by size and time."""
    try:
        with open_file(one) as first, open_file(other) as second:
            if Path(one).stat().st_size != Path(other).stat().st_size:
                return False
            return all(piece == second.read(CHUNK) for piece in chunks(first))
    except OSError:
        return False


def listing(folder: str, but: Iterable[Path] = ()) -> list[str]:
    """List the files at any depth, through links as in a download cache, but not in a circle."""

    def walk(here: Path, above: frozenset[Path]) -> Iterator[Path]:
        if (real := here.resolve()) not in above:
            for each in here.iterdir():
                if each.is_dir():
                    yield from walk(each, above | {real})
                elif each.is_file():
                    yield each

    files = walk(Path(folder), frozenset(each.resolve() for each in but))
    return sorted(str(each.relative_to(folder)) for each in files)


def digest_of_folder(files: Mapping[str, str | None]) -> str:
    """Hash the lines that `sha256sum` would print for these files."""
    lines = "".join(f"{sha256}  ./{name}\n" for name, sha256 in files.items()).encode()
    return digest([lines], len(lines))
