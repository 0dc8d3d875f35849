"""The event loop that each process runs once. docs/design.md says why it is not asyncio."""

import heapq
import itertools
import os
import select
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from time import monotonic

from inferd.ipc.interrupts import Bell

Callback = Callable[[], object]


def time_left(until: float) -> float:
    """Return an hour at most, because poll(2) and epoll_wait(2) take 32 bits of milliseconds."""
    left = until - monotonic()
    return 0.0 if left < 0 else left if left < 3600 else 3600.0


class _Descriptor(int):
    """It closes with its last reference, so that its number is never reused under a user."""

    def __del__(self, close: Callable[[int], None] = os.close) -> None:
        close(self)


class Waker:
    """Any thread or finalizer can make its descriptor readable, and may try once it is closed.

    It has no lock, which a signal's handler could find held by the code that it has interrupted.
    """

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._held: _Descriptor | None = _Descriptor(self.fd)
        self._pid = os.getpid()

    def wake(self) -> None:
        if (held := self._held) is not None and os.getpid() == self._pid:
            os.eventfd_write(held, 1)

    def clear(self) -> None:
        if self._held is not None:
            with suppress(BlockingIOError):
                os.eventfd_read(self.fd)

    def close(self) -> None:
        self._held = None


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """`watch`, `modify`, `unwatch` and `post` are for any thread, the rest for the loop's own.

    A descriptor's callback may find that another has read what there was.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self.modify = self._epoll.modify  # takes a descriptor and the events to watch it for
        self._watched: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._sweep_at = 0
        self._order = itertools.count()
        self._posted: deque[Callback] = deque()
        self._waker = Waker()
        self.watch(self._waker.fd, self._run_posted)

    def watch(self, fd: int, callback: Callback, events: int = select.EPOLLIN) -> None:
        self._watched[fd] = callback
        self._epoll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def call_later(self, delay: float, callback: Callback) -> Timer:
        timers = self._timers
        if len(timers) >= self._sweep_at:  # cancelled timers wait behind every earlier one
            timers[:] = sorted(each for each in timers if each[2].callback is not None)
            self._sweep_at = 2 * len(timers) + 64
        timer = Timer(callback)
        heapq.heappush(timers, (monotonic() + max(delay, 0), next(self._order), timer))
        return timer

    def post(self, callback: Callback) -> None:
        self._posted.append(callback)
        self._waker.wake()

    def poll(self, timeout: float = 0) -> bool:
        """Serve a descriptor that is ready, and say whether there was one. They take turns."""
        for fd, _ in self._epoll.poll(timeout, 1):
            self._watched.get(fd, _nothing)()
            return True
        return False

    def turn(self) -> None:
        """Sleep until a descriptor is ready or a timer is due, and serve both."""
        if self._timers:
            self.poll(time_left(self._timers[0][0]))
            self.run_timers()
        else:
            self.poll(-1)

    def run_timers(self) -> None:
        """Run those that are due. One that they set waits, or it could starve the descriptors."""
        timers, now = self._timers, monotonic()
        while timers and (timers[0][2].callback is None or timers[0][0] <= now):
            callback = heapq.heappop(timers)[2].callback
            if callback is not None:
                callback()

    def close(self) -> None:
        self._waker.close()
        self._epoll.close()
        self._watched.clear()
        self._timers.clear()
        self._posted.clear()

    def _run_posted(self) -> None:
        self._waker.clear()
        for _ in range(len(self._posted)):
            self._posted.popleft()()


def _nothing() -> None:
    pass


class Ticker:
    """Runs a chore a while after a poke, and again for as long as the chore returns true.

    An idle process therefore has no timer. `poke` is safe in any thread and in finalizers, and
    wakes nobody while the ticker is running.
    """

    def __init__(self, loop: Loop, interval: float, chore: Callable[[], bool]) -> None:
        self._bell = Bell(partial(loop.post, self._start))
        self.poke = self._bell.ring
        self.running = False
        self._loop = loop
        self._interval = interval
        self._chore = chore

    def _start(self) -> None:
        if not self.running:
            self.running = True
            self._bell.mute(True)
            self._loop.call_later(self._interval, self._tick)

    def _tick(self) -> None:
        poked, self._bell.rung, self.running = self._bell.rung, False, False
        self._bell.mute(poked)  # before the chore, which thus sees what any earlier poke meant
        try:
            poked |= self._chore()
        finally:
            if poked:
                self._start()
