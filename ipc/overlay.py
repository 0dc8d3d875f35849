"""Overlays: private mappings, through which a client can write to its results.

A result lies in a worker's segment, which only the worker can write. A private mapping shows those
very pages, and the kernel copies one when it is first written. Each result has a mapping of its
own, because a copied page would also hide whatever its neighbours receive later.
"""

import mmap
import sys
import weakref
from typing import Any, cast

from inferd.ipc.segment import Segment, map_file

_MOST = 2**14  # a quarter of the mappings that Linux allows a process by default
_KEPT = 4  # for each segment
_FEW_PAGES = 128  # faulting on these again is quicker than asking whether any was written

# A page's entry has 64 bits, with these flags in its top byte (admin-guide/mm/pagemap.rst).
_PRESENT_OR_SWAPPED, _OF_THE_FILE = 0xC0, 0x20
_TOP = 7 if sys.byteorder == "little" else 0

_all: "set[weakref.ref[Overlay]]" = set()


class Overlay:
    """It is unmapped with its last reference."""

    def __init__(self, segment: Segment, offset: int, length: int) -> None:
        if len(_all) >= _MOST:
            raise OSError("too many mappings")
        lead, writable = offset % mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
        size = lead + length or 1
        pages, start = map_file(segment.fd, offset - lead, size, writable, mmap.MAP_PRIVATE)
        self._mapping = cast(mmap.mmap, pages.obj)
        self.memory, self.address = pages[lead : lead + length], start + lead
        self.user: weakref.ref[Any] | None = None  # the block that it was last given to
        self._first, self._pages = start // mmap.PAGESIZE, -(-size // mmap.PAGESIZE)
        _all.add(weakref.ref(self, _all.discard))

    @property
    def written(self) -> bool:
        """Whether it may differ from its segment. A process that has changed user cannot tell."""
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as table:  # noqa: PTH123
                table.seek(8 * self._first)
                entries = table.read(8 * self._pages)
        except OSError:
            return True
        flags = set(entries[_TOP::8])
        copied = any(each & _PRESENT_OR_SWAPPED and not each & _OF_THE_FILE for each in flags)
        return copied or len(entries) != 8 * self._pages

    def reset(self) -> bool:
        """Have it show the segment again, and say whether it is ready for another block."""
        if self.user is not None and self.user() is not None:
            return False
        try:
            if self._pages <= _FEW_PAGES or self.written:
                self._mapping.madvise(mmap.MADV_DONTNEED)
        except OSError:  # the process has locked its memory
            return False
        return True


def overlay_for(segment: Segment, offset: int, length: int) -> Overlay:
    """Return one that nobody uses and that shows the segment, or raise OSError.

    A stream's results keep coming in the same places, and a new mapping costs more than a reset.
    """
    overlay: Overlay | None = segment.overlays.pop((offset, length), None)
    if overlay is None or not overlay.reset():
        overlay = Overlay(segment, offset, length)
    if len(segment.overlays) >= _KEPT:
        del segment.overlays[next(iter(segment.overlays))]
    segment.overlays[offset, length] = overlay
    return overlay
