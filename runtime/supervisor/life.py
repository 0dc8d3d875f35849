"""The rules of the supervisor's life. Events and the time go in.

WAITING -> STARTING -> UP        When the server exits, it waits again, or ends.
STARTING or UP -> DRAINING -> ENDED        It has been told to stop.
"""

from enum import Enum, auto

STABLE_AFTER = 1.0
MAX_DELAY = 5.0  # before the next server
RELOAD_TRIES = 3  # servers that inherit one SIGHUP, in case it is the reload that kills them


class State(Enum):
    WAITING = auto()  # there is no server
    STARTING = auto()
    UP = auto()
    DRAINING = auto()
    ENDED = auto()


class SupervisorLife:
    def __init__(self) -> None:
        self.state = State.WAITING
        self.exit_status = 0
        self.not_before = 0.0  # when the next server may start
        self._up_at: float | None = None  # when a server last came up
        self._delay = 0.0
        self.hangups = 0  # the number of the latest SIGHUP
        self._reload_tries = 0

    def on_chance_to_start(self, now: float) -> bool:
        """Say whether a server starts now."""
        if self.state is not State.WAITING or now < self.not_before:
            return False
        self.state = State.STARTING
        return True

    def on_up(self, now: float) -> None:
        if self.state is State.STARTING:
            self.state, self._up_at = State.UP, now

    def on_hangup(self) -> bool:
        """Say whether there is a server to reload now."""
        self.hangups, self._reload_tries = self.hangups + 1, RELOAD_TRIES
        return self.state in (State.STARTING, State.UP)

    def on_reloaded(self, hangup: int) -> None:
        if hangup == self.hangups:
            self._reload_tries = 0

    def on_new_server(self) -> bool:
        """Say whether it is to reload, because no earlier one has finished doing so."""
        due, self._reload_tries = self._reload_tries > 0, max(self._reload_tries - 1, 0)
        return due

    def on_stop(self, exit_status: int = 0) -> bool:
        """Say whether this is the first request to stop."""
        if self.state in (State.DRAINING, State.ENDED):
            return False
        self.state = State.ENDED if self.state is State.WAITING else State.DRAINING
        self.exit_status = exit_status
        return True

    def on_server_exit(self, code: int, now: float) -> None:
        """A server that never came up, or soon gave up by itself, is likely to do so again."""
        up_at, gave_up = self._up_at if self.state is State.UP else None, code > 0
        if self.state is State.DRAINING:
            self.state = State.ENDED
        elif gave_up and up_at is None and (self._up_at is None or self._delay == MAX_DELAY):
            self.state, self.exit_status = State.ENDED, 1
        else:
            brief = up_at is None or (gave_up and now - up_at < STABLE_AFTER)
            self._delay = min(max(self._delay * 2, 0.02), MAX_DELAY) if brief else 0.0
            self.state, self.not_before = State.WAITING, now + self._delay
