"""The future that an image client's `submit` gives."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

from inferd.sdk import DataInfo, decode

T = TypeVar("T")

#: Makes a result from the values of a reply.
Reader = Callable[[tuple[Any, ...]], T]


class Answer(Future[T]):
    """Follows the future of a session's call, and has its result decoded and its buffer freed.

    The client's callback thread settles it. So does any thread that waits for it, which saves a
    wake-up, and lets a callback wait for another answer.
    """

    def __init__(self, call: Future[DataInfo], read: Reader[T]) -> None:
        super().__init__()
        self._call: Future[DataInfo] | None = call
        self._read = read
        call.add_done_callback(self._finish)

    def cancel(self) -> bool:
        call = self._call
        return (call is None or call.cancel()) and super().cancel()

    def result(self, timeout: float | None = None) -> T:
        return super().result(self._wait(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._wait(timeout))

    def _wait(self, timeout: float | None) -> float | None:
        """Gives the time that is left to wait."""
        if (call := self._call) is None:
            return timeout
        call.exception(timeout)
        self._settle(call)
        return 0

    def _settle(self, call: Future[DataInfo]) -> None:
        if self.done():
            return
        with suppress(InvalidStateError):  # another thread was first
            try:
                result = self._read(decode(call.result()))
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(result)

    def _finish(self, call: Future[DataInfo]) -> None:
        if call.cancelled():
            super().cancel()
            self.set_running_or_notify_cancel()  # which `concurrent.futures.wait` needs
        else:
            self._settle(call)
            if call.exception() is None:
                call.result().free()
        self._call = None  # the two hold each other, and the call holds the frame's memory
