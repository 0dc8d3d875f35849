"""A worker's status page: counters in shared memory that it alone writes.

The server reads them without disturbing the worker, and still can when the worker hangs or is dead.
"""

from bisect import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from inferd.ipc.segment import Segment

_PROGRESS = 0  # changes whenever the worker shows that it is not hung
_CALL, _SERVED, _SESSION = 1, 2, 3  # of the call that is running: see `Running`
_OLDEST_SESSION, _OLDEST_CALL = 4, 5  # of the oldest call that an asynchronous plugin holds
_ERRORS, _QUEUED, _RESULTS, _RESULT_BYTES = 6, 7, 8, 9
_STREAMS, _SUPERSEDED = 10, 11
_LATENCY = 16  # a histogram, from a request's arrival to its answer

_NOBODY = 2**63  # the session of a batch, whose size takes the place of the call

_BUCKETS = 240
_LIMITS = [(2 ** ((bucket + 1) / 8) - 1) / 1e6 for bucket in range(_BUCKETS)]  # in seconds
_FIRST_CHUNK = _LATENCY + _BUCKETS  # another, from a stream's arrival to its first chunk
_SIZE = 8192
_LAST_ERROR = slice(_SIZE - 2048, _SIZE)


class Running(NamedTuple):
    session: int  # 0 if no call is running
    call: int
    served: int  # requests that this worker has answered for that session


class Counts(NamedTuple):
    errors: int = 0
    histogram: Sequence[int] = (0,) * _BUCKETS
    superseded: int = 0
    first_chunk: Sequence[int] = (0,) * _BUCKETS

    @property
    def requests(self) -> int:
        return sum(self.histogram)

    @classmethod
    def sum(cls, parts: Iterable["Counts"]) -> "Counts":
        errors, latencies, superseded, firsts = zip(cls(), *parts, strict=True)
        return cls(sum(errors), _added(latencies), sum(superseded), _added(firsts))


def _added(histograms: Iterable[Sequence[int]]) -> list[int]:
    return list(map(sum, zip(*histograms, strict=True)))


class Page:
    def __init__(self, segment: Segment) -> None:
        self.segment = segment
        self._words = segment.memory.cast("Q")

    @classmethod
    def create(cls) -> Self:
        return cls(Segment.create(_SIZE, "inferd-status"))

    @classmethod
    def adopt(cls, fd: int) -> Self:
        segment = Segment.adopt(fd, _SIZE)
        segment.close_fd()
        return cls(segment)

    # For the worker.

    def begin(self, call: int, served: int, session: int) -> None:
        """A hook starts. `served` counts the requests that its session has had answered."""
        words = self._words
        words[_CALL], words[_SERVED], words[_SESSION] = call, served, session

    def begin_batch(self, size: int) -> None:
        """The worker is busy for several calls' time, and no one session is to blame if it dies."""
        self.begin(size, 0, _NOBODY)

    def hold(self, session: int, call: int, served: int) -> None:
        """No hook is running, and this is the oldest call that the plugin holds."""
        self.begin(call, served, session)
        self._words[_OLDEST_CALL], self._words[_OLDEST_SESSION] = call, session

    def rest(self) -> None:
        """No hook is running, and the plugin holds no call."""
        words = self._words
        words[_SESSION] = words[_OLDEST_SESSION] = 0
        words[_PROGRESS] += 1

    def show_progress(self) -> None:
        self._words[_PROGRESS] += 1

    def count_request(self, seconds: float) -> None:
        """It has been answered, so its hook has ended."""
        self._words[_SESSION] = 0
        self._words[_LATENCY + bisect(_LIMITS, seconds, hi=_BUCKETS - 1)] += 1

    def count_first_chunk(self, seconds: float) -> None:
        self._words[_FIRST_CHUNK + bisect(_LIMITS, seconds, hi=_BUCKETS - 1)] += 1

    def count_superseded(self, requests: int) -> None:
        self._words[_SUPERSEDED] += min(requests, 2**32)  # a client's word must not overflow this

    def add_streams(self, streams: int) -> None:
        self._words[_STREAMS] += streams

    def count_error(self, message: str) -> None:
        self._words[_ERRORS] += 1
        room = _LAST_ERROR.stop - _LAST_ERROR.start
        self.segment.memory[_LAST_ERROR] = message.encode()[:room].ljust(room, b"\0")

    def add_queued(self, calls: int) -> None:
        self._words[_QUEUED] += calls

    def add_results(self, count: int, size: int) -> None:
        self._words[_RESULTS] += count
        self._words[_RESULT_BYTES] += size

    # For the server.

    def progress(self) -> int:
        """While a plugin holds requests, only its answer to the oldest counts."""
        return self._words[_PROGRESS] + (
            0 if self._words[_OLDEST_SESSION] else self.counts().requests
        )

    def calls_at_once(self) -> int:
        """How many calls' time the running hook may take."""
        return max(self._words[_CALL], 1) if self._words[_SESSION] == _NOBODY else 1

    def running(self, hung: bool = False) -> Running:
        """When an asynchronous plugin has forgotten a request, the running one is innocent."""
        words = self._words
        if hung and words[_OLDEST_SESSION]:
            return Running(words[_OLDEST_SESSION], words[_OLDEST_CALL], words[_SERVED])
        return Running(words[_SESSION], words[_CALL], words[_SERVED])

    def counts(self) -> Counts:
        words = self._words
        latency, first = (words[at : at + _BUCKETS].tolist() for at in (_LATENCY, _FIRST_CHUNK))
        return Counts(words[_ERRORS], latency, words[_SUPERSEDED], first)

    def streams(self) -> int:
        """How many have started and not ended."""
        return self._words[_STREAMS]

    def errors(self) -> int:
        return self._words[_ERRORS]

    def queued(self) -> int:
        return self._words[_QUEUED]

    def results(self) -> tuple[int, int]:
        """How many blocks clients have not freed, and their bytes."""
        return self._words[_RESULTS], self._words[_RESULT_BYTES]

    def last_error(self) -> str:
        return bytes(self.segment.memory[_LAST_ERROR]).rstrip(b"\0").decode(errors="ignore")


class Tally:
    """An engine's counters over all its workers, those that are gone too."""

    def __init__(self) -> None:
        self.pages: set[Page] = set()
        self.restarts = 0
        self._gone = Counts()

    def retire(self, page: Page) -> None:
        self.pages.remove(page)
        self._gone = Counts.sum([self._gone, page.counts()])

    def totals(self) -> Counts:
        return Counts.sum([self._gone, *(page.counts() for page in self.pages)])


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
