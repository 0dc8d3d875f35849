"""A worker's loop: take in everything that has arrived, run one call, and again.

A worker that leaves finishes what it must, says Bye to each session and waits briefly for them to
hang up, so that no finished reply dies with the process. One that does not may have missed the Bye,
so it stays on the server's books and is told of the exit as of a death.
"""

import mmap
import os
import socket
import sys
from collections.abc import Sequence
from time import monotonic
from typing import TYPE_CHECKING

from inferd.ipc.errors import DeadlineExceeded, LoadFailed
from inferd.ipc.loop import Loop, Ticker
from inferd.ipc.messages import Bye, Dump, EngineInfo, Op
from inferd.ipc.packets import Peer
from inferd.ipc.spin import Spinner
from inferd.runtime import control as c
from inferd.runtime.budget import Account
from inferd.runtime.dispatch import Dispatcher
from inferd.runtime.log import log
from inferd.runtime.page import QUEUED, REQUESTS, Page
from inferd.runtime.scheduler import Scheduler
from inferd.runtime.seat import Job, Seat
from inferd.runtime.snapshot import stamp
from inferd.sdk.plugin import Plugin

if TYPE_CHECKING:
    from inferd.runtime.dump import Dumper
    from inferd.runtime.routing import Routing

TICK = 0.05
BRIEF = 100e-6
GOODBYE_TIME = 1.0
MAX_ROUNDS = 128  # of reading between two calls, so that a flood cannot stop the work


class Host:
    def __init__(
        self, control: socket.socket, order: c.Load, plugin: Plugin, info: EngineInfo
    ) -> None:
        self.config = order.engine
        self.plugin = plugin
        self.loop = Loop()
        self.ticker = Ticker(self.loop, TICK, self._tidy)
        self.page = Page.create()
        self.account = Account()
        self.scheduler: Scheduler[Seat] = Scheduler()
        self.seats: dict[int, Seat] = {}
        self.accepting = True
        self.idle = False  # waiting with nothing to do, so that a call need not queue
        self._order = order
        self._info = info
        self._dispatcher = Dispatcher(self, plugin, info.asynchronous)
        self._routing: Routing | None = None
        self._dumpers: dict[Seat, Dumper] = {}
        self._spinner = Spinner()
        self._polling = False  # whether the latest call came from a session that polls
        self._brief = False  # whether the latest call was too short for others to pile up
        self._last_used = monotonic()
        self._leaving: str | None = None
        self._finish_queue = False
        self._said_goodbye = False
        self._unheard: set[Seat] = set()  # still there when the time for goodbyes was up
        self._statm = os.open("/proc/self/statm", os.O_RDONLY) if self.config.memory_limit else -1
        if excess := self._memory_excess():
            raise LoadFailed(f"right after loading, {excess}")
        decoder = c.decoder(c.ToWorker)
        self._control = Peer(self.loop, control, decoder, self._on_control, lambda _: sys.exit())
        code = getattr(sys.modules.get(type(plugin).__module__), "__file__", None)
        loaded = c.Loaded(info, stamp(code or ""))
        self._control.send(loaded, os.dup(self.page.segment.fd), self.account.servers_end.detach())

    def run(self) -> None:
        if self.config.idle_unload:
            self._check_idle()
        waiting, held = self.scheduler.waiting, self._dispatcher.held
        concurrency = max(self.plugin.concurrency, 1)
        while self._leaving is None or not self._has_left():
            if not waiting or len(held) >= concurrency:
                self._wait()
            if waiting and len(held) < concurrency:
                self._run_one()
            self._take_in()
        self.plugin.unload()

    def route(self) -> "Routing":
        if self._routing is None:
            from inferd.runtime.routing import Routing  # the lane alone does not load libzmq

            self._routing = Routing(self.loop, self._order)
        return self._routing

    def dump(self, seat: Seat, order: Dump) -> None:
        if seat not in self._dumpers:
            from inferd.runtime.dump import Dumper

            self._dumpers[seat] = Dumper(self, seat)
        self._dumpers[seat].follow(order)

    def run_now(self, job: Job) -> None:
        self.idle = False
        self._dispatcher.run(job)
        self._polling = job.seat.polls
        self._after_work()
        self._brief = self._last_used - job.arrived < BRIEF

    def turn_away(self, seat: Seat) -> None:
        """A late call's answer is the Bye. ZeroMQ drops one to a client that has yet to connect."""
        if self._said_goodbye and not seat.lane and not seat.prepared:
            seat.wire.send(Bye(str(self._leaving)))

    def on_ended(self, seat: Seat) -> None:
        if seat.fault:
            log.warning("dropping a session of client %d: %s", seat.order.pid, seat.fault)
        if self._routing is not None:
            self._routing.remove(seat.order.token)
        self.scheduler.add(seat, seat.priority)

    def resume(self, seat: Seat) -> None:
        if seat.queue:
            self.scheduler.add(seat, seat.priority)

    def on_answered(self, seat: Seat) -> None:
        if seat.queue or seat.ended:
            self.scheduler.add(seat, seat.priority)
        self._after_work()

    def _wait(self) -> None:
        routing = self._routing
        if routing is not None and routing.router.unchecked:
            return
        self.idle = not self._dispatcher.held
        if self._polling:
            self._polling = False
            self._spinner.wait(self.loop.poll, self.loop.sleep)
        else:
            self.loop.sleep()
        self.idle = False

    def _take_in(self) -> None:
        """Priorities, cancels and newer frames can only count if they have been read."""
        loop, routing = self.loop, self._routing
        for _ in range(MAX_ROUNDS):
            if routing is not None and routing.router.unchecked:
                routing.read()
            if (self._brief and not self.scheduler.waiting) or not loop.poll():
                break
        self._brief = False
        loop.run_timers()

    def _run_one(self) -> None:
        seat = self.scheduler.pop()
        if seat.ended:
            self._close(seat)
            return
        if not seat.queue or seat.behind or (self._leaving and not self._finish_queue):
            return
        job = seat.queue[0]
        if seat.running and job.call.op is Op.RELEASE:
            return  # `on_answered` brings the session back
        if job.call.deadline < monotonic():
            seat.drop(job, DeadlineExceeded("the deadline passed while the call was queued"))
        else:
            seat.queue.popleft()
            self.page.words[QUEUED] -= 1
            self.run_now(job)
        if seat.queue:
            self.scheduler.add(seat, seat.priority)

    def _close(self, seat: Seat) -> None:
        if seat.running or seat.id not in self.seats:
            return
        if seat.prepared:
            self._dispatcher.release(seat)
        del self.seats[seat.id]
        if dumper := self._dumpers.pop(seat, None):
            dumper.close()
        if seat not in self._unheard:
            self._control.send(c.Detached(seat.id, seat.fault))
        seat.close()
        self._last_used = monotonic()

    def _after_work(self) -> None:
        self._last_used = monotonic()
        # Every worker serves a request, or a session that is too big once prepared would get none.
        if (
            self._statm >= 0
            and self._leaving is None
            and self.page.words[REQUESTS]
            and (excess := self._memory_excess())
        ):
            self._leave(excess, idle=False)

    def _memory_excess(self) -> str | None:
        limit = self.config.memory_limit
        if limit is None:
            return None
        _, resident, shared = map(int, os.pread(self._statm, 128, 0).split()[:3])
        private = (resident - shared) * mmap.PAGESIZE
        if private <= limit:
            return None
        return f"it holds {private} bytes, over its memory_limit of {limit}"

    def _check_idle(self) -> None:
        limit = self.config.idle_unload
        assert limit is not None
        has_state = self.seats and not self._info.stateless
        under_way = any(seat.behind or not seat.prepared for seat in self.seats.values())
        if has_state or under_way or self._dispatcher.held or self.scheduler.waiting:
            self._last_used = monotonic()
        left = self._last_used + limit - monotonic()
        if left > 0:
            self.loop.call_later(left, self._check_idle)
        elif self._leaving is None:
            self._leave(f"it was not used for {limit:g} s", idle=True)

    def _leave(self, reason: str, idle: bool) -> None:
        self._leaving = reason
        self._control.send(c.Leaving(reason, idle))

    def _has_left(self) -> bool:
        assert self._leaving is not None
        self.accepting = False  # only now, so that calls sent before the order to drain got in
        if not self._said_goodbye:
            if self._dispatcher.held or self.scheduler.waiting:
                return False
            for seat in self.seats.values():
                seat.wire.send(Bye(self._leaving))
            self._said_goodbye = True
            self.loop.call_later(GOODBYE_TIME, self._end_all)
        return not self.seats

    def _end_all(self) -> None:
        self._unheard = {seat for seat in self.seats.values() if not seat.ended}
        for seat in self._unheard:
            seat.end()

    def _tidy(self) -> bool:
        now, more = monotonic(), False
        for seat in self.seats.values():
            if not seat.ended:
                more |= seat.pool.trim(now)
                more |= not seat.wire.tidy()
        return more

    def _on_control(self, message: c.ToWorker, fds: Sequence[int]) -> None:
        match message:
            case c.Attach():
                self._attach(message, fds[0])
            case c.Detach() if message.session in self.seats:
                self.seats[message.session].end()
            case c.Ping():
                self._dispatcher.show_progress()
            case c.Drain() if self._leaving is None:
                self._leaving, self._finish_queue = message.reason, True

    def _attach(self, order: c.Attach, link_fd: int) -> None:
        if self._leaving is not None:  # the server gives the session to another worker
            os.close(link_fd)
            return
        try:
            seat = self.seats[order.session] = Seat(self, order, link_fd)
        except Exception as error:
            self._control.send(c.Detached(order.session, str(error)))
        else:
            self._control.send(c.Attached(seat.id, seat.address))
