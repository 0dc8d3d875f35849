"""What stands behind a ClientInfo, from init to destroy.

The SDKs of a process share one Client for each service. Each has a callback thread of its own, so
that one which is slow, or raises, or is destroyed, keeps no result from another.
"""

import itertools
import os
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from inferd.ipc import datainfo
from inferd.ipc.arguments import seconds
from inferd.ipc.datainfo import Data
from inferd.ipc.errors import (
    Closed,
    EngineNotFound,
    InferdError,
    InvalidInput,
    PluginError,
    QueueFull,
    RetCode,
)
from inferd.ipc.folder import candidates
from inferd.sdk._client.callbacks import Callbacks, ServiceDeadEvent
from inferd.sdk._client.future import ResultFuture
from inferd.sdk.aie._types import (
    AlgorithmInfo,
    ClientInfo,
    ConfigInfo,
    DataInfo,
    IClientCb,
    IServiceDeadCb,
)
from inferd.sdk.client import Client
from inferd.sdk.session import Session

CONNECT_TIME = 2.0
MAX_UNDELIVERED = 4096  # asynchronous requests of one SDK whose callback has not returned


class _PerThread(threading.local):
    error = ""
    in_callback = False


this_thread = _PerThread()


def note(error: InferdError) -> int:
    """Keep an error's text for `last_error`, and return its code, which is never success."""
    this_thread.error = str(error)
    return error.code or RetCode.FAILURE


class Sdk:
    def __init__(self, client: Client, config: ConfigInfo, on_dead: IServiceDeadCb | None) -> None:
        self.client = client
        self._config = config
        self._on_dead = on_dead
        self._callbacks = Callbacks()
        self._lock = threading.Lock()  # orders prepare, release and destroy
        self._session: Session | None = None
        self._algorithm = (0, 0)
        self._on_result: IClientCb | None = None
        self._delivered = threading.Condition()
        self._undelivered = 0
        self._destroyed = False

    @property
    def timeout(self) -> float:
        return seconds(self._config.timeout)

    def session(self, algorithm: AlgorithmInfo | None = None) -> Session:
        session = self._session
        if session is None:
            raise EngineNotFound("no algorithm is prepared: call aie_client_prepare first")
        if algorithm is not None and _key(algorithm) != self._algorithm:
            raise EngineNotFound(
                f"{_name(self._algorithm)} is prepared, not {_name(_key(algorithm))}"
            )
        return session

    def prepare(self, algorithm: AlgorithmInfo, data: Data, on_result: IClientCb | None) -> bytes:
        """A second prepare takes the place of the first, so that one release is always enough."""
        wanted, timeout = _key(algorithm), self.timeout
        with self._lock:
            if self._destroyed:
                raise Closed("this ClientInfo was destroyed")
            if self._session is not None and wanted != self._algorithm:
                raise InvalidInput(f"release {_name(self._algorithm)} before preparing another")
            session = self.client.prepare(
                wanted, data, timeout=timeout, on_service_dead=self._on_session_event
            )
            try:
                check_mode(session, algorithm)
            except InferdError:
                _discard(session, timeout)
                raise
            self._algorithm, self._on_result = wanted, on_result
            earlier, self._session = self._session, session
        _discard(earlier, timeout)
        return session.prepared

    def submit(self, session: Session, algorithm: AlgorithmInfo, data: Data) -> None:
        deliver = partial(self._deliver, self._on_result, algorithm.request_id)
        with self._delivered:
            if self._undelivered >= MAX_UNDELIVERED:
                raise QueueFull(
                    f"{MAX_UNDELIVERED} requests wait for on_result, which is the limit"
                )
            future = session.submit(data, self.timeout, operation=algorithm.operate_id)
            self._undelivered += 1
            assert isinstance(future, ResultFuture)
            if not future.listen(partial(self._callbacks.run, deliver)):
                self._callbacks.run(deliver, future)

    def release(self, algorithm: AlgorithmInfo, data: Data) -> None:
        timeout = self.timeout
        with self._lock:
            session = self.session(algorithm)
            self._session = None
        try:
            session.close(data, timeout)
        finally:
            self._await_callbacks(timeout)

    def destroy(self, timeout: float) -> None:
        with self._lock:
            session, self._session, self._destroyed = self._session, None, True
        try:
            _discard(session, timeout)
            self._await_callbacks(timeout)
        finally:
            with self._delivered:  # by now, every accepted request has its callback queued
                self._callbacks.close()

    def announce(self, event: ServiceDeadEvent) -> None:
        if self._on_dead is not None and not self._destroyed:
            self._callbacks.run(self._tell_of_death, event)

    def _on_session_event(self, event: ServiceDeadEvent) -> None:
        if event.scope == "worker":  # the server's death comes from the client, prepared or not
            self.announce(event)

    def _tell_of_death(self, event: ServiceDeadEvent) -> None:
        this_thread.in_callback, this_thread.error = True, event.cause
        if self._on_dead is not None and not self._destroyed:
            self._on_dead.on_service_dead()

    def _deliver(
        self, callback: IClientCb | None, request_id: int, future: Future[datainfo.DataInfo]
    ) -> None:
        this_thread.in_callback = True
        result, error = DataInfo(), future.exception()
        if isinstance(error, InferdError):
            code = note(error)
        else:
            code = RetCode.SUCCESS
            result.fill(future.result())
        if code == RetCode.SYNC_MSG_TIMEOUT:
            code = RetCode.ASYNC_MSG_TIMEOUT
        try:
            assert callback is not None
            with result:
                callback.on_result(result, code, request_id)
        finally:
            with self._delivered:
                self._undelivered -= 1
                self._delivered.notify_all()

    def _await_callbacks(self, timeout: float) -> None:
        if not this_thread.in_callback:  # or it could be waiting for itself
            with self._delivered:
                limit = min(timeout, threading.TIMEOUT_MAX)
                self._delivered.wait_for(lambda: not self._undelivered, limit)


class Registry:
    """The registry has the process's SDKs, by session id."""

    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._lock = threading.Lock()
        self._sdks: dict[int, Sdk] = {}
        self._clients: dict[tuple[Path, ...], Client] = {}
        os.register_at_fork(after_in_child=self._forget)

    def find(self, info: ClientInfo) -> Sdk | None:
        return self._sdks.get(info.session_id) if info.client_id == os.getpid() else None

    def add(self, config: ConfigInfo, on_dead: IServiceDeadCb | None) -> int:
        folders = tuple(candidates(config.dir))
        seconds(config.timeout)
        with self._lock:
            client = self._clients.get(folders)
            if client is None:
                client = self._clients[folders] = Client(
                    config.dir, partial(self._on_event, folders)
                )
            id = next(self._ids)
            self._sdks[id] = Sdk(client, config, on_dead)
        try:
            client.status(CONNECT_TIME)
        except BaseException:
            self.remove(id)
            raise
        return id

    def remove(self, id: int) -> None:
        with self._lock:
            sdk = self._sdks.get(id)
        if sdk is None:
            return
        timeout = sdk.timeout
        try:
            sdk.destroy(timeout)
        finally:
            with self._lock:
                self._sdks.pop(id, None)
                last = all(other.client is not sdk.client for other in self._sdks.values())
                if last:
                    self._clients = {k: c for k, c in self._clients.items() if c is not sdk.client}
            if last:
                sdk.client.close()

    def _on_event(self, folders: tuple[Path, ...], event: ServiceDeadEvent) -> None:
        with self._lock:
            for sdk in self._sdks.values():
                if event.scope == "server" and sdk.client is self._clients.get(folders):
                    sdk.announce(event)

    def _forget(self) -> None:
        self._lock, self._sdks, self._clients = threading.Lock(), {}, {}


def check_mode(session: Session, algorithm: AlgorithmInfo) -> None:
    if session.info.asynchronous != bool(algorithm.is_async):
        raise InvalidInput(
            f"plugin {session.info.plugin!r} needs is_async={session.info.asynchronous}",
            RetCode.WRONG_INFER_MODE,
        )


def _discard(session: Session | None, timeout: float) -> None:
    if session is not None:
        with suppress(PluginError):  # the session is closed all the same
            session.close(timeout=timeout)


def _key(algorithm: AlgorithmInfo) -> tuple[int, int]:
    return algorithm.algorithm_type, algorithm.algorithm_version


def _name(key: tuple[int, int]) -> str:
    return f"algorithm {key[0]} of version {key[1]}"
