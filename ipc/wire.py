"""One end of a session: messages in order, and the segments that they name."""

from collections import deque
from collections.abc import Callable

from inferd.ipc.block import Span, bytes_of
from inferd.ipc.channel import Link
from inferd.ipc.errors import InvalidInput, LimitExceeded, ProtocolError
from inferd.ipc.messages import MAX_TIDY, Message, Ref, Tidy, pack
from inferd.ipc.segment import Segment

MAX_SEGMENTS = 512  # that one side of a session may have shared at a time


class Wire:
    """`transmit` is the channel's send. `poke` asks the owner to call `tidy` soon."""

    def __init__(
        self, link: Link, transmit: Callable[[bytes], object], poke: Callable[[], None]
    ) -> None:
        self.link = link
        self.outbox: deque[bytes | Segment] = deque()
        self._transmit = transmit
        self._poke = poke
        self.shared: dict[int, set[Callable[[int], None]]] = {}
        self.retired: deque[int] = deque()

    def send(self, message: Message) -> None:
        data = pack(message)
        if not self.outbox:
            try:
                self._transmit(data)
                return
            except (BlockingIOError, ConnectionError):
                pass
        self.outbox.append(data)
        if not self.flush():
            self._poke()

    def flush(self) -> bool:
        """Send what there is room for, and say whether that was all."""
        outbox = self.outbox
        try:
            while outbox:
                item = outbox[0]
                if isinstance(item, bytes):
                    self._transmit(item)
                else:
                    self.link.share(item)
                outbox.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:
            outbox.clear()  # the reading side is about to find that the peer is gone
        return True

    def refer(self, span: Span, handle: int = 0) -> bytes | Ref:
        """Return a part of a payload. Its segment is shared ahead of the next message."""
        block, start, length = span
        segment = block.segment
        if segment is None:
            return bytes_of(span)
        if segment.id not in self.shared:
            if len(self.shared) >= MAX_SEGMENTS:
                self.tidy()
            if len(self.shared) >= MAX_SEGMENTS:
                raise LimitExceeded(f"a session can use at most {MAX_SEGMENTS} segments at a time")
            self.shared[segment.id] = segment.on_retire
            segment.on_retire.add(self._on_retire)
            self.outbox.append(segment)
        return Ref(segment.id, block.offset + start, length, handle)

    def resolve(self, part: Ref) -> tuple[memoryview, Segment]:
        """Return the memory behind a part of a payload that has arrived."""
        segment = self.link.segments.get(part.segment) or self._overtaken(part.segment)
        offset, length = part.offset, part.length
        if offset + length > segment.size:
            raise InvalidInput(
                f"{length} bytes at offset {offset} are outside "
                f"segment {part.segment} of {segment.size} bytes"
            )
        return segment.memory[offset : offset + length], segment

    def forget(self, retired: list[int]) -> None:
        """Let go of segments that the other side has retired."""
        for segment in retired:
            if segment not in self.link.segments:
                self._overtaken(segment)
            del self.link.segments[segment]

    def tidy(self) -> bool:
        """Send what waits to be sent, and say whether that was all."""
        while self.retired:
            retired = [self.retired.popleft() for _ in range(min(len(self.retired), MAX_TIDY))]
            for segment in retired:
                self.shared.pop(segment, None)
            self.outbox.append(pack(Tidy([], retired)))
        return self.flush()

    def close(self) -> None:
        """Let go of everything but the link."""
        for on_retire in self.shared.values():
            on_retire.discard(self._on_retire)
        self.shared.clear()
        self.outbox.clear()
        self.link.segments.clear()

    def _overtaken(self, segment: int) -> Segment:
        """Take in a segment that was shared before its message, and so is waiting on the link."""
        if self.link.receive() or segment not in self.link.segments:
            raise ProtocolError(f"a message names segment {segment}, which was not shared")
        return self.link.segments[segment]

    def _on_retire(self, segment: int) -> None:
        self.retired.append(segment)
        self._poke()
