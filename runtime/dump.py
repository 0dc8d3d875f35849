"""Dumping a session's requests, in its worker. `sdk/dump/_records.py` has what is sent.

Nothing here waits for the client. Half of the engine's `dump_memory` is a window of shared memory,
which is refilled as the client frees pieces. While a dump does not fit, that one session's queue
stands still. The other half is for copies of the tensors of the session's requests, which the
plugin may go on to change. A tensor past that is held as it is, with a checksum that shows the
client any change.
"""

import os
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from inferd.ipc.block import Block
from inferd.ipc.errors import LimitExceeded
from inferd.ipc.messages import Dump, TensorSpec, pack, sendable
from inferd.runtime.log import log
from inferd.runtime.seat import Seat
from inferd.sdk.dump._records import LayerRecord, Notice, TensorRecord, slices, statistics
from inferd.sdk.plugin import Callback, Layer, Request, Response

if TYPE_CHECKING:
    from inferd.runtime.host import Host

MAX_PIECE = 2**20
MAX_PIECES = 64  # that the client has not freed
MIN_WINDOW = 2**16
MAX_PROBLEM = 800  # characters, so that a notice fits inside its message


class Room:
    """The bytes left for copies. An asynchronous plugin's requests take from it in any thread."""

    def __init__(self, size: int) -> None:
        self._left, self._lock = size, threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            fits = size <= self._left
            self._left -= size * fits
        return fits

    def give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


class DumpedRequest(Request):
    """Keeps the layers that the client has asked for. No failure here reaches the plugin."""

    def __init__(self, plain: Request, order: Dump, step: int, room: Room, plugin: str) -> None:
        super().__init__(plain.id, plain.operation, plain.msg, plain.session, plain._pool)
        self.dumping = True
        self.order, self.step = order, step
        self.records: list[LayerRecord] = []
        self.arrays: list[NDArray[Any]] = []
        self.copied = 0  # bytes
        self.problem = ""
        self._room, self._plugin = room, plugin
        self._wanted = None if order.layers is None else set(order.layers)
        self._seen = 0
        self._lock = threading.RLock()

    def publish(self, name: str, *outputs: Any, inputs: Sequence[Any] = ()) -> None:
        unnamed = TensorSpec("", "", None)
        taken, made = ([(unnamed, value) for value in side] for side in (inputs, outputs))
        self.report([Layer(name, "Plugin", self._plugin, taken, made)])

    def report(self, layers: Iterable[Layer]) -> None:
        with self._lock:
            if not self.dumping:
                log.error("request %d has been answered, so it takes no more layers", self.id)
                return
            try:
                for layer in layers:
                    self._seen += 1
                    if self._wanted is None or self._wanted & {layer.name, layer.part_of}:
                        self._keep(layer)
            except Exception as error:
                log.warning("layers are missing from a dump", exc_info=error)
                self.problem = self.problem or f"{type(error).__name__}: {error}"

    def seal(self) -> None:
        with self._lock:
            self.dumping = False

    def _keep(self, layer: Layer) -> None:
        name, order = sendable(layer.name), self.order
        inputs = [
            self._hold(spec.name or f"{name}:input{at}", spec, np.asarray(value))
            for at, (spec, value) in enumerate(layer.inputs if order.inputs else ())
        ]
        outputs = [
            self._hold(spec.name or (f"{name}:{at}" if at else name), spec, np.asarray(value))
            for at, (spec, value) in enumerate(layer.outputs if order.outputs else ())
        ]
        if not inputs and not outputs:
            return
        self.records.append(
            LayerRecord(
                name,
                sendable(layer.operator),
                sendable(layer.kernels),
                sendable(layer.part_of),
                reads=[sendable(spec.name) for spec, _ in layer.inputs if spec.name],
                inputs=[record for record, _ in inputs],
                outputs=[record for record, _ in outputs],
                index=self._seen - 1,
                time=time.time_ns() // 1000,
            )
        )
        self.arrays += [] if order.statistics else [array for _, array in inputs + outputs]

    def _hold(
        self, name: str, spec: TensorSpec, array: NDArray[Any]
    ) -> tuple[TensorRecord, NDArray[Any]]:
        if array.dtype.kind not in "biufcSU" or array.dtype.char in "gG":
            raise TypeError(f"{name!r} is of the type {array.dtype}, which a dump cannot hold")
        summary = checksum = None
        if self.order.statistics:
            summary = statistics(array)
        elif self._room.take(array.nbytes):
            self.copied += array.nbytes
            array = array.copy()
        else:
            array, checksum = array.view(), 0  # a view, since the owner may set another shape
            for part in slices(array):
                checksum = zlib.crc32(part.view(np.uint8).data, checksum)
        scaling = float(spec.scale) if spec.scale else None, int(spec.zero_point)
        dtype = array.dtype.newbyteorder("<").str
        return TensorRecord(sendable(name), dtype, array.shape, *scaling, summary, checksum), array


class _Body:
    """What is still to be sent of one request's dump."""

    def __init__(self, listing: bytes, arrays: Sequence[NDArray[Any]], copied: int) -> None:
        self.copied = copied
        self.left = len(listing) + sum(array.nbytes for array in arrays)
        self._rest = memoryview(listing)
        self._parts: Iterator[NDArray[Any]] = (part for each in arrays for part in slices(each))

    def fill(self, memory: memoryview) -> None:
        self.left -= len(memory)
        while memory:
            self._rest = self._rest or next(self._parts).view(np.uint8).data
            size = min(len(memory), len(self._rest))
            memory[:size] = self._rest[:size]
            memory, self._rest = memory[size:], self._rest[size:]


class Dumper:
    """Stands between a session and the plugin, from the session's first `Dump` on."""

    def __init__(self, host: "Host", seat: Seat) -> None:
        self._host, self._seat = host, seat
        self._order = Dump(0)
        self._step = 0
        self._window = max(host.config.dump_memory // 2, MIN_WINDOW)
        self._room = Room(self._window)
        self._backlog: deque[_Body] = deque()
        self._lent: list[int] = []  # the sizes of the pieces that the client holds

    def follow(self, order: Dump) -> None:
        if order.id != self._order.id:
            self._order, self._step = order, 0
        self._seat.processor = self if order.id else self._host.plugin

    def sync_process(self, request: Request) -> Response:
        request = self._begin(request)
        try:
            return self._host.plugin.sync_process(request)
        finally:
            self._end(request)

    def async_process(self, request: Request, callback: Callback) -> None:
        request = self._begin(request)

        def answer(outcome: Response | BaseException) -> None:
            self._host.loop.post(partial(self._end, request))  # and so before the reply
            callback(outcome)

        try:
            self._host.plugin.async_process(request, answer)
        except Exception as error:
            answer(error)

    def close(self) -> None:
        self._backlog.clear()

    def _begin(self, request: Request) -> Request:
        order, step = self._order, self._step
        self._step += 1
        if order.steps is not None and not any(low <= step <= high for low, high in order.steps):
            return request
        if not self._host.config.allow_dumps and request.session.uid not in (0, os.geteuid()):
            refusal = f"user {request.session.uid} may dump only if the engine sets `allow_dumps`"
            self._seat.reply(0, pack(Notice(order.id, step, 0, 0, refusal)))
            return request
        return DumpedRequest(request, order, step, self._room, self._host.config.plugin)

    def _end(self, request: Request) -> None:
        if not isinstance(request, DumpedRequest) or not request.dumping:
            return
        request.seal()
        listing = pack(request.records)
        body, request.arrays = _Body(listing, request.arrays, request.copied), []
        problem = sendable(request.problem)[:MAX_PROBLEM]
        notice = Notice(request.order.id, request.step, len(listing), body.left, problem)
        self._seat.reply(0, pack(notice))
        self._backlog.append(body)
        self._seat.behind = True
        self._host.loop.post(self._send)  # later, so that the result gets its memory first

    def _send(self) -> None:
        seat, backlog, lent = self._seat, self._backlog, self._lent
        while backlog and not seat.ended:
            size = min(backlog[0].left, MAX_PIECE, self._window // 4)
            if len(lent) >= MAX_PIECES or sum(lent) + size > self._window:
                return
            try:
                self._lend(seat.pool.block(size), size)
            except LimitExceeded as error:
                if lent:
                    return
                seat.reply(0, error)  # which tells the client that no announced body will come
                self._room.give_back(sum(body.copied for body in backlog))
                backlog.clear()
        seat.behind = False
        self._host.resume(seat)

    def _lend(self, block: Block, size: int) -> None:
        body = self._backlog[0]
        body.fill(block.memory)
        self._seat.reply(0, ((block, 0, size),))
        self._lent.append(size)
        weakref.finalize(block, self._host.loop.post, partial(self._on_freed, size))
        if not body.left:
            self._room.give_back(self._backlog.popleft().copied)

    def _on_freed(self, size: int) -> None:
        self._lent.remove(size)
        if self._backlog:
            self._send()
