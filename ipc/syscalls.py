"""Linux's memfds and pidfds, for a Python that was built without them.

conda builds its Python against the headers of an old C library, so `os` and `fcntl` lack names
that the running system has. They are added under their usual names, so that plugins and programs,
which need memfds too, are written once for every Python. A name that exists is never replaced.
"""

import fcntl
import functools
import os
from typing import Any

_PIDFD_OPEN = 434  # the system call's number, on every processor but Alpha and MIPS
_MFD_CLOEXEC = 1


def _memfd_create(name: str, flags: int = _MFD_CLOEXEC) -> int:
    create, made = _libc().memfd_create, list[int]()
    try:
        # No bytecode runs between making the descriptor and storing it, and none that handles a
        # signal runs after this block. So an interrupt leaks no more than with Python's own.
        made.extend(map(create, [os.fsencode(name)], [flags]))
        _check(made[0])
    except BaseException:
        if made and made[0] >= 0:
            os.close(made[0])
        raise
    return made[0]


def _pidfd_open(pid: int, flags: int = 0) -> int:
    fd: int = _libc().syscall(_PIDFD_OPEN, pid, flags)  # glibc has a function only from 2.36
    _check(fd)
    return fd


# These import ctypes late, so that the supervisor and the server go without it on other Pythons.
@functools.cache
def _libc() -> Any:
    import ctypes

    return ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    import ctypes

    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))


# The numbers are those of linux/memfd.h and linux/fcntl.h.
_NAMES: dict[Any, dict[str, object]] = {
    os: {
        "memfd_create": _memfd_create,
        "pidfd_open": _pidfd_open,
        "MFD_CLOEXEC": _MFD_CLOEXEC,
        "MFD_ALLOW_SEALING": 2,
    },
    fcntl: {
        "F_ADD_SEALS": 1033,
        "F_GET_SEALS": 1034,
        "F_SEAL_SEAL": 1,
        "F_SEAL_SHRINK": 2,
        "F_SEAL_GROW": 4,
        "F_SEAL_WRITE": 8,
    },
}


def supply() -> None:
    """Give `os` and `fcntl` those of the names above that they lack."""
    for module, names in _NAMES.items():
        for name, value in names.items():
            vars(module).setdefault(name, value)
