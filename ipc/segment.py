"""Segments: shared memory behind a descriptor.

A segment is unmapped when the last reference to it goes, and never sooner, because an array that
points into it may outlive every owner.
"""

import fcntl
import itertools
import mmap
import os
from collections.abc import Callable
from typing import Self

from inferd.ipc.errors import LimitExceeded, ProtocolError

_SEAL_FUTURE_WRITE = 0x10  # linux/fcntl.h, since Linux 5.1
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | _SEAL_FUTURE_WRITE | fcntl.F_SEAL_SEAL

_ids = itertools.count(1)


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class Segment:
    """A mapping, with the descriptor that shares it. The segment owns the descriptor."""

    fd = -1

    def __init__(self, fd: int, size: int, writable: bool, name: str | None = None) -> None:
        self.fd = fd
        self.on_retire: set[Callable[[int], None]] = set()  # called from the finalizer
        self.id = next(_ids)
        self.size = size
        self.name = name  # set for a named POSIX segment, which has no seals
        self.address = 0  # filled in when an array first needs it
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        self.memory = memoryview(mmap.mmap(fd, size, access=access))

    @classmethod
    def create(cls, size: int, label: str = "inferd") -> Self:
        """A new segment that only this mapping can write."""
        segment, fds = cls.__new__(cls), list[int]()
        try:
            # No bytecode runs between making the descriptor and storing it, and so no signal.
            fds.extend(map(os.memfd_create, [label], [os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING]))
            # With every page reserved now, running out is an error here and not a SIGBUS later.
            os.posix_fallocate(fds[0], 0, size)
            cls.__init__(segment, fds[0], size, writable=True)
        except OSError as error:
            raise LimitExceeded(
                f"cannot make a shared segment of {size} bytes: {error.strerror}"
            ) from None
        finally:
            segment.fd = fds[0] if fds else -1  # for its finalizer, however this ends
        fcntl.fcntl(segment.fd, fcntl.F_ADD_SEALS, _SEALS)
        return segment

    @classmethod
    def adopt(cls, fd: int, size: int, allow_unsealed: bool = False) -> Self:
        """Map another process's segment, if reading it can neither fault nor block."""
        problem = _fault_in(fd, size, allow_unsealed)
        if problem:
            os.close(fd)
            raise ProtocolError(f"a shared segment {problem}")
        try:
            return cls(fd, size, writable=False)
        except (OSError, ValueError) as error:
            raise LimitExceeded(f"cannot map a shared segment of {size} bytes: {error}") from None

    def close_fd(self, close: Callable[[int], None] = os.close) -> None:
        """Give up the means to share this segment. The mapping stays."""
        # `close` is bound early because modules are emptied before the last finalizers run.
        fd, self.fd = self.fd, -1
        if fd >= 0:
            close(fd)

    def __del__(self) -> None:
        self.close_fd()
        for notify in tuple(vars(self).get("on_retire", ())):
            notify(self.id)


def _fault_in(fd: int, size: int, allow_unsealed: bool) -> str | None:
    try:
        seals = fcntl.fcntl(fd, fcntl.F_GET_SEALS)
    except OSError:
        return "is not shared memory"
    stat = os.fstat(fd)
    if not 0 < size <= stat.st_size:
        return f"is said to have {size} bytes and has {stat.st_size}"
    if allow_unsealed:
        return None
    if seals & _SEALS != _SEALS:
        return "is not sealed, and the engine does not set trust_named_segments"
    if stat.st_blocks * 512 < size:
        return "has pages that are not reserved"
    return None
