"""Keeping clear of the limit on open files. libzmq aborts a process that reaches it."""

import os
import resource
import select

from inferd.ipc.errors import LimitExceeded

FOR_A_SESSION = 32
FOR_A_SEGMENT = 16  # fewer, so that the sessions that are open can go on


def check_room(wanted: int, what: str) -> None:
    """Refuse `what` unless this many descriptors are free."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = select.poll()  # the kernel hands these out last, which spares us counting
    for fd in range(max(limit - wanted, 0), limit):
        highest.register(fd, 0)
    if sum(event == select.POLLNVAL for _, event in highest.poll(0)) == wanted:
        return
    try:
        free = limit + 1 - len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    except OSError:
        free = 0
    if free < wanted:
        raise LimitExceeded(
            f"process {os.getpid()} has {free} of its {limit} open files left, too few for {what}. "
            "Close sessions, or raise its limit (ulimit -n)"
        )
