"""When a worker runs its plugin's `check` again. Events and the time go in.

Only a check can tell a caller's bad input from a plugin that has lost its device. Every failure is
followed by one, but a caller who fails all the time must not keep the worker busy with them.
"""

LEAST_GAP = 1.0  # seconds between two checks
SHARE = 0.05  # of the worker's time, at most


class Checks:
    def __init__(self) -> None:
        self.problem: str | None = None  # that a check has found, after which the worker leaves
        self._not_before = 0.0
        self._planned = False

    def on_failure(self, now: float) -> float | None:
        """The seconds until a check is to run, or None if no further one is needed."""
        if self._planned or self.problem:
            return None
        self._planned = True
        return max(self._not_before - now, 0)

    def on_checked(self, start: float, end: float, problem: str | None) -> None:
        self.problem, self._planned = problem, False
        self._not_before = end + max(LEAST_GAP, (end - start) / SHARE)
