"""Stream and AsyncStream: the chunks of one request, as they come."""

import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Generic, NamedTuple, Self, TypeVar

from inferd.ipc.block import Spans
from inferd.ipc.errors import Cancelled, InferdError
from inferd.ipc.interrupts import interrupted, interruptible
from inferd.ipc.messages import Op
from inferd.ipc.window import MAX_CHUNKS
from inferd.sdk._client.awaiting import settle
from inferd.sdk._client.call import Outcome, Result
from inferd.sdk._client.driver import Driver
from inferd.sdk._client.link import Ticket

T = TypeVar("T")

# Credit wakes two threads, so small chunks share one. But a slow reader must not look stopped.
_CREDIT_EVERY, _CREDIT_INTERVAL = MAX_CHUNKS // 4, 0.05


class _Chunk(NamedTuple):
    number: int  # from 1
    result: Result


_Item = _Chunk | InferdError | None  # None is the end


class _Inbox:
    """The I/O thread puts a stream's items here. It must not keep the stream itself alive."""

    def __init__(self) -> None:
        self.items = SimpleQueue[_Item]()
        self.wakers: list[Callable[[], object]] = []  # of tasks that wait for an item
        self.closed = False

    def on_chunk(self, number: int, result: Result) -> None:
        if not self.closed:
            self.put(_Chunk(number, result))

    def on_end(self, outcome: Outcome) -> None:
        if self.closed:
            self.close()  # a chunk may have slipped in as it was closed
        else:
            self.put(outcome if isinstance(outcome, InferdError) else None)

    def put(self, item: _Item) -> None:
        self.items.put(item)
        with suppress(IndexError):
            while self.wakers:
                self.wakers.pop()()

    def close(self) -> None:
        self.closed = True
        with suppress(Empty):
            while True:
                self.items.get_nowait()
        self.put(None)


class _Reader(Generic[T]):
    def __init__(
        self,
        driver: Driver,
        read: Callable[[Result], T],  # it holds the session, which thus stays open
        operation: int,
        data: Spans,
        lent: Spans,
        timeout: float,
    ) -> None:
        self._driver, self._read, self._inbox = driver, read, _Inbox()
        self._credit_due, self._broken_off = 0.0, False
        listeners = self._inbox.on_end, self._inbox.on_chunk, self._own
        try:
            driver.submit(Op.STREAM, operation, data, lent, timeout, *listeners)
        except InferdError:
            self._cancel.detach()  # its caller hears of this, so a loss is not reported again
            raise

    def _own(self, ticket: Ticket) -> None:
        self._id = ticket.call.id
        self._cancel = weakref.finalize(self, self._driver.withdraw, ticket)
        self._cancel.atexit = False

    def close(self) -> None:
        """Cancel the request, and drop the chunks that are unread. This never waits.

        Any thread may call it. For one that waits for a chunk, the iteration then ends.
        """
        self._inbox.close()
        if pending := self._cancel.peek():  # calling it would disarm it before its work is done
            self._driver.withdraw(*pending[2])
            self._cancel.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if self._driver.connection.forked:
            self._driver.connection.check_open()

    def _break_off(self) -> None:
        """Close it after an interrupted wait. What was read must not pass for the whole answer."""
        self._broken_off = True
        self.close()

    def _open(self, item: _Item, end: type[Exception]) -> T:
        if self._broken_off:
            self._inbox.close()  # which leaves an item for the next read
            raise Cancelled("this stream was closed when a wait for its next chunk was interrupted")
        if self._inbox.closed:  # perhaps by another thread, which has dropped earlier chunks
            item = None
        elif not isinstance(item, _Chunk):  # the request has ended by itself
            self._cancel.detach()
        if not isinstance(item, _Chunk):
            self._inbox.close()
            raise item.copy() if isinstance(item, InferdError) else end
        now, small = monotonic(), type(item.result) is bytes
        if not small or item.number % _CREDIT_EVERY == 0 or now >= self._credit_due:
            self._credit_due = now + _CREDIT_INTERVAL
            self._driver.credit(self._id, item.number)
        return self._read(item.result)


class Stream(_Reader[T]):
    """A stream iterates over the chunks of one request. `Session.stream` makes it.

    An error is raised after the chunks that came before it. Leaving a `with` block closes the
    stream, and so does dropping it. If a signal's exception interrupts `next`, that may have taken
    a chunk, so the stream closes and from then on raises `Cancelled`.
    """

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        try:
            chunk = self._next_chunk()
        except (StopIteration, InferdError):
            raise
        except BaseException:
            self._break_off()
            raise
        return chunk

    @interruptible
    def _next_chunk(self) -> T:
        self._check_process()
        items = self._inbox.items
        if items.empty() and (interrupted(self) or self._driver.connection.stalled()):
            raise InferdError("a signal handler or a finalizer cannot wait for this stream")
        return self._open(items.get(), StopIteration)


class AsyncStream(_Reader[T]):
    """This is `Stream` for asyncio. Cancelling a task that waits for a chunk acts like a signal."""

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        self._check_process()
        try:
            chunk = self._open(await self._next_item(), StopAsyncIteration)
        except (StopAsyncIteration, InferdError):
            raise
        except BaseException:
            self._break_off()
            raise
        return chunk

    async def aclose(self) -> None:
        """Do what `close` does."""
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.close()

    async def _next_item(self) -> _Item:
        import asyncio  # loaded already by any caller, and a cost to everyone else

        inbox, loop = self._inbox, asyncio.get_running_loop()
        if not inbox.items.empty():
            await asyncio.sleep(0)  # or a fast plugin could keep every other task from running
        while inbox.items.empty():
            arrival: asyncio.Future[None] = loop.create_future()
            inbox.wakers.append(partial(settle, arrival, None))
            if inbox.items.empty():
                await arrival
        try:
            return inbox.items.get_nowait()
        except Empty:  # another thread is closing it
            return None
