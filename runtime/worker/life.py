"""The rules of a worker's life: events and the time go in.

    SERVING --told to drain--> DRAINING --no work left--> SAID_GOODBYE --no session left--> exit
        '--idle, big, unfit--> LEAVING -------------------------^

After its goodbye a worker waits briefly for its clients to hang up, so that no finished reply dies
with the process.
"""

import math
from enum import Enum, auto


class State(Enum):
    SERVING = auto()
    DRAINING = auto()  # takes no more calls, and finishes those that are queued
    LEAVING = auto()  # finishes only those that have started
    SAID_GOODBYE = auto()


class WorkerLife:
    def __init__(self, now: float, idle_unload: float | None, memory_limit: int | None) -> None:
        self.state = State.SERVING
        self.reason = ""  # for leaving
        self.last_used = now
        self._idle_unload = idle_unload or math.inf
        self._memory_limit = memory_limit or math.inf

    @property
    def starts_calls(self) -> bool:
        return self.state in (State.SERVING, State.DRAINING)

    @property
    def idle_at(self) -> float:
        return self.last_used + self._idle_unload

    def on_drain(self, reason: str) -> None:
        self._leave(State.DRAINING, reason)

    def on_idle_check(self, now: float, in_use: bool) -> bool:
        """Says whether the worker now leaves."""
        if in_use:
            self.last_used = now
        reason = f"it was not used for {self._idle_unload:g} s"
        return now >= self.idle_at and self._leave(State.LEAVING, reason)

    def on_memory(self, private: int) -> bool:
        """Says whether the worker now leaves."""
        reason = f"it holds {private} bytes, over its memory_limit of {self._memory_limit}"
        return private > self._memory_limit and self._leave(State.LEAVING, reason)

    def on_unfit(self, problem: str) -> bool:
        """Says whether the worker now leaves."""
        return self._leave(State.LEAVING, problem)

    def on_no_work(self) -> bool:
        """Says whether to say goodbye now."""
        if self.state not in (State.DRAINING, State.LEAVING):
            return False
        self.state = State.SAID_GOODBYE
        return True

    def _leave(self, state: State, reason: str) -> bool:
        if self.state is not State.SERVING:
            return False
        self.state, self.reason = state, reason
        return True
