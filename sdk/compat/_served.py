"""Finding the engines that serve a model, by its content, and calling them."""

import hashlib
import os
import shlex
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import numpy as np

from inferd.ipc.errors import DeadlineExceeded, EngineNotFound, LoadFailed, ServiceDead
from inferd.sdk._channels import on_best_channel
from inferd.sdk.client import Client
from inferd.sdk.session import Session

Source = str | os.PathLike[str] | bytes
Engine = Mapping[str, Any]  # its part of the service's status

_FINDING = 5.0  # seconds for the service to answer
_PATIENCE = 300.0  # a linked runtime has no deadline, but a service may be gone for good


class Served:
    """A model's sessions, for an owner that may never close them or may be copied by a fork.

    Attributes:
        description: What the model's framework says of the file.
    """

    def __init__(self, source: Source, client: Client | None) -> None:
        self._path = None if isinstance(source, bytes) else Path(source).absolute()
        self._digest = _digest_of(source)
        self._sessions: dict[str, Session] = {}
        self._connect(client)
        try:
            self._engines = self._find()
            with self.session(lambda _: True).get_option("description") as reply:
                self.description: dict[str, Any] = msgspec.json.decode(bytes(reply))
        except BaseException:
            self.close()
            raise

    def session(self, suits: Callable[[Engine], bool], setting: str = "") -> Session:
        """Give a session of an engine that `suits`. `setting` says how to configure one."""
        if self._pid != os.getpid():
            self._after_fork()
        names = [name for name, engine in self._engines.items() if suits(engine)]
        for name in names:
            if name in self._sessions:
                return self._sessions[name]
        failure: Exception = self._not_served(setting)
        for name in names:
            try:
                return self._open(name)
            except (LoadFailed, EngineNotFound) as error:
                failure = error
        raise failure

    def close(self) -> None:
        if self._finalizer.detach() is not None:
            for session in self._sessions.values():
                session.close()
            if self._owns_client:
                self._client.close()

    def _connect(self, client: Client | None, folder: Path | None = None) -> None:
        self._pid, self._owns_client = os.getpid(), client is None
        self._client = client or Client(folder, timeout=_PATIENCE)
        own = self._client if self._owns_client else None
        self._finalizer = weakref.finalize(self, _abandon, self._sessions, own)
        self._finalizer.atexit = False

    def _after_fork(self) -> None:
        if not all(session.info.stateless for session in self._sessions.values()):
            raise NotImplementedError("a model's state cannot follow a fork; open the model anew")
        if self._finalizer.alive:
            self.close()
            self._sessions = {}
            self._connect(None, self._client.dir)

    def _status(self) -> Mapping[str, Engine]:
        try:
            engines: Mapping[str, Engine] = self._client.status(_FINDING)["engines"]
        except (ServiceDead, DeadlineExceeded) as error:
            raise type(error)(f"{error}; {self._not_served()}") from None
        return engines

    def _find(self) -> dict[str, Engine]:
        """List the plain engines that have the model or will have it, the loaded ones first."""
        found = {
            name: engine
            for name, engine in self._status().items()
            if engine["plugin"] == "model" and engine["model"] and not engine["feedback"]
            if (self._has_model(engine) if engine["sha256"] else self._may_load(engine))
        }
        return dict(sorted(found.items(), key=lambda each: each[1]["state"] != "ready"))

    def _has_model(self, engine: Engine) -> bool:
        """Two models may differ only in the weights that lie beside them."""
        if engine["sha256"] != self._digest:
            return False
        model = Path(engine["model"])
        for file, digest in engine["files"].items():
            if self._path and Path(file) != model and Path(file).is_relative_to(model.parent):
                ours = self._path.parent / Path(file).relative_to(model.parent)
                is_digest = digest is not None and len(digest) == len(self._digest)
                if is_digest and ours.is_file() and _digest_of(ours) != digest:
                    return False
        return True

    def _may_load(self, engine: Engine) -> bool:
        """The service has no digest before an engine has loaded, and loading all would be dear."""
        model = Path(engine["model"])
        with suppress(OSError):
            if self._path and model.stat().st_size != self._path.stat().st_size:
                return False
            return _digest_of(model) == self._digest
        return self._path is not None and model.name == self._path.name  # hidden from this user

    def _open(self, name: str) -> Session:
        session = on_best_channel(partial(self._client.prepare, name))
        try:
            engine = self._status().get(name)
            if engine is None or not self._has_model(engine):
                raise self._not_served()
        except BaseException:
            session.close()
            raise
        self._sessions[name] = session
        return session

    def _not_served(self, setting: str = "") -> EngineNotFound:
        file = shlex.quote(str(self._path)) if self._path else "FILE"
        what = f"no plain engine serves {self._path or 'this model'} (sha256 {self._digest[:12]})"
        if setting:
            return EngineNotFound(f"{what} with {setting}; add one to the service's configuration")
        return EngineNotFound(
            f"{what}; run `inferd serve {file}`, or give it an engine with no `plugin` or "
            "`feedback` in the service's configuration, and run `inferd reload`"
        )


def run(session: Session, *inputs: Any) -> list[Any]:
    """Give all outputs as a runtime does: in the caller's own memory, with strings as objects.

    A program may keep any number of them, which shared memory would count against a quota.
    """
    outputs = session.infer(*inputs)
    return [*map(_own, outputs if type(outputs) is tuple else [outputs])]


def _own(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return np.array(value, object if value.dtype.kind in "SUT" else None)
    return [*map(_own, value)] if isinstance(value, list) else value


def unsupported(name: str, advice: str) -> Callable[..., NoReturn]:
    """Make a method that stands for one of the runtime's, and says what to do instead."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(f"inferd has no `{name}`, as the model runs elsewhere; {advice}")

    return refuse


def _digest_of(source: Source) -> str:
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with Path(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _abandon(sessions: Mapping[str, Session], client: Client | None) -> None:
    """The runtimes' classes have no `close`, so dropping one is no mistake to warn of."""
    for each in (*sessions.values(), client):
        if each is not None:
            each._abandon()
