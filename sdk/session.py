"""Session: one client's prepared use of one engine."""

import operator
import warnings
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

from inferd.ipc.codec import decode
from inferd.ipc.datainfo import Data, DataInfo, spans_of
from inferd.ipc.errors import InvalidInput
from inferd.ipc.messages import EngineInfo, Op, TensorSpec
from inferd.sdk._pending import ResultFuture
from inferd.sdk._recovery import RecoveringExchange

if TYPE_CHECKING:
    from inferd.sdk.client import Client

_PROCESS = Op.PROCESS


class Session:
    """Made by `Client.prepare`. Safe across threads, and works again after any death.

    A `timeout` is in seconds: None takes the client's, and `math.inf` waits for good.
    """

    def __init__(self, client: "Client", exchange: RecoveringExchange) -> None:
        self.client = client
        self._exchange = exchange
        self._finalizer = weakref.finalize(self, _on_forgotten, exchange)
        self._finalizer.atexit = False

    @property
    def engine(self) -> str:
        return self._exchange.engine

    @property
    def info(self) -> EngineInfo:
        """The plugin's name and version, and whether it is stateless and asynchronous."""
        assert self._exchange.opened is not None
        return self._exchange.opened.info

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.info.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.info.outputs

    @property
    def max_in_flight(self) -> int:
        """How many calls may be unanswered before the next raises QueueFull."""
        assert self._exchange.opened is not None
        return self._exchange.opened.max_in_flight

    @property
    def prepared(self) -> bytes:
        """What the plugin's `prepare` hook returned."""
        return self._exchange.prepared

    def process(self, data: Data, timeout: float | None = None, *, operation: int = 0) -> DataInfo:
        """Send a buffer and wait for the result, which the caller must free."""
        timeout = self.client.timeout if timeout is None else seconds(timeout)
        return self._exchange.call(_PROCESS, spans_of(data), timeout, operation and _int(operation))

    def submit(
        self, data: Data, timeout: float | None = None, *, operation: int = 0
    ) -> Future[DataInfo]:
        """Send a buffer without waiting. Cancelling the future withdraws the request."""
        return self._submit(data, timeout, operation)

    def infer(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Any:
        """Send values and return the engine's: one value, or a tuple of them.

        Inputs go by position, by keyword, or as one dict from name to array.
        """
        with self._encode(inputs, named) as data, self.process(data, timeout) as result:
            return _unwrap(decode(result))

    def infer_named(
        self, /, *inputs: Any, timeout: float | None = None, **named: Any
    ) -> dict[str, Any]:
        """Like `infer`, with the outputs in a dict by name."""
        with self._encode(inputs, named) as data, self.process(data, timeout) as result:
            values = decode(result)
        if len(values) != len(self.outputs):
            raise InvalidInput(
                f"engine {self.engine!r} names {len(self.outputs)} outputs and gave {len(values)}"
            )
        return {spec.name: value for spec, value in zip(self.outputs, values, strict=True)}

    async def process_async(
        self, data: Data, timeout: float | None = None, *, operation: int = 0
    ) -> DataInfo:
        """`process` for asyncio. Cancelling the task withdraws the request."""
        import asyncio  # loaded already by any caller, and a cost to everyone else

        loop, settled = asyncio.get_running_loop(), asyncio.Event()

        def on_done(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(settled.set)

        future = self._submit(data, timeout, operation)
        future.when_done(on_done)
        try:
            await settled.wait()
        except BaseException:
            if not future.cancel() and future.exception() is None:
                future.result().free()
            raise
        return future.result()

    async def infer_async(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Any:
        """`infer` for asyncio."""
        with self._encode(inputs, named) as data, await self.process_async(data, timeout) as result:
            return _unwrap(decode(result))

    def set_option(self, option: int | str, data: Data = b"", timeout: float | None = None) -> None:
        """Set an option of this session. Its last value is set again on every new worker."""
        self._exchange.set_option(_option(option), spans_of(data), self._seconds(timeout))

    def get_option(
        self, option: int | str, data: Data = b"", timeout: float | None = None
    ) -> DataInfo:
        spans = spans_of(data)
        return self._exchange.call(Op.GET_OPTION, spans, self._seconds(timeout), _option(option))

    def close(self, data: Data = b"", timeout: float | None = None) -> None:
        """Let the calls in flight finish, and give `data` to the plugin's `release` hook."""
        spans, timeout = spans_of(data), self._seconds(timeout)
        if self._finalizer.detach() is not None and not self._exchange.connection.forked:
            self._exchange.close(spans, timeout)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _seconds(self, timeout: float | None) -> float:
        return self.client.timeout if timeout is None else seconds(timeout)

    def _submit(self, data: Data, timeout: float | None, operation: int) -> ResultFuture:
        future = ResultFuture(self._exchange.connection.callbacks, self)
        spans = spans_of(data)
        return self._exchange.submit(spans, self._seconds(timeout), _int(operation), future)

    def _encode(self, inputs: Sequence[Any], named: Mapping[str, Any]) -> DataInfo:
        if len(inputs) == 1 and isinstance(inputs[0], dict) and self.inputs:
            named, inputs = {**inputs[0], **named}, ()
        if named:
            names = [spec.name for spec in self.inputs]
            rest = names[len(inputs) :]
            if set(named) != set(rest):
                raise InvalidInput(
                    f"engine {self.engine!r} has the inputs {names}; "
                    f"given were {len(inputs)} by position and {list(named)} by name"
                )
            inputs = [*inputs, *(named[name] for name in rest)]
        return self.client.encode(*inputs)


def seconds(timeout: float) -> float:
    if not timeout >= 0:
        raise InvalidInput(f"a timeout is a number of seconds from 0 up, not {timeout}")
    return float(timeout)


def _int(number: int) -> int:
    number = operator.index(number)
    if not -(2**63) <= number < 2**63:
        raise InvalidInput(f"{number} does not fit in 64 bits")
    return number


def _option(option: int | str) -> int | str:
    if not isinstance(option, str):
        return _int(option)
    if len(option) > 256 or not option.isprintable():
        raise InvalidInput("an option's name has at most 256 characters, all printable")
    return option


def _unwrap(values: tuple[Any, ...]) -> Any:
    return values[0] if len(values) == 1 else values


def _on_forgotten(exchange: RecoveringExchange) -> None:
    if not exchange.connection.forked:
        exchange.connection.loop.post(exchange.abort)
        message = f"a session of engine {exchange.engine!r} was never closed"
        warnings.warn(message, ResourceWarning, stacklevel=1)
