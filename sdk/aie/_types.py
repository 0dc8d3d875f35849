"""The AI Engine's structures and callback interfaces."""

import os
from abc import ABC, abstractmethod
from dataclasses import dataclass

from inferd.ipc import datainfo
from inferd.ipc.datainfo import Data, spans_of

INVALID_ID = -1

_EMPTY = spans_of(b"")


@dataclass
class ConfigInfo:
    """Tells init about the service.

    Attributes:
        description: It is accepted and unused.
        dir: The service's socket folder. None takes `$INFERD_DIR`, or the installed service. The
            original has no such field.
        timeout: The deadline of each call after init, in seconds. It may be changed between calls.
            The original has no such field.
    """

    description: str = ""
    dir: str | os.PathLike[str] | None = None
    timeout: float = 30.0


@dataclass
class ClientInfo:
    """Init sets the two ids, and destroy resets them. The other fields are accepted and unused."""

    client_version: int = 0
    client_id: int = INVALID_ID
    session_id: int = INVALID_ID
    server_uid: int = 0
    client_uid: int = 0
    extend_msg: bytes = b""


@dataclass
class AlgorithmInfo:
    """Says which algorithm to call, and how. Fields that are not listed are accepted and unused.

    Attributes:
        is_async: It must be the plugin's mode.
        algorithm_type: What the plugin declares as `algorithm_type`.
        algorithm_version: What the plugin declares as `version`.
        operate_id: It reaches the plugin as `request.operation`.
        request_id: It comes back in `on_result`, and need not be unique.
    """

    client_version: int = 0
    is_async: bool = False
    algorithm_type: int = INVALID_ID
    algorithm_version: int = 0
    is_cloud: bool = False
    operate_id: int = 0
    request_id: int = 0
    extend_msg: bytes = b""


class DataInfo(datainfo.DataInfo):
    """A call can fill this buffer. It starts empty, and needs freeing only once it is not."""

    __slots__ = ("_held",)

    def __init__(self, data: Data = b"") -> None:
        self._held: datainfo.DataInfo | None = None
        self.fill(datainfo.DataInfo(spans_of(data), must_free=False))

    def fill(self, buffer: datainfo.DataInfo | None) -> None:
        """Free what this holds, and take over `buffer`. This is for inferd's own use."""
        if self._held is not None:
            self._held.free()
        self._held, self._spans, self.length = None, _EMPTY, 0
        if buffer is not None and buffer.length:
            self._held, self._spans, self.length = buffer, buffer.spans(), buffer.length
        elif buffer is not None:
            buffer.free()

    def view(self, offset: int, length: int) -> datainfo.DataInfo:
        """Return a part of what this holds now, and never of what fills it later."""
        whole = self._held or datainfo.DataInfo(self.spans(), must_free=False)
        return whole.view(offset, length)

    def free(self) -> None:
        if self._held is not None:
            self._held.free()
            self._held = self._spans = None
        elif self._spans is None:
            super().free()  # which raises


class IClientCb(ABC):
    """Prepare takes this callback for an asynchronous algorithm."""

    @abstractmethod
    def on_result(self, result: DataInfo, result_code: int, request_id: int) -> None:
        """Ends an asynchronous request. `result` is freed when this returns."""


class IServiceDeadCb(ABC):
    """Init takes this callback."""

    @abstractmethod
    def on_service_dead(self) -> None:
        """The server has died, or the session's worker. The session works again afterwards."""
