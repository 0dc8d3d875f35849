"""Choosing the channel for a command that stays, such as a bridge."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from inferd.sdk import InvalidInput

T = TypeVar("T")


def on_best_channel(prepare: Callable[..., T]) -> T:
    """Prepare on the lane, which takes less CPU time, unless the engine's `channels` forbid it."""
    with suppress(InvalidInput):
        return prepare(channel="lane")
    return prepare(channel="zmq")
