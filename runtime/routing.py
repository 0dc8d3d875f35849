"""A worker's ROUTER socket, and the sessions behind it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferd.ipc.loop import Loop
from inferd.ipc.zeromq import Router
from inferd.runtime import sockets
from inferd.runtime.control import Load

BATCH = 64


class Routing:
    def __init__(self, loop: Loop, order: Load) -> None:
        self.router = Router()
        self._order = order
        self._receivers: dict[bytes, Callable[[bytes], None]] = {}
        self._members = self._bind(for_guests=False)
        # File permissions cannot name several users, so guests get a path that anyone can reach
        # and libzmq checks their credentials. The filter then stays, hence the order.
        self._guests = self._bind(for_guests=True) if order.engine.allow else self._members
        loop.watch(self.router.fd, self.read_one)

    def add(
        self, token: bytes, guest: bool, receiver: Callable[[bytes], None]
    ) -> tuple[str, Callable[[bytes], None]]:
        """The address for the session's client, and the function that sends to it."""
        if not self._members.exists():  # something has deleted it
            self._members = self._bind(for_guests=False)
        self._receivers[token] = receiver
        return str(self._guests if guest else self._members), partial(self.router.send, token)

    def remove(self, token: bytes) -> None:
        self._receivers.pop(token, None)

    def read(self) -> None:
        for _ in range(BATCH):
            self.read_one()
            if not self.router.unchecked:
                return

    def read_one(self) -> None:
        message = self.router.receive()
        if message is not None:
            receiver = self._receivers.get(message[0])
            if receiver is not None:  # or else its session has ended, and it has been told
                receiver(message[1])

    def _bind(self, for_guests: bool) -> Path:
        order = self._order
        path = sockets.worker_socket(Path(order.folder))
        users = [0, os.geteuid(), *map(int, order.engine.allow)] if for_guests else []
        with sockets.private_umask():
            self.router.bind(path, users)
        sockets.permit(path, 0o600, 0o666, order.service.group, for_guests)
        return path
