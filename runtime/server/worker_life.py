"""The rules of the server's record of a worker: events and the time go in."""

from collections.abc import Callable
from enum import StrEnum, auto

from inferd.runtime.shared.watchdog import Waits, Watchdog

STACK_DUMP_TIME = 0.1
STUCK_AFTER = 5.0  # a killed process that is still there after this long is stuck in the kernel


class State(StrEnum):
    LOADING = auto()
    READY = auto()
    LEAVING = auto()
    KILLED = auto()
    STUCK = auto()  # killed, and still there: usually inside a driver
    GONE = auto()


class Do(StrEnum):
    PING = auto()  # a worker that is merely idle shows progress when it reads one
    DRAIN = auto()
    DUMP_STACK = auto()
    KILL = auto()
    REPORT_STUCK = auto()


ALIVE = (State.LOADING, State.READY, State.LEAVING)


class RecordLife:
    """The driver carries out what a method returns, and calls `on_time` at `wake_at`."""

    def __init__(self, load_timeout: float, hang_timeout: float) -> None:
        self.state = State.LOADING
        self.ready_since: float | None = None
        self.asked_to_leave = False
        self.hang: str | None = None
        self.wake_at: float | None = None
        self._watchdog, self._hang_timeout = Watchdog(load_timeout), hang_timeout
        self._kill_is_due = False  # at `wake_at`
        self._pinged = False

    def on_work(self, now: float) -> None:
        """The worker has something to do, and so can hang."""
        if self.wake_at is None and self.state in ALIVE:
            self.wake_at = now + self._watchdog.interval

    def on_loaded(self, now: float) -> bool:
        if self.state is not State.LOADING or self._kill_is_due:
            return False
        self.state, self.ready_since, self.wake_at = State.READY, now, None
        self._watchdog = Watchdog(self._hang_timeout)
        return True

    def on_unwanted(self, now: float, is_alone: bool = True) -> Do | None:
        """One that shares its process cannot be killed while it loads, and leaves afterwards."""
        if self.state is State.LOADING:
            self.asked_to_leave = True
            if is_alone:
                return self._kill(now)
            self.state = State.LEAVING
            return Do.DRAIN
        return Do.DRAIN if self.on_leaving(now) else None

    def on_kill_order(self, now: float) -> Do | None:
        return self._kill(now) if self.state in ALIVE else None

    def on_leaving(self, now: float) -> bool:
        if self.state is not State.READY:
            return False
        self.state, self.asked_to_leave = State.LEAVING, True
        self.on_work(now)
        return True

    def on_eof(self, now: float) -> None:
        """The exit follows at once, unless the plugin has closed the socket."""
        if self.state in ALIVE and not self._kill_is_due:
            self._kill_is_due, self.wake_at = True, now + 1.0

    def on_exit(self) -> None:
        self.state, self.wake_at = State.GONE, None

    def on_time(
        self,
        now: float,
        has_sessions: bool,
        progress: int,
        waits: Callable[[], Waits],
        calls: int = 1,
    ) -> Do | None:
        """`calls` is the size of the batch that is running."""
        self.wake_at, loaded = None, self.ready_since is not None
        if self.state is State.KILLED:
            self.state = State.STUCK
            return Do.REPORT_STUCK
        if self._kill_is_due:
            return self._kill(now)
        if self.state is State.READY and not has_sessions:
            self._watchdog = Watchdog(self._hang_timeout)
            return None
        self.on_work(now)
        if self._watchdog.moved(progress):
            self._pinged = False
        elif loaded and not self._pinged:
            self._pinged = True
            return Do.PING
        elif self._watchdog.hung(now, waits(), calls):
            setting = "hang_timeout" if loaded else "load_timeout"
            self.hang = f"hung for {self._watchdog.limit * calls:g} s ({setting})"
            self._kill_is_due, self.wake_at = True, now + STACK_DUMP_TIME
            return Do.DUMP_STACK
        return None

    def _kill(self, now: float) -> Do:
        self.state, self.wake_at = State.KILLED, now + STUCK_AFTER
        return Do.KILL
