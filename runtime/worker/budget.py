"""A worker's side of the service's account of shared memory."""

import os
import socket
import threading
from contextlib import suppress

from inferd.ipc import packets
from inferd.ipc.errors import LimitExceeded
from inferd.ipc.messages import MAX_MESSAGE, pack, unpack
from inferd.runtime.shared.control import Reserve, Reserved, decoder

_decoder = decoder(Reserved)


class Account:
    """A blocking line to the server, for any thread. Only a pool's growth uses it."""

    def __init__(self) -> None:
        self._sock, self.servers_end = packets.pair()
        self._lock = threading.Lock()

    def change(self, session: int, size: int) -> None:
        answer = b""
        with self._lock, suppress(ConnectionError):
            self._sock.send(pack(Reserve(session, size)), socket.MSG_NOSIGNAL)
            if size <= 0:
                return
            answer = self._sock.recv(MAX_MESSAGE)
        if not answer:
            # The server is dead. An exception could reach the client first, as the plugin's fault.
            os._exit(1)
        if (refusal := unpack(_decoder, answer).refusal) is not None:
            raise LimitExceeded(refusal)

    def close(self) -> None:
        self._sock.close()


class SessionBudget:
    def __init__(self, account: Account, session: int) -> None:
        self._account = account
        self._session = session

    def take(self, size: int, held: int) -> None:
        self._account.change(self._session, size)

    def give_back(self, size: int) -> None:
        self._account.change(self._session, -size)
