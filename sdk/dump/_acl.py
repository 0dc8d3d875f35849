"""The calls of Ascend's ACL, which switch dumps on and off for the whole process."""

import functools
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import ParamSpec

from inferd.ipc.errors import ConfigError, InferdError
from inferd.sdk._client.dump_routes import routes
from inferd.sdk.dump._config import DumpConfig, Source, absolute, selection
from inferd.sdk.dump._files import DumpCallback, Files, outlet
from inferd.sdk.dump._tap import Tap, is_delivering

P = ParamSpec("P")

_this_thread = threading.local()

routes.make_tap = Tap


class AclError(IntEnum):
    """The ACL calls return these codes."""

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
    """Say why this thread's latest failed call failed."""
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
