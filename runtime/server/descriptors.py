"""Refusing in time, so that the server never fails for want of a descriptor.

Each kind of work needs some to spare. New clients are the first to be refused, which leaves room
for the present ones to open sessions, and for their workers to be replaced.
"""

import os
import resource

from inferd.ipc.errors import LimitExceeded
from inferd.ipc.packets import close_all

CLIENT, WORK, LOADING = 32, 16, 4


def shortage(spare: int) -> LimitExceeded | None:
    """It counts by opening them, which takes the same time however many are open."""
    fds: list[int] = []
    try:
        for _ in range(spare):
            fds.append(os.eventfd(0))
    except OSError:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        return LimitExceeded(f"the server is near its limit of {limit} open files (ulimit -n)")
    finally:
        close_all(fds)
    return None
