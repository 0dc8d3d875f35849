"""Segments: shared memory behind a descriptor.

A segment is unmapped when the last reference to it goes, and never sooner, because an array that
points into it may outlive every owner.
"""

import ctypes
import fcntl
import itertools
import mmap
import os
import struct
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from inferd.ipc import descriptors
from inferd.ipc.errors import LimitExceeded, ProtocolError
from inferd.ipc.interrupts import single_step

_SEAL_FUTURE_WRITE = 0x10  # linux/fcntl.h, since Linux 5.1
_SEALS = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | _SEAL_FUTURE_WRITE | fcntl.F_SEAL_SEAL
_MAP_FIXED = 0x10
_DMA_BUF_SYNC = 0x40086200  # linux/dma-buf.h
START_READING, END_READING = struct.pack("Q", 1), struct.pack("Q", 1 | 4)

_ids = itertools.count(1)
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_void_p
_mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


def map_at(address: int, size: int, protection: int, flags: int, fd: int, offset: int) -> bool:
    """Replace what is mapped there, which `mmap.mmap` cannot. A failure sets ctypes' errno."""
    return bool(_mmap(address, size, protection, flags | _MAP_FIXED, fd, offset) == address)


def map_file(fd: int, offset: int, size: int, protection: int, kind: int) -> tuple[memoryview, int]:
    """Return a new mapping and its address."""
    # `mmap.mmap` would keep a second descriptor open, so it only supplies and frees the range.
    memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    if not map_at(address, size, protection, kind, fd, offset):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory, address


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


class Segment:
    """A segment is a mapping, and owns the descriptor that shares it."""

    fd = -1
    dma_buf = False
    name: str | None = None  # set for one that can shrink, and is therefore copied to be sent
    named = False  # a POSIX segment, which an engine may trust not to

    def __init__(self, fd: int, size: int, writable: bool) -> None:
        self.fd = fd
        self.on_retire: set[Callable[[int], None]] = set()  # called from the finalizer
        self.id = next(_ids)
        self.size = size
        self.overlays: dict[tuple[int, int], Any] = {}  # the latest, by offset and length
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        try:
            memory, self.address = map_file(fd, 0, size, protection, mmap.MAP_SHARED)
        except OSError:
            if writable:
                raise
            # Before Linux 6.7, a memfd that is sealed against writing has only private mappings.
            memory, self.address = map_file(fd, 0, size, protection, mmap.MAP_PRIVATE)
        self.memory = memory if writable else memory.toreadonly()

    @classmethod
    def create(cls, size: int, label: str = "inferd") -> Self:
        """Make a segment that only this mapping can write."""
        descriptors.check_room(descriptors.FOR_A_SEGMENT, "more shared memory")
        segment, fds = cls.__new__(cls), list[int]()
        try:
            single_step(fds, os.memfd_create, label, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)()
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
        """Map another process's segment, if reading it cannot fault."""
        if problem := hazard(fd, size, allow_unsealed):
            os.close(fd)
            raise ProtocolError(f"a shared segment {problem}")
        try:
            segment = cls(fd, size, writable=False)
        except (OSError, ValueError) as error:
            raise LimitExceeded(f"cannot map a shared segment of {size} bytes: {error}") from None
        segment.dma_buf = is_dma_buf(fd)
        return segment

    def sync(self, step: bytes) -> None:
        """The kernel wants a DMA-BUF's reader to say when it starts and ends, for the caches."""
        while True:
            try:
                fcntl.ioctl(self.fd, _DMA_BUF_SYNC, step)
            except (BlockingIOError, InterruptedError):
                continue
            return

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


def is_dma_buf(fd: int) -> bool:
    """Only a DMA-BUF has an exporter's name. Unlike an ioctl, asking runs no driver's code."""
    return _seals(fd) is None and b"\nexp_name:" in Path(f"/proc/self/fdinfo/{fd}").read_bytes()


def _seals(fd: int) -> int | None:
    """Return None for all but shared memory."""
    try:
        return fcntl.fcntl(fd, fcntl.F_GET_SEALS)
    except OSError:
        return None


def hazard(fd: int, size: int, allow_unsealed: bool = False) -> str | None:
    """Say why reading a mapping of this descriptor could kill the reader."""
    found, seals = os.fstat(fd), _seals(fd)
    if seals is None:
        if not is_dma_buf(fd):
            return "is not shared memory"
        seals, allow_unsealed = 0, True  # its size never changes
    if not 0 < size <= found.st_size:
        return f"is said to have {size} bytes and has {found.st_size}"
    if allow_unsealed:
        return None
    # A hole in huge pages can fault too.
    if not seals & fcntl.F_SEAL_SHRINK or os.fstatvfs(fd).f_bsize != mmap.PAGESIZE:
        return "is not sealed, and the engine does not set trust_named_segments"
    if found.st_blocks * 512 < size:
        return "has pages that are not reserved"
    return None
