"""A worker's ROUTER sockets, and the sessions behind them."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from inferd.ipc.loop import Loop
from inferd.ipc.zeromq import Router
from inferd.runtime.shared import sockets
from inferd.runtime.shared.control import Load


class Routing:
    """File permissions cannot name several users. So guests get a path that anyone can reach, and
    libzmq checks their credentials. That filter stays on a socket, so they have one of their own.
    """

    def __init__(self, loop: Loop, order: Load, unread: set[Callable[[], None]]) -> None:
        self.receivers: dict[bytes, Callable[[bytes], None]] = {}  # by token
        self._loop, self._order, self._unread = loop, order, unread
        self._routers: dict[bool, Router] = {}  # both by whether it is for guests
        self._paths: dict[bool, Path] = {}

    def admit(self, token: bytes, guest: bool) -> tuple[str, Callable[[bytes], None]]:
        """The address for the session's client, and the function that sends to it."""
        if (router := self._routers.get(guest)) is None:
            router = self._routers[guest] = Router(self.receivers, self._unread)
            self._loop.watch(router.fd, router.on_signal)
        if guest not in self._paths or not self._paths[guest].exists():  # it may be deleted
            self._paths[guest] = self._bind(router, guest)
        return str(self._paths[guest]), partial(router.send, token)

    def check(self) -> None:
        """Put the sockets among the unread, whether or not their descriptors have signalled."""
        for router in self._routers.values():
            router.check_later()

    def close(self) -> None:
        for router in self._routers.values():
            router.close()
        for path in self._paths.values():
            path.unlink(missing_ok=True)

    def _bind(self, router: Router, for_guests: bool) -> Path:
        order = self._order
        path = sockets.worker_socket(Path(order.folder))
        users = [0, os.geteuid(), *map(int, order.engine.allow)] if for_guests else []
        with sockets.private_umask():
            router.bind(path, users)
        sockets.permit(path, 0o600, 0o666, order.service.group, for_guests)
        return path
