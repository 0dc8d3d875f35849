"""What clients exchange with the server and with workers.

Each message is a MessagePack array: its tag, then its fields in order.
"""

import operator
from enum import IntEnum
from numbers import Integral
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, Struct

from inferd.ipc.errors import BY_NAME, InferdError, ProtocolError

PROTOCOL = 1

MAX_MESSAGE = 32 * 1024
MAX_INLINE = 4096  # the largest payload that travels inside its message
MAX_PARTS = 256  # a payload's buffer and those that it refers to
MAX_TIDY = 1024  # handles, and segments, in one message
MAX_TEXT = 4000  # characters of an error message

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Name = Annotated[str, Meta(max_length=256)]
ChannelName = Literal["zmq", "lane"]


def sendable(value: object) -> str:
    """Its text, with lone surrogates escaped: MessagePack takes only valid UTF-8."""
    return str(value).encode(errors="backslashreplace").decode()


class Message(Struct, array_like=True, gc=False):
    """The base of all messages."""


class Failure(Message):
    """An error on its way to another process."""

    error: str
    code: int
    message: str
    origin: str

    @classmethod
    def of(cls, error: InferdError) -> Self:
        known = (base for base in type(error).__mro__ if base in BY_NAME.values())
        kind: Any = next(known, InferdError)
        text, code = sendable(error)[:MAX_TEXT], error.code
        if not (isinstance(code, int | Integral) and -(2**63) <= int(code) < 2**63):  # a plugin's
            text, code = f"{text} (its code {code!a:.80} is no integer of 64 bits)", kind.code
        return cls(kind.__name__, int(code), text, error.origin)

    def exception(self) -> InferdError:
        error = BY_NAME.get(self.error, InferdError)(self.message, self.code)
        error.origin = self.origin
        return error


class TensorSpec(Struct, array_like=True, frozen=True):
    """One input or output of a model.

    A free dimension is None, and so is the shape of a tensor of unknown rank. A quantised tensor
    stands for `(value - zero_point) * scale`.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...] | None
    scale: float | None = None
    zero_point: int = 0


class EngineInfo(Struct, array_like=True, frozen=True):
    """What a worker knows once its plugin has loaded."""

    plugin: str
    version: int
    stateless: bool
    asynchronous: bool
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    backend: str  # what runs the engine's model; empty if it has none


# Between client and worker.


class Op(IntEnum):
    PROCESS = 0
    PREPARE = 1
    SET_OPTION = 2
    GET_OPTION = 3
    RELEASE = 4
    RESET = 5
    PROFILE = 6
    STREAM = 7


class Ref(Message):
    """A range of one of the sender's segments. A result's has the handle that frees it."""

    segment: Count
    offset: Count
    length: Count
    handle: Count = 0


Payload = Annotated[list[bytes | Ref], Meta(max_length=MAX_PARTS)]


class Call(Message, tag=1):
    id: Count
    op: Op
    deadline: float  # on CLOCK_MONOTONIC
    option: int | Name  # for PROCESS and STREAM, the operation
    payload: Payload
    free: list[int]
    superseded: Count = 0  # requests that a latest-only client has dropped since its last call


class Reply(Message, tag=2):
    id: Count
    payload: Payload
    failure: Failure | None = None


class Cancel(Message, tag=3):
    id: Count
    abandoned: bool = False  # or its sender still takes an answer, if the call has started


class Tidy(Message, tag=4):
    """Results that the client is done with, and segments that the sender has retired."""

    free: list[int]
    retire: list[int]


class Share(Message, tag=5):
    """Carries a segment's descriptor. Travels on the link, whatever the channel."""

    segment: Count
    size: Count


class Bye(Message, tag=6):
    """The worker is leaving in good order. No call that is still unanswered has started."""

    reason: str


class Dump(Message, tag=7):
    """What to dump of the requests that start from now on: with the id 0, nothing.

    Dumps come as replies with the id 0. None stands for all layers, and for all steps.
    """

    id: Count
    inputs: bool = False
    outputs: bool = False
    statistics: bool = False
    layers: list[str] | None = None
    steps: list[tuple[Count, Count]] | None = None  # first and last


class Recall(Message, tag=8):
    """A `Cancel` from a client that was interrupted, and cannot tell whether it sent the call."""

    id: Count
    free: list[int]  # those of the call


class FreeNoReuse(Message, tag=9):
    """Frees results whose memory must never be written again."""

    free: list[int]


class Chunk(Message, tag=10):
    """The next part of a stream's answer. The call's `Reply` follows the last."""

    id: Count
    payload: Payload


class Credit(Message, tag=11):
    """Says how many of a stream's chunks its reader has taken, in all."""

    id: Count
    taken: Count


ToWorker = Call | Cancel | Tidy | Dump | Recall | FreeNoReuse | Credit
FromWorker = Reply | Tidy | Bye | Chunk


# Between client and server.


class Hello(Message, tag=16):
    """A client's first message. It and `Refused` keep their form in every protocol version."""

    protocol: int


class Welcome(Message, tag=17):
    pid: int


class Refused(Message, tag=18):
    """Answers the question `id`, or with id 0 ends the connection."""

    id: Count
    failure: Failure


class Algorithm(Message):
    """Names an engine by what its plugin declares."""

    type: int
    version: int


class Open(Message, tag=19):
    id: Count
    engine: Name | Algorithm
    channel: ChannelName
    priority: Annotated[int, Meta(ge=-100, le=100)] = 0
    latest_only: bool = False
    poll: bool = True
    clock: float | None = None  # the client's CLOCK_MONOTONIC, which a time namespace shifts
    unpadded_strings: bool = False  # whether the client's codec reads them


class Opened(Message, tag=20):
    """Carries the client's end of the link."""

    id: Count
    engine: str
    address: str  # of the worker's ROUTER socket; empty for the lane
    token: bytes
    max_in_flight: int
    trust_named_segments: bool
    info: EngineInfo


class Lost(Message, tag=21):
    """Ends sessions, named by the ids that opened them."""

    sessions: list[int]
    engine: str
    cause: str
    died: bool  # false if the worker lives, and dropped the session
    running_session: int = 0
    running_call: int = 0


class GetStatus(Message, tag=22):
    id: Count


class Report(Message, tag=23):
    id: Count
    body: dict[str, Any]


class CountBuffers(Message, tag=24):
    """Asks the client for a `BufferCount`."""


class BufferCount(Message, tag=25):
    """The client's live buffers. Results in a worker's segments are the worker's to count."""

    live: Count
    bytes: Count
    results: Count = 0  # the bytes of those that lie in workers' segments


class Reload(Message, tag=26):
    """Answered with a `Report`, once the new configuration serves or has been tried."""

    id: Count
    check_only: bool
    force: bool = False
    engines: tuple[str, ...] = ()


class Unload(Message, tag=27):
    """It is answered with a `Report`, once the engine's workers have left."""

    id: Count
    engine: str


ToServer = Hello | Open | GetStatus | BufferCount | Reload | Unload
FromServer = Welcome | Refused | Opened | Lost | Report | CountBuffers

T = TypeVar("T")

MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what a decoder raises

pack = msgspec.msgpack.Encoder(enc_hook=operator.index).encode  # the hook takes kinds of int


def unpack(decoder: "msgspec.msgpack.Decoder[T]", data: bytes | memoryview) -> T:
    """Validate a message that has just arrived."""
    try:
        return decoder.decode(data)
    except MALFORMED as error:
        raise ProtocolError(f"malformed message: {error}") from None
