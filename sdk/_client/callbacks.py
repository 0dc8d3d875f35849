"""The threads on which a client runs what could hold up its I/O thread."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal

log = logging.getLogger("inferd.client")


@dataclass(frozen=True)
class ServiceDeadEvent:
    """Says what died, and why. `engine` is set when the scope is a worker."""

    scope: Literal["worker", "server"]
    cause: str
    engine: str | None = None


OnServiceDead = Callable[[ServiceDeadEvent], object]


class Callbacks:
    """Runs callbacks in order, with no lock held. The thread starts with the first of them."""

    def __init__(self, name: str = "inferd-callbacks") -> None:
        self._queue: SimpleQueue[tuple[Callable[[Any], object], Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._lock = threading.Lock()
        self._moved = False

    def run(self, callback: Callable[[Any], object], argument: Any) -> None:
        with self._lock:
            self._queue.put((callback, argument))
            if self._thread.ident is None:
                self._moved = True
                self._thread.start()

    def bypass_if_stuck(self) -> bool:
        """Add a thread if no callback has started since the last look. Say whether any waits."""
        waiting, moved, self._moved = not self._queue.empty(), self._moved, False
        if waiting and not moved:
            threading.Thread(target=self._serve, name=self._thread.name, daemon=True).start()
        return waiting

    def close(self) -> None:
        """End the thread once it has run what is queued."""
        self._queue.put(None)

    def join(self, timeout: float) -> None:
        if self._thread.ident not in (None, threading.get_ident()):
            self._thread.join(timeout)

    def _serve(self) -> None:
        while (job := self._queue.get()) is not None:
            self._moved = True
            try:
                job[0](job[1])
            except BaseException:
                log.exception("the callback %r raised", job[0])
            del job  # or an idle thread would keep the last result alive
        self.close()  # for any other thread
