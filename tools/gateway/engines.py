"""The gateway's sessions, and its view of the service.

HTTP callers are strangers to each other. They share the sessions of a stateless engine, one for
each of its workers; with any other engine, each request gets a session of its own.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from inferd.runtime.config import BUILT_IN
from inferd.sdk import Client, EngineNotFound, InferdError, Session
from inferd.tools.target import CONNECT_TIME

# An open session makes the service refuse a model with other tensors, so idle ones are closed.
IDLE_TIME = 2.0

Status = dict[str, Any]
T = TypeVar("T")


class _Shared:
    def __init__(self, sessions: list[Session]) -> None:
        self.in_flight = dict.fromkeys(sessions, 0)
        self.last_used = monotonic()

    @property
    def stateless(self) -> bool:
        """A reload can change this."""
        return all(session.info.stateless for session in self.in_flight)


class Engines:
    """For use on the event loop. The client's blocking calls run on threads."""

    def __init__(self, client: Client, priority: int) -> None:
        self.versions: dict[str, int] = {}  # of the engines that have been seen to load
        self._client = client
        self._priority = priority
        self._threads = ThreadPoolExecutor(64, "inferd-gateway")
        self._shared: dict[str, _Shared] = {}
        self._opening: dict[str, asyncio.Lock] = {}
        self._status: asyncio.Future[Status] | None = None

    async def status(self) -> Status:
        """Callers that overlap share one question to the server."""
        if self._status is None or self._status.done():
            self._status = self._blocking(partial(self._client.status, CONNECT_TIME))
        return await asyncio.shield(self._status)

    async def states(self) -> dict[str, str]:
        """Of the engines that HTTP may reach. The service's own, such as the compiler, are not."""
        engines = (await self.status())["engines"]
        return {name: each["state"] for name, each in engines.items() if name not in BUILT_IN}

    async def state(self, name: str) -> str:
        states = await self.states()
        if name not in states:
            raise EngineNotFound(f"there is no engine {name!r}")
        return states[name]

    @asynccontextmanager
    async def session(self, name: str) -> AsyncIterator[Session]:
        own = await self._open(name)
        if own is not None:
            try:
                yield own
            finally:
                self._threads.submit(own.close)
            return
        shared = self._shared[name]
        session = min(shared.in_flight, key=shared.in_flight.__getitem__)
        shared.in_flight[session] += 1
        try:
            yield session
        finally:
            shared.in_flight[session] -= 1
            shared.last_used = monotonic()

    async def _open(self, name: str) -> Session | None:
        """A session for the caller alone, or None once the engine has shared ones."""
        deadline = monotonic() + self._client.timeout
        if name not in self._opening:
            await self.state(name)  # so that made-up names leave nothing behind
        async with self._opening.setdefault(name, asyncio.Lock()):
            if name in self._shared and self._shared[name].stateless:
                return None
            sessions = [await self._prepare(name, deadline)]
            self.versions[name] = sessions[0].info.version
            if not sessions[0].info.stateless or name in self._shared:
                return sessions[0]
            with suppress(InferdError, KeyError):  # then fewer sessions serve
                for _ in (await self.status())["engines"][name]["workers"][1:]:
                    sessions.append(await self._prepare(name, deadline))
            self._shared[name] = _Shared(sessions)
            self._close_when_idle(name)
            return None

    async def _prepare(self, name: str, deadline: float) -> Session:
        timeout = max(deadline - monotonic(), 0)
        # Polling would take the core that the gateway needs to pass the answer on.
        prepare = partial(self._client.prepare, priority=self._priority, poll=False)
        return await self._blocking(lambda: prepare(name, timeout=timeout))

    def _close_when_idle(self, name: str) -> None:
        shared = self._shared[name]
        if any(shared.in_flight.values()) or monotonic() - shared.last_used < IDLE_TIME:
            asyncio.get_running_loop().call_later(IDLE_TIME / 2, self._close_when_idle, name)
            return
        for session in self._shared.pop(name).in_flight:
            self._threads.submit(session.close)

    def _blocking(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._threads.submit(call))
