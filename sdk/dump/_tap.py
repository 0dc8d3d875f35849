"""Receiving the dumps of one session.

The client's I/O thread only queues them. A thread named `inferd-dump` hands them on, and exists
while there is something to hand on. It is no daemon, so a program that ends writes its files first.
"""

import itertools
import logging
import threading
import zlib
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import msgspec

from inferd.ipc.block import Spans, bytes_of
from inferd.ipc.errors import InferdError
from inferd.ipc.interrupts import interruptible
from inferd.ipc.messages import Dump
from inferd.sdk._client.call import Outcome
from inferd.sdk._client.driver import Driver
from inferd.sdk.dump._records import LayerRecord, Notice, TensorRecord

log = logging.getLogger("inferd.dump")

_THREAD = "inferd-dump"
_ids = itertools.count(1)
_model_ids = itertools.count(1)

_Pieces = SimpleQueue[Spans | InferdError]


class DumpError(InferdError):
    """A dump is incomplete, or its callback failed. The request itself is not affected."""


def is_delivering() -> bool:
    return threading.current_thread().name == _THREAD


@dataclass
class Body:
    """A body is one request's dump. Its tensors can be read once, in order."""

    engine: str
    model_id: int  # new whenever steps are counted from 0 again
    notice: Notice
    _pieces: _Pieces
    _session: Driver
    _left: int
    _rest: memoryview = memoryview(b"")  # noqa: RUF009

    def layers(self) -> Sequence[LayerRecord]:
        listing = b"".join(self._read(self.notice.listing))
        return msgspec.msgpack.decode(listing, type=list[LayerRecord]) if listing else []

    def tensor(self, record: TensorRecord) -> Iterator[memoryview]:
        checksum = 0
        for part in self._read(record.size):
            checksum = checksum if record.checksum is None else zlib.crc32(part, checksum)
            yield part
        if record.checksum not in (None, checksum):
            raise DumpError(
                f"{record.name!r} was changed after it was published. Publish a copy, or raise the "
                f"engine's `dump_memory` to twice the size of a request's dump, {self.notice.size},"
                " for each request that runs at once"
            )

    def skip_rest(self) -> None:
        with suppress(DumpError):
            deque(self._read(self._left), maxlen=0)

    def _read(self, size: int) -> Iterator[memoryview]:
        while size:
            rest = self._rest or self._next_piece()
            part, self._rest = rest[:size], rest[size:]
            size -= len(part)
            self._left -= len(part)
            yield part

    def _next_piece(self) -> memoryview:
        piece = self._pieces.get()
        if isinstance(piece, InferdError):
            self._pieces.put(piece)
            raise DumpError(str(piece))
        data = bytes_of(piece[0])
        del piece  # which frees it
        self._session.tell(None)
        return memoryview(data)


class Destination(Protocol):
    def selection(self, engine: str) -> Dump | None:
        """Say what it wants of this engine's requests."""

    def take(self, body: Body) -> None:
        """This runs on the thread `inferd-dump`."""

    def fail(self, problem: str) -> None:
        """Note a loss, which has been logged."""


class Tap:
    def __init__(self, session: Driver) -> None:
        self.order = Dump(0)
        self._session = session
        self._destination: Destination | None = None
        self._model_id = 0
        self._pieces: _Pieces = SimpleQueue()
        self._changed = threading.Condition()
        self._queue: deque[tuple[Body, Destination | None]] = deque()  # the first is under way
        self._delivered = 0

    @property
    def busy(self) -> bool:
        """Whether dumps may come at any time."""
        return bool(self.order.id or self._queue)

    @interruptible
    def route(self, destination: Destination | None) -> None:
        """Requests that have finished keep their destination. Those that are running get none."""
        if destination is self._destination:
            return
        wanted = destination.selection(self._session.rules.engine) if destination else None
        with self._changed:
            self.order = msgspec.structs.replace(wanted, id=next(_ids)) if wanted else Dump(0)
            self._destination, self._model_id = destination, 0
        self._session.tell(self.order)

    @interruptible
    def wait(self) -> None:
        """Wait until the dumps of the requests that have finished are delivered."""
        if not is_delivering():
            with self._changed:
                goal = self._delivered + len(self._queue)
                self._changed.wait_for(lambda: self._delivered >= goal)

    # From the session, on the I/O thread.

    def on_reply(self, outcome: Outcome) -> None:
        if isinstance(outcome, InferdError):
            self._break_off(outcome)
        elif isinstance(outcome, bytes):
            self._announce(msgspec.msgpack.decode(outcome, type=Notice))
        else:
            self._pieces.put(outcome)

    def on_detached(self) -> None:
        self._model_id = 0
        self._break_off(DumpError("the session lost its worker, or was closed"))

    def _break_off(self, error: InferdError) -> None:
        self._pieces.put(error)
        self._pieces = SimpleQueue()

    def _announce(self, notice: Notice) -> None:
        session = self._session
        with self._changed:
            self._model_id = self._model_id or next(_model_ids)
            body = Body(
                session.rules.engine, self._model_id, notice, self._pieces, session, notice.size
            )
            self._queue.append((body, self._destination if notice.order == self.order.id else None))
            if len(self._queue) == 1:
                threading.Thread(target=self._serve, name=_THREAD, daemon=False).start()

    def _serve(self) -> None:
        more = True
        while more:
            self._session.tell(None)
            _deliver(*self._queue[0])
            with self._changed:
                self._queue.popleft()
                self._delivered += 1
                self._changed.notify_all()
                more = bool(self._queue)


def _deliver(body: Body, destination: Destination | None) -> None:
    if destination is not None:
        if body.notice.problem:
            report_loss(body, destination, body.notice.problem)
        try:
            destination.take(body)
        except Exception as error:
            report_loss(body, destination, str(error) or type(error).__name__)
    body.skip_rest()


def report_loss(body: Body, destination: Destination, cause: str) -> None:
    problem = f"the dump of step {body.notice.step} of {body.engine!r} is incomplete: {cause}"
    log.error("%s", problem)
    destination.fail(problem)
