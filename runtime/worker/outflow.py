"""Sending chunks at the pace of their reader, which is how streams and dumps reach a client."""

from collections.abc import Callable

from inferd.ipc.block import Spans
from inferd.ipc.errors import ProtocolError
from inferd.ipc.window import MAX_BYTES, Window


class Outflow(Window):
    """Nothing here waits. A sender stops while this is `full`, until `on_credit` is called."""

    def __init__(
        self,
        transmit: Callable[[bytes | Spans], None],
        on_credit: Callable[[], None],
        max_bytes: int = MAX_BYTES,
    ) -> None:
        super().__init__(max_bytes)
        self._transmit, self._on_credit = transmit, on_credit

    def send(self, chunk: bytes | Spans) -> None:
        self.on_sent(chunk)
        self._transmit(chunk)

    def credit(self, taken: int) -> None:
        if taken > self.sent:
            raise ProtocolError(f"it has taken {taken} chunks, of {self.sent} that were sent")
        if taken > self.taken:
            self.on_taken(taken)
            self._on_credit()
