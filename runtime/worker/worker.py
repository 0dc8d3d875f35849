"""A worker's loop: take in everything that has arrived, run one call, and again."""

import os
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING

from inferd.ipc import descriptors
from inferd.ipc.errors import LimitExceeded, LoadFailed, WorkerDied
from inferd.ipc.loop import Loop, Ticker, time_left
from inferd.ipc.messages import Bye, Dump
from inferd.ipc.packets import Peer
from inferd.ipc.pool import Pool
from inferd.ipc.segment import Segment
from inferd.ipc.spin import BACK_TO_BACK, Spinner
from inferd.ipc.wire import MAX_SEGMENTS
from inferd.runtime.shared import control as c
from inferd.runtime.shared.log import log
from inferd.runtime.shared.memory import STATM, private_memory
from inferd.runtime.shared.page import Page
from inferd.runtime.shared.preload import inherited_for_others
from inferd.runtime.worker.agenda import Agenda
from inferd.runtime.worker.budget import Account, SessionBudget
from inferd.runtime.worker.hooks import Hooks, LoadedPlugin
from inferd.runtime.worker.life import State, WorkerLife
from inferd.runtime.worker.lookout import Lookout
from inferd.runtime.worker.session import Events, Job, Session
from inferd.runtime.worker.streams import Stream

if TYPE_CHECKING:
    from inferd.runtime.worker.routing import Routing
    from inferd.runtime.worker.turns import Turns

TRIM_TICK = 0.5
RESEND_TICK = 0.02  # for replies that found their channel full
GOODBYE_TIME = 1.0
RELAY_TIME = 0.02  # for libzmq's threads to deliver a goodbye
MAX_MESSAGES = 1024  # to read between two calls, so that a flood cannot stop the work
MAX_CLIENT_SEGMENTS = 4 * MAX_SEGMENTS  # that one client may have mapped in one worker

_decoder = c.decoder(c.ToWorker)  # made in the template, since that touches many pages


class Worker:
    def __init__(self, control: socket.socket, order: c.Load, loaded: LoadedPlugin) -> None:
        self._order, self._config, self._info = order, order.engine, loaded.info
        self._loop, self._page, self._account = Loop(), Page.create(), Account()
        self._life = WorkerLife(monotonic(), order.engine.idle_unload, order.engine.memory_limit)
        self._watchers, lookout = loaded.watchers, Lookout(self._look)
        self._agenda = Agenda(order.engine, self._life, loaded.watchers, loaded.streams)
        told = self._on_answered, self._on_unfit, self._agenda.add_stream
        self._hooks = Hooks(loaded, order.engine, self._page, self._loop, lookout, *told)
        self._sessions: dict[int, Session] = {}
        self._trim_soon = Ticker(self._loop, TRIM_TICK, self._trim).poke
        poke = Ticker(self._loop, RESEND_TICK, self._resend).poke
        self._events = Events(
            *(self._on_job, self._on_dump, self._hooks.cancel, self._agenda.add),
            *(self._on_ended, self._on_segment, poke, lookout.look),
        )
        self._routing: Routing | None = None
        self._turns: Turns | None = None
        self._spinner = Spinner()
        self._idle = False  # waiting with nothing to do, so that a call need not queue
        self._polling = False  # whether calls come back to back, from a session that polls
        self._latest_call = 0.0
        self._unread: set[Callable[[], None]] = set()  # readers whose descriptor may not signal
        self._accepting = True
        self._awaited: Session | None = None  # whose turn it is, with a request on its way
        self._unheard: set[Session] = set()  # still there when the time for goodbyes was up
        self._statm = os.open(STATM, os.O_RDONLY) if order.engine.memory_limit else 0
        self._not_ours = inherited_for_others(order.engine) if self._statm else 0
        if self._statm and self._life.on_memory(self._private_memory()):
            raise LoadFailed(f"right after loading, {self._life.reason}")
        self._control = Peer(self._loop, control, _decoder, self._on_control, lambda _: sys.exit())

    def announce(self, loaded: c.Loaded) -> None:
        """Tell the server that sessions may come."""
        fds = os.dup(self._page.segment.fd), self._account.servers_end.detach()
        self._control.send(loaded, *fds)

    def run(self) -> None:
        if self._config.idle_unload:
            self._check_idle()
        hooks, loop, agenda = self._hooks, self._loop, self._agenda
        while self._life.state is State.SERVING or not self._has_left():
            if agenda.for_a_stream.waiting:
                self._start_streams()
            if self._turns is None:
                is_due = bool(agenda.ready.waiting) and len(hooks.held) < hooks.concurrency
            else:
                is_due = not hooks.held and self._turns.take()
            if is_due:
                self._run_next()
                hooks.end_turn()
                loop.run_timers()
            elif not self._unread:
                self._wait()
            self._take_in()
        hooks.unload()

    def close(self) -> None:
        """Give back what is left after `run`, in a process that goes on."""
        self._hooks.trim()  # a runtime may keep its memory for the whole process
        if self._routing is not None:
            self._routing.close()
        if self._turns is not None:
            self._turns.close()
        self._control.close()
        self._account.close()
        self._loop.close()

    def _wait(self) -> None:
        """A call that comes meanwhile has no rival, so it runs at once and skips the scheduler."""
        must_queue = self._hooks.held or self._hooks.streams or self._turns
        self._idle = not must_queue and self._config.max_batch == 1
        if self._polling:
            self._polling = False
            self._spinner.wait(self._loop.poll, self._loop.turn)
            self._loop.run_timers()
        else:
            self._loop.turn()
        self._idle = False

    def _take_in(self) -> None:
        """Priorities, cancels and newer frames can only count if they have been read."""
        for _ in range(MAX_MESSAGES):
            if self._unread:
                self._unread.pop()()
            elif not self._loop.poll():
                return

    def _look(self) -> None:
        """Read whatever could cancel a request that has started, while a hook runs.

        Unlike `_take_in`, this leaves what was posted to the loop, which may call the plugin.
        """
        if self._routing is not None:
            self._routing.check()
        sessions = {job.session for job in self._hooks.started}
        for _ in range(MAX_MESSAGES):
            if self._unread:
                self._unread.pop()()
            elif not (any(s.on_link() for s in sessions if not s.ended) or self._control.read()):
                return

    def _on_job(self, job: Job) -> None:
        idle, self._idle = self._idle, False
        session = job.session
        if (
            idle
            and self._accepting
            and not self._watchers.sessions
            and job.arrived < job.call.deadline
        ):
            self._run(job)
        elif self._accepting or session.streams:  # whose reader may wait for this call
            self._awaited = None if session is self._awaited else self._awaited
            session.enqueue(job)
            self._agenda.add(session)
        elif session.dismissed and not (session.lane or session.prepared):
            # The goodbye is this call's answer, and ZeroMQ drops one to a client that has yet to
            # connect.
            session.wire.send(Bye(self._life.reason))

    def _run(self, job: Job) -> None:
        self._hooks.run(job)
        if job.arrived - self._latest_call < BACK_TO_BACK:
            self._polling = job.session.order.request.poll
        self._latest_call = job.arrived
        self._after_work(job.session)

    def _run_next(self) -> None:
        agenda = self._agenda
        session = agenda.ready.pop(monotonic())
        if isinstance(session, Stream):
            self._hooks.step(session)
            return
        if session.ended:
            self._close(session)
            return
        if not session.queue:
            self._await_newer(session)
        if session in agenda.for_a_stream.waiting or not (job := agenda.take(session)):
            return
        batching = self._config.max_batch > 1 and agenda.can_batch(job)
        if batching and len(jobs := agenda.take_batch(job)) > 1:
            self._hooks.run_batch(jobs)
            self._after_work(session)
        else:
            self._run(job)
            agenda.add(session)

    def _start_streams(self) -> None:
        """A worker that is leaving starts none, since `drain_timeout` could cut them short."""
        agenda, hooks = self._agenda, self._hooks
        while agenda.for_a_stream.waiting and len(hooks.streams) < hooks.max_streams:
            if self._life.state is not State.SERVING:
                return
            if job := agenda.take(agenda.for_a_stream.pop(monotonic())):
                hooks.run(job)
                agenda.add(job.session)

    def _await_newer(self, session: Session) -> None:
        """Keep the turn of a latest-only session, or a busy worker would never run its frames."""
        self._awaited = session
        while self._awaited and not session.ended and (left := time_left(session.newer_due)):
            if self._unread:
                self._unread.pop()()
            else:
                self._loop.poll(left)
        self._awaited, session.newer_due = None, 0.0
        if not session.ended:
            self._agenda.ready.discard(session)

    def _on_answered(self, session: Session) -> None:
        self._agenda.add(session)
        self._after_work(session)

    def _on_unfit(self, problem: str) -> None:
        if self._life.on_unfit(problem):
            self._control.send(c.Leaving(problem, idle=False))

    def _after_work(self, session: Session) -> None:
        self._life.last_used = monotonic()
        # Every worker serves a request, or a session that is too big once prepared would get none.
        if self._statm and session.served and self._life.on_memory(self._private_memory()):
            self._control.send(c.Leaving(self._life.reason, idle=False))

    def _private_memory(self) -> int:
        return private_memory(self._statm) - self._not_ours

    def _check_idle(self) -> None:
        sessions, now = self._sessions.values(), monotonic()
        has_state = bool(sessions) and not self._info.stateless
        under_way = any(self._agenda.waits(each) or not each.prepared for each in sessions)
        has_work = self._hooks.held or self._hooks.streams or self._agenda.ready.waiting
        in_use = has_state or under_way or bool(has_work)
        if self._life.on_idle_check(now, in_use):
            self._control.send(c.Leaving(self._life.reason, idle=True))
        elif self._life.state is State.SERVING:
            self._loop.call_later(self._life.idle_at - now, self._check_idle)

    def _has_left(self) -> bool:
        hooks, ready = self._hooks, self._agenda.ready.waiting
        if self._accepting:
            self._accepting = False  # only now, so that calls sent before the order to drain got in
            self._loop.call_later(self._order.service.drain_timeout, self._cut_streams)
        if hooks.streams:  # which may take long, so other sessions move to the successor meanwhile
            self._dismiss(s for s in self._sessions.values() if not (s.running or s in ready))
        elif not (hooks.held or ready) and self._life.on_no_work():
            self._dismiss(self._sessions.values())
            self._loop.call_later(GOODBYE_TIME, self._end_all)
        return self._life.state is State.SAID_GOODBYE and not self._sessions

    def _dismiss(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            if not session.dismissed:
                session.dismissed = True
                session.wire.send(Bye(self._life.reason))
                self._loop.call_later(0 if session.lane else RELAY_TIME, session.stop_writing)

    def _cut_streams(self) -> None:
        text = (
            f"the worker of engine {self._order.name!r} was replaced ({self._life.reason}), and "
            f"this stream did not end in {self._order.service.drain_timeout:g} s (drain_timeout)"
        )
        for stream in self._hooks.streams.values():
            stream.cut(WorkerDied(text))

    def _end_all(self) -> None:
        """These may have missed the goodbye, so the server tells them of the exit as of a death."""
        self._unheard = {session for session in self._sessions.values() if not session.ended}
        for session in self._unheard:
            session.end()

    def _trim(self) -> bool:
        now = monotonic()
        return sum(each.pool.trim(now) for each in self._sessions.values() if not each.ended) > 0

    def _resend(self) -> bool:
        return sum(not each.wire.tidy() for each in self._sessions.values() if not each.ended) > 0

    def _on_control(self, message: c.ToWorker, fds: Sequence[int]) -> None:
        match message:
            case c.Seated():
                from inferd.runtime.worker.turns import Turns  # most engines have no resource

                turns = Turns(self._order, message.number, fds, self._loop, self._agenda)
                self._turns = self._hooks.turns = turns
            case c.Attach() if self._life.state is State.SERVING:
                self._attach(message, fds[0])
            case c.Attach():  # the server gives the session to another worker
                os.close(fds[0])
            case c.Detach() if message.session in self._sessions:
                self._sessions[message.session].end()
            case c.Ping() if not (self._hooks.held or self._hooks.calling):
                self._page.show_progress()
            case c.Trim():
                self._loop.post(self._trim_heap)  # this may have been read in the midst of a hook
            case c.Drain():
                self._life.on_drain(message.reason)

    def _trim_heap(self) -> None:
        self._hooks.trim()
        self._control.send(c.Trimmed(private_memory()))

    def _attach(self, order: c.Attach, link_fd: int) -> None:
        address, transmit = "", None
        # libzmq takes a descriptor when a client connects, which these may have yet to do.
        awaited = sum(not (each.lane or each.prepared) for each in self._sessions.values())
        try:
            descriptors.check_room(descriptors.FOR_A_SESSION + awaited, "a session")
            if order.request.channel == "zmq":
                address, transmit = self._route().admit(order.token, order.guest)
        except Exception as error:
            os.close(link_fd)
            self._control.send(c.Detached(order.session, str(error)))
            return
        pool = Pool(SessionBudget(self._account, order.session), self._trim_soon)
        limit = self._config.max_in_flight
        session = Session(order, link_fd, transmit, pool, self._page, limit, self._events)
        self._sessions[session.id] = session
        self._loop.watch(link_fd, session.on_link)
        if transmit is not None:
            self._route().receivers[order.token] = session.on_packet
        self._control.send(c.Attached(session.id, address))

    def _route(self) -> "Routing":
        if self._routing is None:
            from inferd.runtime.worker.routing import Routing  # the lane does not load libzmq

            self._routing = Routing(self._loop, self._order, self._unread)
        return self._routing

    def _on_segment(self, order: c.Attach, fd: int, size: int) -> Segment:
        siblings = (each for each in self._sessions.values() if each.order.client == order.client)
        if sum(len(each.link.segments) for each in siblings) >= MAX_CLIENT_SEGMENTS:
            os.close(fd)
            raise LimitExceeded(
                f"a client can share at most {MAX_CLIENT_SEGMENTS} segments with one worker"
            )
        segment = Segment.adopt(fd, size, self._config.trust_named_segments)
        if segment.dma_buf:  # whose descriptor stays, to tell the kernel of each read
            descriptors.check_room(descriptors.FOR_A_SEGMENT, "another DMA-BUF")
        else:
            segment.close_fd()
        return segment

    def _on_dump(self, session: Session, order: Dump) -> None:
        from inferd.runtime.worker.dumps import Dumper  # few workers ever need it

        resume = partial(self._agenda.add, session)
        watcher = self._watchers.of(session)
        watcher = watcher or self._watchers.add(Dumper(session, self._config, self._loop, resume))
        if isinstance(watcher, Dumper):
            watcher.follow(order)
        elif order.id:
            session.end("a session that is being profiled cannot be dumped")

    def _on_ended(self, session: Session) -> None:
        if session.fault:
            log.warning("dropping a session of client %d: %s", session.order.pid, session.fault)
        self._loop.unwatch(session.link.fd)
        if self._routing is not None:
            self._routing.receivers.pop(session.order.token, None)
        for stream in self._hooks.streams.values():
            self._agenda.add_stream(stream)
        self._agenda.add(session)

    def _close(self, session: Session) -> None:
        if session.running or session.id not in self._sessions:
            return
        if session.prepared:
            self._hooks.release(session)
        del self._sessions[session.id]
        if session not in self._unheard:
            self._control.send(c.Detached(session.id, session.fault))
        self._watchers.discard(session)
        session.close()
        self._life.last_used = monotonic()
