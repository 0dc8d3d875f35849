"""The server gives each worker a seat at its resource, and clears it when the worker is gone.

It has no part in a turn. It shares the open file that has the worker's lock, and so can unlock it
even if a child of the plugin has kept the file, or the worker is stuck in the kernel.
"""

import os
import socket
from contextlib import ExitStack
from pathlib import Path
from time import monotonic
from typing import Any

from inferd.runtime.shared import sockets
from inferd.runtime.shared.memory_files import path_of
from inferd.runtime.shared.seats import MAX_SEATS, SIZE, Table
from inferd.runtime.shared.turn_rules import Seat


class Resources:
    def __init__(self) -> None:
        self._seated: dict[object, tuple[str, Table, Path]] = {}  # by worker, with its bell's path

    def seat(self, worker: object, resource: str, pid: int, folder: Path) -> Table:
        others = [table for name, table, _ in self._seated.values() if name == resource]
        number = min({*range(len(others) + 1)} - {each.number for each in others})
        if number >= MAX_SEATS:
            raise OSError(f"a resource takes at most {MAX_SEATS} workers")
        path = sockets.worker_socket(folder)
        with ExitStack() as undo:
            if others:  # opened anew, since a copy of a descriptor would share its lock
                fd = os.open(path_of(others[0].fd), os.O_RDWR)
            else:
                fd = os.memfd_create("inferd-turns")
            undo.callback(os.close, fd)
            os.posix_fallocate(fd, 0, SIZE)
            bell = undo.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            table = Table(fd, bell, number, str(folder))
            with sockets.private_umask():
                bell.bind(str(path))
            undo.pop_all()
        table.add(Seat(pid, path.name.encode()))
        self._seated[worker] = resource, table, path
        return table

    def vacate(self, worker: object) -> None:
        if worker in self._seated:
            _, table, path = self._seated.pop(worker)
            table.unlock()
            table.write(Seat())
            table.pass_on(monotonic())
            table.close()
            path.unlink(missing_ok=True)

    def report(self, worker: object) -> dict[str, Any] | None:
        if worker not in self._seated:
            return None
        table = self._seated[worker][1]
        seat = table.read()[table.number]
        state = "holding" if seat.depth else "waiting" if seat.waits(monotonic()) else "idle"
        return {"state": state, "count": seat.turns, "held": seat.held, "waited": seat.waited}
