"""Client: a process's connection to the service, and its shared memory."""

import math
import os
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

import msgspec
import numpy as np

from inferd.ipc import descriptors, named
from inferd.ipc.allocator import Allocator
from inferd.ipc.arguments import count, expect, seconds
from inferd.ipc.block import Block
from inferd.ipc.datainfo import Data, DataInfo, spans_of
from inferd.ipc.errors import InvalidInput, PluginError
from inferd.ipc.folder import candidates
from inferd.ipc.interrupts import interrupted
from inferd.ipc.messages import Algorithm, ChannelName, GetStatus, Open, Reload, Unload, pack
from inferd.ipc.segment import physical_memory
from inferd.sdk._client import awaiting
from inferd.sdk._client.callbacks import OnServiceDead
from inferd.sdk._client.connection import Connection
from inferd.sdk._client.driver import Driver
from inferd.sdk._client.dump_routes import routes
from inferd.sdk._client.memory import BufferInfo, private_copy
from inferd.sdk.session import Session

_Question = TypeVar("_Question", Open, Reload, Unload)


class Client(Allocator):
    """A client is a process's connection to the service. It is safe across threads.

    It connects in the background, and again whenever the server is back. It belongs to the process
    that made it: after a fork, it raises `Closed` in the child, which makes a new one.

    Args:
        dir: The service's socket folder. The default is `$INFERD_DIR`, or the installed service's.
            The service may start later: calls wait for it until their deadline.
        on_service_dead: Called with a `ServiceDeadEvent` when a worker or the server dies, on the
            thread named `inferd-callbacks`.
        timeout: The deadline, in seconds, of calls that give none. `math.inf` waits for good.
        quota: The most shared memory that this client allocates, in bytes. The default is 1 GiB or
            a quarter of the machine's memory, whichever is less.
        trace: Whether to note where each buffer was allocated, for `buffers`.
        dump: A configuration for dumping this client's requests: see `inferd.sdk.dump`.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        on_service_dead: OnServiceDead | None = None,
        *,
        timeout: float = 30.0,
        quota: int | None = None,
        trace: bool = False,
        dump: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    ) -> None:
        self.timeout = seconds(timeout)
        expect("on_service_dead", on_service_dead, Callable | None, "callable")
        self._dump = None
        if dump is not None:
            from inferd.sdk.dump._files import Files

            self._dump = Files.of(dump)
        quota = min(2**30, physical_memory() // 4) if quota is None else count("quota", quota)
        descriptors.check_room(descriptors.FOR_A_SESSION, "a client")
        self._connection = Connection(candidates(dir), on_service_dead, quota, trace)
        self._sessions: set[weakref.ref[Session]] = set()  # a WeakSet is not safe across threads
        self._finalizer = weakref.finalize(self, _on_forgotten, self._connection)
        self._finalizer.atexit = False

    @property
    def dir(self) -> Path:
        """The socket folder: of the default ones, that in which a service was last found."""
        return self._connection.folder

    def prepare(
        self,
        engine: str | tuple[int, int],
        data: Data = b"",
        *,
        channel: Literal["zmq", "lane"] = "zmq",
        timeout: float | None = None,
        priority: int = 0,
        latest_only: bool = False,
        poll: bool = True,
        on_service_dead: OnServiceDead | None = None,
    ) -> Session:
        """Open a session. This starts the engine if need be, and waits until it can answer.

        Args:
            engine: Its name, or the `algorithm_type` and version that its plugin declares.
            data: It goes to the plugin's `prepare` hook, whose result is `session.prepared`.
            channel: What carries the calls: ZeroMQ, or the lane, which is a plain Unix socket. The
                lane has less latency, and loads no libzmq.
            timeout: In seconds. The default is the client's. Raise it for a model that loads or
                compiles slowly.
            priority: From -100 to 100. A worker runs the highest first, and clients of one priority
                take turns. Lower priorities get one request after every 0.25 s or four requests,
                whichever is longer. Opening and closing go before all. A running request is never
                interrupted.
            latest_only: For cameras: a new request takes the place of the session's queued one,
                which ends with `Superseded`. However slow the model, the session holds one frame
                behind the one that runs.
            poll: Whether both sides poll for up to 0.5 ms before they sleep, while calls come back
                to back. False is slower and saves a little power.
            on_service_dead: A callback for this session alone.
        """
        timeout = self.timeout if timeout is None else seconds(timeout)
        driver = self._driver(engine, data, (channel, priority, latest_only, poll), on_service_dead)
        try:
            self._connection.add(driver)
            driver.call(None, 0, (), (), timeout)
            session = self._session(driver)
        except BaseException:
            driver.abort()
            raise
        self._check_dump(session)
        return session

    async def prepare_async(
        self,
        engine: str | tuple[int, int],
        data: Data = b"",
        *,
        channel: Literal["zmq", "lane"] = "zmq",
        timeout: float | None = None,
        priority: int = 0,
        latest_only: bool = False,
        poll: bool = True,
        on_service_dead: OnServiceDead | None = None,
    ) -> Session:
        """This is `prepare` for asyncio. Cancelling the task leaves no session behind."""
        timeout = self.timeout if timeout is None else seconds(timeout)
        driver = self._driver(engine, data, (channel, priority, latest_only, poll), on_service_dead)
        try:
            self._connection.add(driver)
            await awaiting.call(driver, None, 0, (), (), timeout)
            session = self._session(driver)
            if self._dump is not None:
                await awaiting.in_thread(partial(self._check_dump, session))
        except BaseException:
            driver.abort()
            raise
        return session

    def alloc(self, length: int, *, name: str | None = None, mode: int = 0o600) -> DataInfo:
        """Return a shared buffer of `length` bytes. It may hold what you wrote to an earlier one.

        With `name` it is a new POSIX segment that other programs can open, as far as `mode` lets
        them, until it is freed.
        """
        mode = count("mode", mode)
        if name is None:
            return super().alloc(length)
        self._connection.check_open()
        expect("name", name, str, "a string")
        return self._record_named(named.create(name, count("length", length), mode))

    def attach(self, name: str | int) -> DataInfo:
        """Map the whole of a named POSIX segment, or of a descriptor such as a camera's DMA-BUF.

        Freeing it leaves the segment as it is, and the caller keeps its descriptor.
        """
        self._connection.check_open()
        if isinstance(name, str):
            return self._record_named(named.attach(name))
        if not isinstance(name, int | np.integer) or not 0 <= name < 2**31:
            raise InvalidInput(f"name must be a segment's name or a descriptor, not {name!r}")
        return self._record_named(named.attach_descriptor(name))

    def buffers(self) -> list[BufferInfo]:
        """List the buffers that are not yet freed, or that a loan or an array still holds."""
        return self._connection.memory.buffers()

    def status(self, timeout: float | None = None) -> dict[str, Any]:
        """Return what `inferd status --json` prints."""
        timeout = self.timeout if timeout is None else seconds(timeout)
        return self._connection.query(GetStatus(next(self._connection.ids)), timeout)

    def reload(
        self,
        check_only: bool = False,
        timeout: float = math.inf,
        *,
        force: bool = False,
        engines: Sequence[str] = (),
    ) -> dict[str, Any]:
        """Do what `inferd reload` does, and return the engines' names by what became of them.

        Args:
            check_only: Try the changes, and keep the service as it is.
            timeout: How long to wait for the outcome, in seconds.
            force: Allow other inputs or outputs although sessions are open.
            engines: Restart only these, whether or not their files have changed.
        """
        expect("engines", engines, Iterable, "a list of names")
        names = (engines,) if isinstance(engines, str) else tuple(engines)
        question = Reload(next(self._connection.ids), check_only, force, names)
        return self._connection.query(_checked(question, "reload"), seconds(timeout))

    def unload(self, name: str, timeout: float = math.inf) -> None:
        """End an engine's workers once they have finished their requests, and wait for that.

        Its next call loads it again. A session with a state then gets one `StateLost`.
        """
        question = Unload(next(self._connection.ids), name)
        self._connection.query(_checked(question, "unload"), seconds(timeout))

    def close(self) -> None:
        """Close every session and disconnect. Buffers and arrays stay readable."""
        if self._finalizer.detach() is None or self._connection.forked:
            return
        try:
            for session in filter(None, [each() for each in tuple(self._sessions)]):
                with suppress(PluginError):  # the worker has logged it
                    session.close()
        finally:
            self._connection.close(wait=not interrupted())

    async def close_async(self) -> None:
        """This is `close` for asyncio. It goes on to its end if the task is cancelled."""
        await awaiting.in_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _abandon(self) -> None:
        """Disconnect without waiting or warning, as a finalizer may."""
        if self._finalizer.detach() is not None and not self._connection.forked:
            self._connection.close(wait=False)

    def _driver(
        self,
        engine: str | tuple[int, int],
        data: Data,
        how: tuple[ChannelName, int, bool, bool],
        on_service_dead: OnServiceDead | None,
    ) -> Driver:
        """Check the arguments of `prepare`, and make the driver of its session."""
        self._connection.check_open()
        expect("on_service_dead", on_service_dead, Callable | None, "callable")
        if not (isinstance(engine, str) or (isinstance(engine, tuple | list) and len(engine) == 2)):
            raise InvalidInput(f"bad engine for prepare: {engine!r} is no name, and no two numbers")
        wanted = engine if isinstance(engine, str) else Algorithm(*engine)
        request = _checked(Open(0, wanted, *how), "prepare")
        kept = tuple(map(private_copy, spans_of(data)))  # for each new worker
        return Driver(self._connection, request, kept, on_service_dead)

    def _session(self, driver: Driver) -> Session:
        routes.add(driver, self._dump)
        session = Session(self, driver)
        self._sessions.add(weakref.ref(session, self._sessions.discard))
        return session

    def _check_dump(self, session: Session) -> None:
        if self._dump is not None:
            self._dump.warn_of_unknown(session.engine, lambda: self.status()["engines"])

    def _block(self, length: int) -> Block:
        self._connection.check_open()
        return self._connection.memory.block(length)

    def _shareable(self, block: Block) -> bool:
        return block.segment is not None and block.segment.fd >= 0

    def _record_named(self, buffer: DataInfo) -> DataInfo:
        memory = self._connection.memory
        memory.record(buffer.spans()[0][0], "named", memory.origin())
        return buffer


def _checked(request: _Question, method: str) -> _Question:
    """Refuse here what the server would take for a malformed message."""
    try:
        checked = msgspec.convert(msgspec.to_builtins(request, enc_hook=_plain), type(request))
        pack(checked)
    except (OverflowError, UnicodeEncodeError) as error:
        raise InvalidInput(f"bad engine for {method}: {error}") from None
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$[")
        name = request.__struct_fields__[int(where.partition("]")[0]) - 1]
        raise InvalidInput(f"bad {name} for {method}: {problem}") from None
    return checked


def _plain(value: object) -> object:
    """What is no number or string becomes a dict, which no field takes."""
    return value.item() if isinstance(value, np.integer | np.bool_ | np.str_) else {}


def _on_forgotten(connection: Connection) -> None:
    if not connection.forked:
        connection.close(wait=False)
        warnings.warn("an inferd Client was never closed", ResourceWarning, stacklevel=1)
