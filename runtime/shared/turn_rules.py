"""Who uses a resource next. Events and the time go in.

Each worker has a seat, which it alone changes, and all of them apply these rules to all the seats.
The highest rank goes first. Within a rank the time is shared by start-time fair queuing: a seat's
`due` grows by the time that it has used, and the lowest goes first. A seat that has waited too long
goes ahead of those that keep the resource busy, but not of a higher rank that has only just come.
"""

from collections.abc import Sequence

from msgspec import Struct

RENEWAL = 0.025  # a worker that waits says so again this often
LAPSE = 4 * RENEWAL  # after which a worker that is stopped holds nobody up

# A seat is passed over for this many seconds or this many times its latest job, whichever is more.
PATIENCE, PATIENCE_JOBS = 0.25, 9

Rank = tuple[int, int]  # the engine's importance, and then the session's priority


class Seat(Struct):
    """Moments are on the monotonic clock. `due` and `start` count the time used within a rank."""

    pid: int = 0  # 0 if the seat is empty
    bell: bytes = b""  # the name of the socket that wakes its worker
    importance: int = 0
    priority: int = 0
    depth: int = 0  # 1 in a turn of its own, and more in one that a caller has lent it
    since: float = 0.0  # when it began to wait, or 0
    lapses: float = 0.0  # when it stops counting as waiting
    began: float = 0.0  # when its latest turn did
    latest: float = 0.0  # how long that took
    due: float = 0.0
    start: float = 0.0  # `due` at the beginning of its latest turn
    turns: int = 0
    held: float = 0.0
    waited: float = 0.0

    @property
    def rank(self) -> Rank:
        return self.importance, self.priority

    def waits(self, now: float) -> bool:
        return now < self.lapses

    def is_overdue(self, now: float) -> bool:
        return now - self.since >= max(PATIENCE, PATIENCE_JOBS * self.latest)

    def on_work(self, now: float, rank: Rank, seats: Sequence["Seat"]) -> None:
        """It has a job to run. Time in which it had none earns it nothing."""
        clock = max((each.start for each in seats if each.rank == rank), default=0.0)
        if rank != self.rank:
            self.importance, self.priority = rank
            self.due = self.start = clock
        self.due = max(self.due, clock)
        self.since, self.lapses = self.since or now, now + LAPSE

    def on_pause(self) -> None:
        """Its job is about to be replaced by a newer one, which inherits the wait."""
        self.lapses = 0.0

    def on_no_work(self) -> None:
        self.since = self.lapses = 0.0

    def on_begin(self, now: float, depth: int) -> None:
        self.depth, self.began, self.start = depth, now, self.due
        self.turns += 1
        self.waited += now - self.since
        self.on_no_work()

    def on_end(self, now: float) -> None:
        """It stays in line until its worker has looked for more work."""
        self.depth, self.latest = 0, now - self.began
        self.due += self.latest
        self.held += self.latest
        self.since, self.lapses = now, now + LAPSE


def next_up(seats: Sequence[Seat], now: float) -> Seat | None:
    waiting = [each for each in seats if each.waits(now)]
    if len(waiting) < 2:
        return waiting[0] if waiting else None
    busy = max(seats, key=lambda each: each.began).rank

    def claim(seat: Seat) -> tuple[Rank, bool, float, float]:
        if seat.is_overdue(now):
            return max(seat.rank, busy), True, 0.0, -seat.since
        return seat.rank, False, -seat.due, -seat.since

    return max(waiting, key=claim)
