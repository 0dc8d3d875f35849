"""The streams that a worker has started, and when each may give its next chunk.

A stream is a call that the worker runs a chunk at a time, and between two chunks it goes round its
loop. So other calls get their turns, a cancel is heard, and the watchdog sees progress.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

from inferd.ipc.block import Spans
from inferd.ipc.errors import Cancelled, DeadlineExceeded, InferdError
from inferd.ipc.loop import Loop, Timer
from inferd.runtime.worker.outflow import Outflow
from inferd.runtime.worker.session import Answer, Job
from inferd.sdk.plugin import Request, Response

_LAST_CHANCE = 0.01  # to read a credit that came while another session's long call ran


class Stream:
    """`on_ready` hears whenever it has become `ready`."""

    def __init__(
        self,
        job: Job,
        request: Request,
        loop: Loop,
        reader_timeout: float,
        on_ready: Callable[["Stream"], None],
    ) -> None:
        self.job, self.request = job, request
        self.responses: Iterator[Response] | None = None  # the plugin's, from the first step on
        self._loop, self._reader_timeout, self._on_ready = loop, reader_timeout, on_ready
        self._closed = False
        self._timer: Timer | None = None  # runs while the reader holds the stream back
        self._outflow = Outflow(partial(job.session.send_chunk, job.call.id), self._on_credit)
        job.session.streams[job.call.id] = self._outflow

    @property
    def ready(self) -> bool:
        """Whether it has a step to take: to make a chunk, or to end."""
        return not self._closed and (not self._outflow.full or self.job.objection() is not None)

    @property
    def sent(self) -> int:
        return self._outflow.sent

    def send(self, chunk: bytes | Spans) -> None:
        self.job.call.deadline = math.inf  # its client times the later chunks, and then cancels
        self._outflow.send(chunk)
        if self._outflow.full:
            self._await_reader()

    def cut(self, error: InferdError) -> None:
        """End it at its next step, which is due at once."""
        self.job.cancelled = self.job.cancelled or error
        self._on_ready(self)

    def is_used(self, ending: Answer) -> bool:
        """Say whether its reader has taken a chunk, or will be given one before an error."""
        ending = self.job.cancelled or ending
        fails = isinstance(ending, InferdError) and not isinstance(ending, Cancelled)
        return bool(self._outflow.taken or (fails and self.sent))

    def close(self) -> None:
        self._stop_timer()
        self._closed = True
        del self.job.session.streams[self.job.call.id], self._outflow

    def _await_reader(self) -> None:
        self._timer = self._loop.call_later(self._reader_timeout, self._on_timer)

    def _on_timer(self) -> None:
        self._timer = self._loop.call_later(_LAST_CHANCE, self._give_up)

    def _give_up(self) -> None:
        text = f"no chunk of this stream was read for {self._reader_timeout:g} s (reader_timeout)"
        self.cut(DeadlineExceeded(text))

    def _on_credit(self) -> None:
        self._stop_timer()
        if self._outflow.full:
            self._await_reader()
        else:
            self._on_ready(self)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
