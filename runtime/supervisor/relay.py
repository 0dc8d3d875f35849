"""The service's standard output and standard error, made safe to write to.

Every child writes to a pipe that the supervisor always empties. A thread passes that on to the real
stream, and is the only one to wait if nobody reads there. O_NONBLOCK cannot do this: it would
change the stream for all who share it, and turn a plugin's `print` into an exception.
"""

import logging
import os
import re
import select
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

from inferd.ipc.loop import Loop
from inferd.runtime.shared.log import journal_stream, log

BACKLOG = 2**20  # bytes that wait for a slow reader
REPEATS, WINDOW = 20, 30.0  # similar lines that pass in so many seconds
CLOSING_TIME = 1.0

_MAX_KINDS = 1024
_NUMBER = re.compile(rb"\b(0x[0-9a-f]+|\d+)\b")


class Repeats:
    """Lines are similar if they begin alike, numbers aside. A stack's lines must match whole."""

    def __init__(self) -> None:
        self._seen: Counter[bytes] = Counter()
        self._unfinished: bool | None = None  # whether the start of the present line has passed

    def passes(self, piece: bytes) -> bool:
        verdict = self._unfinished
        if verdict is None:
            kind = piece[:256] if piece.startswith(b" ") else _NUMBER.sub(b"#", piece[:256])[:96]
            if kind in self._seen or len(self._seen) < _MAX_KINDS:
                self._seen[kind] += 1
            verdict = self._seen[kind] <= REPEATS
        self._unfinished = None if piece.endswith((b"\n", b"\r")) else verdict
        return verdict

    def restart(self) -> list[tuple[int, str]]:
        """Say how many lines of each kind were dropped, and how they began."""
        seen, self._seen = self._seen, Counter()
        self._unfinished = self._unfinished or None
        over = [(count - REPEATS, kind) for kind, count in seen.items() if count > REPEATS]
        return [(count, kind.decode(errors="replace").strip()) for count, kind in over]


class _Writer:
    """It takes bytes at once or drops them, and calls `on_loss` when it has caught up."""

    def __init__(self, fd: int, on_loss: Callable[[int], None]) -> None:
        self._fd, self._on_loss = fd, on_loss
        self._queue: deque[bytes] = deque()
        self._size = self._lost = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def write(self, data: bytes) -> None:
        with self._changed:
            if self._lost or self._size + len(data) > BACKLOG:
                self._lost = max(self._lost + data.count(b"\n"), 1)  # lines may come in pieces
            else:
                self._queue.append(data)
                self._size += len(data)
            self._changed.notify_all()
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()

    def wait(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._size or self._lost), timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue or self._lost)
                data = self._queue.popleft() if self._queue else b""
                if not data:
                    lost, self._lost = self._lost, 0
                    self._on_loss(lost)
            with suppress(OSError):  # the reader is gone, or the disk is full
                self._send(data)
            with self._changed:
                self._size -= len(data)
                self._changed.notify_all()

    def _send(self, data: bytes) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # another program has set O_NONBLOCK
                select.select([], [self._fd], [])


class _Stream:
    """What children write to this pipe goes to our own descriptor `fd`."""

    def __init__(self, loop: Loop, fd: int, name: str) -> None:
        self._loop, self._name = loop, name
        self._readable, self.writable = os.pipe()
        os.set_blocking(self._readable, False)
        self.writer = _Writer(fd, lambda lines: loop.post(lambda: self._report_loss(lines)))
        self.repeats: Repeats | None = None
        self._window_is_open = False
        loop.watch(self._readable, self.read)

    def read(self) -> None:
        with suppress(BlockingIOError):
            self._pass_on(os.read(self._readable, 2**16))

    def write(self, text: str) -> None:
        """Write the supervisor's own log, after what children have written."""
        self.read()
        self._pass_on(text.encode(errors="backslashreplace"))

    def end_window(self) -> None:
        self._window_is_open = False
        for count, start in self.repeats.restart() if self.repeats else ():
            self._notify(f"dropped {count} more lines like: {start}")

    def _pass_on(self, data: bytes) -> None:
        if self.repeats is not None:
            pieces = data.splitlines(keepends=True)
            data = b"".join([piece for piece in pieces if self.repeats.passes(piece)])
            if not self._window_is_open:
                self._window_is_open = True
                self._loop.call_later(WINDOW, self.end_window)
        if data:
            self.writer.write(data)

    def _report_loss(self, lines: int) -> None:
        self._notify(f"dropped {lines} lines, because {self._name} was not read")

    def _notify(self, text: str) -> None:
        repeats, self.repeats = self.repeats, None
        log.log(max(log.level, logging.WARNING), "%s", text)
        self.repeats = repeats


class Relay:
    def __init__(self, loop: Loop) -> None:
        self.errors = _Stream(loop, 2, "standard error")
        same = os.path.sameopenfile(1, 2)  # then one pipe keeps their order
        self._prints = self.errors if same else _Stream(loop, 1, "standard output")
        self.output = self._prints.writable, self.errors.writable

    def start(self) -> None:
        """Call once logging has been set up."""
        if log.level > logging.DEBUG:
            self.errors.repeats = Repeats()
        if os.environ.get("JOURNAL_STREAM") == journal_stream(2):
            os.environ["JOURNAL_STREAM"] = journal_stream(self.errors.writable)

    def close(self) -> None:
        for stream in {self._prints, self.errors}:
            stream.read()
            stream.end_window()
            stream.writer.wait(CLOSING_TIME)
