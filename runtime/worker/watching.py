"""Watching a worker's calls, which is how dumps and profiles are made."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from inferd.runtime.model.runs import PartRun
from inferd.runtime.worker.session import Job, Session
from inferd.sdk.plugin import Request


class Watcher:
    """Hears of all that an engine's worker runs, on behalf of one session."""

    def __init__(self, session: Session) -> None:
        self.session = session

    @property
    def behind(self) -> bool:
        """Whether its session's queue must wait for it."""
        return False

    def begin(self, request: Request, job: Job) -> Request:
        """A request of its session starts. The plugin gets the result in the request's place."""
        return request

    def on_part(self, run: PartRun) -> None:
        """A part of a model has run, for any session and in any of the plugin's threads."""

    def end(self, request: Request) -> None:
        """The plugin has answered a request of its session, and the reply is next."""

    def on_hook(self, jobs: Sequence[Job], start: float) -> None:
        """The hook that was called for these jobs, of any session, has returned."""


W = TypeVar("W", bound=Watcher)


class Watchers:
    """An engine's watchers, of which a session has one at most. Any thread may iterate."""

    def __init__(self) -> None:
        self._by_session: dict[Session, Watcher] = {}
        # Every request asks for these two, and with cold caches a method of our own would show.
        self.sessions, self.of = self._by_session.keys(), self._by_session.get

    def __bool__(self) -> bool:
        return bool(self._by_session)

    def __iter__(self) -> Iterator[Watcher]:
        return iter(self._by_session.copy().values())

    def add(self, watcher: W) -> W:
        self._by_session[watcher.session] = watcher
        return watcher

    def discard(self, session: Session) -> None:
        self._by_session.pop(session, None)

    def on_part(self, run: PartRun) -> None:
        for watcher in self:
            watcher.on_part(run)
