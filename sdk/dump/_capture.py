"""Dumps as arrays: from a session's requests, or from a file."""

import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.arguments import expect
from inferd.ipc.errors import InvalidInput
from inferd.ipc.messages import Dump, TensorSpec
from inferd.sdk._client.dump_routes import routes
from inferd.sdk.dump._config import selection
from inferd.sdk.dump._format import open_layer
from inferd.sdk.dump._records import LayerRecord, TensorRecord
from inferd.sdk.dump._tap import Body, DumpError
from inferd.sdk.session import Session


@dataclass(frozen=True, eq=False)
class DumpedLayer:
    """Holds one layer of one request, with its arrays by the names of their tensors."""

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
    """Return the layer in one file of a dump."""
    expect("path", path, str | os.PathLike, "a path")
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
    """Holds the layers of the requests that have finished, in order. Reading it waits for them.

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
    expect("session", session, Session, "a Session")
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
