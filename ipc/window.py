"""The account of chunks that were sent and not yet taken. Both ends of a stream keep one."""

from collections import deque

from inferd.ipc.block import Spans

MAX_CHUNKS = 64
MAX_BYTES = 4 * 2**20


class Window:
    """A sender waits while this is full, so it may be passed by one chunk of any size."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.taken = 0
        self._room = max_bytes
        self._sizes: deque[int] = deque()

    @property
    def sent(self) -> int:
        return self.taken + len(self._sizes)

    @property
    def full(self) -> bool:
        return len(self._sizes) >= MAX_CHUNKS or self._room <= 0

    def on_sent(self, chunk: bytes | Spans) -> None:
        size = len(chunk) if isinstance(chunk, bytes) else sum(span[2] for span in chunk)
        self._sizes.append(size)
        self._room -= size

    def on_taken(self, taken: int) -> None:
        """Note that the reader has taken this many of the chunks, counted from the first."""
        while self.taken < taken:
            self._room += self._sizes.popleft()
            self.taken += 1
