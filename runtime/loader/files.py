"""A worker's files: taken from the disk for a new snapshot, or given by an accepted one."""

import builtins
import errno
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec

from inferd.ipc.errors import LoadFailed
from inferd.runtime import sealed
from inferd.runtime.sealed import SealedFile
from inferd.runtime.snapshot import CODE, Snapshot

# Gives the service's one copy of some content. A descriptor offers it, and is no longer ours.
Share = Callable[[str, int | None], int]


class Files:
    def __init__(self, accepted: Snapshot | None, share: Share) -> None:
        self.snapshot = accepted or Snapshot()
        self.is_new = accepted is None
        self._share: Share | None = share
        self._fds = {path: share(sha256, None) for path, sha256 in self.snapshot.copies.items()}
        self._code: dict[str, bytes] = {}
        if CODE in self._fds:
            self._code = msgspec.msgpack.decode(sealed.path_of(self._fds[CODE]).read_bytes())
            os.close(self._fds.pop(CODE))

    def accept(self, path: str, take: Callable[[str], SealedFile] = sealed.take) -> Path:
        """Where to read a file's accepted bytes. Raises `OSError`."""
        if path not in self._fds:
            if self._share is None:
                raise LoadFailed(f"{path} must be accepted while the plugin loads")
            if not self.is_new and self.snapshot.digests.get(path, "") is None:
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            self.snapshot.digests[path] = None
            fd, sha256 = take(path)
            self._fds[path] = self._share(sha256, fd)
            self.snapshot.digests[path] = self.snapshot.copies[path] = sha256
        return sealed.path_of(self._fds[path])

    def has_code(self, path: str) -> bool:
        return path in self._code

    def code(self, path: str) -> bytes:
        if path not in self._code:
            self._code[path] = Path(path).read_bytes()
        return self._code[path]

    def watch(self, path: str) -> None:
        """Have a reload compare a file that workers read from the disk."""
        if self.is_new and path not in self.snapshot.digests:
            self.snapshot.digests[path] = sealed.digest_if_any(path)

    @contextmanager
    def watching(self, except_in: Sequence[str]) -> Iterator[None]:
        """Watch the files that Python code opens meanwhile, unless it also writes to them.

        They are not replaced with copies, since one may hold state that the plugin saves later.
        An audit hook would see more, but it stays for good and every request would pay for it.
        """
        real, read, written = io.open, set[str](), set[str]()

        def noting(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            opened = real(file, mode, *arguments, **keywords)
            if io.open is noting and isinstance(file, str | Path):  # a module may keep this
                (written if set(mode) & set("wax+") else read).add(str(Path(file).absolute()))
            return opened

        builtins.open = io.open = noting if self.is_new else real
        try:
            yield
        finally:
            builtins.open = io.open = real
        others = tuple(f"{folder}/" for folder in ("/dev", "/proc", "/sys", *except_in))
        for path in read - written:
            if not path.startswith(others) and not path.endswith(".py") and Path(path).is_file():
                self.watch(path)

    def finish(self) -> Snapshot | None:
        """End the loading. Returns the snapshot, if it is a new one."""
        share, self._share = self._share, None
        if not self.is_new:
            return None
        self.is_new = False
        if share is not None and self._code:
            from hashlib import sha256

            digests = {path: sha256(text).hexdigest() for path, text in self._code.items()}
            self.snapshot.digests.update(digests)
            bundle = sealed.hold([msgspec.msgpack.encode(self._code, order="sorted")])
            os.close(share(bundle.sha256, bundle.fd))
            self.snapshot.copies[CODE] = bundle.sha256
        return self.snapshot
