"""Whose call a worker runs next."""

from collections import deque
from typing import Generic, TypeVar

T = TypeVar("T")


class Scheduler(Generic[T]):
    """The highest priority goes first. Sessions of one priority take turns, a call each."""

    def __init__(self) -> None:
        self._lines: dict[int, deque[T]] = {}
        self.waiting: dict[T, int] = {}

    def add(self, session: T, priority: int) -> None:
        """Put a session at the back of its line, unless it is in it."""
        if session not in self.waiting:
            self.waiting[session] = priority
            line = self._lines.get(priority)
            if line is None:
                line = self._lines[priority] = deque()
            line.append(session)

    def pop(self) -> T:
        priority = max(self._lines)
        line = self._lines[priority]
        session = line.popleft()
        if not line:
            del self._lines[priority]
        del self.waiting[session]
        return session
