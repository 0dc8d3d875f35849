"""The short poll before sleeping.

Waking a sleeping thread takes longer than many models run, so each side first polls for about as
long as its recent waits took. It yields between polls, which lets the other side run if they share
a core. A yield that comes back late means that other work wants the core; polling then loses a
whole time slice on every call, so it stops for a while.
"""

from collections.abc import Callable
from os import sched_yield
from time import monotonic

BACK_TO_BACK = 1e-3  # from one call's start to the next's. At a slower pace, polling is a waste.

_LONGEST_POLL = 500e-6
_MARGIN = 60e-6
_SLOW_YIELD = 700e-6  # just under the scheduler's shortest time slice
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.01, 1.0


class Spinner:
    def __init__(self) -> None:
        self._budget = _LONGEST_POLL
        self._waited = 0.0
        self._paused_until = 0.0
        self._pause = _SHORTEST_PAUSE

    def wait(self, poll: Callable[[int], object], sleep: Callable[[], object]) -> None:
        """Call `poll(0)` until it returns something true, and if that takes long, `sleep()`."""
        began = before = monotonic()
        give_up = began + self._next_budget() if began >= self._paused_until else began
        while before < give_up:
            if poll(0):
                self._waited = before - began
                return
            sched_yield()
            now = monotonic()
            if now - before > _SLOW_YIELD:
                again = now - self._paused_until < 2 * _SHORTEST_PAUSE
                self._pause = min(self._pause * 4, _LONGEST_PAUSE) if again else _SHORTEST_PAUSE
                self._paused_until = now + self._pause
            before = now
        sleep()
        self._waited = monotonic() - began

    def _next_budget(self) -> float:
        if self._waited > _LONGEST_POLL:
            self._budget = self._budget / 2 if self._budget > _MARGIN else 0.0
        else:
            wanted = 2 * self._waited + _MARGIN
            self._budget = wanted if wanted > self._budget else 0.9 * self._budget + 0.1 * wanted
        return self._budget if self._budget < _LONGEST_POLL else _LONGEST_POLL
