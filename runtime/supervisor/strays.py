"""Ending what a worker has started outside its process group.

Killing the group misses a process that has made a session of its own. The supervisor adopts such
a process once its parent is gone, but cannot tell from that whether its worker still lives, as it
does for a daemon. Its mark tells.
"""

import os
import signal
import time

from inferd.runtime.shared import marks

CLOSING_TIME = 1.0


class Strays:
    def __init__(self) -> None:
        self._living: set[int] = set()
        self._killed: list[int] = []

    def on_worker_started(self, pid: int) -> None:
        self._living.add(pid)
        marks.mark(pid)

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
            worker = marks.worker_of(pid)
            if worker is None or worker in self._living:
                return False
            os.kill(pid, signal.SIGKILL)
        except OSError:
            return False
        return True
