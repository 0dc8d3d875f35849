"""Choosing the channel for a caller that has no wish of its own."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from inferd.ipc.errors import InvalidInput

T = TypeVar("T")


def on_best_channel(prepare: Callable[..., T]) -> T:
    """Prepare on the lane, which takes less CPU time, unless the engine's `channels` forbid it."""
    with suppress(InvalidInput):
        return prepare(channel="lane")
    return prepare(channel="zmq")
