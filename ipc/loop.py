"""The event loop that each process runs once.

asyncio is not used: a worker turns this loop several times for a request of some microseconds,
and a client's threads change what it watches without waking it.
"""

import heapq
import itertools
import os
import select
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

Callback = Callable[[], object]


def time_left(until: float) -> float:
    """At most an hour, because poll(2) and epoll_wait(2) take 32 bits of milliseconds."""
    left = until - monotonic()
    return 0.0 if left < 0 else left if left < 3600 else 3600.0


class Waker:
    """A descriptor that any thread or finalizer can make readable, even once it is closed."""

    def __init__(self) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def wake(self) -> None:
        if os.getpid() != self._pid:  # a fork may have copied the lock while it was held
            return
        with self._lock:
            if self.fd >= 0:
                os.eventfd_write(self.fd, 1)

    def clear(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self.fd)

    def close(self) -> None:
        with self._lock:
            fd, self.fd = self.fd, -1
            if fd >= 0:
                os.close(fd)


class Timer:
    def __init__(self, callback: Callback) -> None:
        self.callback: Callback | None = callback

    def cancel(self) -> None:
        self.callback = None


class Loop:
    """`watch`, `unwatch` and `post` may be called from any thread, the rest from the loop's own.

    A descriptor's callback may find that another has read what there was.
    """

    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watched: dict[int, Callback] = {}
        self._timers: list[tuple[float, int, Timer]] = []
        self._sweep_at = 0
        self._order = itertools.count()
        self._posted: deque[Callback] = deque()
        self._waker = Waker()
        self.watch(self._waker.fd, self._run_posted)

    def watch(self, fd: int, callback: Callback) -> None:
        self._watched[fd] = callback
        self._epoll.register(fd, select.EPOLLIN)

    def watch_writable(self, fd: int, wanted: bool) -> None:
        self._epoll.modify(fd, select.EPOLLIN | (select.EPOLLOUT if wanted else 0))

    def unwatch(self, fd: int) -> None:
        if self._watched.pop(fd, None) is not None:
            self._epoll.unregister(fd)

    def call_later(self, delay: float, callback: Callback) -> Timer:
        timers = self._timers
        if len(timers) >= self._sweep_at:  # cancelled timers wait behind every earlier one
            timers[:] = sorted(each for each in timers if each[2].callback is not None)
            self._sweep_at = 2 * len(timers) + 64
        timer = Timer(callback)
        heapq.heappush(timers, (monotonic() + delay, next(self._order), timer))
        return timer

    def post(self, callback: Callback) -> None:
        self._posted.append(callback)
        self._waker.wake()

    def poll(self, timeout: float = 0) -> bool:
        """Serve the descriptors that are ready, and say whether there were any."""
        events = self._epoll.poll(timeout, 64)
        if not events:
            return False
        watched = self._watched
        if len(events) == 1:
            callback = watched.get(events[0][0])
            if callback is not None:
                callback()
            return True
        # Looked up first: a callback may close a descriptor, and another may then get its number.
        for fd, callback in [(fd, watched.get(fd)) for fd, _ in events]:
            if callback is not None and watched.get(fd) is callback:
                callback()
        return True

    def run_timers(self) -> None:
        timers = self._timers
        while timers and (timers[0][2].callback is None or timers[0][0] <= monotonic()):
            callback = heapq.heappop(timers)[2].callback
            if callback is not None:
                callback()

    def sleep(self) -> bool:
        """Like `poll`, but wait for a descriptor or until a timer is due."""
        return self.poll(time_left(self._timers[0][0]) if self._timers else -1)

    def turn(self) -> None:
        """Sleep until something happens, and serve it."""
        self.sleep()
        self.run_timers()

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


class Ticker:
    """Runs a chore a while after a poke, and again for as long as the chore returns true.

    An idle process therefore has no timer. `poke` is safe in any thread and in finalizers.
    """

    def __init__(self, loop: Loop, interval: float, chore: Callable[[], bool]) -> None:
        self._loop = loop
        self._interval = interval
        self._chore = chore
        self._armed = False
        self._poked = False

    def poke(self) -> None:
        self._poked = True
        if not self._armed:
            self._armed = True
            self._loop.post(self._arm)

    def _arm(self) -> None:
        self._loop.call_later(self._interval, self._tick)

    def _tick(self) -> None:
        # Staying armed for one tick after a poke spares steady traffic the cost of waking the loop.
        poked, self._poked = self._poked, False
        self._armed = False
        if (self._chore() or poked) and not self._armed:
            self._armed = True
            self._arm()
