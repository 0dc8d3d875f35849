"""Dumping a session's requests, in its worker. `sdk/dump/_records.py` has what is sent.

Nothing here waits for the client. Half of the engine's `dump_memory` is the window of an
`Outflow`, whose chunks are pieces of shared memory, and whose credit is their freeing. While a dump
does not fit, that one session's queue stands still. The other half is for copies of the tensors of
the session's requests, which the plugin may go on to change. A tensor past that is held as it is,
with a checksum that shows the client any change. A stream may never end, so its dump stops once it
holds `dump_memory`.
"""

import math
import threading
import time
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec import field
from numpy.typing import NDArray

from inferd.ipc.block import Block
from inferd.ipc.errors import LimitExceeded
from inferd.ipc.loop import Loop
from inferd.ipc.messages import Dump, Op, TensorSpec, pack, sendable
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.model.runs import PartRun
from inferd.runtime.shared.log import log
from inferd.runtime.worker.outflow import Outflow
from inferd.runtime.worker.session import Job, Session
from inferd.runtime.worker.watching import Watcher
from inferd.sdk.dump._records import LayerRecord, Notice, TensorRecord, slices, statistics
from inferd.sdk.plugin import Layer, Request

MAX_PIECE = 2**20
MIN_WINDOW = 2**16
RECORD_SIZE = 1024  # about what a layer takes without its tensors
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


class DumpedRequest(Request, kw_only=True):
    """Keeps the layers that the client has asked for. No failure here reaches the plugin."""

    order: Dump
    step: int
    _room: Room
    _plugin: str
    _wanted: set[str] | None
    _left: float  # bytes, after which it takes no further report
    records: list[LayerRecord] = []  # noqa: RUF012
    arrays: list[NDArray[Any]] = []  # noqa: RUF012
    copied: int = 0  # bytes
    problem: str = ""
    _seen: int = 0
    _lock: Any = field(default_factory=threading.RLock)

    def publish(self, name: str, *outputs: Any, inputs: Sequence[Any] = ()) -> None:
        unnamed = TensorSpec("", "", None)
        taken, made = ([(unnamed, value) for value in side] for side in (inputs, outputs))
        self.report([Layer(name, "Plugin", self._plugin, taken, made)])

    def report(self, layers: Iterable[Layer]) -> None:
        with self._lock:
            if not self.dumping:
                log.error("request %d has been answered, so it takes no more layers", self.id)
                return
            if self._left < 0:
                self.problem = self.problem or "the layers of this stream are past `dump_memory`"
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
        arrays = [] if order.statistics else [array for _, array in inputs + outputs]
        self.arrays += arrays
        self._left -= RECORD_SIZE + sum(array.nbytes for array in arrays)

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


class Dumper(Watcher):
    """Watches a session's requests. `on_caught_up` hears when its queue may move again."""

    def __init__(
        self, session: Session, config: EngineConfig, loop: Loop, on_caught_up: Callable[[], None]
    ) -> None:
        super().__init__(session)
        self._config, self._loop = config, loop
        self._on_caught_up = on_caught_up
        self._order = Dump(0)
        self._step = 0
        window = max(config.dump_memory // 2, MIN_WINDOW)
        self._room, self._piece = Room(window), min(MAX_PIECE, window // 4)
        self._backlog: deque[_Body] = deque()
        self._outflow = Outflow(partial(session.reply, 0), self._send, window - self._piece + 1)

    @property
    def behind(self) -> bool:
        return bool(self._backlog)

    def follow(self, order: Dump) -> None:
        if order.id != self._order.id:
            self._order, self._step = order, 0

    def begin(self, request: Request, job: Job) -> Request:
        order, step = self._order, self._step
        self._step += 1
        in_range = order.steps is None or any(low <= step <= high for low, high in order.steps)
        if not order.id or not in_range:
            return request
        if refusal := self.session.refusal(self._config, "dump"):
            self.session.reply(0, pack(Notice(order.id, step, 0, 0, refusal)))
            return request
        return DumpedRequest(
            *(request.id, request.operation, request.msg, request.session, request._pool, True),
            _job=job,
            order=order,
            step=step,
            _room=self._room,
            _plugin=self._config.plugin,
            _wanted=None if order.layers is None else set(order.layers),
            _left=self._config.dump_memory if job.call.op is Op.STREAM else math.inf,
        )

    def on_part(self, run: PartRun) -> None:
        if run.request and run.request.dumping and run.request.session is self.session.public:
            run.request.report(run.layers())

    def end(self, request: Request) -> None:
        if not isinstance(request, DumpedRequest) or not request.dumping:
            return
        request.seal()
        listing = pack(request.records)
        body, request.arrays = _Body(listing, request.arrays, request.copied), []
        problem = sendable(request.problem)[:MAX_PROBLEM]
        notice = Notice(request.order.id, request.step, len(listing), body.left, problem)
        self.session.reply(0, pack(notice))
        self._backlog.append(body)
        self._loop.post(self._send)  # later, so that the result gets its memory first

    def _send(self) -> None:
        session, backlog, outflow = self.session, self._backlog, self._outflow
        while backlog and not session.ended:
            if outflow.full:
                return
            try:
                self._lend(session.pool.block(min(backlog[0].left, self._piece)))
            except LimitExceeded as error:
                if outflow.sent > outflow.taken:
                    return
                session.reply(0, error)  # which tells the client that no announced body will come
                self._room.give_back(sum(body.copied for body in backlog))
                backlog.clear()
        if not session.ended:
            self._on_caught_up()

    def _lend(self, block: Block) -> None:
        body = self._backlog[0]
        body.fill(block.memory)
        self._outflow.send(((block, 0, len(block.memory)),))
        weakref.finalize(block, self._loop.post, self._on_freed)
        if not body.left:
            self._room.give_back(self._backlog.popleft().copied)

    def _on_freed(self) -> None:
        self._outflow.credit(self._outflow.taken + 1)
