"""Giving back the memory that a large request has left in a worker.

The runtimes keep what their largest request needed, and do not say whether they still use it. But
filling memory takes time, so it counts as in use while requests take about as long as the one that
asked for it. A short request cannot have filled much, and never gets here.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable
from time import monotonic

from inferd.runtime.shared.log import log
from inferd.runtime.shared.memory import STATM, private_memory

LONG_CALL = 0.002  # seconds
HOLD_TIME = 3.0
SLACK = 16 * 2**20  # growth that is not worth the price of getting it again

Action = Callable[[], None]

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


class Demand:
    """The rule, with no clock of its own. Sizes are those of the worker's private memory."""

    def __init__(self, size: int) -> None:
        self.due: float | None = None  # when the surplus goes, if there is one
        self._level = size
        self._heavy = 0.0  # a call of this length needs the surplus
        self._light = 0.0  # the longest since then that seemed to do without

    def on_call(self, now: float, took: float, size: int) -> None:
        if size > self._level + SLACK:
            # A call that fills new memory is slower than those that will reuse it. If a trim has
            # just taken that memory away, the calls before the trim show their usual length.
            usual = self._light if self.due is None else 0.0
            self._level, self._heavy = size, min(usual or took, took) / 2
            self.due, self._light = now + HOLD_TIME, 0.0
        elif self.due is None:
            self._light = 0.0
        elif took >= self._heavy:
            self.due, self._light = now + HOLD_TIME, 0.0
        else:
            self._light = max(self._light, took)

    def on_trimmed(self, size: int) -> None:
        self._level, self.due = size, None


class Surplus:
    """`trim` trims the models, and `call_later` is the loop's."""

    def __init__(self, trim: Action, call_later: Callable[[float, Action], object]) -> None:
        self._trim, self._call_later = trim, call_later
        self._statm = os.open(STATM, os.O_RDONLY)
        weakref.finalize(self, os.close, self._statm)
        self._demand = Demand(private_memory(self._statm))

    def on_long_call(self, took: float) -> None:
        waiting = self._demand.due is not None
        self._demand.on_call(monotonic(), took, private_memory(self._statm))
        if self._demand.due is not None and not waiting:
            self._call_later(HOLD_TIME, self._on_timer)

    def _on_timer(self) -> None:
        if (left := (self._demand.due or 0) - monotonic()) > 0:
            self._call_later(left, self._on_timer)
        elif self._demand.due is not None:
            self.give_back()

    def give_back(self) -> None:
        try:
            # A thread of a user's plugin might be running a model. A shared worker has no such one.
            is_shared = threading.current_thread() is not threading.main_thread()
            if is_shared or threading.active_count() == 1:
                self._trim()
        except Exception:
            log.exception("a model could not give back its memory")
        trim_heap()
        self._demand.on_trimmed(private_memory(self._statm))


def trim_heap() -> None:
    """glibc keeps freed memory that lies below any in use. musl returns it by itself."""
    if _malloc_trim:
        _malloc_trim(ctypes.c_size_t(0))
