"""The server's start: the supervisor sends `Boot` first."""

import os
import socket
import sys
from collections.abc import Sequence

from inferd.ipc.loop import Loop
from inferd.ipc.packets import Peer
from inferd.runtime.server.server import Server
from inferd.runtime.shared import control as c
from inferd.runtime.shared.log import start_logging


def main() -> None:
    start_logging("server")
    loop, server = Loop(), None

    def on_message(message: c.FromSupervisor, fds: Sequence[int]) -> None:
        nonlocal server
        if isinstance(message, c.Boot):
            server = Server(loop, supervisor, message)
        elif server is not None:
            server.on_supervisor(message)

    control = socket.socket(fileno=int(os.environ[c.CONTROL_FD]))
    supervisor = Peer(loop, control, c.decoder(c.FromSupervisor), on_message, lambda _: sys.exit())
    while server is None:
        loop.turn()
    server.run()
