"""The record of one call, and the actions that the rules of its session ask for."""

from enum import Enum, auto

from msgspec import Struct

from inferd.ipc.block import Spans
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import Op
from inferd.ipc.window import Window

#: A worker's answer is the bytes of its message, or where they are in its segments.
Result = bytes | Spans
Outcome = Result | InferdError

PROCESS = Op.PROCESS  # Python 3.11 runs a function to look up the member of an enum


class Stage(Enum):
    NEW = auto()  # The rules have not heard of it.
    WAITING = auto()
    SENT = auto()
    OVERTAKEN = auto()  # Its worker was asked to drop it for a newer request.
    ABANDONED = auto()  # It has ended for its caller, but its worker may still read it.
    DONE = auto()


class Call(Struct, eq=False):
    """Once a call is made, only the rules of its session change it."""

    id: int
    op: Op | None  # None only waits for the session to be ready
    option: int | str
    data: Spans  # what is sent
    lent: Spans  # what the caller passed, if it can ask whether that is lent
    timeout: float
    deadline: float
    stage: Stage = Stage.NEW
    deaths: int = 0  # workers that died under it
    loss: InferdError | None = None  # the loss of state that its ending reports
    window: Window | None = None  # of a stream, from its first chunk on

    @property
    def sent(self) -> bool:
        return self.stage in (Stage.SENT, Stage.OVERTAKEN, Stage.ABANDONED)

    @property
    def ended(self) -> bool:
        return self.stage in (Stage.ABANDONED, Stage.DONE)


class Open(Struct):
    """Ask the server for a worker."""


class Send(Struct):
    call: Call
    superseded: int = 0  # requests that were dropped since the last one


class Cancel(Struct):
    call: Call


class Deliver(Struct):
    """Give a stream's reader its next chunk. They are numbered from 1."""

    call: Call
    number: int
    chunk: Result


class Credit(Struct):
    """Tell the worker how many chunks the reader has taken."""

    call: Call
    taken: int


class End(Struct):
    """Give a call's one outcome to its caller."""

    call: Call
    outcome: Outcome


class Return(Struct):
    """End the loan of a call's data."""

    call: Call


class HangUp(Struct):
    """Close the link. The loans of these calls end once the worker has closed it too."""

    calls: list[Call]


Action = Open | Send | Cancel | Deliver | Credit | End | Return | HangUp
