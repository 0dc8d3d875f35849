"""The one thread on which a client runs its user's callbacks."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Literal

log = logging.getLogger("inferd.client")


@dataclass(frozen=True)
class ServiceDeadEvent:
    """What died, and why. `engine` is set when the scope is a worker."""

    scope: Literal["worker", "server"]
    cause: str
    engine: str | None = None


OnServiceDead = Callable[[ServiceDeadEvent], object]


class Callbacks:
    """Runs callbacks in order, with no lock held. The thread starts with the first of them."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[tuple[Callable[[Any], object], Any] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="inferd-callbacks", daemon=True)
        self._lock = threading.Lock()

    def run(self, callback: Callable[[Any], object], argument: Any) -> None:
        with self._lock:
            self._queue.put((callback, argument))
            if self._thread.ident is None:
                self._thread.start()

    def close(self) -> None:
        """End the thread once it has run what is queued."""
        self._queue.put(None)

    def join(self, timeout: float) -> None:
        if self._thread.ident not in (None, threading.get_ident()):
            self._thread.join(timeout)

    def _serve(self) -> None:
        while (job := self._queue.get()) is not None:
            try:
                job[0](job[1])
            except BaseException:
                log.exception("the callback %r raised", job[0])
            del job  # or an idle thread would keep the last result alive
