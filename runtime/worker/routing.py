"""A worker's ROUTER socket, and the sessions behind it."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferd.ipc.loop import Loop
from inferd.ipc.zeromq import Router
from inferd.runtime import sockets
from inferd.runtime.control import Load


class Routing:
    def __init__(self, loop: Loop, order: Load, unread: set[Callable[[], None]]) -> None:
        self.receivers: dict[bytes, Callable[[bytes], None]] = {}  # by token
        self._router = Router(self.receivers, unread)
        self._order = order
        self._paths = {False: self._bind(for_guests=False)}  # by whether it is for guests
        # File permissions cannot name several users, so guests get a path that anyone can reach
        # and libzmq checks their credentials. The filter then stays, hence the order.
        if order.engine.allow:
            self._paths[True] = self._bind(for_guests=True)
        loop.watch(self._router.fd, self._router.on_signal)

    def admit(self, token: bytes, guest: bool) -> tuple[str, Callable[[bytes], None]]:
        """The address for the session's client, and the function that sends to it."""
        if not self._paths[guest].exists():  # something has deleted it
            self._paths[guest] = self._bind(for_guests=guest)
        return str(self._paths[guest]), partial(self._router.send, token)

    def _bind(self, for_guests: bool) -> Path:
        order = self._order
        path = sockets.worker_socket(Path(order.folder))
        users = [0, os.geteuid(), *map(int, order.engine.allow)] if for_guests else []
        with sockets.private_umask():
            self._router.bind(path, users)
        sockets.permit(path, 0o600, 0o666, order.service.group, for_guests)
        return path
