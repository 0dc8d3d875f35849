"""How one process has grown since it loaded. Samples and the time go in.

A runtime's arena comes in one step, which is what a single request takes. A leak, or a cache, comes
in many. So growth is split into its largest step and the rest.
"""

NOTICED = 2**20  # less growth than this is not looked into


class Growth:
    """Sizes are those of the process's own memory, with that of its descendants."""

    def __init__(self, size: int) -> None:
        self.size = self._start = self._mark = size
        self.rise = 0  # since the sample before
        self.rose_at = float("-inf")
        self.step = 0  # what the running request has taken
        self.appetite = 0  # the most that a request has ever taken
        self._largest = 0  # of the steps that it still holds
        self._kept = 0  # of its growth, after the latest trim
        self._running: int | None = None  # the number of the request in the sample before

    @property
    def grown(self) -> int:
        return self.size - self._start

    @property
    def gradual(self) -> int:
        return self.grown - self._largest

    @property
    def surplus(self) -> int:
        """A trim might give back this much."""
        return self.grown - self._kept

    def on_sample(self, now: float, size: int, answered: int, busy: bool) -> None:
        self.rise, self.size = size - self.size, size
        self._start = min(self._start, size)
        goes_on = self._running is not None and answered <= self._running + 1
        step = max(self.rise + self.step * goes_on, 0)
        self.step = step if busy and (answered == self._running or not goes_on) else 0
        self._running = answered if busy else None
        self._largest = min(max(self._largest, step), self.grown)
        self._kept, self.appetite = min(self._kept, self.grown), max(self.appetite, step)
        if size >= self._mark + NOTICED:
            self._mark, self.rose_at = size, now
        self._mark = min(self._mark, size)

    def on_loading(self, size: int) -> None:
        """What a load takes is no growth."""
        self._start += size - self.size
        self.rise, self.size, self._mark = size - self.size, size, size

    def on_trimmed(self, since: int) -> None:
        """A trim has ended, and the latest sample has `since` bytes more than it left."""
        self._kept = max(self.grown - max(since, 0), 0)
