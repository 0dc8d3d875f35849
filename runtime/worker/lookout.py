"""Hearing of a cancel while a hook runs.

The worker's loop reads nothing then. A thread to read for it would need the GIL, and would slow
every request. So whoever asks for `request.cancelled` does the reading, in whatever thread. The
loop holds a lock for that, which it lets go only while it is inside the plugin.
"""

import os
import threading
from collections.abc import Callable
from time import monotonic

INTERVAL = 0.0005  # a plugin that asks more often than this gets the earlier answer


class Lookout:
    """The loop calls `open` just before a hook, and `close` just after it."""

    def __init__(self, read: Callable[[], None]) -> None:
        self._lock = threading.Lock()
        self._lock.acquire()
        self.open, self.close = self._lock.release, self._lock.acquire
        self._read, self._pid, self._due = read, os.getpid(), 0.0

    def look(self) -> None:
        """Take in what has arrived. A forked child must not, or the worker would never see it."""
        if monotonic() >= self._due and os.getpid() == self._pid and self._lock.acquire(False):
            try:
                self._read()
            finally:
                self._due = monotonic() + INTERVAL
                self._lock.release()
