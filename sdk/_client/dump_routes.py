"""Where the dumps of each session of this process go.

Every client imports this, so it stands outside `inferd.sdk.dump`, which is slower to import.
"""

import os
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from inferd.sdk._client.driver import Driver


@dataclass
class Route:
    """These destinations of `inferd.sdk.dump` may want a session's dumps."""

    of_client: Any
    of_capture: Any = None


class Routes:
    """A session's dumps go to the first that wants them: a capture, the process's configuration,
    its client's. With none of these, they go to a callback that was registered after init.
    """

    make_tap: Callable[[Driver], Any]  # set by `inferd.sdk.dump`, where all destinations come from

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def add(self, session: Driver, of_client: Any) -> None:
        with self.lock:
            self.sessions[session] = Route(of_client)
            self.update(session)

    def update(self, *sessions: Driver) -> None:
        """Act on a change, for these sessions or else for all. The caller holds the lock."""
        for session in sessions or tuple(self.sessions):
            route, engine = self.sessions[session], session.rules.engine
            ranked = [route.of_capture, self.configured, route.of_client]
            given = ranked if any(ranked) else [self.unconfigured]
            found = next((each for each in given if each and each.selection(engine)), None)
            if found is not None and session.tap is None:
                session.tap = self.make_tap(session)
            if session.tap is not None:
                session.tap.route(found)

    def wait(self) -> None:
        """Wait until the dumps of all requests that have finished are delivered."""
        with self.lock:
            taps = [session.tap for session in self.sessions if session.tap is not None]
        for tap in taps:
            tap.wait()

    def _reset(self) -> None:
        self.lock = threading.RLock()
        self.sessions: weakref.WeakKeyDictionary[Driver, Route] = weakref.WeakKeyDictionary()
        self.configured: Any = None
        self.unconfigured: Any = None


routes = Routes()
