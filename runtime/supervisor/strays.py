"""Ending what a worker has started outside its process group.

Killing the group misses a process that has made a session of its own. The supervisor adopts such
a process once its parent is gone, but cannot tell from that whether its worker still lives, as it
does for a daemon. So each worker gets a mark that all its descendants inherit, whatever they do to
their environment and descriptors: its own value of RLIMIT_LOCKS, which Linux has not enforced
since 2.4.25 (see getrlimit(2)).
"""

import os
import resource
import signal
import time
from contextlib import suppress

_RLIMIT_LOCKS = 10  # asm-generic/resource.h
_FIRST_MARK = 2**30  # a worker's pid is added
_PIDS = 2**22
CLOSING_TIME = 1.0


class Strays:
    def __init__(self) -> None:
        self._own, self._most = resource.getrlimit(_RLIMIT_LOCKS)
        self._living: set[int] = set()
        self._killed: list[int] = []

    def on_worker_started(self, pid: int) -> None:
        self._living.add(pid)
        with suppress(OSError, ValueError):  # it has died, or the hard limit is lower
            resource.prlimit(pid, _RLIMIT_LOCKS, (_FIRST_MARK + pid, self._most))

    def on_worker_exit(self, pid: int | None) -> None:
        self._living -= {pid}
        self.kill()

    def kill(self) -> None:
        """Kill our children whose worker is gone. Call it again when a child has ended."""
        pids = (int(name) for name in os.listdir("/proc") if name.isdecimal())  # noqa: PTH208
        self._killed = [pid for pid in pids if self._kill_if_stray(pid)]

    def close(self) -> None:
        """Go on until none is left, since the children of each one become ours in turn."""
        give_up = time.monotonic() + CLOSING_TIME
        self._living.clear()
        self.kill()
        while self._killed and time.monotonic() < give_up:
            for pid in self._killed:
                os.waitpid(pid, os.WNOHANG)
            time.sleep(0.002)
            self.kill()

    def _kill_if_stray(self, pid: int) -> bool:
        try:
            # This fails unless it is our child, whose pid nobody else gets until we reap it.
            os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
            worker = mark - _FIRST_MARK
            if mark == self._own or not 0 < worker <= _PIDS or worker in self._living:
                return False
            os.kill(pid, signal.SIGKILL)
        except OSError:
            return False
        return True
