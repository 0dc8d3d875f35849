"""Session: one client's prepared use of one engine."""

import operator
import warnings
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, Self

from inferd.ipc.block import Spans
from inferd.ipc.codec import InlineDecoder, decode, encode_spans
from inferd.ipc.datainfo import Data, DataInfo, spans_of
from inferd.ipc.errors import InferdError, InvalidInput, LimitExceeded, PluginError, StateLost
from inferd.ipc.messages import EngineInfo, Op, TensorSpec
from inferd.sdk._client.call import Outcome, Result
from inferd.sdk._client.callbacks import ResultFuture, interrupted
from inferd.sdk._client.driver import Driver
from inferd.sdk._client.memory import Slot, private_copy

MAX_OPTIONS = 1024

_PROCESS = Op.PROCESS


class Session:
    """One client's prepared use of one engine, which `Client.prepare` makes.

    It is safe across threads, and works again after any death. Every `timeout` is in seconds: None
    takes the client's, and `math.inf` waits for good. A request that is cancelled or past its
    deadline never starts. One that has started runs to its end, and its result is freed for you.
    """

    def __init__(self, client: Any, driver: Driver) -> None:
        self.client = client  # the `Client` that made it
        self._driver, self._rules = driver, driver.rules
        self._memory, self._key = driver.connection.memory, next(driver.connection.ids)
        self._fill_slot = partial(self._memory.fill_slot, self._key)
        self._inline = InlineDecoder().decode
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
        result = self._call(_PROCESS, _int(operation), spans_of(data), timeout)
        return self._memory.result(result, self._memory.origin())

    def submit(
        self, data: Data, timeout: float | None = None, *, operation: int = 0
    ) -> Future[DataInfo]:
        """`process` without waiting. Cancelling the future withdraws the request."""
        future, origin = ResultFuture(self._driver.connection.callbacks), self._memory.origin()
        driver, spans = self._driver, spans_of(data)

        def on_end(outcome: Outcome) -> None:  # it holds this session, which thus stays open
            if isinstance(outcome, InferdError):
                future.settle(outcome)
            else:
                future.settle(self._memory.result(outcome, origin))

        def on_done(done: Future[DataInfo]) -> None:
            if done.cancelled():
                driver.withdraw(call)
                done.set_running_or_notify_cancel()  # which `concurrent.futures.wait` needs

        staged, timeout = self._stage(spans), self._seconds(timeout)
        call = driver.submit(_int(operation), staged, spans, timeout, on_end)
        future.when_done(on_done)
        return future

    def infer(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Any:
        """Send values and return the engine's: one value, or a tuple of them.

        Inputs go by position, by keyword, or as one dict from name to array.
        """
        timeout = self.client.timeout if timeout is None else seconds(timeout)
        if not named and (slot := self._fill_slot(inputs)):
            result = self._driver.call(_PROCESS, 0, slot.spans, (), timeout)
        else:
            slot, data, lent = self._encode(inputs, named)
            result = self._driver.call(_PROCESS, 0, data, lent, timeout)
        self._memory.slots[self._key] = slot
        values = self._inline(result) if type(result) is bytes else self._decode(result)
        return values[0] if len(values) == 1 else values

    def infer_named(
        self, /, *inputs: Any, timeout: float | None = None, **named: Any
    ) -> dict[str, Any]:
        """Like `infer`, with the outputs in a dict by name."""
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
        """`process` for asyncio. Cancelling the task withdraws the request."""
        spans = spans_of(data)
        result = await self._call_async(_int(operation), self._stage(spans), spans, timeout)
        return self._memory.result(result, self._memory.origin())

    async def infer_async(self, /, *inputs: Any, timeout: float | None = None, **named: Any) -> Any:
        """`infer` for asyncio."""
        slot = None if named else self._fill_slot(inputs)
        slot, data, lent = (slot, slot.spans, ()) if slot else self._encode(inputs, named)
        result = await self._call_async(0, data, lent, timeout)
        self._memory.slots[self._key] = slot
        values = self._inline(result) if type(result) is bytes else self._decode(result)
        return values[0] if len(values) == 1 else values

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
        if option not in options and len(options) >= MAX_OPTIONS:
            raise LimitExceeded(f"a session can set at most {MAX_OPTIONS} different options")
        self._call(Op.SET_OPTION, option, tuple(map(private_copy, spans_of(data))), timeout)

    def get_option(
        self, option: int | str, data: Data = b"", timeout: float | None = None
    ) -> DataInfo:
        """Ask the plugin for an option, by number or name. The caller must free the result."""
        result = self._call(Op.GET_OPTION, _option(option), spans_of(data), timeout)
        return self._memory.result(result, self._memory.origin())

    def close(self, data: Data = b"", timeout: float | None = None) -> None:
        """Let the calls in flight finish, and give `data` to the plugin's `release` hook."""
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

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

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
        import asyncio  # loaded already by any caller, and a cost to everyone else

        loop = asyncio.get_running_loop()
        ending: asyncio.Future[Outcome] = loop.create_future()

        def on_end(outcome: Outcome) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(
                    lambda: None if ending.done() else ending.set_result(outcome)
                )

        call = self._driver.submit(operation, data, lent, self._seconds(timeout), on_end)
        try:
            outcome = await ending
        except BaseException:
            self._driver.withdraw(call)
            raise
        if isinstance(outcome, InferdError):
            raise outcome.copy()
        return outcome

    def _encode(
        self, inputs: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[Slot | None, Spans, Spans]:
        """For all but arrays by position: a slot if one serves, what to send, and what is lent."""
        if len(inputs) == 1 and isinstance(inputs[0], dict) and self.inputs:
            named, inputs = {**inputs[0], **named}, ()
        if named:
            names = [spec.name for spec in self.inputs]
            rest = names[len(inputs) :]
            first = dict(zip(names, inputs, strict=False))
            if set(named) == set(rest):
                inputs = [*inputs, *map(named.__getitem__, rest)]
                if slot := self._fill_slot(inputs):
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

    def _decode(self, result: Result) -> tuple[Any, ...]:
        return decode(self._memory.result(result, self._memory.origin(), must_free=False))

    def _await_dumps(self) -> None:
        if self._driver.tap is not None:
            self._driver.tap.wait()


def seconds(timeout: float) -> float:
    if not timeout >= 0:
        raise InvalidInput(f"a timeout is a number of seconds from 0 up, not {timeout}")
    return float(timeout)


def _int(number: int) -> int:
    try:
        number = operator.index(number)
    except TypeError:
        raise InvalidInput(f"expected an integer, not {type(number).__name__}") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidInput(f"{number} does not fit in 64 bits")
    return number


def _option(option: int | str) -> int | str:
    if not isinstance(option, str):
        return _int(option)
    if len(option) > 256 or not option.isprintable():
        raise InvalidInput("an option's name has at most 256 characters, all printable")
    return option.encode().decode()  # a plain str: numpy's kind cannot be sent


def _on_forgotten(driver: Driver) -> None:
    if not driver.connection.forked:
        driver.abort()
        message = f"a session of engine {driver.rules.engine!r} was never closed"
        warnings.warn(message, ResourceWarning, stacklevel=1)
