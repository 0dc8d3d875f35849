"""The server's record of a worker's process, which hosts engines: usually one."""

import signal
import socket

from inferd.runtime.server import usage
from inferd.runtime.server.context import Context
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.shared import preload, sockets


class Process:
    """This one ends with its only engine. A trial only shows that new files load."""

    name: str | None = None  # the `process` of the engines that share it

    def __init__(self, context: Context, is_trial: bool = False) -> None:
        self.pid: int | None = None
        self.workers: list[WorkerRecord] = []
        self.is_trial = is_trial
        self._context = context
        self._child = 0  # its number with the supervisor
        self._is_killed = False
        self._killed_for: str | None = None

    def add(self, worker: WorkerRecord, control: socket.socket) -> None:
        """Take in an engine, with its end of its control socket."""
        self.workers.append(worker)
        self._spawn(worker.order.name, control, preload.modules_for(worker.order.engine))

    def drain(self, reason: str) -> None:
        """Let every engine finish its work here, and start again in another process."""
        for worker in tuple(self.workers):
            worker.drain(reason)

    def kill(self, why: str | None, *suspects: WorkerRecord) -> None:
        """Kill it. That counts as a death of each engine that was not leaving anyway."""
        if not self._is_killed:
            self._is_killed, self._killed_for = True, self._killed_for or why
            self._context.signal(self._child, signal.SIGKILL)
            for worker in self.workers:
                worker.on_killed()

    def share_of(self, worker: WorkerRecord) -> float:
        """Estimate which part of its memory is that engine's."""
        return 1.0

    def cpu_seconds_of(self, worker: WorkerRecord) -> float:
        return usage.cpu_seconds(self.pid) if self.pid else 0.0

    def on_spawned(self, pid: int) -> None:
        # Plugin code runs only from here on, when the supervisor's death is sure to kill it.
        self.pid = pid
        self._start()

    def on_change(self) -> None:
        """One of its engines has loaded, or is no longer wanted."""

    def on_hang(self, worker: WorkerRecord) -> None:
        """Have it print its stacks, shortly before it is killed."""
        self._killed_for = worker.life.hang
        self._context.signal(self._child, signal.SIGUSR1)

    def on_exit(self, cause: str) -> None:
        if self.pid is not None:
            sockets.sweep(self._context.folder, self.pid)
        self._tell_workers(cause)

    def _start(self) -> None:
        self.workers[0].start()

    def _tell_workers(self, cause: str) -> None:
        self.workers.pop().on_exit(self._with_reason(cause), at_fault=True)

    def _with_reason(self, cause: str) -> str:
        return f"{self._killed_for} and {cause}" if self._killed_for else cause

    def _spawn(self, label: str, line: socket.socket, modules: tuple[str, ...]) -> None:
        module, is_shared = "inferd.runtime.worker", self.name is not None
        self._child = self._context.spawn(self, module, label, line.detach(), modules, is_shared)


def processes(context: Context) -> list[Process]:
    """List those of every engine, with those of the candidates of a reload."""
    return [each for each in context.children.values() if isinstance(each, Process)]
