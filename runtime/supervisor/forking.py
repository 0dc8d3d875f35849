"""Starting a child by fork alone, so that it shares the modules that its parent has imported.

The child runs on top of its parent's stack and never returns into it. The parent's objects thus
stay alive there, and none of them closes a descriptor whose number has a new owner.
"""

import ctypes
import gc
import itertools
import os
import signal
import sys
import traceback
from collections.abc import Callable
from functools import cache
from typing import IO, NoReturn, TextIO

from inferd.ipc.loop import Loop
from inferd.runtime.shared import tasks
from inferd.runtime.shared.children import OnExit, Output, Tethered
from inferd.runtime.shared.control import CONTROL_FD

_PR_SET_NAME, _PR_SET_CHILD_SUBREAPER = 15, 36

_prctl = ctypes.CDLL(None).prctl


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))


def fork(
    loop: Loop, main: Callable[[], None], role: str, control_fd: int, on_exit: OnExit, out: Output
) -> Tethered:
    """Run `main` in a fork that looks like a `Child` with the module inferd.runtime.ROLE."""

    def become(tether: int) -> None:
        gc.freeze()
        os.setpgid(0, 0)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, signal.SIG_DFL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for standard, fd in enumerate((os.open(os.devnull, os.O_RDONLY), *out)):
            os.dup2(fd, standard)
        inherited = sys.stdout, sys.stderr  # which remember that a file can seek, and a pipe cannot
        sys.stdout, sys.stderr = map(_reopened, inherited)
        vars(sys).update(__stdout__=sys.stdout, __stderr__=sys.stderr)
        close_all_but(control_fd, tether)
        take_role(f"inferd.runtime.{role}", "", control_fd)
        main()

    def start(tether: int) -> int:
        if not (pid := os.fork()):
            run_and_exit(lambda: become(tether))
        os.setpgid(pid, pid)  # on both sides, since either may run first
        return pid

    return Tethered(loop, start, on_exit)


def _reopened(stream: TextIO) -> IO[str]:
    return os.fdopen(stream.fileno(), "w", 1, stream.encoding, stream.errors, closefd=False)


def run_and_exit(main: Callable[[], None]) -> NoReturn:
    status = 1
    try:
        main()
        status = 0
    except SystemExit as request:
        status = int(bool(request.code))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def close_all_but(*kept: int) -> None:
    """Without close_range(2), a range up to the limit on open files could take minutes."""
    end = max(map(int, os.listdir("/proc/self/fd"))) + 1  # noqa: PTH208
    for below, above in itertools.pairwise([2, *sorted(kept), end]):
        os.closerange(below + 1, above)


def take_role(module: str, label: str, control_fd: int) -> None:
    """Look as if started by `Child`: to the module's `main`, and to `ps` and `top`."""
    os.environ[CONTROL_FD], sys.argv = str(control_fd), [module, label]
    _prctl(_PR_SET_NAME, f"inferd:{label or module.rpartition('.')[2]}".encode())
    area = _command_line()
    area[:-1] = f"{module}\0{label}".encode().ljust(len(area), b"\0")[: len(area) - 1]


@cache
def _command_line() -> memoryview:
    """Give the memory that the kernel shows as /proc/PID/cmdline."""
    start, end = map(int, tasks.stat_of("/proc/self")[tasks.COMMAND_LINE])
    if start == end:  # the kernel does not tell
        return memoryview(bytearray(1))
    return memoryview((ctypes.c_char * (end - start)).from_address(start)).cast("B")
