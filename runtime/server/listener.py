"""The server's listening socket, and the lifelines of the clients that it admits."""

import itertools
import os
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec.msgpack import Decoder

from inferd.ipc import messages as m
from inferd.ipc.errors import AccessDenied, InferdError, LimitExceeded, ProtocolError
from inferd.ipc.folder import SERVER_SOCKET
from inferd.ipc.packets import Peer
from inferd.runtime.server import descriptors
from inferd.runtime.server.clients import ClientRecord, Credentials
from inferd.runtime.server.context import Context
from inferd.runtime.shared import sockets
from inferd.runtime.shared.log import log

_decoder = Decoder(m.ToServer)

_SO_PEERPIDFD = socket.SOL_SOCKET, 77  # asm-generic/socket.h, since Linux 6.5


class Listener:
    def __init__(
        self,
        context: Context,
        on_request: Callable[[ClientRecord, m.ToServer], None],
        on_gone: Callable[[ClientRecord], None],
    ) -> None:
        self._context, self._on_request, self._on_gone = context, on_request, on_gone
        self._loop, self._clients = context.loop, context.clients
        self._path = context.folder / SERVER_SOCKET
        self.is_open_to: Callable[[Credentials], bool] = lambda who: True  # or it hangs up
        self._ids = itertools.count(1)
        self._socket: socket.socket | None = None

    def listen(self) -> None:
        """Bind under another name first, so that no client meets a socket that is half set up."""
        fresh = sockets.worker_socket(self._context.folder)
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as new:
            with sockets.private_umask():
                new.bind(str(fresh))
            new.listen(socket.SOMAXCONN)
            self._permit(fresh)
            fresh.rename(self._path)
            if self._socket is not None:
                self._loop.unwatch(self._socket.fileno())
                self._socket.close()
            self._socket = listener = new.dup()
        listener.setblocking(False)
        self._loop.watch(listener.fileno(), self._accept)

    def review_access(self) -> None:
        """Apply the permissions of a new configuration, also to the clients that are here."""
        with suppress(FileNotFoundError):
            sockets.open_up(self._context.folder, self._context.config)
            self._permit(self._path)
        for client in tuple(self._clients):
            if refusal := self._admission(client.who):
                self.drop(client, refusal)

    def check_socket(self) -> None:
        """Make the socket again if it is gone, as after a cleaner of temporary files."""
        if self._path.exists():
            return
        log.error("%s was deleted; open sessions go on", self._path)
        with suppress(OSError):  # it is tried again at the next ping
            self.listen()
            log.info("listening on %s again", self._path)

    def drop(self, client: ClientRecord, error: InferdError | None = None) -> None:
        if client not in self._clients:
            return
        if error is not None:
            log.warning("dropping client %d of user %d: %s", client.who.pid, client.who.uid, error)
            client.refuse(0, error)
        self._clients.remove(client)
        client.peer.close()
        if client.pidfd is not None:
            self._loop.unwatch(client.pidfd)
            os.close(client.pidfd)
        self._on_gone(client)

    def _permit(self, path: Path) -> None:
        config = self._context.config
        sockets.permit(path, 0o600, 0o666, config.group, sockets.has_guests(config))

    def _admission(self, who: Credentials) -> InferdError | None:
        config = self._context.config
        if who.is_member(config) or any(who.uid in each.allow for each in config.engines.values()):
            return None
        return AccessDenied(f"user {who.uid} is not in the service's `group` or in any `allow`")

    def _accept(self) -> None:
        listener = self._socket
        assert listener is not None
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError as error:  # the socket stays readable, so look away for a while
            log.error("cannot accept a client: %s (ulimit -n)", error)
            self._loop.unwatch(listener.fileno())
            self._loop.call_later(1.0, partial(self._resume, listener))
            return
        client = ClientRecord(next(self._ids), Credentials.of(sock))
        if not self.is_open_to(client.who):
            sock.close()
            return
        on_message, on_close = partial(self._on_message, client), partial(self.drop, client)
        client.peer = Peer(self._loop, sock, _decoder, on_message, on_close, trusted=False)
        refusal = self._admission(client.who) or descriptors.shortage(descriptors.CLIENT)
        limit = self._context.config.max_clients
        if refusal is None and len(self._clients) >= limit:
            refusal = LimitExceeded(f"the service has {limit} clients, which is its max_clients")
        if refusal is not None:
            log.debug("refusing client %d: %s", client.who.pid, refusal)
            client.refuse(0, refusal)
            client.peer.close()
            return
        self._clients.add(client)
        self._watch_process(client, sock)

    def _resume(self, listener: socket.socket) -> None:
        if listener is self._socket:
            self._loop.watch(listener.fileno(), self._accept)

    def _watch_process(self, client: ClientRecord, sock: socket.socket) -> None:
        """End-of-file is not enough: a forked child keeps the lifeline open."""
        try:
            # A client outside our pid namespace has no pid here.
            pid = client.who.pid
            client.pidfd = os.pidfd_open(pid) if pid else sock.getsockopt(*_SO_PEERPIDFD)
        except ProcessLookupError:
            self.drop(client)
        except OSError as error:
            log.debug("the process of client %d cannot be watched: %s", client.who.pid, error)
        else:
            self._loop.watch(client.pidfd, partial(self.drop, client))

    def _on_message(self, client: ClientRecord, message: m.ToServer, fds: Sequence[int]) -> None:
        if isinstance(message, m.Hello) == client.greeted:
            self.drop(client, ProtocolError("Hello must come first, and once"))
        elif not isinstance(message, m.Hello):
            self._on_request(client, message)
        elif message.protocol != m.PROTOCOL:
            versions = f"the client speaks protocol {message.protocol} and the service {m.PROTOCOL}"
            self.drop(client, ProtocolError(versions))
        else:
            client.greeted = True
            client.peer.send(m.Welcome(os.getpid()))
