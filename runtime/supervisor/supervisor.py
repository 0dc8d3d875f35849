"""The supervisor starts the server and the workers that it asks for, and reaps them.

When the server dies, all the others are killed, and a new server starts once they are gone.
"""

import json
import os
import signal
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from time import monotonic

from inferd.ipc import packets
from inferd.ipc.errors import ConfigError
from inferd.ipc.loop import Loop
from inferd.runtime.server.__main__ import main as run_server
from inferd.runtime.server.worker_life import STUCK_AFTER
from inferd.runtime.shared import control as c
from inferd.runtime.shared import sockets
from inferd.runtime.shared.children import Tethered, describe_exit, reap_all
from inferd.runtime.shared.log import log
from inferd.runtime.shared.tasks import cpu_waits
from inferd.runtime.shared.watchdog import Watchdog
from inferd.runtime.supervisor import forking
from inferd.runtime.supervisor.life import State, SupervisorLife
from inferd.runtime.supervisor.spawner import Launch, Template
from inferd.runtime.supervisor.strays import Strays
from inferd.runtime.supervisor.systemd import Notifier

PING_INTERVAL = 5.0
HANG_TIMEOUT = 10.0  # from when a ping is found unanswered


class Supervisor:
    """`lock` is what `sockets.claim` has returned, and is the supervisor's from here on."""

    def __init__(
        self,
        loop: Loop,
        template: Template,
        notifier: Notifier,
        boot: c.Boot,
        lock: int,
        ready_fd: int | None,
    ) -> None:
        self.loop = loop
        self._template, template.on_change = template, self._announce_template
        self._boot, self._folder, self._lock = boot, Path(boot.folder), lock
        self._ready_fd = ready_fd
        self._notifier = notifier
        self._server: Tethered | None = None
        self._peer: packets.Peer | None = None
        self._workers: dict[int, Launch] = {}  # of the present server, by its numbers
        self._dying: set[Launch] = set()  # of earlier servers
        self._life = SupervisorLife()
        self._pongs = 0
        self._watchdog = Watchdog(HANG_TIMEOUT, PING_INTERVAL)
        self._strays = Strays()

    def run(self) -> int:
        self._start_server()
        self.loop.call_later(PING_INTERVAL, self._ping)
        self._feed_watchdog()
        try:
            while self._life.state is not State.ENDED or self._dying:
                self.loop.turn()
        finally:
            self._strays.close()
            if sockets.is_claimed(self._folder, self._lock):
                sockets.sweep(self._folder)
        return self._life.exit_status

    def reap(self) -> None:
        if reap_all():  # an orphan has ended, and has left its own children to us
            self._strays.kill()

    def reload(self) -> None:
        if self._life.on_hangup() and self._peer is not None:
            self._peer.send(c.ReloadNow(self._life.hangups))

    def stop(self, exit_status: int = 0) -> None:
        if not self._life.on_stop(exit_status):
            return
        log.info("stopping")
        self._notifier.send("STOPPING=1")
        if self._peer is not None:
            self._peer.send(c.Drain("the service is stopping"))
            self._signal_server(signal.SIGCONT)
        timeout = self._boot.accepted.config.drain_timeout
        self.loop.call_later(timeout, partial(self._signal_server, signal.SIGKILL))

    def _start_server(self) -> None:
        if self._life.state is State.WAITING and not sockets.is_claimed(self._folder, self._lock):
            log.error("%s is gone, so no server can start", self._folder)
            self.stop(1)
        if self._dying or not self._life.on_chance_to_start(monotonic()):
            return
        sockets.sweep(self._folder)
        ours, theirs = packets.pair()
        with theirs:
            fd, output = theirs.fileno(), self._template.output
            self._server = forking.fork(
                self.loop, run_server, "server", fd, self._on_server_exit, output
            )
        self._watchdog = Watchdog(HANG_TIMEOUT, PING_INTERVAL)
        self._peer = packets.Peer(
            self.loop, ours, c.decoder(c.ToSupervisor), self._on_message, lambda _: None
        )
        self._peer.send(self._boot)
        self._announce_template()
        if self._life.on_new_server():
            self._peer.send(c.ReloadNow(self._life.hangups))

    def _keep_folder(self) -> None:
        """Make the socket folder again if it was deleted, or stop, since nobody can reach us."""
        if self._life.state is State.DRAINING or sockets.is_claimed(self._folder, self._lock):
            return
        log.error("%s was deleted", self._folder)
        try:
            lost, self._lock = self._lock, sockets.claim(self._folder)
            os.close(lost)
            sockets.open_up(self._folder, self._boot.accepted.config)
        except (ConfigError, OSError) as error:
            log.error("%s", error)
            self.stop(1)

    def _announce_template(self) -> None:
        if self._peer is not None:
            process = self._template.process
            self._peer.send(c.TemplateIs(process.pid if process else None))

    def _signal_server(self, number: int) -> None:
        if self._server is not None:
            self._server.signal(number)

    def _feed_watchdog(self) -> None:
        if self._notifier.watchdog_interval:
            self._notifier.send("WATCHDOG=1")
            self.loop.call_later(self._notifier.watchdog_interval, self._feed_watchdog)

    def _ping(self) -> None:
        self.loop.call_later(PING_INTERVAL, self._ping)
        if self._server is None or self._peer is None:
            return
        watchdog, server = self._watchdog, self._server
        if not watchdog.moved(self._pongs) and watchdog.hung(monotonic(), cpu_waits(server.pid)):
            log.error("the server has stopped answering; killing it")
            server.signal(signal.SIGKILL)
        self._keep_folder()
        self._peer.send(c.Ping())  # at which the server looks for its socket

    def _on_message(self, message: c.ToSupervisor, fds: Sequence[int]) -> None:
        match message:
            case c.Spawn():
                self._spawn(message, fds[0])
            case c.Signal() if message.child in self._workers:
                self._workers[message.child].signal(message.number)
            case c.Ping():
                self._pongs += 1
            case c.ReloadNow():
                self._life.on_reloaded(message.number)
            case c.Accepted():
                self._boot.accepted = message
            case c.Up():
                self._notifier.send("READY=1")
                log.info("ready in %s", self._boot.folder)
                self._life.on_up(monotonic())
                report(self._ready_fd, None)
                self._ready_fd = None

    def _spawn(self, request: c.Spawn, control_fd: int) -> None:
        peer, workers = self._peer, self._workers
        assert peer is not None

        def on_exit(cause: str) -> None:
            self._dying.discard(launch := workers.pop(request.child))
            self._strays.on_worker_exit(launch.pid)
            peer.send(c.Exited(request.child, cause))
            self._start_server()

        def on_started(pid: int) -> None:
            self._strays.on_worker_started(pid)
            peer.send(c.Spawned(request.child, pid))

        workers[request.child] = Launch(
            self.loop, self._template, request, control_fd, on_started, on_exit
        )

    def _on_server_exit(self, code: int) -> None:
        assert self._peer is not None
        while self._peer.read():
            pass
        self._peer.close()
        self._server = self._peer = None
        for worker in self._workers.values():
            worker.signal(signal.SIGKILL)
            self._dying.add(worker)
        self._template.discard(self._template.process)
        self._workers = {}
        self.loop.call_later(STUCK_AFTER, partial(self._give_up_on, set(self._dying)))
        if self._life.state is not State.DRAINING:
            log.error("the server %s", describe_exit(code))
        self._life.on_server_exit(code, now := monotonic())
        if self._life.state is State.WAITING:
            self._boot.restarts += 1
            self.loop.call_later(self._life.not_before - now, self._start_server)
        elif self._life.exit_status:
            report(self._ready_fd, f"the server {describe_exit(code)}; the log says why")

    def _give_up_on(self, killed: set[Launch]) -> None:
        for child in killed & self._dying:
            log.error("worker %s was killed and has not exited; going on without it", child.pid)
        self._dying -= killed
        self._start_server()


def report(ready_fd: int | None, error: str | None) -> None:
    if ready_fd is not None:
        with suppress(BrokenPipeError), os.fdopen(ready_fd, "w") as stream:
            print(json.dumps(error), file=stream)
