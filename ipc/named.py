"""Buffers that programs outside inferd make or read: named POSIX segments, and descriptors.

Reading the mapping of one that has shrunk raises SIGBUS. So unless it cannot shrink, inferd reads
it through its descriptor, where shrinking is a short read.
"""

import os
import weakref
from contextlib import suppress
from typing import TYPE_CHECKING

from inferd.ipc.block import Block
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import AccessDenied, InvalidInput, LimitExceeded
from inferd.ipc.segment import Segment, hazard

# Most processes use no named segment, and go without the library.
if TYPE_CHECKING:
    import posix_ipc


class Created(DataInfo):
    """A named segment that this process made. Freeing it removes the name."""

    __slots__ = ("_unlink",)

    def __init__(self, block: Block, name: str) -> None:
        super().__init__(((block, 0, len(block.memory)),))
        self._unlink = weakref.finalize(self, _unlink, name, os.getpid())

    def free(self) -> None:
        super().free()
        self._unlink()


def _unlink(name: str, owner: int) -> None:
    import posix_ipc

    if os.getpid() == owner:
        with suppress(posix_ipc.ExistentialError):
            posix_ipc.unlink_shared_memory(name)


def create(name: str, length: int, mode: int) -> DataInfo:
    if length <= 0:
        raise InvalidInput(f"the named segment {name!r} needs a positive length, not {length}")
    memory = _open(name, os.O_CREAT | os.O_EXCL, read_only=False)
    try:
        os.fchmod(memory.fd, mode)
        os.posix_fallocate(memory.fd, 0, length)
    except BaseException as error:
        memory.close_fd()
        memory.unlink()
        if not isinstance(error, OSError):
            raise
        raise LimitExceeded(
            f"/dev/shm has no room for {name!r}, {length} bytes: {error.strerror}"
        ) from None
    return Created(_named_block(memory, name, writable=True), memory.name)


def attach(name: str) -> DataInfo:
    """Open a named segment: for writing too, if its permissions allow."""
    try:
        memory, writable = _open(name, 0, read_only=False), True
    except AccessDenied:
        memory, writable = _open(name, 0, read_only=True), False
    size = memory.size
    if not size:
        memory.close_fd()
        raise InvalidInput(f"the named segment {name!r} is empty")
    return DataInfo(((_named_block(memory, name, writable), 0, size),))


def attach_descriptor(fd: int) -> DataInfo:
    """The whole of a DMA-BUF, a memfd or a file, read-only. The caller keeps its descriptor."""
    try:
        size = os.fstat(fd).st_size
        if not size:
            raise InvalidInput(f"descriptor {fd} is empty, or is not memory")
        if hazard(fd, size) and not hazard(fd, size, allow_unsealed=True):
            with suppress(OSError):
                os.posix_fallocate(fd, 0, size)  # a producer may not have written it all yet
        segment = Segment(os.dup(fd), size, writable=False)
    except OSError as error:
        raise InvalidInput(f"cannot map descriptor {fd}: {error.strerror}") from None
    if hazard(fd, size):
        segment.name = f"descriptor {fd}"
    return DataInfo(((Block(segment.memory, segment), 0, size),))


def _named_block(memory: "posix_ipc.SharedMemory", name: str, writable: bool) -> Block:
    segment = Segment(memory.fd, memory.size, writable)
    segment.name, segment.named = f"the named segment {name!r}", True
    return Block(segment.memory, segment)


def copy_out(target: memoryview, block: Block, start: int) -> None:
    """Fill `target` from any block, without touching the mapping of a named segment."""
    segment = block.segment
    if segment is None or segment.name is None:
        target[:] = block.memory[start : start + len(target)]
        return
    offset = block.offset + start
    while target:
        count = os.preadv(segment.fd, [target], offset)
        if not count:
            raise _shrunk(segment)
        target, offset = target[count:], offset + count


def check_size(segment: Segment) -> None:
    if os.fstat(segment.fd).st_size < segment.size:
        raise _shrunk(segment)


def _shrunk(segment: Segment) -> InvalidInput:
    now = os.fstat(segment.fd).st_size
    return InvalidInput(f"{segment.name} has shrunk from {segment.size} to {now} bytes")


def _open(name: str, flags: int, read_only: bool) -> "posix_ipc.SharedMemory":
    import posix_ipc

    try:
        return posix_ipc.SharedMemory("/" + name.removeprefix("/"), flags, read_only=read_only)
    except posix_ipc.ExistentialError:
        state = "exists already" if flags else "does not exist"
        raise InvalidInput(f"the named segment {name!r} {state}") from None
    except posix_ipc.PermissionsError:
        raise AccessDenied(f"user {os.geteuid()} may not open the named segment {name!r}") from None
    except (ValueError, OSError) as error:
        raise InvalidInput(f"cannot open the named segment {name!r}: {error}") from None
