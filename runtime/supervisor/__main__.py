"""The supervisor's start.

Exit status: 0 after SIGTERM or SIGINT, 1 if no server can start or be reached,
2 for a bad configuration.
"""

import argparse
import gc
import json
import os
import resource
import signal
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from inferd.ipc.errors import ConfigError
from inferd.ipc.folder import candidates
from inferd.ipc.loop import Loop
from inferd.runtime.config import reading
from inferd.runtime.config.settings import Config
from inferd.runtime.shared import control as c
from inferd.runtime.shared import sockets
from inferd.runtime.shared.log import log, start_logging
from inferd.runtime.store.record import Record
from inferd.runtime.supervisor import storage
from inferd.runtime.supervisor.relay import Relay
from inferd.runtime.supervisor.spawner import Template
from inferd.runtime.supervisor.supervisor import Supervisor, report
from inferd.runtime.supervisor.systemd import Notifier


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="inferd.runtime.supervisor")
    parser.add_argument("--dir")
    parser.add_argument("--config")
    parser.add_argument("--process")
    parser.add_argument("--settings-fd", type=int, help="a file with the settings as JSON")
    parser.add_argument("--owner", type=int, help="stop with this process, and remove the folder")
    parser.add_argument("--ready-fd", type=int, help="gets one JSON line: null, or an error")
    parser.add_argument("models", nargs="*")
    return parser.parse_args()


def _watch_signals(supervisor: Supervisor) -> None:
    readable, writable = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(writable)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)

    def on_signal() -> None:
        number = os.read(readable, 1)[0]
        if number == signal.SIGCHLD:
            supervisor.reap()
        elif number == signal.SIGHUP:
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


def _read_source(arguments: argparse.Namespace) -> reading.ConfigSource:
    table = {}
    if arguments.settings_fd is not None:
        with os.fdopen(arguments.settings_fd, "rb") as file:
            table = json.load(file)
    return reading.ConfigSource.of(arguments.config, table, arguments.models, arguments.process)


def _prepare(arguments: argparse.Namespace, folder: Path, stack: ExitStack) -> tuple[c.Boot, int]:
    """Read the configuration, and take the folders. Return the socket folder's lock too."""
    source, read = _read_source(arguments), None
    try:
        config = reading.load(source)
        sockets.check_group(config.group)
        read, problem = config, f"{source.file or 'the configuration'} is empty"
    except ConfigError as error:
        problem = str(error)
    state_dir = storage.state_dir(source, read, private=bool(arguments.owner))
    if read is None and state_dir is None:
        raise ConfigError(problem)
    lock = sockets.claim(folder)
    if arguments.owner:
        stack.callback(_remove, folder)
    lasting, record = storage.open_lasting(state_dir) if state_dir else (None, None)
    accepted = _choose(source, read, problem, record)
    sockets.open_up(folder, accepted.config)
    temporary = stack.enter_context(storage.temporary(folder))
    return c.Boot(str(folder), source, accepted, lasting, temporary), lock


def _choose(
    source: reading.ConfigSource, read: Config | None, problem: str, record: Record | None
) -> c.Accepted:
    """Take the configuration that was read, or the last good one if that is damaged or empty."""
    last = record.config if record and record.source == source else None
    if last and (read is None or (reading.is_empty(read) and not reading.is_empty(last))):
        log.error("starting with the last good configuration: %s", problem)
        accepted = c.Accepted(last, outdated=f"the last good configuration serves: {problem}")
    elif read:
        accepted = c.Accepted(read)
    else:
        raise ConfigError(problem)
    for name, version in record.versions.items() if record else ():
        if name in accepted.config.engines:
            accepted.holdings[name] = c.Holding(version)
    return accepted


def _remove(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _supervise(
    arguments: argparse.Namespace, loop: Loop, template: Template, notifier: Notifier
) -> int:
    with ExitStack() as stack:
        try:
            boot, lock = _prepare(arguments, candidates(arguments.dir)[0], stack)
        except ConfigError as error:
            if arguments.ready_fd is None:
                log.error("%s", error)
            report(arguments.ready_fd, str(error))
            return 2
        supervisor = Supervisor(loop, template, notifier, boot, lock, arguments.ready_fd)
        _watch_signals(supervisor)
        if arguments.owner:
            _watch_owner(supervisor, arguments.owner)
        return supervisor.run()


def _set_up_process() -> None:
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # a standard descriptor was closed
        pass
    os.close(fd)
    sys.stdout, sys.stderr = sys.stdout or os.fdopen(1, "w"), sys.stderr or os.fdopen(2, "w")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if ignored, children leave no status
    gc.freeze()  # or a collection would write to the pages that forks share with us


def main() -> int:
    arguments = _arguments()
    _set_up_process()
    loop, notifier = Loop(), Notifier()
    relay = Relay(loop)
    start_logging("supervisor", relay.errors)
    relay.start()
    template = Template(loop, relay.output)
    try:
        return _supervise(arguments, loop, template, notifier)
    finally:
        template.close()
        relay.close()


if __name__ == "__main__":
    sys.exit(main())
