"""When to start an engine's next worker, and when to stop trying."""

from typing import Literal

STABLE_AFTER = 10.0
RETRY_PARKED_AFTER = 10.0
LONGEST_DELAY = 5.0

LoadFailure = Literal["timeout", "error", "crash"]

# Of the patience that an engine starts with. A load that times out is too slow to repeat, and a
# process that was killed while it loaded may have done nothing wrong.
_PATIENCE = 6
_COST: dict[LoadFailure, int] = {"timeout": 6, "error": 3, "crash": 1}


class Backoff:
    """Only failures to load can park an engine, so that no request can."""

    def __init__(self) -> None:
        self.parked_at: float | None = None
        self._streak = 0
        self._patience = _PATIENCE

    @property
    def troubled(self) -> bool:
        """Whether the latest load failed."""
        return self._patience < _PATIENCE

    def on_loaded(self) -> None:
        self._patience, self.parked_at = _PATIENCE, None

    def on_load_failure(self, kind: LoadFailure, now: float, can_park: bool) -> float | None:
        """The delay before the next try, or None if the engine is now parked."""
        self._patience -= _COST[kind]
        if self._patience <= 0 and can_park:
            self.parked_at = now
            return None
        return self._next_delay()

    def on_death(self, lived: float, was_used: bool) -> float:
        """The delay after a worker that had loaded. Only one that dies unused, and soon, waits."""
        if was_used or lived >= STABLE_AFTER:
            self._streak = 0
            return 0.0
        return self._next_delay()

    def may_try(self, now: float) -> bool:
        """A parked engine gets another try when it is asked for, but not often."""
        if self.parked_at is not None and now - self.parked_at >= RETRY_PARKED_AFTER:
            self.parked_at = None
        return self.parked_at is None

    def _next_delay(self) -> float:
        self._streak = min(self._streak + 1, 16)
        return min(0.025 * (2.0 ** (self._streak - 1) - 1), LONGEST_DELAY)
