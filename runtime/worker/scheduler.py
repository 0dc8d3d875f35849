"""Whose call a worker runs next. The time goes in.

The highest priority goes first. At one priority clients take turns, a call each, and so do the
sessions of one client. Lower priorities are not starved: whenever they have been passed over for a
while, one of them gets a call.
"""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

URGENT = 101  # above every priority, for opening and closing

# Lower priorities are passed over for this many calls and seconds, whichever lasts longer.
PATIENCE_CALLS, PATIENCE = 4, 0.25


class Scheduler(Generic[T]):
    def __init__(self) -> None:
        self.waiting: dict[T, tuple[int, Hashable]] = {}  # with its priority and client
        self._lines: dict[int, dict[Hashable, dict[T, None]]] = {}  # each dict is in order of turn
        self._passed_over = 0
        self._since = 0.0

    def add(self, session: T, priority: int, client: Hashable) -> None:
        """Put a session in line, unless it is there with this priority."""
        if self.waiting.get(session) != (priority, client):
            self.discard(session)
            self.waiting[session] = priority, client
            self._lines.setdefault(priority, {}).setdefault(client, {})[session] = None

    def peek(self, now: float) -> T:
        priority = max(self._lines)
        if self._passed_over >= PATIENCE_CALLS and now - self._since >= PATIENCE:
            priority = next((each for each in self._lines if each != priority), priority)
        return next(iter(next(iter(self._lines[priority].values()))))

    def pop(self, now: float) -> T:
        session, lines = self.peek(now), self._lines
        priority, client = self.waiting[session]
        if len(lines) == 1 or priority != max(lines):
            self._passed_over = 0
        else:
            self._since = self._since if self._passed_over else now
            self._passed_over += 1
        line = lines[priority] = lines.pop(priority)
        line[client] = line.pop(client)
        self.discard(session)
        return session

    def discard(self, session: T) -> None:
        if session not in self.waiting:
            return
        priority, client = self.waiting.pop(session)
        line = self._lines[priority]
        del line[client][session]
        if not line[client]:
            del line[client]
        if not line:
            del self._lines[priority]
