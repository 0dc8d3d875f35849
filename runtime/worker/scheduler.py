"""Whose call a worker runs next."""

import itertools
from heapq import heappop, heappush
from typing import Generic, TypeVar

T = TypeVar("T")


class Scheduler(Generic[T]):
    """The highest priority goes first. Sessions of one priority take turns, a call each."""

    def __init__(self) -> None:
        self.waiting: set[T] = set()
        self._line: list[tuple[int, int, T]] = []
        self._tickets = itertools.count()

    def add(self, session: T, priority: int) -> None:
        """Put a session behind the others of its priority, unless it is in line."""
        if session not in self.waiting:
            self.waiting.add(session)
            heappush(self._line, (-priority, next(self._tickets), session))

    def pop(self) -> T:
        session = heappop(self._line)[2]
        self.waiting.remove(session)
        return session
