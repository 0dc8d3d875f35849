"""The future that `Session.submit` returns.

The methods of `Future` take a lock, which a signal can leave held (see `inferd.ipc.interrupts`).
So this one keeps its outcome without any. `concurrent.futures.wait` and `as_completed` look only
at the base class, which gets a copy from a thread that nothing else depends on.
"""

from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InferdError
from inferd.ipc.interrupts import interruptible
from inferd.sdk._client.callbacks import log
from inferd.sdk._client.connection import Connection


class ResultFuture(Future[DataInfo]):
    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self.withdraw: Callable[[], None] | None = None  # it holds the request's memory
        self._connection = connection
        self._outcome: dict[int, DataInfo | InferdError | None] = {}  # the first wins; None cancels
        self._listeners: list[Callable[[Future[DataInfo]], object]] = []

    def done(self) -> bool:
        return bool(self._outcome)

    def cancelled(self) -> bool:
        return self._outcome.get(0, self) is None

    def cancel(self) -> bool:
        withdraw, self.withdraw = self.withdraw, None
        if withdraw is not None and self._outcome.setdefault(0, None) is None:
            withdraw()  # so the request ends, and `settle` tells the listeners
            super().cancel()
            self.set_running_or_notify_cancel()
        return self.cancelled()

    def result(self, timeout: float | None = None) -> DataInfo:
        outcome = self._wait(timeout)
        if isinstance(outcome, DataInfo):
            return outcome
        raise outcome.copy()  # or a cycle through this frame would keep the caller's buffers alive

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return None if isinstance(outcome := self._wait(timeout), DataInfo) else outcome

    def add_done_callback(self, fn: Callable[[Future[DataInfo]], Any]) -> None:
        try:
            if not self.listen(partial(self._connection.callbacks.run, fn)):
                fn(self)
        except Exception:
            log.exception("the callback %r raised", fn)

    def listen(self, listener: Callable[[Future[DataInfo]], object]) -> bool:
        """Have the I/O thread call `listener` at the end, or return False if that is past."""
        self._listeners.append(listener)
        with suppress(ValueError):  # that thread has taken it
            if self.done():
                self._listeners.remove(listener)
                return False
        return True

    def settle(self, outcome: DataInfo | InferdError) -> None:
        """The I/O thread calls this once, when the request has ended."""
        wanted = self._outcome.setdefault(0, outcome) is outcome
        self.withdraw = None
        with suppress(IndexError):
            while True:
                self._listeners.pop(0)(self)
        if wanted:
            copy = self.set_result if isinstance(outcome, DataInfo) else self.set_exception
            self._connection.publish(copy, outcome)
        elif isinstance(outcome, DataInfo):
            outcome.free()

    @interruptible
    def _wait(self, timeout: float | None) -> DataInfo | InferdError:
        if not self.done() and (timeout is None or timeout > 0):
            ending = SimpleQueue[object]()
            if self.listen(ending.put):
                with suppress(Empty):
                    ending.get(timeout=timeout)
        if not self.done():
            raise TimeoutError
        if (outcome := self._outcome[0]) is None:
            raise CancelledError
        return outcome
