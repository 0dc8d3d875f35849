"""How a bridge takes its socket's path, and how it ends."""

import errno
import os
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inferd.runtime.shared.log import start_logging


@contextmanager
def until_stopped(protocol: str) -> Iterator[int]:
    """SIGINT and SIGTERM leave the block, and are no error.

    A signal that comes just before a wait, or goes to another thread, does not end that wait, and a
    finalizer may swallow its exception. So this gives a descriptor that is readable from then on.
    """
    start_logging(protocol)
    stopped, stopping = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(stopping)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    try:
        with suppress(KeyboardInterrupt):
            yield stopped
    finally:
        signal.set_wakeup_fd(-1)
        os.close(stopped)
        os.close(stopping)


def free_path(path: Path) -> None:
    """Remove the socket that a killed bridge has left. Anything else there is an `OSError`."""
    if path.exists():
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)  # a listener with a full backlog would keep it waiting
            if not path.is_socket() or probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, f"{path} is in use")
        path.unlink()
