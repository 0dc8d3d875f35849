"""The AI Engine's client calls."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar

from inferd.ipc import datainfo
from inferd.ipc.arguments import integer
from inferd.ipc.block import Block
from inferd.ipc.codec import decode, encode_spans
from inferd.ipc.datainfo import Data, spans_of
from inferd.ipc.errors import Closed, InferdError, InvalidInput, RetCode
from inferd.sdk.aie._state import Registry, Sdk, check_mode, note, this_thread
from inferd.sdk.aie._types import (
    INVALID_ID,
    AlgorithmInfo,
    ClientInfo,
    ConfigInfo,
    DataInfo,
    IClientCb,
    IServiceDeadCb,
)

P = ParamSpec("P")
T = TypeVar("T")

_registry = Registry()


def _returns_code(call: Callable[P, None]) -> Callable[P, int]:
    @functools.wraps(call)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> int:
        try:
            call(*arguments, **named)
        except InferdError as error:
            return note(error)
        return RetCode.SUCCESS

    return wrapper


@_returns_code
def aie_client_init(
    config_info: ConfigInfo,
    client_info: ClientInfo,
    algorithm_info: AlgorithmInfo,
    callback: IServiceDeadCb | None = None,
) -> None:
    """Connect, and write the ids into `client_info`. If it has them already, nothing changes."""
    _require("config_info", config_info, ConfigInfo)
    _require("algorithm_info", algorithm_info, AlgorithmInfo)
    if callback is not None:
        _require_method(callback, "on_service_dead")
    if _find(client_info) is None:
        client_info.session_id = _registry.add(config_info, callback)
        client_info.client_id = os.getpid()


@_returns_code
def aie_client_prepare(
    client_info: ClientInfo,
    algorithm_info: AlgorithmInfo,
    input_info: Data | None,
    output_info: DataInfo,
    callback: IClientCb | None = None,
) -> None:
    """Load the algorithm and open a session. An asynchronous one needs `callback`."""
    with _output(output_info) as give:
        sdk = _sdk(client_info)
        if _require("algorithm_info", algorithm_info, AlgorithmInfo).is_async or callback:
            _require_method(callback, "on_result")
        prepared = sdk.prepare(algorithm_info, _input(input_info), callback)
        give(datainfo.DataInfo(spans_of(prepared)))


@_returns_code
def aie_client_sync_process(
    client_info: ClientInfo,
    algorithm_info: AlgorithmInfo,
    input_info: Data | None,
    output_info: DataInfo,
) -> None:
    """Send a request and wait for its result."""
    with _output(output_info) as give:
        sdk = _sdk(client_info)
        if _require("algorithm_info", algorithm_info, AlgorithmInfo).is_async:
            raise InvalidInput("is_async is set, so call aie_client_async_process")
        session = sdk.session(algorithm_info)
        check_mode(session, algorithm_info)
        give(session.process(_input(input_info), sdk.timeout, operation=algorithm_info.operate_id))


@_returns_code
def aie_client_async_process(
    client_info: ClientInfo, algorithm_info: AlgorithmInfo, input_info: Data | None
) -> None:
    """Send a request. If this succeeds, `on_result` runs exactly once for it."""
    sdk = _sdk(client_info)
    if not _require("algorithm_info", algorithm_info, AlgorithmInfo).is_async:
        raise InvalidInput("is_async is not set, so call aie_client_sync_process")
    session = sdk.session(algorithm_info)
    check_mode(session, algorithm_info)
    sdk.submit(session, algorithm_info, _input(input_info))


@_returns_code
def aie_client_set_option(
    client_info: ClientInfo, option_type: int | str, input_info: Data | None
) -> None:
    """Set an option of this session. Its last value is set again on every new worker."""
    sdk = _sdk(client_info)
    sdk.session().set_option(option_type, _input(input_info), sdk.timeout)


@_returns_code
def aie_client_get_option(
    client_info: ClientInfo, option_type: int | str, input_info: Data | None, output_info: DataInfo
) -> None:
    """Fill `output_info` with an option of this session."""
    with _output(output_info) as give:
        sdk = _sdk(client_info)
        give(sdk.session().get_option(option_type, _input(input_info), sdk.timeout))


@_returns_code
def aie_client_release(
    client_info: ClientInfo, algorithm_info: AlgorithmInfo, input_info: Data | None = None
) -> None:
    """Let the requests in flight finish and their callbacks run, and end the session."""
    sdk = _find(client_info)
    if sdk is not None:
        sdk.release(_require("algorithm_info", algorithm_info, AlgorithmInfo), _input(input_info))


@_returns_code
def aie_client_destroy(client_info: ClientInfo) -> None:
    """Release what is still prepared, and reset the ids. The last SDK closes the connection."""
    if _find(client_info) is None:
        raise InferdError("this ClientInfo is not initialised, or was destroyed already")
    _registry.remove(client_info.session_id)
    client_info.client_id = client_info.session_id = INVALID_ID


@_returns_code
def aie_client_alloc(client_info: ClientInfo, length: int, output_info: DataInfo) -> None:
    """Allocate shared memory, which is sent without a copy. The original has no such call."""
    with _output(output_info) as give:
        give(_sdk(client_info).client.alloc(integer("length", length, InvalidInput)))


@_returns_code
def process_encode(data_info: DataInfo, *values: object) -> None:
    """Fill `data_info` with the values. Those in shared memory are referred to, and not copied."""
    with _output(data_info, "data_info") as give, _codec_failure():
        spans = encode_spans(values, Block.private, lambda block: block.segment is not None)
        give(datainfo.DataInfo(spans))


@_returns_code
def process_decode(data_info: Data | None, values: list[Any]) -> None:
    """Make `values` the buffer's values. Arrays are views, and stay valid after it is freed."""
    _require("values", values, list).clear()
    with _codec_failure():
        values += decode(_input(data_info, "data_info"))


def last_error() -> str:
    """Say why this thread's latest failed call failed, or in a callback, why that runs."""
    return this_thread.error


def _find(client_info: ClientInfo) -> Sdk | None:
    return _registry.find(_require("client_info", client_info, ClientInfo))


def _sdk(client_info: ClientInfo) -> Sdk:
    sdk = _find(client_info)
    if sdk is None:
        raise Closed("this ClientInfo is not initialised in this process: call aie_client_init")
    return sdk


def _input(data: Data | None, name: str = "input_info") -> Data:
    """Check it here, so that a call with a bad input changes nothing."""
    if data is None:
        return b""
    return datainfo.DataInfo(spans_of(data, name), must_free=False)


@contextmanager
def _output(
    output: DataInfo, name: str = "output_info"
) -> Iterator[Callable[[datainfo.DataInfo], None]]:
    """Touch the output only when the call is over, since it may also be the input."""
    _require(name, output, DataInfo)
    try:
        yield output.fill
    except InferdError:
        output.fill(None)
        raise


@contextmanager
def _codec_failure() -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InferdError(str(error)) from None


def _require(name: str, value: T, kind: type[T]) -> T:
    if not isinstance(value, kind):
        code = RetCode.NULL_PARAM if value is None else RetCode.INVALID_PARAM
        wanted = kind.__name__ if kind is list else f"aie.{kind.__name__}"
        raise InvalidInput(f"{name}: expected {wanted}, not {type(value).__name__}", code)
    return value


def _require_method(callback: object, name: str) -> None:
    if not callable(getattr(callback, name, None)):
        code = RetCode.NULL_PARAM if callback is None else RetCode.INVALID_PARAM
        raise InvalidInput(f"the callback must be an object with the method {name}", code)
