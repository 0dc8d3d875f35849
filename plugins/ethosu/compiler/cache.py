"""Compiled models on disk.

An entry is one file, named after its key: the SHA-256 of its key and body, then the body, which
is MessagePack. It appears by a rename. Whatever fails the checksum, as after a power cut, counts as
absent, so nothing is synced. An entry's modification time is its last use.
"""

import hashlib
import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

from inferd.sdk.kinds import Files

FORMAT = 1  # part of every key, so another format's entries are never read, and age out

log = logging.getLogger("inferd")


def key_of(model: bytes, *settings: object) -> str:
    digest = hashlib.sha256(msgspec.msgpack.encode((FORMAT, settings), order="sorted"))
    digest.update(model)
    return digest.hexdigest()


class Cache:
    """Several workers may share the folder. Its files take at most `limit` bytes together."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder = folder
        self._limit = limit

    def get(self, key: str) -> Files | None:
        path = self._folder / key
        try:
            entry = memoryview(path.read_bytes())
        except OSError:
            return None
        if entry[:32] != _checksum(key, entry[32:]):
            log.warning("%s is damaged, and will be compiled again", path)
            return None
        with suppress(OSError):  # a read-only cache still serves
            os.utime(path)
        return msgspec.msgpack.decode(entry[32:], type=dict[str, bytes])

    def put(self, key: str, files: Files) -> None:
        """A cache that cannot be written costs time, and fails no compilation."""
        body = msgspec.msgpack.encode(files)
        entry = _checksum(key, body) + body
        if len(entry) > self._limit:
            return
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._trim(self._limit - len(entry))
            self._write(key, entry)
            self._trim(self._limit)  # another worker may have filled the same room
        except OSError as error:
            log.warning("cannot write to the cache %s: %s", self._folder, error.strerror)

    def _write(self, key: str, entry: bytes) -> None:
        descriptor, draft = tempfile.mkstemp(".part", dir=self._folder)
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(entry)
            Path(draft).replace(self._folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)

    def _trim(self, room: int) -> None:
        """Keep the newest files that fit. The draft of a killed worker ages out with the rest."""
        files = []
        for path in self._folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        for _, size, path in sorted(files, reverse=True):
            room -= size
            if room < 0:
                path.unlink(missing_ok=True)


def _checksum(key: str, body: bytes | memoryview) -> bytes:
    digest = hashlib.sha256(key.encode())
    digest.update(body)
    return digest.digest()
