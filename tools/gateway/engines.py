"""The gateway's sessions, and its view of the service.

HTTP callers are strangers to each other. They share the sessions of a stateless engine, one for
each of its workers; with any other engine, each request gets a session of its own. So does a
stream, since one that waits for its turn holds up the rest of its session.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from inferd.runtime.config.declarations import installed
from inferd.runtime.config.settings import Config
from inferd.sdk import Client, EngineNotFound, InferdError, QueueFull, Session
from inferd.sdk._channels import on_best_channel
from inferd.tools.commands.common.target import CONNECT_TIME
from inferd.tools.gateway.abandoning import to_its_end
from inferd.tools.gateway.connections import most_connections

# An open session makes the service refuse a model with other tensors, so idle ones are closed.
IDLE_TIME = 2.0
_SESSIONS = Config().max_client_sessions

Status = dict[str, Any]
T = TypeVar("T")


def served(status: Status) -> dict[str, str]:
    """The state of each engine that HTTP may reach: not the service's own, such as the compiler."""
    built_in = installed().declared.engines
    return {name: _state(it) for name, it in status["engines"].items() if name not in built_in}


def _state(engine: Status) -> str:
    state: str = engine["state"]
    return "unable to start" if state == "idle" and not engine["can_start"] else state


class _Shared:
    def __init__(self, session: Session) -> None:
        self.in_flight = {session: 0}
        self.last_used = self.last_spread = monotonic()

    @property
    def stateless(self) -> bool:
        """A reload can change this."""
        return all(session.info.stateless for session in self.in_flight)


class Engines:
    """For use on the event loop. The client's blocking calls run on threads."""

    def __init__(self, client: Client, priority: int) -> None:
        self._client = client
        self._priority = priority
        self._waiting = Counter[str]()  # requests, by engine
        self._threads = ThreadPoolExecutor(64, "inferd-gateway")
        self._shared: dict[str, _Shared] = {}
        self._opening: dict[tuple[str, bool], asyncio.Lock] = {}  # by name, and whether alone
        self._status: asyncio.Future[Status] | None = None

    async def status(self) -> Status:
        """Callers that overlap share one question to the server."""
        if self._status is None or self._status.done():
            self._status = self._blocking(partial(self._client.status, CONNECT_TIME))
        return await asyncio.shield(self._status)

    async def state(self, name: str) -> tuple[str, int | None]:
        """Also its plugin's version, which is None until the engine has loaded as it now is."""
        states = served(status := await self.status())
        if name not in states:
            raise EngineNotFound(f"there is no engine {name!r}")
        return states[name], status["engines"][name]["version"]

    @asynccontextmanager
    async def session(self, name: str, *, alone: bool = False) -> AsyncIterator[Session]:
        """Waiting requests leave some connections to other engines, and some to health probes.

        Each may have a session of its own, so they leave some of the client's sessions too.
        """
        waiting, eighth = self._waiting, min(most_connections(), _SESSIONS) / 8
        if waiting[name] >= 6 * eighth:
            raise QueueFull(f"the gateway has {waiting[name]} requests that wait for {name!r}")
        if waiting.total() >= 7 * eighth:
            raise QueueFull(f"the gateway has {waiting.total()} requests that wait for engines")
        waiting[name] += 1
        try:
            async with self._session(name, alone) as session:
                yield session
        finally:
            waiting[name] -= 1
            if not waiting[name]:
                del waiting[name]

    @asynccontextmanager
    async def _session(self, name: str, alone: bool) -> AsyncIterator[Session]:
        own = await self._open(name, alone)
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

    async def _open(self, name: str, alone: bool) -> Session | None:
        """A session for the caller alone, or None once the engine has shared ones."""
        deadline = monotonic() + self._client.timeout
        if (name, alone) not in self._opening:
            await self.state(name)  # so that made-up names leave nothing behind
        async with self._opening.setdefault((name, alone), asyncio.Lock()):
            shared = self._shared.get(name)
            if shared is not None and shared.stateless and not alone:
                if all(shared.in_flight.values()) and monotonic() - shared.last_spread > IDLE_TIME:
                    await self._spread(name, deadline)  # a reload may have added workers
                return None
            session = await self._prepare(name, deadline)
            if alone or not session.info.stateless or name in self._shared:
                return session
            self._shared[name] = _Shared(session)
            self._close_when_idle(name)
            await self._spread(name, deadline)
            return None

    async def _spread(self, name: str, deadline: float) -> None:
        """Have as many sessions as the engine has workers."""
        shared = self._shared[name]
        with suppress(InferdError, KeyError):  # then fewer sessions serve
            for _ in (await self.status())["engines"][name]["workers"][len(shared.in_flight) :]:
                shared.in_flight[await self._prepare(name, deadline)] = 0
        shared.last_spread = monotonic()

    async def _prepare(self, name: str, deadline: float) -> Session:
        timeout = max(deadline - monotonic(), 0)
        # Polling would take the core that the gateway needs to pass the answer on.
        prepare = partial(self._client.prepare, name, priority=self._priority, poll=False)
        preparing = self._blocking(lambda: on_best_channel(partial(prepare, timeout=timeout)))
        try:
            return await to_its_end(preparing)
        except asyncio.CancelledError:
            if not preparing.cancelled() and preparing.exception() is None:
                self._threads.submit(preparing.result().close)
            raise

    def _close_when_idle(self, name: str) -> None:
        shared = self._shared[name]
        busy = any(shared.in_flight.values()) or self._opening[name, False].locked()
        if busy or monotonic() - shared.last_used < IDLE_TIME:
            asyncio.get_running_loop().call_later(IDLE_TIME / 2, self._close_when_idle, name)
            return
        for session in self._shared.pop(name).in_flight:
            self._threads.submit(session.close)

    def _blocking(self, call: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.wrap_future(self._threads.submit(call))
