"""The supervisor's start.

Exit status: 0 after SIGTERM or SIGINT, 1 if the server cannot start, 2 for a bad configuration.
"""

import argparse
import json
import os
import resource
import signal
import sys
from contextlib import suppress

from inferd.ipc.errors import ConfigError
from inferd.ipc.folder import candidates
from inferd.runtime import control as c
from inferd.runtime import sockets
from inferd.runtime.config import reading
from inferd.runtime.log import log, start_logging
from inferd.runtime.supervisor.supervisor import Supervisor, report


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="inferd.runtime.supervisor")
    parser.add_argument("--dir")
    parser.add_argument("--config")
    parser.add_argument("--settings", type=json.loads, default={})
    parser.add_argument("--owner", type=int, help="stop with this process, and remove the folder")
    parser.add_argument("--ready-fd", type=int, help="gets one JSON line: null, or an error")
    parser.add_argument("models", nargs="*")
    return parser.parse_args()


def _watch_signals(supervisor: Supervisor) -> None:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, children leave no status

    def on_signal() -> None:
        if os.read(readable, 1)[0] == signal.SIGHUP:
            supervisor.reload()
        else:
            supervisor.stop()

    supervisor.loop.watch(readable, on_signal)


def _watch_owner(supervisor: Supervisor, owner: int) -> None:
    def on_death() -> None:
        supervisor.loop.unwatch(pidfd)
        supervisor.stop()

    with suppress(ProcessLookupError):
        pidfd = os.pidfd_open(owner)
        supervisor.loop.watch(pidfd, on_death)
    if os.getppid() != owner:
        supervisor.stop()


def main() -> int:
    arguments = _arguments()
    start_logging("supervisor")
    folder = candidates(arguments.dir)[0]
    try:
        source = reading.ConfigSource.of(arguments.config, arguments.settings, arguments.models)
        settings = reading.load(source)
        sockets.check_group(settings.group)
        sockets.claim(folder)
        sockets.open_up(folder, settings)
    except ConfigError as error:
        if arguments.ready_fd is None:
            log.error("%s", error)
        report(arguments.ready_fd, str(error))
        return 2
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    supervisor = Supervisor(c.Boot(str(folder), source, settings, 0), arguments.ready_fd)
    _watch_signals(supervisor)
    if arguments.owner:
        _watch_owner(supervisor, arguments.owner)
    try:
        return supervisor.run()
    finally:
        sockets.sweep(folder)
        if arguments.owner:
            with suppress(OSError):
                folder.rmdir()


if __name__ == "__main__":
    sys.exit(main())
