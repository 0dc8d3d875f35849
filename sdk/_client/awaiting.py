"""Waiting for the I/O thread from asyncio, which is imported late since most programs have none."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from inferd.ipc.block import Spans
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import Op
from inferd.sdk._client.call import Outcome, Result
from inferd.sdk._client.driver import Driver

if TYPE_CHECKING:
    from asyncio import Future

T = TypeVar("T")


def settle(future: "Future[T]", result: T) -> None:
    """Set a future's result from any thread, unless it has been cancelled."""
    with suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(
            lambda: None if future.done() else future.set_result(result)
        )


async def call(
    driver: Driver, op: Op | None, option: int, data: Spans, lent: Spans, timeout: float
) -> Result:
    """This is `Driver.call` for a task. Cancelling the task withdraws the call."""
    import asyncio

    ending: asyncio.Future[Outcome] = asyncio.get_running_loop().create_future()
    ticket = driver.submit(op, option, data, lent, timeout, partial(settle, ending))
    try:
        outcome = await ending
    except BaseException:
        driver.withdraw(ticket)
        raise
    if isinstance(outcome, InferdError):
        raise outcome.copy()
    return outcome


async def in_thread(work: Callable[[], object]) -> None:
    """Run what blocks in a thread. It is done even if the task is cancelled."""
    import asyncio

    await asyncio.shield(asyncio.get_running_loop().run_in_executor(None, work))
