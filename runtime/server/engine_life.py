"""The rules of an engine's life: whether it is to have workers. Events and the time go in.

Only failures to load can park an engine, so that no request can.
"""

from enum import Enum, auto
from typing import Literal

STABLE_AFTER = 10.0
RETRY_PARKED_AFTER = 10.0
LONGEST_DELAY = 5.0

LoadFailure = Literal["timeout", "error", "crash"]

# Of the patience that an engine starts with. A load that times out is too slow to repeat, and a
# process that was killed while it loaded may have done nothing wrong.
_PATIENCE = 6
_COST: dict[LoadFailure, int] = {"timeout": 6, "error": 3, "crash": 1}


class State(Enum):
    IDLE = auto()  # it starts when it is asked for
    RUNNING = auto()
    PARKED = auto()  # it does not load
    RETIRED = auto()  # a reload has replaced or removed it, or has given up this candidate


class EngineLife:
    def __init__(self) -> None:
        self.state = State.IDLE
        self.not_before = 0.0  # when its next worker may start, or it may leave PARKED
        self._streak = 0
        self._patience = _PATIENCE

    @property
    def troubled(self) -> bool:
        """Whether the latest load failed."""
        return self._patience < _PATIENCE

    def may_spawn(self, now: float) -> bool:
        return self.state is State.RUNNING and now >= self.not_before

    def on_wanted(self, now: float) -> None:
        """A parked engine gets another try when it is asked for, but not often."""
        if self.state is State.IDLE or (self.state is State.PARKED and now >= self.not_before):
            self.state = State.RUNNING

    def on_unwanted(self) -> None:
        if self.state is State.RUNNING:
            self.state = State.IDLE

    def on_retired(self) -> None:
        self.state = State.RETIRED

    def on_loaded(self) -> None:
        self._patience = _PATIENCE
        if self.state is State.PARKED:
            self.state, self.not_before = State.RUNNING, 0.0

    def on_load_failure(self, kind: LoadFailure, now: float, others_serve: bool) -> None:
        self._patience -= _COST[kind]
        if self._patience > 0 or others_serve:
            self._back_off(now)
        elif self.state is not State.RETIRED:
            self.state, self.not_before = State.PARKED, now + RETRY_PARKED_AFTER

    def on_death(self, now: float, lived: float, was_used: bool) -> None:
        """Of a worker that had loaded. Only one that dies unused, and soon, delays the next."""
        self.on_wanted(now)
        if was_used or lived >= STABLE_AFTER:
            self._streak = 0
        else:
            self._back_off(now)

    def _back_off(self, now: float) -> None:
        self._streak = min(self._streak + 1, 16)
        delay = min(0.025 * (2.0 ** (self._streak - 1) - 1), LONGEST_DELAY)
        self.not_before = max(self.not_before, now + delay)
