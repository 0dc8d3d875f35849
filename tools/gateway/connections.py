"""Bounds on connections, which uvicorn has no settings for.

Its `limit_concurrency` answers 503 to health probes too, and closes no silent connection.
"""

import asyncio
import resource
from typing import Any, ClassVar

from uvicorn.protocols.http.h11_impl import H11Protocol

HEAD_TIME = 10.0


def most_connections() -> int:
    """Far below the limit on open files, because asyncio accepts many before we see the first."""
    return min(512, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)


class Connection(H11Protocol):
    """Ends if a request's head is slow to come, or its response slow to be read.

    One too many takes the place of the one that has been quiet for longest.
    """

    read_time: ClassVar[float]
    _open: ClassVar[dict["Connection", None]] = {}

    _head_timer: asyncio.TimerHandle | None = None
    _read_timer: asyncio.TimerHandle | None = None
    _read_by = 0.0  # of the present response

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    @property
    def _is_being_served(self) -> bool:
        return self._has_request and not self.cycle.more_body and self._read_timer is None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        transport.set_write_buffer_limits(0)  # so that a pause means any unsent byte
        self._open[self] = None
        self._head_timer = self.loop.call_later(HEAD_TIME, self._end)
        if len(self._open) > most_connections():
            next(each for each in self._open if not each._is_being_served)._end()

    def data_received(self, data: bytes) -> None:
        self._open[self] = self._open.pop(self, None)
        super().data_received(data)
        if not self._has_request:
            self._head_timer = self._head_timer or self.loop.call_later(HEAD_TIME, self._end)
        elif self._head_timer is not None:
            self._head_timer.cancel()
            self._head_timer = None

    def pause_writing(self) -> None:
        super().pause_writing()
        self._read_by = self._read_by or self.loop.time() + self.read_time
        self._read_timer = self.loop.call_at(self._read_by, self._end)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._read_timer is not None:
            self._read_timer.cancel()
            self._read_timer = None
        if self._has_request and self.cycle.scope.get("is_stream"):
            self._read_by = 0.0  # each text has the whole time

    def on_response_complete(self) -> None:
        self._read_by = 0.0
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._open.pop(self, None)
        for timer in (self._head_timer, self._read_timer):
            if timer is not None:
                timer.cancel()
        super().connection_lost(exc)

    def _end(self) -> None:
        self._open.pop(self, None)
        self.transport.abort()
