"""A worker's turns on its engine's resource.

The worker never blocks for a turn. It waits in its loop, where it hears of cancels and answers the
watchdog, and it chooses a job only once the turn has come.
"""

import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from time import monotonic

from inferd.ipc.loop import Loop
from inferd.runtime.config.settings import IMPORTANCE
from inferd.runtime.shared.control import Load
from inferd.runtime.shared.seats import Table
from inferd.runtime.shared.turn_rules import RENEWAL, Seat, next_up
from inferd.runtime.worker.agenda import Agenda
from inferd.runtime.worker.scheduler import URGENT
from inferd.runtime.worker.session import Session
from inferd.runtime.worker.streams import Stream


class Turns:
    """`fds` are the table's file and the seat's bell."""

    def __init__(
        self, order: Load, number: int, fds: Sequence[int], loop: Loop, agenda: Agenda
    ) -> None:
        self.chore: Callable[[], None] | None = None  # to run at the start of the next turn
        self._table = Table(fds[0], socket.socket(fileno=fds[1]), number, order.folder)
        self._seat = self._table.read()[number]
        self._importance = IMPORTANCE[order.engine.importance]
        self._loop, self._agenda = loop, agenda
        self._has_timer = False
        loop.watch(fds[1], self._on_bell)

    def take(self) -> bool:
        """Begin a turn if there is work and it is ours. Otherwise the loop wakes to ask again."""
        if not self._has_work():
            return False
        table, seat, now = self._table, self._seat, monotonic()
        priority = max(_of(each).order.request.priority for each in self._agenda.ready.waiting)
        seat.on_work(now, (self._importance, priority), table.read())
        table.write(seat)  # before we look, so that a holder who ends after that will ring
        seats = table.read()
        if holders := [each for each in seats if each.depth]:
            depth = self._borrow(holders)
        elif (chosen := next_up(seats, now)) is seats[table.number]:
            depth = 1 if table.lock(1) else 0
        else:
            depth = 0
            table.ring(chosen or seat)  # since the time alone can change whose turn it is
        if not depth:
            self._look_again_soon()
            return False
        seat.on_begin(monotonic(), depth)
        table.write(seat)
        chore, self.chore = self.chore, None
        if chore is not None:
            chore()
        return True

    def end(self) -> None:
        """End the turn, if one is under way."""
        table, seat = self._table, self._seat
        if depth := seat.depth:
            seat.on_end(now := monotonic())
            table.write(seat)
            table.unlock()
            table.pass_on(now)
            for each in table.read() if depth > 1 else ():  # the lender may have called others too
                if each.waits(now):
                    table.ring(each)

    def close(self) -> None:
        self._table.close()

    def _has_work(self) -> bool:
        ready, seat, now = self._agenda.ready, self._seat, monotonic()
        while ready.waiting:
            first = ready.peek(now)
            if isinstance(first, Stream) or first.queue or first.ended:
                return True
            if now < first.newer_due:  # it keeps its place, and others use the resource meanwhile
                self._look_again_soon()
                break
            ready.discard(first)
        if seat.since:
            if ready.waiting:
                seat.on_pause()
            else:
                seat.on_no_work()
            self._table.write(seat)
            self._table.pass_on(now)
        return False

    def _borrow(self, holders: Sequence[Seat]) -> int:
        """Run a holder's own call within its turn, which it may not end before it has the answer.

        Gives the depth of that turn, or 0.
        """
        table, ready = self._table, self._agenda.ready
        work = {_of(each).order.pid: each for each in self._agenda.for_a_stream.waiting}
        callers = work | {_of(each).order.pid: each for each in ready.waiting}
        lenders = [each for each in holders if each.pid in callers]
        lender = max(lenders, key=lambda each: each.depth, default=None)
        if lender is None or not table.lock(lender.depth + 1):
            return 0
        if lender not in table.read():  # its turn ended before we had the lock
            table.unlock()
            table.ring(self._seat)
            return 0
        if (call := callers[lender.pid]) in ready.waiting:
            ready.add(call, URGENT, _of(call).order.client)
        return lender.depth + 1

    def _look_again_soon(self) -> None:
        if not self._has_timer:
            self._has_timer = True
            self._loop.call_later(RENEWAL, self._on_timer)

    def _on_timer(self) -> None:
        self._has_timer = False

    def _on_bell(self) -> None:
        with suppress(BlockingIOError):
            self._table.bell.recv(1, socket.MSG_DONTWAIT)


def _of(work: Session | Stream) -> Session:
    return work.job.session if isinstance(work, Stream) else work
