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
from numpy.lib.npyio import DataSource

from inferd.ipc.errors import LoadFailed
from inferd.runtime.store import sealed
from inferd.runtime.store.sealed import SealedFile
from inferd.runtime.store.snapshot import CODE, Snapshot

# Gives the service's one copy of some content. A descriptor offers it, and is no longer ours.
Share = Callable[[str, int | None], int]
# Gives what to keep in the place of a file's copy, such as a model joined with its weights.
Complete = Callable[[SealedFile], SealedFile]


class Files:
    def __init__(self, accepted: Snapshot | None, share: Share) -> None:
        self.snapshot = accepted or Snapshot()
        self.is_new = accepted is None
        self._share, self._finished = share, False
        self._fds = {path: share(sha256, None) for path, sha256 in self.snapshot.copies.items()}
        self._code: dict[str, bytes] = {}
        if CODE in self._fds:
            self._code = msgspec.msgpack.decode(sealed.path_of(self._fds[CODE]).read_bytes())
            os.close(self._fds.pop(CODE))

    def accept(self, path: str, complete: Complete = lambda copy: copy) -> Path:
        """Where to read a file's accepted bytes. Raises `OSError`."""
        if path not in self._fds:
            if self._finished:
                raise LoadFailed(f"{path} must be accepted while the plugin loads")
            if self.was_missing(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            self.snapshot.digests[path] = None
            copy = sealed.take(path)
            self.snapshot.digests[path] = copy.sha256
            fd, sha256 = complete(copy)
            self._fds[path] = self._share(sha256, fd)
            self.snapshot.copies[path] = sha256
        return sealed.path_of(self._fds[path])

    def was_missing(self, path: str) -> bool:
        return not self.is_new and self.snapshot.digests.get(path, "") is None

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
    def watching(self, except_in: Sequence[str] = ()) -> Iterator[None]:
        """Watch the files that Python code opens meanwhile, unless it also writes to them.

        They are not replaced with copies, since one may hold state that the plugin saves later.
        An audit hook would see more, but it stays for good and every request would pay for it.
        """
        real, read, written = io.open, dict[str, str | None](), set[str]()
        real_numpy = DataSource.open  # behind `loadtxt`; it has kept the real `open` for itself
        others = tuple(f"{folder}/" for folder in ("/dev/fd", "/proc", "/sys", *except_in))

        def note(opened: Any, file: Any, mode: str) -> Any:
            if io.open is ours and isinstance(file, str | Path):  # a module may keep this
                path = str(Path(file).absolute())
                if set(mode) & set("wax+"):
                    written.add(path)
                elif not (path in read or path.startswith(others) or path.endswith(".py")):
                    read[path] = None  # since taking its digest opens it again
                    read[path] = sealed.digest_if_any(path)  # now, as it may change during the load
            return opened

        def noting(file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
            return note(real(file, mode, *arguments, **keywords), file, mode)

        def noting_numpy(source: Any, path: Any, mode: Any = "r", *more: Any, **named: Any) -> Any:
            return note(real_numpy(source, path, mode, *more, **named), path, mode)

        # Like the real `open`, it must not become a method when a class keeps it.
        ours: Any = staticmethod(noting) if self.is_new else real
        builtins.open = io.open = ours
        DataSource.open = noting_numpy if self.is_new else real_numpy  # type: ignore[method-assign]
        try:
            yield
        finally:
            builtins.open = io.open = real
            DataSource.open = real_numpy  # type: ignore[method-assign]
        for path, sha256 in read.items():
            if sha256 and path not in written and Path(path).is_file():
                self.snapshot.digests.setdefault(path, sha256)

    def finish(self) -> Snapshot | None:
        """End the loading. Returns the snapshot, if it is a new one."""
        self._finished = True
        if not self.is_new:
            return None
        self.is_new = False
        if self._code:
            from hashlib import sha256

            digests = {path: sha256(text).hexdigest() for path, text in self._code.items()}
            self.snapshot.digests.update(digests)
            bundle = sealed.hold([msgspec.msgpack.encode(self._code, order="sorted")])
            os.close(self._share(bundle.sha256, bundle.fd))
            self.snapshot.copies[CODE] = bundle.sha256
        return self.snapshot
