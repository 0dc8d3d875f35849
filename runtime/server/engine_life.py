"""The rules of an engine's life say whether it is to have workers. Events and the time go in.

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
    RESTARTING = auto()  # a worker has failed, and none has loaded since
    PARKED = auto()  # it does not load
    PAUSED = auto()  # a reload has its device, and it runs again afterwards
    PAUSED_IDLE = auto()  # the same, but nobody has asked for it
    RETIRED = auto()  # a reload has replaced or removed it, or has given up this candidate


ACTIVE = (State.RUNNING, State.RESTARTING)


class EngineLife:
    def __init__(self) -> None:
        self.state = State.IDLE
        self.not_before = 0.0  # when its next worker may start, or it may leave PARKED
        self._streak = 0
        self._patience = _PATIENCE

    @property
    def last_load_failed(self) -> bool:
        return self._patience < _PATIENCE

    def may_spawn(self, now: float) -> bool:
        return self.state in ACTIVE and now >= self.not_before

    def on_wanted(self, now: float) -> None:
        """A parked engine gets another try when it is asked for, but not often."""
        self._move(State.RUNNING, State.IDLE)
        self._move(State.PAUSED, State.PAUSED_IDLE)
        if now >= self.not_before:
            self._move(State.RESTARTING, State.PARKED)

    def on_unwanted(self) -> None:
        self._move(State.IDLE, *ACTIVE)
        self._move(State.PAUSED_IDLE, State.PAUSED)

    def on_paused(self) -> None:
        if self.state is State.PARKED:  # no timer would end its wait
            self.not_before = 0.0
        self._move(State.PAUSED, *ACTIVE, State.PARKED)
        self._move(State.PAUSED_IDLE, State.IDLE)

    def on_resumed(self) -> None:
        self._move(State.RESTARTING if self.last_load_failed else State.RUNNING, State.PAUSED)
        self._move(State.IDLE, State.PAUSED_IDLE)

    def on_retired(self) -> None:
        self.state = State.RETIRED

    def on_loaded(self) -> None:
        self._patience = _PATIENCE
        if self.state is State.PARKED:
            self.not_before = 0.0
        self._move(State.RUNNING, State.RESTARTING, State.PARKED)

    def on_other_files(self) -> None:
        """The failures so far say nothing about what it will load next."""
        self._patience, self._streak, self.not_before = _PATIENCE, 0, 0.0
        self._move(State.RESTARTING, State.PARKED)

    def on_worker_lost(self) -> None:
        self._move(State.RESTARTING, State.RUNNING)

    def on_load_failure(self, kind: LoadFailure, now: float, others_serve: bool) -> None:
        self._patience -= _COST[kind]
        if self._patience > 0 or others_serve:
            self.on_worker_lost()
            self._back_off(now)
        else:
            self._move(State.PARKED, *ACTIVE, State.IDLE)
            self.not_before = now + RETRY_PARKED_AFTER

    def on_death(self, now: float, lived: float, was_used: bool) -> None:
        """A loaded worker has died. Only one that dies unused, and soon, delays the next."""
        self.on_wanted(now)
        self.on_worker_lost()
        if was_used or lived >= STABLE_AFTER:
            self._streak = 0
        else:
            self._back_off(now)

    def _move(self, target: State, *origins: State) -> None:
        if self.state in origins:
            self.state = target

    def _back_off(self, now: float) -> None:
        self._streak = min(self._streak + 1, 16)
        delay = min(0.025 * (2.0 ** (self._streak - 1) - 1), LONGEST_DELAY)
        self.not_before = max(self.not_before, now + delay)
