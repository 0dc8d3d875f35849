"""An engine's request for the memory to load a worker, and what it knows of its own size."""

from collections.abc import Callable

from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.server.context import Context

BARE_WORKER = 8 * 2**20
PATIENCE = 2.0  # seconds that a load waits for another engine to fall idle


class Admission:
    """`on_answer` is called when a request that had to wait has been granted or refused."""

    def __init__(self, context: Context, name: str, on_answer: Callable[[], None]) -> None:
        self.expected = 0  # the size of a worker that has just loaded
        self.inherited = 0  # what the engine that this one is to replace expects
        self.within_reach = 0  # the room that could be made, when it last lacked some
        self.insists = False
        self.refusal: str | None = None  # for as long as there is no room
        self._context, self._name, self._on_answer = context, name, on_answer
        self.is_waiting = self._is_granted = False

    def is_granted(self, config: EngineConfig, model_size: int, is_candidate: bool) -> bool:
        """Say whether a worker may start now. A critical engine starts even with no room."""
        if self._is_granted or self.is_waiting:
            granted, self._is_granted = self._is_granted, False
            return granted
        self.expected = self.expected or max(self.inherited, _least_size(config, model_size))
        self.insists, self.refusal = config.importance == "critical" and not is_candidate, None
        asking = self._name, config, self.expected, self._on_room, PATIENCE, self.insists
        self.is_waiting = not self._context.ask_for_room(*asking)
        return not self.is_waiting

    def on_outgrown(self, size: int) -> None:
        """Each load that is stopped raises the estimate, so that it is refused in the end.

        Only a load can lower it again, so it must not rise beyond what is known to be needed.
        """
        self.expected = max(size, self.expected) + BARE_WORKER

    def on_room(self, within_reach: int) -> None:
        self.within_reach = within_reach
        if within_reach >= self.expected:
            self.refusal = None

    def _on_room(self, refusal: str | None) -> None:
        self.is_waiting, self._is_granted, self.refusal = False, refusal is None, refusal
        self._on_answer()
        self._is_granted = False


def _least_size(config: EngineConfig, model_size: int) -> int:
    """A runtime repacks its weights, so a model is taken to need its size on disk.

    A user's plugin may read any part of its files, so its load has to show what it needs.
    """
    return (0 if config.process else BARE_WORKER) + (model_size if config.plugin == "model" else 0)
