"""Sending requests to an engine, and collecting what its worker has seen of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from inferd.ipc.datainfo import spans_of
from inferd.ipc.messages import Op
from inferd.runtime.shared.timings import RequestTimes, Timings
from inferd.sdk import InferdError, InvalidInput, PluginError, Session
from inferd.sdk.kinds import Profile
from inferd.tools.commands.profile.requests import Sender

WARM_UP, WARM_UP_TIME = 5, 0.5
MOST_REQUESTS, SECONDS = 200, 3.0  # if no number is given


class Trip(NamedTuple):
    """One request, as the caller and the worker saw it."""

    sent: float
    answered: float
    inside: RequestTimes


@dataclass
class Recording:
    trips: list[Trip]
    memory: dict[str, int]
    parts: dict[str, Profile]


def record(session: Session, requests: Sender, count: int | None, rate: float | None) -> Recording:
    _collect(session)  # which is refused before any request has been spent
    try:
        _repeat(requests.send, WARM_UP, WARM_UP_TIME, None)
    except (InvalidInput, PluginError) as error:
        if not requests.made_up:
            raise
        raise InvalidInput(f"give an INPUT, since {requests.input} will not do: {error}") from None
    _collect(session)
    moments = _repeat(requests.send, count or MOST_REQUESTS, None if count else SECONDS, rate)
    timings = _collect(session)
    if len(timings.requests) != len(moments):
        raise InferdError(f"the worker of {session.engine!r} was replaced meanwhile; try again")
    engine = session.client.status()["engines"][session.engine]
    memory = {
        "engine": engine["memory"],
        "files": engine["stored"],
        "workers": len(engine["workers"]),
        "private": timings.private_memory,
    }
    trips = [Trip(*pair, inside) for pair, inside in zip(moments, timings.requests, strict=True)]
    return Recording(trips, memory, {})


def add_operators(recording: Recording, session: Session, send: Callable[[], object]) -> None:
    """A plugin need not run each of its models in each request, so this may take several."""
    wanted = {run.part for trip in recording.trips for run in trip.inside.runs}
    _collect(session, operators=True)
    for _ in recording.trips:
        if wanted <= recording.parts.keys():
            return
        send()
        recording.parts = _collect(session, operators=True).parts


def _repeat(
    send: Callable[[], object], count: int, seconds: float | None, rate: float | None
) -> list[tuple[float, float]]:
    moments, start = [], time.monotonic()
    for number in range(count):
        if rate:
            time.sleep(max(start + number / rate - time.monotonic(), 0))
        sent = time.monotonic()
        send()
        moments.append((sent, now := time.monotonic()))
        if seconds and now - start > seconds:
            break
    return moments


def _collect(session: Session, operators: bool = False) -> Timings:
    result = session._call(Op.PROFILE, int(operators), spans_of(b""), None)
    with session._memory.result(result, session._memory.origin()) as data:
        return msgspec.msgpack.decode(bytes(data), type=Timings)
