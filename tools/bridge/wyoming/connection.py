"""One peer's connection, which hands its events to the bridge's services.

Each connection has a thread, which reads an event and answers it before it reads the next. So a
sender that is too fast, or that does not read, holds up only itself, and nothing queues here.
"""

import io
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from typing import Any, Protocol

import msgspec

from inferd.runtime.shared.log import log
from inferd.sdk import InferdError
from inferd.tools.bridge.wyoming import events

_LINGER = 1.0  # seconds for a peer to stop sending after an error
_BUFFER = 2**16  # bytes that are read at a time

#: Sends one of the library's messages to the peer.
Send = Callable[[Any], None]


class Handler(Protocol):
    """A service's part in one connection."""

    def handle(self, event: events.Event) -> None:
        """Act on an event, or drop one that is not for this service, as the protocol says.

        An `InferdError` reaches the peer, and ends the connection.
        """

    def close(self) -> None:
        """Release what the connection has held."""


class Service(Protocol):
    """One thing that the bridge offers, such as wake words. All connections share it."""

    #: The type of event with which a peer says that its audio is for this service, if it takes any.
    audio_request: str | None

    def describe(self) -> dict[str, Any]:
        """Its fields of the library's `Info`."""

    def connect(self, send: Send) -> Handler:
        """Its part in a new connection."""


def converse(peer: socket.socket, services: Sequence[Service]) -> None:
    """Answer the peer until it leaves, or until an error has been sent to it.

    Audio goes to the service that the peer has last asked for, and until then to the first.
    """

    def send(message: Any) -> None:
        peer.sendall(events.written(message))

    with suppress(OSError, EOFError), ExitStack() as stack:
        source = stack.enter_context(io.BufferedReader(socket.SocketIO(peer, "rb"), _BUFFER))
        try:
            handlers = [stack.enter_context(closing(each.connect(send))) for each in services]
            asked_by = dict(zip((each.audio_request for each in services), handlers, strict=True))
            listener = handlers[0]
            while True:
                event = events.read(source)
                listener = asked_by.get(event.type, listener)
                for handler in [listener] if event.type.startswith("audio-") else handlers:
                    handler.handle(event)
                if event.type == "describe":
                    fields = {key: v for each in services for key, v in each.describe().items()}
                    send(events.library("info").Info(**fields))
                elif event.type == "ping":
                    send(events.library("ping").Pong(event.data.get("text")))
        except (InferdError, msgspec.ValidationError) as error:
            log.warning("closing a connection: %s", error)
            send(events.library("error").Error(str(error), type(error).__name__))
            _let_it_arrive(peer)


def _let_it_arrive(peer: socket.socket) -> None:
    """Closing with unread input resets the connection, and the peer may then lose the error."""
    peer.shutdown(socket.SHUT_WR)
    give_up = time.monotonic() + _LINGER
    peer.settimeout(_LINGER)
    while peer.recv(_BUFFER) and time.monotonic() < give_up:
        pass
