"""Child processes that cannot outlive their parent.

Each child leads a process group, and holds the read end of a pipe from us. That end is set to send
SIGKILL to the group when it becomes readable, which it does only when we die. Unlike
PR_SET_PDEATHSIG, this reaches grandchildren too.
"""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from inferd.ipc.loop import Loop
from inferd.runtime.control import CONTROL_FD


class Child:
    """Runs a module with `control_fd` open. `on_exit` gets the return code, once it is reaped."""

    def __init__(
        self, loop: Loop, module: str, label: str, control_fd: int, on_exit: Callable[[int], None]
    ) -> None:
        self._loop = loop
        self._on_exit = on_exit
        tether, self._tether = os.pipe()
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, label],
                stdin=subprocess.DEVNULL,
                pass_fds=[control_fd, tether],
                process_group=0,
                env={**os.environ, CONTROL_FD: str(control_fd)},
            )
            self.pid = self._process.pid
            fcntl.fcntl(tether, fcntl.F_SETOWN, -self.pid)
            fcntl.fcntl(tether, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(tether, fcntl.F_SETFL, os.O_ASYNC)
        except OSError:
            os.close(self._tether)
            raise
        finally:
            os.close(tether)
        self._pidfd = os.pidfd_open(self.pid)
        loop.watch(self._pidfd, self._reap)

    def signal(self, number: int) -> None:
        os.kill(self.pid, number)  # the pid is ours until we reap it

    def _reap(self) -> None:
        if os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None:
            return
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # first, while the group's id cannot be reused
        self._loop.unwatch(self._pidfd)
        os.close(self._pidfd)
        os.close(self._tether)
        self._on_exit(self._process.wait())


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    names = {each.value: each.name for each in signal.Signals}
    return f"was killed by {names.get(-code, f'signal {-code}')}"
