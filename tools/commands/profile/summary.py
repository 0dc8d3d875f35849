"""From a recording to figures: the same for the table and for JSON."""

from collections import defaultdict
from typing import Any

import numpy as np

from inferd.sdk.kinds import OperatorTime, Profile
from inferd.tools.commands.profile.recording import Recording, Trip

Summary = dict[str, Any]

PHASES = ("waiting", "transport", "preprocessing", "model", "rest")
WHOLE = "(whole part)"  # stands for the operators of a part that cannot be looked into


def held_up(trip: Trip) -> list[tuple[float, float]]:
    """When the request was on its way, and its worker was in other sessions' calls."""
    sent, arrived = trip.sent, trip.inside.arrived
    cut = [(max(start, sent), min(end, arrived)) for start, end in trip.inside.others]
    return [(start, end) for start, end in cut if start < end]


def phases(trip: Trip) -> list[float]:
    """They add up to the time that the caller has waited."""
    inside = trip.inside
    unread = sum(end - start for start, end in held_up(trip))
    transport = trip.answered - trip.sent - (inside.end - inside.arrived) - unread
    before = min((run.start for run in inside.runs), default=inside.start) - inside.start
    model, until = 0.0, inside.start
    for run in sorted(inside.runs, key=lambda run: run.start):  # a plugin's threads may overlap
        model += max(run.end - max(run.start, until), 0)
        until = max(until, run.end)
    rest = inside.end - inside.start - before - model
    return [unread + inside.start - inside.arrived, transport, before, model, rest]


def summarise(recording: Recording) -> Summary:
    trips = recording.trips
    times = np.array([phases(trip) for trip in trips])
    runs = defaultdict(list)
    for trip in trips:
        for run in trip.inside.runs:
            runs[run.part].append(run.end - run.start)
    parts, operators = [], []
    for name, seconds in runs.items():
        profile, often = recording.parts.get(name, Profile("")), len(seconds) / len(trips)
        whole = sum(each.seconds for each in profile.operators)
        parts.append(
            {
                "name": name,
                "runs_per_request": often,
                "run": _spread(seconds),
                "operators_seconds": whole if profile.operators else None,
                "estimated": profile.estimated,
                "method": profile.method,
            }
        )
        undivided = [OperatorTime(name, WHOLE, min(seconds))] if name in recording.parts else []
        operators += [
            {
                "name": each.name,
                "operator": each.operator,
                "part": name,
                "seconds": each.seconds * often,
                "estimated": profile.estimated,
            }
            for each in profile.operators or undivided
        ]
    return {
        "requests": len(trips),
        "total": _spread(times.sum(axis=1)),
        "phases": dict(zip(PHASES, map(_spread, times.T), strict=True)),
        "parts": parts,
        "operators": sorted(operators, key=lambda each: -each["seconds"]),
        "memory": recording.memory,
    }


def _spread(seconds: Any) -> dict[str, float]:
    p50, p99 = np.percentile(seconds, [50, 99])
    return {"mean": float(np.mean(seconds)), "p50": float(p50), "p99": float(p99)}
