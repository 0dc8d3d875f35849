"""The rules that say which engine has caused the end of a shared worker.

A wrong verdict fails an innocent request and costs a process. No verdict costs only another try,
since the calls are sent again. So without evidence, nobody is blamed the first time.
"""

from collections.abc import Collection, Hashable, Mapping
from typing import Generic, TypeVar

E = TypeVar("E", bound=Hashable)  # stands for an engine

# A thread that waits for Python's lock wakes every 5 ms. This many wake-ups between the sign of a
# hang and the kill are a fifth of that.
WAITING = 4


def behind_hang(hung: E, answered: bool, host_wakes: int, wakes: Mapping[E, int]) -> set[E]:
    """Name those who may have made `hung` hang. None means that the whole process was stopped.

    If the host's thread has `answered`, Python's lock was free. Otherwise its holder is one of the
    busy engines that did not wait for it. `wakes` counts the wake-ups of each busy one.
    """
    if answered:
        return {hung}
    if host_wakes < WAITING:
        return set()
    return {engine for engine, count in wakes.items() if count < WAITING} or set(wakes)


class Suspicions(Generic[E]):
    """What is remembered from one death of a shared worker to the next."""

    def __init__(self) -> None:
        self._earlier: set[tuple[E, Hashable]] = set()

    def on_fault(self, suspects: Collection[E]) -> set[E]:
        """One of these has caused it. Give the only one, or those who were suspects before too."""
        if len(suspects) == 1:
            self._earlier = set()
            return set(suspects)
        return self._again(dict.fromkeys(suspects))

    def on_killed(self, work: Mapping[E, Hashable]) -> set[E]:
        """It was ended from outside, as for want of memory. Only the same work twice counts."""
        return self._again(work)

    def _again(self, marks: Mapping[E, Hashable]) -> set[E]:
        found = {engine for engine, _ in self._earlier & marks.items()}
        self._earlier = set() if found else set(marks.items())
        return found
