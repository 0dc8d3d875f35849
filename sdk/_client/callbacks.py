"""Where a client runs its user's code: callbacks, futures, and signal handlers that call it."""

import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any, Literal

from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InferdError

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


class _Condition(threading.Condition):
    """The standard one takes its lock in Python code, which a signal can leave with it held."""

    __enter__: Any = property(attrgetter("_lock.__enter__"))
    __exit__: Any = property(attrgetter("_lock.__exit__"))


class ResultFuture(Future[DataInfo]):
    """Runs its callbacks on the callback thread, whichever thread settles it."""

    def __init__(self, callbacks: Callbacks) -> None:
        super().__init__()
        self._condition = _Condition()
        self._callback_thread = callbacks

    def add_done_callback(self, fn: Callable[[Future[DataInfo]], Any]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda future: self._callback_thread.run(fn, future))

    def when_done(self, fn: Callable[[Future[DataInfo]], Any]) -> None:
        """Call `fn` in the settling thread, which it must not hold up."""
        super().add_done_callback(fn)

    def result(self, timeout: float | None = None) -> DataInfo:
        self._wait(timeout)
        try:
            return super().result(0)
        finally:
            del self  # a cycle from the error through this frame would keep it alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        return super().exception(0)

    def settle(self, outcome: DataInfo | InferdError, patience: float = 0.1) -> None:
        """A signal can stop the main thread while it holds this future's lock.

        Its handler may be waiting for the I/O thread, so another thread then waits for the lock.
        """
        if not self._condition.acquire(timeout=patience):
            threading.Thread(target=self.settle, args=(outcome, -1), daemon=True).start()
            return
        try:
            if isinstance(outcome, DataInfo):
                self.set_result(outcome)
            else:
                self.set_exception(outcome)
        except InvalidStateError:  # it was cancelled
            if isinstance(outcome, DataInfo):
                outcome.free()
        finally:
            self._condition.release()

    def _wait(self, timeout: float | None) -> None:
        """Not on the condition, whose `wait` a signal can turn into a RuntimeError."""
        if not self.done() and (timeout is None or timeout > 0):
            done = SimpleQueue[object]()
            self.when_done(lambda _: done.put(None))
            with suppress(Empty):
                done.get(timeout=timeout)


def interrupted(owner: object = None) -> bool:
    """Whether this is a signal handler that has interrupted the client, or a method of `owner`.

    What it has interrupted cannot go on until it returns, so it must not wait for that.
    """
    if threading.current_thread() is not threading.main_thread():
        return False
    frame, outside = sys._getframe(), False
    while frame.f_back is not None:
        frame = frame.f_back
        module = frame.f_globals.get("__name__", "")
        ours = module.startswith(("inferd.sdk._client.", "concurrent.futures._base"))
        if outside and ours and (owner is None or frame.f_locals.get("self") is owner):
            return True
        outside = outside or not module.startswith("inferd.sdk")
    return False
