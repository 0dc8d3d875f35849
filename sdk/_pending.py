"""A call from its start to its one ending."""

from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from msgspec import Struct

from inferd.ipc.block import Spans, end_loan
from inferd.ipc.datainfo import DataInfo
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import Op
from inferd.sdk._callbacks import Callbacks

Outcome = DataInfo | InferdError


class ResultFuture(Future[DataInfo]):
    """Runs its callbacks on the callback thread, whichever thread settles it."""

    def __init__(self, callbacks: Callbacks, session: object = None) -> None:
        super().__init__()
        self._callback_thread = callbacks
        self.session = session  # kept open until the call has ended

    def add_done_callback(self, fn: Callable[[Future[DataInfo]], Any]) -> None:
        if self.done():
            super().add_done_callback(fn)
        else:
            super().add_done_callback(lambda future: self._callback_thread.run(fn, future))

    def settle(self, outcome: Outcome) -> bool:
        """False means that the future was cancelled."""
        self.session = None
        try:
            if isinstance(outcome, DataInfo):
                self.set_result(outcome)
            else:
                self.set_exception(outcome)
        except InvalidStateError:
            return False
        return True

    def when_done(self, fn: Callable[[Future[DataInfo]], Any]) -> None:
        """Call `fn` in the settling thread, which may hold the session's lock."""
        super().add_done_callback(fn)


class Pending(Struct, eq=False):
    """The ending and the loan are apart: a call that times out has ended, but is still lent."""

    op: Op | None  # None only waits for the session to be ready
    option: int | str
    lent: Spans  # what the caller passed
    staged: Spans  # what is sent
    timeout: float
    until: float
    id: int = 0
    origin: str | None = None
    sent: bool = False
    losses: int = 0  # workers that died under it
    ended: bool = False
    outcome: Outcome | None = None  # for a caller that reads its own reply
    future: ResultFuture | None = None  # for all others

    def take_back(self) -> None:
        """No worker can read the input any more."""
        end_loan(self)
        self.lent = self.staged = ()

    def end(self, outcome: Outcome) -> None:
        """Give the caller its outcome. If it has had one, a result is freed."""
        if not self.ended:
            self.ended = True
            if self.future is None:
                self.outcome = outcome
                return
            future, self.future = self.future, None
            if future.settle(outcome):
                return
        if isinstance(outcome, DataInfo):
            outcome.free()
