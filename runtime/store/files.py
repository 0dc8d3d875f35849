"""A loading engine's files, which are copied into a new version or come from an accepted one."""

import errno
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from inferd.ipc.errors import LoadFailed
from inferd.runtime.store import content, watching
from inferd.runtime.store.snapshot import Snapshot
from inferd.runtime.store.store import Store


class StoreFailed(LoadFailed):
    """The files may be good, but the store cannot take them."""


class Files:
    """`version` is an accepted snapshot, or the name of the version to make."""

    def __init__(self, store: Store, version: Snapshot | str) -> None:
        self.is_new = isinstance(version, str)
        self.snapshot = Snapshot(version, store.lasting) if isinstance(version, str) else version
        self._store, self._finished = store, False
        self._failure: StoreFailed | None = None
        self._originals = {self._place(path): path for path in self.snapshot.copies}

    def has(self, path: str) -> bool:
        return path in self.snapshot.copies or path in self.snapshot.folders

    def was_missing(self, path: str) -> bool:
        return not self.is_new and self.snapshot.digests.get(path, "") is None

    def accept(self, path: str) -> Path:
        """Give the path of the accepted copy of a file or folder. This raises `OSError`."""
        if not self.has(path):
            if self._finished:
                raise LoadFailed(f"{path} must be accepted while the plugin loads")
            if self.was_missing(path):
                raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
            self.snapshot.digests[path] = None
            take = self._take_folder if Path(path).is_dir() else self._take_file
            self.snapshot.digests[path] = take(path)
        return self._place(path)

    def replace(self, path: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Keep other bytes in the place of a file's copy, such as a model with its weights."""
        with self._writing(path):
            self.snapshot.copies[path] = self._store.write(self.snapshot.version, path, pieces)

    def code(self, path: str) -> bytes:
        """Give the text of one of the plugin's own modules."""
        if self.is_new:
            watching.enable()
        return (self.accept(path) if self.is_new or self.has(path) else Path(path)).read_bytes()

    def watch(self, path: str, by: Callable[[str], str | None] = content.fingerprint) -> None:
        """Have a reload compare a file that has no copy."""
        if self.is_new and path not in self.snapshot.digests:
            self.snapshot.digests[path] = None  # or `loading` would hear that it is opened
            self.snapshot.digests[path] = by(path)

    @contextmanager
    def loading(self, unwatched: Sequence[str] = ()) -> Iterator[None]:
        """Watch the files that a user's code opens meanwhile, unless it also writes to them.

        They are not replaced with copies, since one may hold state that the plugin saves later.
        """
        read, written = dict[str, str | None](), set[str]()
        others = tuple(f"{each}/" for each in ("/dev/fd", "/proc", "/sys", self._store.root))
        others += tuple(f"{each}/" for each in unwatched)

        def on_open(path: str, for_writing: bool) -> None:
            known = path in read or path in self.snapshot.digests
            if for_writing:
                written.add(path)
            elif self.is_new and not (known or path.startswith(others) or path.endswith(".py")):
                read[path] = None  # since taking its digest opens it again
                read[path] = content.fingerprint(path)  # now, as it may change during the load

        try:
            with watching.listening(on_open):
                yield
        finally:
            if self._failure:  # whatever the plugin has made of it
                raise self._failure
        for path, fingerprint in read.items():
            if fingerprint and path not in written and Path(path).is_file():
                self.snapshot.digests.setdefault(path, fingerprint)

    def finish(self) -> Snapshot | None:
        """End the loading, and return the snapshot if it is a new one."""
        is_new, self.is_new, self._finished = self.is_new, False, True
        if not is_new:
            return None
        with self._writing("the engine's files"):
            self._store.flush(self.snapshot)
        return self.snapshot

    def _place(self, path: str) -> Path:
        return self._store.place(self.snapshot.version, path)

    def _take_file(self, path: str) -> str | None:
        snapshot = self.snapshot
        if other := self._originals.get(self._place(path)):  # one of the two paths has a ".."
            if not Path(path).samefile(other):
                raise LoadFailed(f"{path} and {other} differ, and would have one copy")
            snapshot.copies[path] = snapshot.copies[other]
            return snapshot.digests[other]
        with content.open_file(path) as source, self._writing(path):
            snapshot.copies[path] = self._store.copy(snapshot.version, path, source)
        self._originals[self._place(path)] = path
        return snapshot.copies[path]

    def _take_folder(self, path: str) -> str:
        names = content.listing(path, [Path(self._store.root)])
        if odd := [name for name in names if name.encode(errors="replace").decode() != name]:
            raise LoadFailed(f"the name {odd[0]!r} in {path} is not UTF-8")
        with self._writing(path):
            self._store.make_folder(self.snapshot.version, path)
        for name in names:
            self.accept(f"{path}/{name}")
        self.snapshot.folders[path] = names
        return content.digest_of_folder({n: self.snapshot.digests[f"{path}/{n}"] for n in names})

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        """A plugin would take an `OSError` to mean that an optional file is not there."""
        try:
            yield
        except OSError as error:
            problem = f"cannot copy {what} into {self._store.root}: {error.strerror}"
            self._failure = StoreFailed(problem)
            raise self._failure from None
