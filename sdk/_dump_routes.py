"""Where the dumps of each session of this process go.

Every client imports this, so it stands outside `inferd.sdk.dump`, which is slower to import.
"""

import os
import threading
import weakref
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from inferd.sdk._exchange import Exchange
    from inferd.sdk.dump._tap import Destination


@dataclass
class Wishes:
    of_client: "Destination | None"
    of_capture: "Destination | None" = None


class Routes:
    """A session's dumps go to the first that wants them: a capture, the process's configuration,
    its client's. With none of these, they go to a callback that was registered after init.
    """

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, exchange: "Exchange", of_client: "Destination | None") -> None:
        with self.lock:
            self.sessions[exchange] = Wishes(of_client)
            self.update(exchange)

    def update(self, *exchanges: "Exchange") -> None:
        """Act on a change, for these sessions or else for all. The caller holds the lock."""
        for exchange in exchanges or tuple(self.sessions):
            wishes = self.sessions[exchange]
            ranked = [wishes.of_capture, self.configured, wishes.of_client]
            given = ranked if any(ranked) else [self.unconfigured]
            found = next((each for each in given if each and each.selection(exchange.engine)), None)
            if found is not None and exchange.tap is None:
                from inferd.sdk.dump._tap import Tap

                exchange.tap = Tap(exchange)
            if exchange.tap is not None:
                exchange.tap.route(found)

    def wait(self) -> None:
        """Until the dumps of all requests that have finished are delivered."""
        with self.lock:
            taps = [exchange.tap for exchange in self.sessions if exchange.tap is not None]
        for tap in taps:
            tap.wait()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self.sessions: weakref.WeakKeyDictionary[Exchange, Wishes] = weakref.WeakKeyDictionary()
        self.configured: Destination | None = None
        self.unconfigured: Destination | None = None


routes = Routes()
