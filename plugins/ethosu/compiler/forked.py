"""Running native code that may crash or never end, and that prints what we need to read.

A fork has the compiler imported already, so it costs milliseconds. Its crash fails one request
with a reason instead of restarting the worker, and its memory goes back when it ends. It stays in
the worker's process group, so whatever kills the worker kills it too.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, BinaryIO, NoReturn

import msgspec

from inferd.plugins.runtimes import one_line
from inferd.sdk import Cancelled, DeadlineExceeded, InvalidInput, LimitExceeded


def memory_file() -> BinaryIO:
    return os.fdopen(os.memfd_create("inferd-codegen"), "w+b")


def run_forked(
    work: Callable[[], Any], deadline: float, caller: int, who: str = "Vela"
) -> tuple[Any, str]:
    """What `work` returns, by way of MessagePack, and what it prints.

    It is stopped at `deadline`, on the monotonic clock, or when the process `caller` ends, unless
    that is 0.
    """
    sys.stdout.flush()
    with memory_file() as answer, memory_file() as printed:
        pid = os.fork()
        if pid == 0:
            _child(work, deadline, answer, printed)
        abandoned = caller and _ends_first(caller, pid)
        if abandoned:
            os.kill(pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        answer.seek(0)
        printed.seek(0)
        result, log = answer.read(), printed.read().decode(errors="replace")
    if abandoned:
        raise Cancelled(f"{who} was stopped, because its client has ended")
    if status == -signal.SIGALRM:
        raise DeadlineExceeded(f"{who} had not finished by the deadline")
    if status == -signal.SIGKILL:
        raise LimitExceeded(f"{who} was killed, most likely because the machine ran out of memory")
    if status != 0:
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        raise InvalidInput(
            f"{who} crashed ({how}) on this input, which may be damaged or cut short"
        )
    error, value = msgspec.msgpack.decode(result)
    if error is not None:
        raise InvalidInput(f"{who}: {error}")
    return value, log


def _ends_first(caller: int, child: int) -> bool:
    watched: list[int] = []
    try:
        watched.append(os.pidfd_open(child))
        watched.append(os.pidfd_open(caller))
        return watched[0] not in wait(watched)
    except ProcessLookupError:
        return True
    finally:
        for descriptor in watched:
            os.close(descriptor)


def _child(
    work: Callable[[], Any], deadline: float, answer: BinaryIO, printed: BinaryIO
) -> NoReturn:
    try:
        faulthandler.disable()
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, min(max(1e-6, deadline - time.monotonic()), 2**30))
        os.dup2(printed.fileno(), 1)
        os.dup2(printed.fileno(), 2)
        try:
            outcome = msgspec.msgpack.encode((None, work()))
        except Exception as error:
            text = str(getattr(error, "error_msg", error))
            plain = isinstance(error, RuntimeError) or hasattr(error, "error_msg")
            text = text if plain else f"{type(error).__name__}: {text}"
            outcome = msgspec.msgpack.encode((one_line(text), None))
        answer.write(outcome)
        answer.flush()
        sys.stdout.flush()
        ctypes.CDLL(None).fflush(None)
        os._exit(0)
    finally:
        os._exit(1)
