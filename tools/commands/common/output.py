"""Writing a command's files so that they appear whole or not at all, on a full disk too."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from inferd.sdk import InvalidInput


def refuse_overwrite(written: Iterable[Path | None], read: Iterable[Path | str | None]) -> None:
    """Of the files that a command is given, none may be on both sides."""
    sources = list(filter(os.path.isfile, filter(None, read)))
    for path in filter(os.path.isfile, filter(None, written)):
        if any(map(path.samefile, sources)):
            raise InvalidInput(f"writing {path} would overwrite a file that the command reads")


@contextmanager
def whole(path: Path) -> Iterator[BinaryIO]:
    """A draft beside `path`, which takes its place if the block ends without an error.

    A link is followed, and a file that is replaced keeps its mode. A pipe or a device, such as
    /dev/stdout, is written directly. An `OSError` becomes an `InvalidInput` that names the file.
    """
    with naming(path):
        if path.exists() and not path.is_file():
            with path.open("wb") as stream:
                yield stream
            return
        place = Path(os.path.realpath(path))
        draft = place.with_name(f".inferd-{secrets.token_hex(6)}.part")
        file = draft.open("x+b")  # with "xb", numpy.save goes around it, and hides a full disk
        try:
            with file:
                if place.exists():
                    shutil.copymode(place, draft)
                yield file
                _sync(file)
            draft.replace(place)
        finally:
            draft.unlink(missing_ok=True)


def write_files(files: Mapping[Path, bytes]) -> None:
    """Files that belong together, such as a header and its library. All are written first."""
    with ExitStack() as drafts:
        for path, data in files.items():
            with naming(path):
                path.parent.mkdir(parents=True, exist_ok=True)
            file = drafts.enter_context(whole(path))
            file.write(data)
            if path.is_file() or not path.exists():
                _sync(file)


def _sync(file: BinaryIO) -> None:
    """Some file systems say only now that they are full."""
    file.flush()
    os.fsync(file.fileno())


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `InvalidInput` that names what could not be written."""
    try:
        yield
    except OSError as error:
        raise InvalidInput(f"cannot write {path}: {error.strerror or error}") from None
