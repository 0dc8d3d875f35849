"""The physical memory of a group of processes, with each page counted once.

A proportional set size would shrink whenever some other process maps the same library.
"""

import mmap
import os
import re
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

_PRESENT_IN_FILE = 1 << 63 | 1 << 61  # see the kernel's Documentation/admin-guide/mm/pagemap.rst
_KERNEL_STACK = 16 * 1024
_SHARED_MEMORY = ("/memfd:", "/dev/shm/", "/dev/zero")

_Page = tuple[str, str, int]  # a file's device and inode, and the page's number in it


class Footprint(NamedTuple):
    """The sizes are in MB. A device without swap cannot take back what is `unevictable`."""

    total: float
    unevictable: float  # anonymous and shared memory, page tables and kernel stacks
    code: frozenset[_Page]  # the pages of libraries, which `total` includes

    def beside(self, other: "Footprint") -> float:
        """Give the total with all the code that `other` has mapped.

        Code that has run only in a process that has ended is no longer mapped. That frees nothing.
        """
        return self.total + len(other.code - self.code) * mmap.PAGESIZE / 1e6


def footprint(pids: Iterable[int], further: int = 0) -> Footprint:
    """`further` are bytes of shared memory that the processes hold without mapping them."""
    own, pages = further, dict[_Page, str]()
    for pid in pids:
        text = "".join(
            Path(f"/proc/{pid}/{name}").read_text() for name in ("smaps_rollup", "status")
        )
        found = {name: int(number) for name, number in re.findall(r"(\w+):\s+(\d+)", text)}
        own += (found["Pss_Anon"] + found["VmPTE"]) * 1024 + found["Threads"] * _KERNEL_STACK
        pages.update(_file_pages(pid))
    shared = sum(path.startswith(_SHARED_MEMORY) for path in pages.values())
    total, unevictable = ((own + count * mmap.PAGESIZE) / 1e6 for count in (len(pages), shared))
    return Footprint(total, unevictable, frozenset(p for p in pages if ".so" in pages[p]))


def _file_pages(pid: int) -> Iterator[tuple[_Page, str]]:
    """Give each resident page of a file, with that file's path."""
    with Path(f"/proc/{pid}/pagemap").open("rb") as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, _, offset, device, inode, *path = line.split(maxsplit=5)
            if inode != "0":
                start, end = (int(each, 16) // mmap.PAGESIZE for each in span.split("-"))
                entries = array("Q", os.pread(pagemap.fileno(), (end - start) * 8, start * 8))
                for page, entry in enumerate(entries, int(offset, 16) // mmap.PAGESIZE):
                    if entry & _PRESENT_IN_FILE == _PRESENT_IN_FILE:
                        yield (device, inode, page), path[0]
