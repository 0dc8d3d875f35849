"""Giving up on a request whose caller has hung up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request

T = TypeVar("T")


@asynccontextmanager
async def unless_abandoned(request: Request) -> AsyncIterator[None]:
    """Cancel the block if the caller hangs up, and raise `ClientDisconnect`.

    Whatever the request's body still holds is discarded.
    """

    async def watch() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        scope.reschedule(0)

    try:
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                yield
            finally:
                watcher.cancel()
    except TimeoutError:
        if not scope.expired():
            raise
        raise ClientDisconnect from None


async def to_its_end(work: "asyncio.Future[T]") -> T:
    """Wait for a thread's work, even after a cancel, since nothing stops a thread.

    A cancelled caller thus keeps its turn, and callers who hang up cannot pile work onto threads.
    """
    try:
        return await asyncio.shield(work)
    finally:
        await asyncio.gather(work, return_exceptions=True)
