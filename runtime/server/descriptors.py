"""Refusing in time, so that the server never fails for want of a descriptor.

Each kind of work needs some to spare. New clients are the first to be refused, which leaves room
for the present ones to open sessions, and for their workers to be replaced.
"""

from inferd.ipc.descriptors import check_room
from inferd.ipc.errors import LimitExceeded

CLIENT, WORK, LOADING = 32, 16, 4


def shortage(spare: int) -> LimitExceeded | None:
    try:
        check_room(spare, "the server to take on more")
    except LimitExceeded as error:
        return error
    return None
