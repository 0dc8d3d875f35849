"""A process that several engines share, each in a thread with a control socket of its own.

They load one at a time. One that leaves ends its thread, and the last one ends the process. A
thread cannot be killed, so a crash or a hang ends them all, and `blame` says whose fault it was.
"""

import logging
import os
import signal
import socket
import sys
from collections.abc import Hashable, Sequence
from pathlib import Path

from inferd.ipc import packets
from inferd.ipc.errors import LimitExceeded
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.config.sharing import identity
from inferd.runtime.server import blame, usage
from inferd.runtime.server.context import Context
from inferd.runtime.server.process import Process, processes
from inferd.runtime.server.worker import WorkerRecord
from inferd.runtime.shared import control as c
from inferd.runtime.shared import preload, tasks
from inferd.runtime.shared.children import describe_exit
from inferd.runtime.shared.log import log

_decoder = c.decoder(c.Ended | c.Ping)
_FROM_OUTSIDE = {describe_exit(-number) for number in (signal.SIGKILL, signal.SIGTERM)}
_LEAST_SIZE = 2**18  # of an engine that has fitted into memory that others had freed


def process_for(
    context: Context, engine: EngineConfig, shares: bool, accepted: bool, limit: float
) -> Process:
    """Choose where an engine's next worker runs. `limit` is on the number of processes.

    Only `accepted` files enter a shared one, so that a bad update can harm no other engine.
    """
    if shares and not accepted:
        return Process(context, is_trial=True)
    for each in processes(context) if shares else ():
        if isinstance(each, SharedProcess) and each.takes(engine):
            return each
    if len(context.children) - sum(each.is_trial for each in processes(context)) >= limit:
        raise LimitExceeded(f"the service runs {limit} workers, its max_workers")
    return SharedProcess(context, engine) if shares else Process(context)


class SharedProcess(Process):
    def __init__(self, context: Context, engine: EngineConfig) -> None:
        super().__init__(context)
        assert engine.process is not None
        self.name, self._identity = engine.process, identity(engine)
        self._suspicions = context.suspicions.setdefault(engine.process, blame.Suspicions())
        self._is_open = True  # to further engines
        self._queue: dict[WorkerRecord, socket.socket] = {}
        self._loading: tuple[WorkerRecord, int] | None = None  # with our size before it
        self._loaded: dict[WorkerRecord, tuple[int, list[Path]]] = {}  # its size and its threads
        self._hang: _Hang | None = None
        self._suspects: set[WorkerRecord] | None = None  # if the server has killed it

    def takes(self, engine: EngineConfig) -> bool:
        return self._is_open and identity(engine) == self._identity

    def add(self, worker: WorkerRecord, control: socket.socket) -> None:
        if not self.workers:
            self._launch(worker.order.engine)
        self.workers.append(worker)
        self._queue[worker] = control
        self.on_change()

    def drain(self, reason: str) -> None:
        self._is_open = False
        super().drain(reason)

    def kill(self, why: str | None, *suspects: WorkerRecord) -> None:
        if not self._is_killed:
            self._is_open, self._suspects = False, set(suspects)
            if self._hang and suspects and suspects[0].life.hang:
                self._suspects = self._hang.suspects(suspects[0]) or None
        super().kill(why)

    def share_of(self, worker: WorkerRecord) -> float:
        """Divide the memory by how much the process grew while each engine loaded."""
        sizes = {each: size for each, (size, _) in self._loaded.items()}
        if self._loading:
            sizes[self._loading[0]] = self._growth_of_load()
        return sizes.get(worker, 0) / sum(sizes.values()) if sizes else 1 / len(self.workers)

    def cpu_seconds_of(self, worker: WorkerRecord) -> float:
        threads = self._loaded[worker][1] if worker in self._loaded else []
        return sum(tasks.seconds(tasks.stat_of(each)[tasks.OWN_TIME]) for each in threads)

    def on_change(self) -> None:
        self._context.loop.post(self._start)

    def on_hang(self, worker: WorkerRecord) -> None:
        if self._hang is None:
            super().on_hang(worker)
            self._is_open, self._hang = False, _Hang(self.pid, list(self._work()))
            self._line.send(c.Ping())

    def _launch(self, engine: EngineConfig) -> None:
        context, (ours, theirs) = self._context, packets.pair()
        self._crash = os.fdopen(os.memfd_create("inferd-crash"), "rb")
        self._line = packets.Peer(context.loop, ours, _decoder, self._on_message, self._on_eof)
        self._line.send(c.Share(), os.dup(self._crash.fileno()))
        # What it imported later, it would not share with the template.
        others = (each for each in context.config.engines.values() if self.takes(each))
        modules = (name for each in (engine, *others) for name in preload.modules_for(each))
        self._spawn(str(self.name), theirs, tuple(dict.fromkeys(modules)))

    def _start(self) -> None:
        if self.pid is None or self._is_killed or self._line.closed:
            return
        if self._loading and (worker := self._loading[0]).page is not None:
            self._loaded[worker] = self._growth_of_load(), _threads_of(worker)
            self._loading = None
        for worker in [each for each in self._queue if each.state == "leaving"]:
            self._queue.pop(worker).close()
            self._let_go(worker)
        if self._queue and not self._loading:
            worker = next(iter(self._queue))
            self._loading = worker, self._size()
            self._line.send(c.Host(worker.number), self._queue.pop(worker).detach())
            worker.start()

    def _on_message(self, message: c.Ended | c.Ping, fds: Sequence[int]) -> None:
        if isinstance(message, c.Ended):
            self._let_go(next(each for each in self.workers if each.number == message.worker))
            self.on_change()
        elif self._hang:
            self._hang.answered = True

    def _on_eof(self, error: object) -> None:
        self._is_open = False

    def _let_go(self, worker: WorkerRecord) -> None:
        """Its thread has ended. The last one counts until all the memory is back."""
        self._loaded.pop(worker, None)
        if self._loading and self._loading[0] is worker:
            self._loading = None
        if self.workers == [worker]:
            self._is_open, self._suspects = False, set()
            self._line.close()
        else:
            self.workers.remove(worker)
            worker.on_exit("ended", at_fault=False)

    def _tell_workers(self, cause: str) -> None:
        self._is_open = False
        while self._line.read():
            pass
        self._line.close()
        while self._queue:
            self._queue.popitem()[1].close()
        culprits = self._culprits(cause)
        cause, guilty = self._with_reason(cause), culprits[0] if len(culprits) == 1 else None
        for worker in culprits:
            role = "it was the cause" if guilty else "it was running, for the second time,"
            worker.engine.move_apart(f"{role} when the shared worker {self.name!r} {cause}")
        others = f"{cause} because of {guilty.engine}" if guilty else cause
        for worker in tuple(self.workers):
            self.workers.remove(worker)
            worker.on_exit(cause if worker is guilty else others, worker is guilty)

    def _culprits(self, cause: str) -> list[WorkerRecord]:
        with self._crash as file:
            file.seek(0)
            stack = file.read(2**16).decode(errors="replace")
        if log.isEnabledFor(logging.ERROR):
            sys.stderr.write(stack)
        work, suspects = self._work(), self._suspects
        if crashed := {each for each in self.workers if each.number in c.workers_in(stack)}:
            suspects = crashed
        elif suspects is None and cause not in _FROM_OUTSIDE:
            suspects = set(work)
        if suspects is None:
            found = self._suspicions.on_killed({each.version: at for each, at in work.items()})
        else:
            found = self._suspicions.on_fault({each.version for each in suspects})
        return [each for each in self.workers if each.version in found]

    def _work(self) -> dict[WorkerRecord, Hashable]:
        """Say what each engine is busy with, of those that are."""
        work: dict[WorkerRecord, Hashable] = {}
        for worker in self.workers:
            if worker.page and (running := worker.page.running()).session:
                session = worker.sessions.get(running.session)
                work[worker] = session and session.client.id, running.call
            elif self._loading and worker is self._loading[0]:
                work[worker] = "loading"
        return work

    def _growth_of_load(self) -> int:
        assert self._loading is not None
        return max(self._size() - self._loading[1], _LEAST_SIZE)

    def _size(self) -> int:
        size = usage.size_of(self.pid) if self.pid else None
        return size.private if size else 0


def _threads_of(worker: WorkerRecord) -> list[Path]:
    """Find an engine's thread, and after it those that it has started."""
    return tasks.named(worker.pid, c.thread_label(worker.number, "").encode())


class _Hang:
    """What the threads do between the sign of a hang and the kill."""

    def __init__(self, pid: int | None, busy: Sequence[WorkerRecord]) -> None:
        self.answered = False
        self._host = Path(f"/proc/{pid}/task/{pid}")
        self._tasks = {each: found[0] for each in busy if (found := _threads_of(each))}
        self._before = {each: tasks.wakes(each) for each in (self._host, *self._tasks.values())}

    def suspects(self, hung: WorkerRecord) -> set[WorkerRecord]:
        since = {task: tasks.wakes(task) - count for task, count in self._before.items()}
        wakes = {worker: since[task] for worker, task in self._tasks.items()}
        return blame.behind_hang(hung, self.answered, since[self._host], wakes)
