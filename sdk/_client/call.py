"""The record of one call."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from inferd.ipc.block import Lease, Spans
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import Op

#: What a worker answered: the bytes of its message, or where they are in its segments.
Result = bytes | Spans
Outcome = Result | InferdError


class Call(Struct, eq=False):
    """The ending and the loan are apart: a call that times out has ended, but is still lent."""

    id: int
    op: Op | None  # None only waits for the session to be ready
    option: int | str
    data: Spans  # what is sent
    lent: Spans  # what the caller passed, if it can ask whether that is lent
    timeout: float
    deadline: float
    on_end: Callable[[Outcome], object] | None = None  # runs on the I/O thread

    # The rules of the session keep these.
    sent: bool = False
    ended: bool = False
    overtaken: bool = False  # by a newer request, for which its worker was asked to drop it
    losses: int = 0  # workers that died under it
    news: InferdError | None = None  # the loss of state that its ending has told

    # The driver keeps these, to know how far an interrupted caller has come.
    sending: bool = False  # with `sent` false, the worker may have it or not
    frees: list[Lease] | tuple[()] = ()  # of results, which ride on it
    answered: bool = False  # its caller has read the reply itself
    handed_over: bool = False  # its caller has left the rest to the I/O thread
    known: bool = False  # to the rules
    withdrawn: bool = False
    admitted: Any = None  # a queue that hears when the rules have taken it in
