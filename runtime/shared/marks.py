"""Telling which worker a process descends from, whatever sessions and parents it has had.

Each worker gets a mark that all its descendants inherit, whatever they do to their environment and
descriptors: its own value of RLIMIT_LOCKS, which Linux has not enforced since 2.4.25 (see
getrlimit(2)).
"""

import resource
from contextlib import suppress

_RLIMIT_LOCKS = 10  # asm-generic/resource.h
_FIRST_MARK = 2**30  # a worker's pid is added
_PIDS = 2**22


def mark(worker: int) -> None:
    most = resource.getrlimit(_RLIMIT_LOCKS)[1]
    with suppress(OSError, ValueError):  # it has died, or the hard limit is lower
        resource.prlimit(worker, _RLIMIT_LOCKS, (_FIRST_MARK + worker, most))


def worker_of(pid: int) -> int | None:
    """A service that a plugin has started bears that plugin's mark, which says nothing here."""
    with suppress(OSError):
        found = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
        if found != resource.getrlimit(_RLIMIT_LOCKS)[0] and 0 < found - _FIRST_MARK <= _PIDS:
            return found - _FIRST_MARK
    return None
