"""A store's folder, which holds each version's files under their own names.

    versions/NAME/etc/inferd/model.onnx     a version mirrors the paths of its originals
    objects/SHA256                          one more hard link to each file, to find it by

A version is written once, by one worker, and counts only when the record names it. So a cut can
leave nothing worse than a version that nobody uses. An object is compared before it is shared.
"""

import errno
import math
import os
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from inferd.runtime.store import content
from inferd.runtime.store.snapshot import Snapshot


class Store(Struct, frozen=True):
    """Only a `lasting` store outlives the service, so no other waits for the disk."""

    root: str
    lasting: bool = False

    def place(self, version: str, original: str = "/") -> Path:
        """Give the path of a file's copy."""
        return Path(self.root, "versions", version, os.path.normpath(original).lstrip("/"))

    def make_folder(self, version: str, original: str = "/") -> None:
        Path(self.root).mkdir(0o700, exist_ok=True)  # a cleaner may have removed it
        Path(self.root, "objects").mkdir(exist_ok=True)
        self.place(version, original).mkdir(parents=True, exist_ok=True)

    def copy(self, version: str, original: str, source: BinaryIO) -> str:
        """Copy an open file into a version, and return its digest."""
        size, draft = os.fstat(source.fileno()).st_size, self._draft(version, original)
        if size > content.LARGE and (twin := self._link_twin(original, size, draft)):
            draft.replace(self.place(version, original))
            return twin
        if size > shutil.disk_usage(self.root).free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self.write(version, original, content.chunks(source), size)

    def write(
        self,
        version: str,
        original: str,
        pieces: Iterable[bytes | memoryview],
        size: float = math.inf,
    ) -> str:
        """Make these bytes the copy of a file, and return their digest."""
        draft = self._draft(version, original)
        with draft.open("xb") as file:
            os.fchmod(file.fileno(), 0o500)
            sha256 = content.digest(_written(pieces, file), size)
            if self.lasting and file.tell() > content.LARGE:
                # This has Linux start writing, so that the disk works while the model loads.
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        shared = Path(self.root, "objects", sha256)
        with suppress(OSError):  # a file system without hard links gets a copy for each version
            try:
                shared.hardlink_to(draft)
            except FileExistsError:
                if content.same_bytes(draft, shared):
                    (link := draft.with_suffix(".link")).hardlink_to(shared)
                    link.replace(draft)
                else:  # it is damaged
                    shared.unlink()
                    shared.hardlink_to(draft)
        draft.replace(self.place(version, original))
        return sha256

    def flush(self, snapshot: Snapshot) -> None:
        """Wait until a power cut can no longer harm or undo this version."""
        if self.lasting:
            self.make_folder(snapshot.version)
            top = self.place(snapshot.version)
            for path in (*top.rglob("*"), top, top.parent, Path(self.root)):
                sync(path)
            sync_originals(snapshot.digests)

    def stamp(self, snapshot: Snapshot) -> int:
        """Give a number that changes when a copy is written to or removed. It reads no file."""
        stats = []
        for original in snapshot.copies:
            with suppress(OSError):
                found = self.place(snapshot.version, original).stat()
                stats.append((found.st_ino, found.st_size, found.st_mtime_ns))
        return hash(tuple(stats))

    def damaged(self, snapshot: Snapshot) -> str | None:
        """Name a file whose copy does not have its digest."""
        for original, sha256 in snapshot.copies.items():
            if content.digest_if_any(self.place(snapshot.version, original)) != sha256:
                return original
        return None

    def differs(self, snapshot: Snapshot) -> bool:
        """Say whether any original has changed since it was accepted."""
        return not all(self._is_unchanged(snapshot, each) for each in snapshot.digests)

    def sizes(self, snapshot: Snapshot) -> dict[str, int]:
        """Give the size of each copy, by its digest."""
        sizes = {}
        for original, sha256 in snapshot.copies.items():
            with suppress(OSError):
                sizes[sha256] = self.place(snapshot.version, original).stat().st_size
        return sizes

    def uncache(self, snapshot: Snapshot) -> None:
        """Have the kernel drop the pages of these copies, but for those that a process maps."""
        for original in snapshot.copies:
            with suppress(OSError), self.place(snapshot.version, original).open("rb") as file:
                os.fdatasync(file.fileno())  # it would keep the pages that are yet to be written
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def remove_all_but(self, versions: Collection[str]) -> None:
        stale = [each for each in Path(self.root).glob("versions/*") if each.name not in versions]
        for folder in stale:
            shutil.rmtree(folder, ignore_errors=True)
        for shared in Path(self.root).glob("objects/*"):
            with suppress(OSError):
                if shared.stat().st_nlink == 1:
                    shared.unlink()

    def _is_unchanged(self, snapshot: Snapshot, original: str) -> bool:
        known = snapshot.digests[original]
        if original in snapshot.folders:
            try:
                return content.listing(original, [Path(self.root)]) == snapshot.folders[original]
            except OSError:
                return False
        if known is not None and snapshot.copies.get(original) == known:
            return content.same_bytes(original, self.place(snapshot.version, original))
        return not (known is None and Path(original).is_dir()) and content.matches(original, known)

    def _draft(self, version: str, original: str) -> Path:
        self.make_folder(version, str(Path(os.path.normpath(original)).parent))
        return self.place(version) / f"{os.urandom(8).hex()}.draft"

    def _link_twin(self, original: str, size: int, link: Path) -> str | None:
        """A large file that is here already needs neither room nor a write."""
        for shared in Path(self.root, "objects").iterdir():
            with suppress(OSError):
                same = shared.stat().st_size == size and content.same_bytes(original, shared)
                if same and content.digest_if_any(shared) == shared.name:
                    link.hardlink_to(shared)
                    return shared.name
        return None


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def sync_originals(originals: Iterable[str]) -> None:
    """Sync the user's files, and the folders that lead to them.

    A restart takes the present files. If a cut brought back the earlier ones, they would pass for
    an update, and undo the one that was accepted.
    """
    paths = {Path(form) for each in originals for form in (each, os.path.realpath(each))}
    for path in paths.union(*(each.parents for each in paths)):
        with suppress(OSError):  # it may be missing, or on a file system that cannot be written
            if path.is_file() or path.is_dir():  # opening a pipe would wait for a writer
                sync(path)


def _written(pieces: Iterable[bytes | memoryview], file: BinaryIO) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        file.write(piece)
        yield piece
