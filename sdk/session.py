"""Session: one client's prepared use of one engine."""

import warnings
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

import msgspec

from inferd.ipc.arguments import integer, seconds
from inferd.ipc.block import Spans
from inferd.ipc.codec import InlineDecoder, decode, encode_spans
from inferd.ipc.datainfo import Data, DataInfo, spans_of
from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded, PluginError, StateLost
from inferd.ipc.interrupts import interrupted
from inferd.ipc.messages import EngineInfo, Op, TensorSpec
from inferd.sdk._client import awaiting
from inferd.sdk._client.call import PROCESS, Outcome, Result
from inferd.sdk._client.driver import Driver
from inferd.sdk._client.future import ResultFuture
from inferd.sdk._client.memory import Slot, private_copy
from inferd.sdk.metadata import Metadata
from inferd.sdk.stream import AsyncStream, Stream

_MAX_OPTIONS = 1024


class Session:
    """A session is one client's prepared use of one engine. `Client.prepare` makes it.

    It is safe across threads, and works again after any death. Every `timeout` is in seconds: None
    takes the client's, and `math.inf` waits for good. A request that is cancelled or past its
    deadline never starts. If it has started, its plugin is told, and any result is freed for you.
    """

    def __init__(self, client: Any, driver: Driver) -> None:
        self.client = client  # the `Client` that made it
        self._driver, self._rules = driver, driver.rules
        self._memory, self._key = driver.connection.memory, next(driver.connection.ids)
        self._inline = InlineDecoder()
        self._finalizer = weakref.finalize(self, _on_forgotten, driver)
        self._finalizer.atexit = False

    @property
    def engine(self) -> str:
        """The engine's name."""
        return self._rules.engine

    @property
    def info(self) -> EngineInfo:
        """The plugin's name and version, and whether it is stateless and asynchronous."""
        assert self._rules.opened is not None
        return self._rules.opened.info

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The tensors that the engine takes, in order."""
        return self.info.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The tensors that the engine gives, in order."""
        return self.info.outputs

    @property
    def max_in_flight(self) -> int:
        """How many calls may be unanswered before the next raises QueueFull."""
        assert self._rules.opened is not None
        return self._rules.opened.max_in_flight

    @property
    def prepared(self) -> bytes:
        """What the plugin's `prepare` hook returned."""
        return self._rules.prepared

    def process(self, data: Data, timeout: float | None = None, *, operation: int = 0) -> DataInfo:
        """Send a `DataInfo` or bytes, and wait for the result, which the caller must free.

        `operation` is a number that the plugin interprets.
        """
        result = self._call(PROCESS, _operation(operation), spans_of(data), timeout)
        return self._buffer(result)

    def submit(
        self, data: Data, timeout: float | None = None, *, operation: int = 0
    ) -> Future[DataInfo]:
        """Do what `process` does, without waiting. Cancelling the future withdraws the request."""
        future, origin = ResultFuture(self._driver.connection), self._memory.origin()
        driver, spans = self._driver, spans_of(data)

        def on_end(outcome: Outcome) -> None:  # it holds this session, which thus stays open
            if isinstance(outcome, InferdError):
                future.settle(outcome)
            else:
                future.settle(self._memory.result(outcome, origin))

        staged, timeout = self._stage(spans), self._seconds(timeout)
        ticket = driver.submit(PROCESS, _operation(operation), staged, spans, timeout, on_end)
        future.withdraw = partial(driver.withdraw, ticket)
        if future.done():
            future.withdraw = None
        return future

    def infer(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Any:
        """Send values and return the engine's: one value, or a tuple of them.

        Inputs go by position, by keyword, or as one dict from name to array.
        """
        timeout = self.client.timeout if timeout is None else seconds(timeout)
        slot, data, lent = self._encode(inputs, named)
        result = self._driver.call(PROCESS, 0, data, lent, timeout)
        self._memory.slots[self._key] = slot  # which the worker has finished with
        return self._values(result)

    def infer_named(
        self, /, *inputs: Any, timeout: float | None = None, **named: Any
    ) -> dict[str, Any]:
        """Do what `infer` does, and return the outputs in a dict by name."""
        answer, outputs = self.infer(*inputs, timeout=timeout, **named), self.outputs
        values = answer if type(answer) is tuple else (answer,)  # no one value decodes as a tuple
        if len(values) != len(outputs):
            raise InvalidInput(
                f"engine {self.engine!r} names {len(outputs)} outputs and gave {len(values)}"
            )
        return {spec.name: value for spec, value in zip(outputs, values, strict=True)}

    async def process_async(
        self, data: Data, timeout: float | None = None, *, operation: int = 0
    ) -> DataInfo:
        """This is `process` for asyncio. Cancelling the task withdraws the request."""
        spans = spans_of(data)
        result = await self._call_async(_operation(operation), self._stage(spans), spans, timeout)
        return self._buffer(result)

    async def infer_async(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Any:
        """This is `infer` for asyncio."""
        slot, data, lent = self._encode(inputs, named)
        result = await self._call_async(0, data, lent, timeout)
        self._memory.slots[self._key] = slot
        return self._values(result)

    def stream(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Stream[Any]:
        """Send values as `infer` does, and iterate over the chunks of the answer as they come.

        `timeout` is for each chunk. A plugin that does not stream gives its answer as one chunk.
        """
        timeout, (_, data, lent) = self._seconds(timeout), self._encode(inputs, named)
        return Stream(self._driver, self._values, 0, data, lent, timeout)

    def stream_async(
        self, /, *inputs: Any, timeout: float | None = None, **named: Any
    ) -> AsyncStream[Any]:
        """This is `stream` for asyncio. Do not await it: use `async with` and `async for`."""
        timeout, (_, data, lent) = self._seconds(timeout), self._encode(inputs, named)
        return AsyncStream(self._driver, self._values, 0, data, lent, timeout)

    def process_stream(
        self, data: Data, timeout: float | None = None, *, operation: int = 0
    ) -> Stream[DataInfo]:
        """This is `stream` for a `DataInfo` or bytes. The caller must free each chunk."""
        spans = spans_of(data)
        request = _operation(operation), self._stage(spans), spans, self._seconds(timeout)
        return Stream(self._driver, self._buffer, *request)

    def reset(self, timeout: float | None = None) -> None:
        """Start this session's state afresh, after the calls in flight. Its options stay."""
        tensors = self.inputs, self.outputs
        try:
            self._call(Op.RESET, 0, spans_of(b""), timeout)
        except StateLost:  # which leaves it as fresh
            if tensors != (self.inputs, self.outputs):
                raise

    def set_option(self, option: int | str, data: Data = b"", timeout: float | None = None) -> None:
        """Set an option of this session. Its last value is set again on every new worker."""
        option, options = _option(option), self._rules.options
        if option not in options and len(options) >= _MAX_OPTIONS:
            raise LimitExceeded(f"a session can set at most {_MAX_OPTIONS} different options")
        self._call(Op.SET_OPTION, option, tuple(map(private_copy, spans_of(data))), timeout)

    def get_option(
        self, option: int | str, data: Data = b"", timeout: float | None = None
    ) -> DataInfo:
        """Ask the plugin for an option, by number or name. The caller must free the result."""
        result = self._call(Op.GET_OPTION, _option(option), spans_of(data), timeout)
        return self._buffer(result)

    def metadata(self, timeout: float | None = None) -> Metadata:
        """Ask a plain model's engine what its file says of itself, such as `labels` and `notes`."""
        with self.get_option("metadata", timeout=timeout) as reply:
            return msgspec.json.decode(bytes(reply), type=Metadata)

    def close(self, data: Data = b"", timeout: float | None = None) -> None:
        """Cancel its streams, let other calls finish, and give `data` to the plugin's `release`."""
        spans, timeout = tuple(map(private_copy, spans_of(data))), self._seconds(timeout)
        driver, ending = self._driver, SimpleQueue[Outcome]()
        if self._finalizer.detach() is None or driver.connection.forked:
            return
        self._memory.slots.pop(self._key, None)
        if interrupted() or driver.connection.stalled():
            driver.close(spans, timeout, ending.put)
            return
        try:
            self._await_dumps()
            driver.close(spans, timeout, ending.put)
        except BaseException:
            driver.abort()
            raise
        # After any other failure the worker releases the session as its link closes.
        if isinstance(outcome := ending.get(), PluginError):
            raise outcome
        self._await_dumps()

    async def close_async(self, data: Data = b"", timeout: float | None = None) -> None:
        """This is `close` for asyncio. It goes on to its end if the task is cancelled."""
        await awaiting.in_thread(partial(self.close, data, timeout))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _abandon(self) -> None:
        """End it without waiting or warning, as a finalizer may."""
        if self._finalizer.detach() is not None and not self._driver.connection.forked:
            self._driver.abort()

    def _seconds(self, timeout: float | None) -> float:
        return float(self.client.timeout) if timeout is None else seconds(timeout)

    def _stage(self, spans: Spans) -> Spans:
        self._driver.connection.check_open()
        assert self._rules.opened is not None
        return self._memory.stage(spans, self._rules.opened.trust_named_segments)

    def _call(self, op: Op, option: int | str, spans: Spans, timeout: float | None) -> Result:
        return self._driver.call(op, option, self._stage(spans), spans, self._seconds(timeout))

    async def _call_async(
        self, operation: int, data: Spans, lent: Spans, timeout: float | None
    ) -> Result:
        return await awaiting.call(
            self._driver, PROCESS, operation, data, lent, self._seconds(timeout)
        )

    def _encode(
        self, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Slot | None, Spans, Spans]:
        """Return the slot if one serves, what to send, and what is lent."""
        if not named and (slot := self._memory.fill_slot(self._key, inputs)):
            return slot, slot.spans, ()
        if len(inputs) == 1 and isinstance(inputs[0], dict) and self.inputs:
            named, inputs = {**inputs[0], **named}, ()
        if named:
            names = [spec.name for spec in self.inputs]
            rest = names[len(inputs) :]
            first = dict(zip(names, inputs, strict=False))
            if set(named) == set(rest):
                inputs = [*inputs, *map(named.__getitem__, rest)]
                if slot := self._memory.fill_slot(self._key, inputs):
                    return slot, slot.spans, ()
            elif self.info.plugin == "model" and len(first | {**named}) == len(inputs) + len(named):
                inputs = [{**first, **named}]  # it knows which inputs are optional or have defaults
            else:
                raise InvalidInput(
                    f"engine {self.engine!r} has the inputs {names}; "
                    f"given were {len(inputs)} by position and {list(named)} by name"
                )
        spans = encode_spans(inputs, self.client._block, self.client._shareable)
        return None, self._stage(spans), spans

    def _buffer(self, result: Result) -> DataInfo:
        return self._memory.result(result, self._memory.origin())

    def _values(self, result: Result) -> Any:
        memory = self._memory
        if isinstance(result, bytes):
            values = self._inline.decode(result)
        else:
            values = decode(memory.result(result, memory.origin(), must_free=False))
        return values[0] if len(values) == 1 else values

    def _await_dumps(self) -> None:
        if self._driver.tap is not None:
            self._driver.tap.wait()


def _operation(operation: int) -> int:
    return integer("operation", operation, InvalidInput)


def _option(option: int | str) -> int | str:
    if not isinstance(option, str):
        return integer("option", option, InvalidInput)
    if len(option) > 256 or not option.isprintable():
        raise InvalidInput("an option's name has at most 256 characters, all printable")
    return option.encode().decode()  # a plain str: numpy's kind cannot be sent


def _on_forgotten(driver: Driver) -> None:
    if not driver.connection.forked:
        driver.abort()
        message = f"a session of engine {driver.rules.engine!r} was never closed"
        warnings.warn(message, ResourceWarning, stacklevel=1)
