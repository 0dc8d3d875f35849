"""Starting the server's children: from the template where that works, and otherwise by exec.

The first template is a fork of the supervisor, made before that reads any configuration. Later ones
are fresh interpreters, because the supervisor then knows every engine's settings, and because what
it has imported may have been upgraded.
"""

import os
import signal
import socket
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from inferd.ipc import packets
from inferd.ipc.loop import Loop, Timer
from inferd.ipc.messages import pack
from inferd.runtime.shared import control as c
from inferd.runtime.shared.children import Child, Output, Tethered, describe_exit
from inferd.runtime.shared.log import log
from inferd.runtime.shared.tasks import cpu_waits
from inferd.runtime.shared.watchdog import Watchdog
from inferd.runtime.supervisor import forking, template

ATTEMPTS = 3  # with a template, before a child starts by exec
FORK_TIME = 30.0  # which includes importing a runtime from slow storage
UNUSED_AFTER = 5.0
UNUSED_BESIDE_SHARED = 0.5  # since engines share a worker where memory is what matters most

_decoder = c.decoder(template.Born | template.Threaded)


class Template:
    """This starts a template when one is needed, and talks to it."""

    def __init__(self, loop: Loop, output: Output) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.process: Tethered | None = None
        self.unfit: set[tuple[str, ...]] = set()  # lists of modules that start a thread
        self._loop, self.output = loop, output
        self._peer: packets.Peer | None = None
        self._unreaped: set[Tethered] = set()
        self._users = self._shared_users = 0
        self._unused: Timer | None = None
        forking.adopt_orphans()
        self._start(by_fork=True)

    def fork(self, preload: tuple[str, ...], birth: socket.socket) -> Tethered:
        """Ask for a fork, and return the template that was asked."""
        if self.process is None:
            self._start(by_fork=False)
        assert self.process is not None and self._peer is not None
        self.process.signal(signal.SIGCONT)
        self._peer.send(template.Fork(preload), birth.detach())
        return self.process

    def discard(self, process: Tethered | None) -> None:
        """End that template, unless it has been replaced already."""
        if process is not None and process is self.process:
            process.signal(signal.SIGKILL)
            self._forget()

    def close(self) -> None:
        self.discard(self.process)
        for process in tuple(self._unreaped):
            process.await_exit(1.0)

    def count_users(self, change: int, is_shared: bool = False) -> None:
        """With no worker left, the runtimes' memory goes back too.

        A shared worker is no reason to stay, once it has started. It is alone with the template,
        which would only keep the older copy of each page that the worker has changed.
        """
        if is_shared:
            self._shared_users += change
        else:
            self._users += change
        if self._unused is not None:
            self._unused.cancel()
        if not self._users:
            delay = UNUSED_BESIDE_SHARED if self._shared_users else UNUSED_AFTER
            self._unused = self._loop.call_later(delay, lambda: self.discard(self.process))

    def _start(self, by_fork: bool) -> None:
        def on_exit(code: int) -> None:
            self._unreaped.remove(process)
            if process is self.process:
                self._forget()
                if code:
                    log.warning("the template %s", describe_exit(code))

        loop, out, (ours, theirs) = self._loop, self.output, packets.pair()
        with theirs:
            if by_fork:
                process = forking.fork(
                    loop, template.main, "template", theirs.fileno(), on_exit, out
                )
            else:  # the label leaves room for the names of workers
                process = Child(loop, template.__name__, " " * 32, theirs.fileno(), on_exit, out)
        self.process = process
        self._unreaped.add(process)
        self._peer = packets.Peer(loop, ours, _decoder, lambda *_: None, lambda _: None)
        self.on_change()

    def _forget(self) -> None:
        assert self._peer is not None
        self._peer.close()
        self.process = self._peer = None
        self.on_change()


class Launch:
    """This follows one child from the server's request until its exit. It owns `control_fd`.

    `on_exit` gets the cause, which reads on from "the worker". It is never called from a method.
    """

    def __init__(
        self,
        loop: Loop,
        source: Template,
        request: c.Spawn,
        control_fd: int,
        on_started: Callable[[int], None],
        on_exit: Callable[[str], None],
    ) -> None:
        self.pid: int | None = None
        self._loop, self._template, self._request = loop, source, request
        self._control_fd, self._on_started, self._on_exit = control_fd, on_started, on_exit
        self._process: Tethered | None = None
        self._attempts = ATTEMPTS if request.preload else 0
        self._pending: tuple[packets.Peer, Timer, Tethered] | None = None
        if request.preload:
            source.count_users(+1)
        self._attempt()

    def signal(self, number: int) -> None:
        if self._process is not None:
            self._process.signal(number)
        elif number == signal.SIGKILL and self._pending is not None:
            self._end_attempt()
            self._fail(describe_exit(-number))

    def _attempt(self) -> None:
        loop, request = self._loop, self._request
        try:
            if self._attempts and request.preload not in self._template.unfit:
                self._attempts -= 1
                self._ask_template()
            else:
                names, output = (request.module, request.label), self._template.output
                self._started(Child(loop, *names, self._control_fd, self._on_reaped, output))
        except OSError as error:
            self._fail(f"could not be started: {error.strerror}")

    def _ask_template(self) -> None:
        ours, theirs = packets.pair()
        with theirs:
            asked = self._template.fork(self._request.preload, theirs)
        on_message = partial(self._on_message, ours)
        peer = packets.Peer(self._loop, ours, _decoder, on_message, lambda _: self._retry())
        self._await_birth(peer, asked, Watchdog(FORK_TIME))

    def _await_birth(self, peer: packets.Peer, asked: Tethered, watchdog: Watchdog) -> None:
        def on_time() -> None:
            if watchdog.hung(monotonic(), cpu_waits(asked.pid)):
                log.error("the template has not forked a worker in %g s; killing it", FORK_TIME)
                self._attempts = 0
                self._retry()
            else:
                self._await_birth(peer, asked, watchdog)

        self._pending = peer, self._loop.call_later(watchdog.interval, on_time), asked

    def _on_message(
        self, birth: socket.socket, message: template.Born | template.Threaded, _: Sequence[int]
    ) -> None:
        if isinstance(message, template.Threaded):
            log.warning("a library starts a thread on import, so %r forks no workers", self._label)
            self._template.unfit.add(self._request.preload)
            self._retry()
            return

        def hand_over(tether: int) -> int:
            os.waitid(os.P_PID, message.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)  # is it ours?
            order = template.Become(self._request.module, self._label)
            packets.send(birth, pack(order), [self._control_fd, tether])
            return message.pid

        try:
            process = Tethered(self._loop, hand_over, self._on_reaped)
        except OSError:
            self._end_attempt()
            self._attempt()
        else:
            self._end_attempt()
            self._started(process)

    @property
    def _label(self) -> str:
        return self._request.label

    def _retry(self) -> None:
        self._template.discard(self._end_attempt())
        self._attempt()

    def _end_attempt(self) -> Tethered:
        assert self._pending is not None
        (peer, timer, asked), self._pending = self._pending, None
        peer.close()
        timer.cancel()
        return asked

    def _started(self, process: Tethered) -> None:
        os.close(self._control_fd)
        self._process, self.pid = process, process.pid
        if self._request.preload and self._request.is_shared:
            self._template.count_users(+1, is_shared=True)
            self._template.count_users(-1)
        self._on_started(process.pid)

    def _fail(self, cause: str) -> None:
        os.close(self._control_fd)
        self._loop.post(partial(self._ended, cause))

    def _on_reaped(self, code: int) -> None:
        self._ended(describe_exit(code))

    def _ended(self, cause: str) -> None:
        self._process = None
        if self._request.preload:
            self._template.count_users(-1, self._request.is_shared and self.pid is not None)
        self._on_exit(cause)
