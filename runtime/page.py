"""A worker's status page: counters in shared memory that it alone writes.

The server reads them without disturbing the worker, and still can when the worker hangs or is dead.
"""

from bisect import bisect
from collections.abc import Sequence
from typing import Self

from inferd.ipc.segment import Segment

PROGRESS = 0  # changes whenever the worker shows that it is not hung
SESSION = 1  # of the call that is running
CALL = 2
SESSION_SERVED = 3  # requests that this worker has answered for that session
REQUESTS = 4
ERRORS = 5
QUEUED = 6
RESULTS = 7  # blocks that clients have not freed
RESULT_BYTES = 8
OLDEST_SESSION = 9  # of the oldest call that an asynchronous plugin holds
OLDEST_CALL = 10
LATENCY = 16  # a histogram, from a request's arrival to its answer

BUCKETS = 240
_LIMITS = [(2 ** ((bucket + 1) / 8) - 1) / 1e6 for bucket in range(BUCKETS)]  # in seconds
_SIZE = 4096
_LAST_ERROR = slice((LATENCY + BUCKETS) * 8, _SIZE)


class Page:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self.words = segment.memory.cast("Q")

    @classmethod
    def create(cls) -> Self:
        return cls(Segment.create(_SIZE, "inferd-status"))

    @classmethod
    def adopt(cls, fd: int) -> Self:
        segment = Segment.adopt(fd, _SIZE)
        segment.close_fd()
        return cls(segment)

    def count_request(self, seconds: float) -> None:
        words = self.words
        words[REQUESTS] += 1
        words[LATENCY + bisect(_LIMITS, seconds, 0, BUCKETS - 1)] += 1

    def count_error(self, message: str) -> None:
        self.words[ERRORS] += 1
        room = _LAST_ERROR.stop - _LAST_ERROR.start
        self.segment.memory[_LAST_ERROR] = message.encode()[:room].ljust(room, b"\0")

    def last_error(self) -> str:
        return bytes(self.segment.memory[_LAST_ERROR]).rstrip(b"\0").decode(errors="ignore")


class Tally:
    """An engine's counters over all its workers, those that are gone too."""

    def __init__(self) -> None:
        self.pages: set[Page] = set()
        self.restarts = 0
        self._gone = [0] * (LATENCY + BUCKETS)

    def retire(self, page: Page) -> None:
        self.pages.remove(page)
        self._gone = list(map(int.__add__, self._gone, page.words))

    def totals(self) -> list[int]:
        """Laid out like a page."""
        return list(map(sum, zip(self._gone, *(page.words for page in self.pages), strict=False)))


def buckets(histogram: Sequence[int]) -> list[tuple[float, int]]:
    """For each bucket in use, the longest latency that it counts, in seconds, and its count."""
    return [(limit, count) for limit, count in zip(_LIMITS, histogram, strict=False) if count]


def percentile(buckets: Sequence[tuple[float, int]], share: float) -> float | None:
    rank, seen = share * sum(count for _, count in buckets), 0
    for limit, count in buckets:
        seen += count
        if count > 0 and seen >= rank:
            return limit
    return None
