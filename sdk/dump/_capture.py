"""Switching dumps on, and collecting them."""

import functools
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, Literal, ParamSpec

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.errors import ConfigError, InferdError, InvalidInput
from inferd.ipc.messages import Dump, TensorSpec
from inferd.sdk._client.dump_routes import routes
from inferd.sdk.dump._config import DumpConfig, Source, absolute, selection
from inferd.sdk.dump._files import DumpCallback, Files, outlet
from inferd.sdk.dump._format import open_layer
from inferd.sdk.dump._records import LayerRecord, TensorRecord
from inferd.sdk.dump._tap import Body, DumpError, Tap, is_delivering
from inferd.sdk.session import Session

P = ParamSpec("P")

_this_thread = threading.local()

routes.make_tap = Tap


class AclError(IntEnum):
    """What the ACL calls return."""

    SUCCESS = 0
    REPEAT_INITIALIZE = 100002
    INVALID_DUMP_CONFIG = 100009
    DUMP_NOT_RUN = 100045
    FAILURE = 500001


def _acl_call(call: Callable[P, AclError]) -> Callable[P, AclError]:
    @functools.wraps(call)
    def wrapper(*arguments: P.args, **named: P.kwargs) -> AclError:
        try:
            if is_delivering():
                raise InferdError(f"{call.__name__} cannot be called from the dump callback")
            return call(*arguments, **named)
        except InferdError as error:
            _this_thread.error = str(error)
            if isinstance(error, ConfigError):
                return AclError.INVALID_DUMP_CONFIG
            return error.code if isinstance(error.code, AclError) else AclError.FAILURE

    return wrapper


@_acl_call
def aclmdl_init_dump() -> AclError:
    """Start dumping. Until there is a configuration, a callback gets every layer's outputs.

    Fails with `REPEAT_INITIALIZE` if dumping has started already.
    """
    with routes.lock:
        if outlet.initialised:
            raise InferdError("dumping is initialised already", AclError.REPEAT_INITIALIZE)
        _switch(True, outlet.callback)
    return AclError.SUCCESS


@_acl_call
def aclmdl_set_dump(config: Source) -> AclError:
    """Take the path of a JSON file, or the same as a dict, in place of any earlier one.

    Fails with `DUMP_NOT_RUN` before `aclmdl_init_dump`, and with `INVALID_DUMP_CONFIG`.
    """
    with routes.lock:
        _check_initialised()
        routes.configured = Files.of(config)
        routes.update()
    return AclError.SUCCESS


@_acl_call
def acldump_reg_callback(callback: DumpCallback, flag: int = 0) -> AclError:
    """Have `callback(chunk, length)` get the files, in place of the disk.

    The callback runs on a thread named `inferd-dump`, never twice at once, and returns 0 or None.
    `length` is the chunk's `buf_len` plus the 4,120 bytes of ACL's C struct.

    Fails with `FAILURE` for a flag other than 0, or if there is a callback already.
    """
    if not callable(callback):
        raise InferdError(f"the callback must be callable, and is {callback!r}")
    if flag != 0:
        raise InferdError(f"the flag must be 0, and is {flag!r}")
    routes.wait()  # what has finished so far is not for this callback
    with routes.lock:
        if outlet.callback is not None:
            raise InferdError("a callback is registered already, and stays so")
        _switch(outlet.initialised, callback)
    return AclError.SUCCESS


@_acl_call
def acldump_unreg_callback() -> AclError:
    """Wait for the chunks of all finished requests, then remove the callback.

    Fails with `FAILURE` if anything was lost, or if the callback has failed.
    """
    routes.wait()
    with outlet.calling, routes.lock:
        _switch(outlet.initialised, None)
    outlet.raise_losses()
    return AclError.SUCCESS


@_acl_call
def aclmdl_finalize_dump() -> AclError:
    """Stop, and wait for the dumps of all finished requests. Closing a session waits likewise.

    Fails with `DUMP_NOT_RUN` before `aclmdl_init_dump`, and with `FAILURE` if anything was lost.
    """
    with routes.lock:
        _check_initialised()
        ended, routes.configured = routes.configured, None
        _switch(False, outlet.callback)
    routes.wait()
    if isinstance(ended, Files):
        ended.warn_of_unseen()
    outlet.raise_losses()
    return AclError.SUCCESS


def last_error() -> str:
    """Why this thread's latest failed call failed."""
    return getattr(_this_thread, "error", "")


def _check_initialised() -> None:
    if not outlet.initialised:
        raise InferdError("call aclmdl_init_dump first", AclError.DUMP_NOT_RUN)


def _switch(initialised: bool, callback: DumpCallback | None) -> None:
    if initialised and callback is not None:
        routes.unconfigured = Files(DumpConfig(absolute("."), {None: selection()}), on_disk=False)
    else:
        routes.unconfigured = None
    outlet.initialised, outlet.callback = initialised, callback
    routes.update()


@dataclass(frozen=True, eq=False)
class DumpedLayer:
    """One layer of one request, with its arrays by the names of their tensors."""

    name: str
    operator: str
    #: What computed these values.
    kernels: str
    #: The model's own layer, if this is only an operation inside it.
    part_of: str
    inputs: dict[str, NDArray[Any]]
    outputs: dict[str, NDArray[Any]]
    #: The type, shape, scale and zero point of each tensor.
    specs: dict[str, TensorSpec]
    #: Which of a capture's requests it belongs to.
    step: int = 0


def _layer(record: LayerRecord, arrays: Sequence[NDArray[Any]], step: int = 0) -> DumpedLayer:
    named = [(tensor.name, array) for tensor, array in zip(record.tensors, arrays, strict=True)]
    specs = {
        each.name: TensorSpec(each.name, array.dtype.name, each.shape, each.scale, each.zero_point)
        for each, array in zip(record.tensors, arrays, strict=True)
    }
    sides = dict(named[: len(record.inputs)]), dict(named[len(record.inputs) :])
    labels = record.name, record.operator, record.kernels, record.part_of
    return DumpedLayer(*labels, *sides, specs, step)


def read_layer(path: str | os.PathLike[str]) -> DumpedLayer:
    """The layer in one file of a dump."""
    stored = open_layer(Path(path))
    return _layer(
        stored.record, [each.array().copy() for each in (*stored.inputs, *stored.outputs)]
    )


class _Collector:
    def __init__(self, wanted: Dump) -> None:
        self.layers: list[DumpedLayer] = []
        self.problem = ""
        self._wanted = wanted

    def selection(self, engine: str) -> Dump:
        return self._wanted

    def take(self, body: Body) -> None:
        for record in body.layers():
            arrays = [_gather(body, tensor) for tensor in record.tensors]
            self.layers.append(_layer(record, arrays, body.notice.step))

    def fail(self, problem: str) -> None:
        self.problem = self.problem or problem


def _gather(body: Body, tensor: TensorRecord) -> NDArray[Any]:
    data, at = np.empty(tensor.size, np.uint8), 0
    for part in body.tensor(tensor):
        data.data[at : at + len(part)] = part
        at += len(part)
    return np.ndarray(tensor.shape, tensor.dtype, data)


class Capture:
    """The layers of the requests that have finished, in order. Reading it waits for them.

    It can be iterated over and has a length. `layers[0]` is the first layer, and `layers["name"]`
    the latest of that name.
    """

    def __init__(self, layers: list[DumpedLayer], wait: Callable[[], None]) -> None:
        self._layers, self._wait = layers, wait

    def __iter__(self) -> Iterator[DumpedLayer]:
        self._wait()
        return iter(self._layers[:])

    def __len__(self) -> int:
        self._wait()
        return len(self._layers)

    def __getitem__(self, key: int | str) -> DumpedLayer:
        return {each.name: each for each in self}[key] if isinstance(key, str) else list(self)[key]


@contextmanager
def capture(
    session: Session,
    mode: Literal["output", "input", "all"] = "output",
    layers: Collection[str] | None = None,
) -> Iterator[Capture]:
    """Keep the layers of the requests that `session` starts and finishes inside the block.

    They go nowhere else. Leaving the block raises `DumpError` if any is missing. `mode` says which
    of a layer's tensors are kept, and `layers` has the whole names of the layers, or None for all.
    """
    collector, driver = _Collector(selection(mode, layers)), session._driver
    driver.connection.check_open()
    with routes.lock:
        route = routes.sessions[driver]
        if route.of_capture is not None:
            raise InvalidInput(f"this session of engine {session.engine!r} has a capture already")
        route.of_capture = collector
        routes.update(driver)
    assert driver.tap is not None
    try:
        yield Capture(collector.layers, driver.tap.wait)
    finally:
        with routes.lock:
            route.of_capture = None
            routes.update(driver)
    driver.tap.wait()
    if collector.problem:
        raise DumpError(collector.problem)
