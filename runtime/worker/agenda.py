"""What a worker does next: a session's call, a batch of them, or a step of a stream.

A session whose next call is a stream waits in a line of its own, since a plugin runs only so many.
"""

from time import monotonic

from inferd.ipc.errors import DeadlineExceeded
from inferd.ipc.messages import Op
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.worker.life import WorkerLife
from inferd.runtime.worker.scheduler import URGENT, Scheduler
from inferd.runtime.worker.session import Job, Session
from inferd.runtime.worker.streams import Stream
from inferd.runtime.worker.watching import Watchers


class Agenda:
    """`streams` says whether the plugin has any. If not, such a call is an ordinary request."""

    def __init__(
        self, config: EngineConfig, life: WorkerLife, watchers: Watchers, streams: bool
    ) -> None:
        self.ready: Scheduler[Session | Stream] = Scheduler()
        self.for_a_stream: Scheduler[Session] = Scheduler()
        self._config, self._life, self._watchers, self._streams = config, life, watchers, streams

    def add(self, session: Session) -> None:
        """Put a session where it now belongs, if it has anything to do."""
        order, queue = session.order, session.queue
        priority, client = order.request.priority, order.client
        if self._streams and queue and queue[0].call.op is Op.STREAM:
            self.ready.discard(session)
            self.for_a_stream.add(session, priority, client)
            return
        self.for_a_stream.discard(session)
        if session.ended or queue:
            urgent = session.ended or queue[0].call.op in (Op.PREPARE, Op.RELEASE)
            self.ready.add(session, URGENT if urgent else priority, client)

    def add_stream(self, stream: Stream) -> None:
        if stream.ready:
            order = stream.job.session.order
            priority = URGENT if stream.job.objection() else order.request.priority
            self.ready.add(stream, priority, order.client)
        else:  # what was read during its step may have put it there
            self.ready.discard(stream)

    def waits(self, session: Session) -> bool:
        """Whether its queue stands still for a watcher."""
        watcher = self._watchers.of(session)
        return watcher is not None and watcher.behind

    def take(self, session: Session) -> Job | None:
        """Return its next job if that can start. Otherwise what it waits for adds it again."""
        if not session.queue or session.dismissed or self.waits(session):
            return None
        job = session.queue[0]
        if not (self._life.starts_calls or session.streams):  # whose reader may wait for this call
            return None
        if session.running and job.call.op in (Op.RELEASE, Op.RESET):
            return None
        if job.call.deadline < monotonic():
            session.drop(job, DeadlineExceeded("the deadline passed while the call was queued"))
            self.add(session)
            return None
        session.dequeue(job)
        return job

    def can_batch(self, job: Job) -> bool:
        """What a client sends again after a death runs alone, so that the guilty one is found."""
        session = job.session
        suspect = session.order.after_death and session.served < self._config.max_in_flight
        return not (job.call.op or suspect or self._watchers.of(session)) and session.prepared

    def take_batch(self, first: Job) -> list[Job]:
        """Return `first` and the jobs that would be next, up to one that must run alone."""
        jobs, ready = [first], self.ready
        self.add(first.session)
        while ready.waiting and len(jobs) < self._config.max_batch:
            session = ready.peek(now := monotonic())
            if isinstance(session, Stream) or not (
                session.queue and self.can_batch(session.queue[0])
            ):
                break
            ready.pop(now)
            if job := self.take(session):
                jobs.append(job)
                self.add(session)
        return jobs
