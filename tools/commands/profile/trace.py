"""A recording in Chrome's Trace Event Format, which Perfetto opens.

Slices on one track must nest exactly. So moments are rounded to nanoseconds first, and a slice's
length is the difference of two of them.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import msgspec

from inferd.tools.commands.profile.recording import Recording, Trip
from inferd.tools.commands.profile.summary import held_up

Event = dict[str, Any]

_REQUESTS, _OTHERS = "requests", "other sessions"


class _Trace:
    def __init__(self, engine: str, origin: float) -> None:
        self.events: list[Event] = [_label("process_name", 1, engine)]
        self._origin, self._tracks = origin, dict[str, int]()

    def add(self, track: str, name: str, start: float, end: float, **details: object) -> None:
        first, last = (max(round((each - self._origin) * 1e9), 0) for each in (start, end))
        if last <= first:
            return
        if track not in self._tracks:
            self._tracks[track] = len(self._tracks) + 1
            self.events.append(_label("thread_name", self._tracks[track], track))
        place = {"pid": 1, "tid": self._tracks[track], "ts": first / 1e3}
        self.events.append(
            {"ph": "X", "name": name, **place, "dur": (last - first) / 1e3, "args": details}
        )


def encode(engine: str, recording: Recording) -> bytes:
    trace = _Trace(engine, recording.trips[0].sent)
    for number, trip in enumerate(recording.trips):
        trace.add(_REQUESTS, "request", trip.sent, trip.answered, number=number)
        for name, start, end in _phases(trip):
            trace.add(_REQUESTS, name, start, end)
        for run in trip.inside.runs:
            trace.add(f"part {run.part}", run.part, run.start, run.end)
        for start, end in trip.inside.others:
            trace.add(_OTHERS, "call", start, end)
    for name, profile in recording.parts.items():  # these were timed apart, and follow the requests
        track = f"operators of {name}{', estimated' * profile.estimated}"
        start = recording.trips[-1].answered
        for each in profile.operators:
            end = start + each.seconds
            trace.add(track, each.operator, start, end, layer=each.name, method=profile.method)
            start = end
    return msgspec.json.encode({"traceEvents": trace.events, "displayTimeUnit": "ms"})


def _phases(trip: Trip) -> Iterator[tuple[str, float, float]]:
    """Each lasts from the end of the one before it."""
    inside, ends = trip.inside, []
    for start, end in held_up(trip):
        ends += [("transport", start), ("waiting", end)]
    ends += [("transport", inside.arrived), ("waiting", inside.start)]
    gaps = itertools.chain(["preprocessing"], itertools.repeat("rest"))
    for run in sorted(inside.runs, key=lambda run: run.start):
        ends += [(next(gaps), run.start), ("model", run.end)]
    now = trip.sent
    for name, moment in [*ends, ("rest", inside.end), ("transport", trip.answered)]:
        start, now = now, min(max(moment, now), trip.answered)
        yield name, start, now


def _label(kind: str, track: int, name: str) -> Event:
    return {"ph": "M", "name": kind, "pid": 1, "tid": track, "args": {"name": name}}
