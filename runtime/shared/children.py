"""Child processes that cannot outlive their parent.

Each child leads a process group, and holds the read end of a pipe from us. That end is set to send
SIGKILL to the group when it becomes readable, which it does only when we die. Unlike
PR_SET_PDEATHSIG, this reaches grandchildren too.
"""

import fcntl
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from inferd.ipc.loop import Loop
from inferd.runtime.shared.control import CONTROL_FD

OnExit = Callable[[int], None]  # gets the return code, once the child is reaped
Output = tuple[int, int]  # a child's standard output and standard error

_unreaped: dict[int, "Tethered"] = {}


class Tethered:
    """`start` gets the pipe's read end to pass on, and returns the pid of a group's leader."""

    def __init__(self, loop: Loop, start: Callable[[int], int], on_exit: OnExit) -> None:
        self._loop = loop
        self._on_exit = on_exit
        tether, self._tether = os.pipe()
        try:
            self.pid = start(tether)
            fcntl.fcntl(tether, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            os.close(self._tether)
            raise
        finally:
            os.close(tether)
        self._pidfd = os.pidfd_open(self.pid)
        _unreaped[self.pid] = self
        loop.watch(self._pidfd, self.reap)

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)  # the pid is ours until we reap it

    def await_exit(self, timeout: float) -> None:
        """Wait without the loop, which no longer turns."""
        waiter = select.poll()
        waiter.register(self._pidfd, select.POLLIN)
        waiter.poll(timeout * 1000)
        self.reap()

    def reap(self) -> None:
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # first, while the group's id cannot be reused
        self._loop.unwatch(self._pidfd)
        os.close(self._pidfd)
        os.close(self._tether)
        del _unreaped[self.pid]
        self._on_exit(self._wait())

    def _wait(self) -> int:
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


class Child(Tethered):
    """This child runs a module in a fresh interpreter, with `control_fd` open."""

    def __init__(
        self,
        loop: Loop,
        module: str,
        label: str,
        control_fd: int,
        on_exit: OnExit,
        output: Output | None = None,
    ) -> None:
        def start(tether: int) -> int:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, label],
                stdin=subprocess.DEVNULL,
                stdout=output and output[0],
                stderr=output and output[1],
                pass_fds=[control_fd, tether],
                process_group=0,
                env={**os.environ, CONTROL_FD: str(control_fd)},
            )
            return self._process.pid

        super().__init__(loop, start, on_exit)

    def _wait(self) -> int:
        return self._process.wait()


def reap_all() -> int:
    """Reap every child that has ended. Return how many were orphans that we had adopted."""
    orphans = 0
    with suppress(ChildProcessError):
        while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if ended.si_pid in _unreaped:
                _unreaped[ended.si_pid].reap()
            else:
                os.waitpid(ended.si_pid, 0)
                orphans += 1
    return orphans


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
