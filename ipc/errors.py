"""Return codes, and the errors that carry them."""

from enum import IntEnum


class RetCode(IntEnum):
    """Values below 1800 are those of the OpenHarmony AI Engine; the rest are inferd's own."""

    SUCCESS = 0
    FAILURE = -1
    OUT_OF_MEMORY = 1001
    NULL_PARAM = 1002
    ALGORITHM_ID_INVALID = 1003
    MEMORY_COPY_FAILURE = 1004
    SERVER_NOT_INIT = 1005
    INVALID_PARAM = 1006
    SA_SERVICE_EXCEPTION = 1100
    SA_CLIENT_EXCEPTION = 1101
    SA_ASYNC_HANDLER_NOT_FOUND = 1102
    SO_LACK_SYMBOL = 1200
    PLUGIN_LOAD_FAILED = 1201
    OPEN_SO_FAILED = 1202
    NO_LISTENER_FOUND = 1203
    ENGINE_NOT_EXIST = 1204
    ENGINE_MANAGER_NOT_INIT = 1205
    NO_CLIENT_FOUND = 1206
    WRONG_INFER_MODE = 1207
    ASYNC_CB_STARTED = 1208
    SYNC_MSG_TIMEOUT = 1300
    ASYNC_MSG_TIMEOUT = 1301
    START_THREAD_FAILED = 1400
    QUEUE_FULL = 1500
    QUEUE_EMPTY = 1501
    QUEUE_NODE_INVALID = 1502
    EMPTY_MAP = 1600
    ALGORITHM_PROCESS_ERROR = 1700
    WORKER_DIED = 1800
    STATE_LOST = 1801
    SUPERSEDED = 1802
    CANCELLED = 1803
    ACCESS_DENIED = 1804
    OWNERSHIP_ERROR = 1805
    PROTOCOL_ERROR = 1806


class InferdError(Exception):
    """The base of every error that inferd raises.

    Attributes:
        code: The return code: a `RetCode`, or a plugin's own number.
        origin (str): The name of the exception's class in the process that raised it.
    """

    code: int = RetCode.FAILURE

    def __init__(self, message: str, code: int | None = None) -> None:
        super().__init__(message)
        self.origin = type(self).__name__
        if code is not None:
            self.code = code

    def copy(self) -> "InferdError":
        """Return a copy for one caller, since raising it writes that caller's frames into it."""
        copy = type(self)(str(self), self.code)
        copy.origin = self.origin
        return copy


class InvalidInput(InferdError, ValueError):
    """A shape, type or argument is wrong. Nothing is cast for you, and the request did not run."""

    code = RetCode.INVALID_PARAM


class ConfigError(InferdError):
    """A configuration of the service or of dumps is bad, or the service cannot use its folder."""

    code = RetCode.INVALID_PARAM


class OwnershipError(InferdError):
    """A buffer was freed twice, or used by someone who no longer holds it. No request ran."""

    code = RetCode.OWNERSHIP_ERROR


class LimitExceeded(InferdError):
    """A quota or another limit is reached. The message names it.

    The request may have run, if it was its result that found no room.
    """

    code = RetCode.OUT_OF_MEMORY


class QueueFull(InferdError):
    """The session has `max_in_flight` unanswered calls. This request did not run."""

    code = RetCode.QUEUE_FULL


class DeadlineExceeded(InferdError, TimeoutError):
    """No answer came in time. The request may have run, or may still be running."""

    code = RetCode.SYNC_MSG_TIMEOUT


class Cancelled(InferdError):
    """The request was withdrawn. It may have run, in part or whole."""

    code = RetCode.CANCELLED


class Superseded(InferdError):
    """A newer request of a latest-only session took this one's place before it started."""

    code = RetCode.SUPERSEDED


class PluginError(InferdError):
    """The request ran, and the plugin raised this message and code. Its worker lives on."""

    code = RetCode.ALGORITHM_PROCESS_ERROR


class EngineNotFound(InferdError):
    """The service has no such engine."""

    code = RetCode.ENGINE_NOT_EXIST


class LoadFailed(InferdError):
    """A plugin, a model, its labels or an optional library does not load."""

    code = RetCode.PLUGIN_LOAD_FAILED


class WorkerDied(InferdError):
    """The worker ended before it answered. The request may have run."""

    code = RetCode.WORKER_DIED


class ServiceDead(InferdError):
    """The server ended, or was not there until the deadline. The request may have run."""

    code = RetCode.SA_SERVICE_EXCEPTION


class StateLost(InferdError):
    """A stateful session's worker was replaced, or the new worker has other inputs or outputs.

    This request did not run. The next one will, and starts afresh.
    """

    code = RetCode.STATE_LOST


class AccessDenied(InferdError):
    """The caller's user may not do this. The request did not run."""

    code = RetCode.ACCESS_DENIED


class ProtocolError(InferdError):
    """The two sides speak different versions, or one broke the protocol.

    The request may have run.
    """

    code = RetCode.PROTOCOL_ERROR


class Closed(InferdError):
    """The client or session was closed, or belongs to the process that this one forked from.

    The request may have run, if the closing came during the call.
    """

    code = RetCode.SERVER_NOT_INIT


# Taken at import, so that it holds the classes above and none that a plugin derives.
BY_NAME = {error.__name__: error for error in InferdError.__subclasses__()}
