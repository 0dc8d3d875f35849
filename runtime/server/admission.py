"""An engine's request for the memory to load a worker, and what it knows of its own size."""

from collections.abc import Callable
from time import monotonic

from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.server.context import Context
from inferd.runtime.server.engine_life import RETRY_PARKED_AFTER

BARE_WORKER = 8 * 2**20
PATIENCE = 2.0  # seconds that a load waits for another engine to fall idle
SECOND_PATIENCE = 0.25  # at least, of another version, when the first has used up the rest


class Admission:
    """`on_answer` is called when a request that had to wait has been granted or refused."""

    def __init__(self, context: Context, name: str, on_answer: Callable[[], None]) -> None:
        self.expected = 0  # the size of a worker that has just loaded
        self.inherited = 0  # what the engine that this one is to replace expects
        self.insists = False
        self.refusal: str | None = None  # for as long as there is no room
        self._context, self._name, self._on_answer = context, name, on_answer
        self._is_waiting = self._is_granted = False
        self._set_aside = 0  # what the engine's other version expects
        self._ruled_out_until = 0.0
        self._patience, self._asked_at = PATIENCE, 0.0

    def is_granted(self, config: EngineConfig, model_size: int, is_candidate: bool) -> bool:
        """Say whether a worker may start now. A critical engine starts even with no room."""
        if self._is_granted or self._is_waiting:
            granted, self._is_granted = self._is_granted, False
            return granted
        self.expected = self.expected or max(self.inherited, _least_size(config, model_size))
        self.insists, self.refusal = config.importance == "critical" and not is_candidate, None
        self._asked_at = monotonic()
        asking = self._name, config, self.expected, self._on_room, self._patience, self.insists
        self._is_waiting = not self._context.ask_for_room(*asking)
        return not self._is_waiting

    def turn_to(self, config: EngineConfig, model_size: int) -> bool:
        """Ask for another version from now on, if it may be smaller. Say whether it may."""
        other = self._set_aside or _least_size(config, model_size)
        if other >= self.expected or self._asked_at < self._ruled_out_until:
            return False
        self.expected, self._set_aside = other, self.expected
        self._patience = max(self._asked_at + PATIENCE - monotonic(), SECOND_PATIENCE)
        return True

    def rule_out(self) -> None:
        """The version that it has turned to does not load, so it rests as a parked engine does."""
        self.expected, self._ruled_out_until = 0, monotonic() + RETRY_PARKED_AFTER

    def turn_back(self) -> None:
        self.expected, self._set_aside, self._patience = self._set_aside, self.expected, PATIENCE

    def on_settled(self) -> None:
        """There is only one version to ask for."""
        self._set_aside, self._patience = 0, PATIENCE

    def on_outgrown(self, size: int) -> None:
        """Each load that is stopped raises the estimate, so that it is refused in the end.

        Only a load can lower it again, so it must not rise beyond what is known to be needed.
        """
        self.expected = max(size, self.expected) + BARE_WORKER

    def on_room(self, within_reach: int) -> None:
        if within_reach >= min(self.expected, self._set_aside or self.expected):
            self.refusal = None

    def _on_room(self, refusal: str | None) -> None:
        self._is_waiting, self._is_granted, self.refusal = False, refusal is None, refusal
        self._on_answer()
        self._is_granted = False


def _least_size(config: EngineConfig, model_size: int) -> int:
    """A runtime repacks its weights, so a model is taken to need its size on disk.

    A user's plugin may read any part of its files, so its load has to show what it needs.
    """
    return (0 if config.process else BARE_WORKER) + (model_size if config.plugin == "model" else 0)
