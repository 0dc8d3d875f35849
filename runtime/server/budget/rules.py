"""The rules of the service's memory. The state of the whole service goes in, and a plan comes out.

While there is room, nothing is touched. Otherwise each remedy is counted on for what it can give,
and the next is used only for the rest:

    trim the runtimes -> unload idle engines -> replace what has grown most -> refuse

A leak would have every idle engine unloaded, and be replaced all the same. So where that costs no
session its state, it is replaced before them. A running request is killed only if it could not fit
even in a fresh worker.
"""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from inferd.runtime.config.room import Room
from inferd.runtime.config.settings import IMPORTANCE
from inferd.runtime.server.budget.growth import NOTICED, Growth

CRITICAL = IMPORTANCE["critical"]

# Seconds. A camera or a microphone calls more often, and its engine does not give way to an equal
# one: each would then unload the other for every call, and neither would keep its pace.
IDLE_AFTER = 0.25
RECENT = 1.0  # seconds for which a process that has grown counts as growing
LONGEST_WAIT = 10.0  # of a load, for remedies and other loads that are under way
RESULT_WAIT = 1.0  # of a result, whose own worker can be neither trimmed nor replaced meanwhile
GRACE = 0.25  # of a load that cannot fit, in which a dead worker's memory may yet come back
NOTABLE = 0.02  # of the budget: less growth than this is not worth a new worker


@dataclass(frozen=True)
class Loaded:
    """An engine in one worker. `size` is what unloading it gives back."""

    key: Hashable
    engine: str
    importance: int
    size: int
    state: str  # "loading", "ready" or "leaving"
    has_state: bool = False  # that a session would lose
    idle_since: float = math.inf
    expected: int = 0  # the size of one that is loading, when it has loaded
    insists: bool = False  # it loads whatever room there is
    ready_since: float = -math.inf
    is_candidate: bool = False  # a reload is trying it


@dataclass(frozen=True)
class Grower:
    """A worker's process, once an engine has loaded in it."""

    key: Hashable
    importance: int
    growth: Growth
    busy: bool = False
    leaving: bool = False
    stateless: bool = False  # so no session would lose anything with it


@dataclass
class Demand:
    """A load needs room, and may wait `patience` seconds for engines to fall idle.

    One with no patience is a result, for which a running request waits.
    """

    engine: str
    importance: int
    size: int
    since: float
    patience: float = 0.0
    insists: bool = False


class Do(Enum):
    TRIM = auto()
    UNLOAD = auto()
    REPLACE = auto()
    STOP_LOADING = auto()
    KILL = auto()


@dataclass
class Plan:
    remedies: list[tuple[Do, Hashable]] = field(default_factory=list)
    granted: bool | None = None  # None while the demand is to wait


def plan(
    now: float,
    room: Room,
    loaded: Sequence[Loaded],
    growers: Sequence[Grower],
    demand: Demand | None = None,
) -> Plan:
    """`Do.TRIM` is repeated until the process's growth has heard of the trim."""
    loading = [each for each in loaded if each.state == "loading"]
    promised = promised_to(loading)
    lack = promised + (demand.size if demand else 0) - room.spare
    if demand and lack <= 0:
        return Plan(granted=True)
    coming = sum(each.size for each in loaded if each.state == "leaving")
    staying = [each for each in growers if not each.leaving]
    trimmable = [each for each in staying if each.growth.surplus >= NOTICED]
    movable = _movable(loaded, demand, loading)
    culprits = [] if _is_extra(loaded, demand, loading) else _culprits(now, room, staying, demand)
    if demand and not demand.insists:
        regained = {each.key: each.growth.surplus for each in trimmable}
        regained |= {each.key: each.growth.grown for each in culprits}
        most = coming + sum(regained.values()) + sum(each.size for each in movable)
        # Those that are loading can give way once they have had their turn.
        most += sum(max(e.size, e.expected) for e in loading if _may_give_way(e, demand))
        if lack > most:  # so nobody gives way in vain
            if lack <= room.usable - room.spare:
                return Plan(granted=True)
            return Plan(
                granted=False if now >= demand.since + min(demand.patience, GRACE) else None
            )

    found, lack = Plan(), lack - coming
    # The mild remedies start early enough for the next request, and for the next sample.
    piling = (each.growth for each in trimmable if each.growth.gradual >= NOTICED)
    if lack + max((each.appetite - each.step for each in piling), default=0) > 0:
        found.remedies += [(Do.TRIM, each.key) for each in trimmable]
    lack -= sum(each.growth.surplus for each in trimmable if not each.busy)
    haste = 2 * max((each.growth.rise for each in growers), default=0) * room.hard
    rank = max((each.importance for each in _askers(loading, demand)), default=-1)
    # A worker is trimmed or replaced between its requests, and a demand may be holding one up.
    can_wait = not demand and room.before_the_end > 0
    unloaded = 0
    for each in movable:
        is_idle = now - each.idle_since >= IDLE_AFTER
        if lack - unloaded + max(haste, 0) * is_idle > 0 and (is_idle or each.importance < rank):
            if can_wait and (leak := _leak_before(each, room, culprits)):
                survived = leak.growth.grown - leak.growth.surplus >= NOTABLE * room.total
                remedy = Do.REPLACE if survived else Do.TRIM, leak.key
                found.remedies += [] if remedy in found.remedies else [remedy]
                lack = min(lack, 0)  # the next plan will see what that has freed
                break
            found.remedies.append((Do.UNLOAD, each.key))
            unloaded += each.size
    lack -= unloaded + sum(each.growth.surplus for each in trimmable if each.busy)
    if lack > 0 and culprits and not (demand and now < demand.since + demand.patience / 2):
        found.remedies.append((Do.REPLACE, culprits[0].key))
    found.remedies += _last_resorts(now, room, loading, growers, coming + unloaded, lack)
    if demand:
        fits = demand.insists or promised + demand.size <= room.usable
        if now >= _end_of_wait(demand, loaded, bool(coming or found.remedies or loading), fits):
            found.granted = fits
    return found


def promised_to(loading: Iterable[Loaded]) -> int:
    """Give the room that loads have been granted, and have yet to take."""
    return sum(max(each.expected - each.size, 0) for each in loading)


def within_reach(now: float, room: Room, loaded: Sequence[Loaded], importance: int) -> int:
    """Give the room that a load of this importance would get if it asked now."""
    movable = _movable(loaded, None, ())
    able = (e for e in movable if now - e.idle_since >= IDLE_AFTER or e.importance < importance)
    return max(room.usable, room.spare + sum(each.size for each in able))


def _end_of_wait(demand: Demand, loaded: Sequence[Loaded], under_way: bool, fits: bool) -> float:
    """A demand waits for remedies, and rather than be refused, for engines to fall idle."""
    if fits and not under_way:
        return demand.since
    if not demand.patience:
        return demand.since + RESULT_WAIT
    # An engine that has loaded meanwhile has had less time to fall idle.
    latest = math.inf if under_way else max([demand.since, *(each.ready_since for each in loaded)])
    return min(latest + demand.patience, demand.since + LONGEST_WAIT)


def _is_extra(loaded: Sequence[Loaded], demand: Demand | None, loading: Sequence[Loaded]) -> bool:
    """Say whether a load is for an engine that serves already. That is worth no session's state."""
    askers = _askers(loading, demand if demand and demand.patience else None)
    serving = {each.engine for each in loaded if each.state == "ready"}
    return any(each.engine in serving for each in askers)


def _may_give_way(worker: Loaded, *askers: Loaded | Demand) -> bool:
    """An engine gives way to no version of itself, or a check would stop the one that serves."""
    is_asking = not worker.is_candidate and any(each.engine == worker.engine for each in askers)
    return worker.importance < CRITICAL and not worker.has_state and not is_asking


def _movable(
    loaded: Sequence[Loaded], demand: Demand | None, loading: Sequence[Loaded]
) -> list[Loaded]:
    """List those that can be unloaded at no loss: the least important and longest idle first."""
    askers = _askers(loading, demand)
    able = (each for each in loaded if each.state == "ready" and _may_give_way(each, *askers))
    return sorted(able, key=lambda each: (each.importance, each.idle_since))


def _askers(loading: Sequence[Loaded], demand: Demand | None) -> list[Loaded | Demand]:
    return [*loading, demand] if demand else [*loading]


def _culprits(
    now: float, room: Room, growers: Sequence[Grower], demand: Demand | None
) -> list[Grower]:
    """List those that a fresh worker would relieve: the least important and most grown first.

    One large step counts only against the process that has just caused the shortage, and only
    that can cost a critical engine its worker. So a large, steady engine is never blamed.
    """
    latest = None if demand else _latest(now, growers)

    def excess(each: Grower) -> int:
        if each is latest:
            return each.growth.grown
        protected = each.importance == CRITICAL or (demand and each.importance > demand.importance)
        return 0 if protected else each.growth.gradual

    least = max(NOTABLE * room.total, max(map(excess, growers), default=0) / 4, NOTICED)
    notable = [each for each in growers if excess(each) >= least]
    return sorted(notable, key=lambda each: (each.importance, -excess(each)))


def _leak_before(engine: Loaded, room: Room, culprits: Sequence[Grower]) -> Grower | None:
    """Find a process whose replacement costs no more than unloading this engine, and frees more."""
    least = max(NOTABLE * room.total, engine.size)
    cheap = (each for each in culprits if each.stateless and each.importance <= engine.importance)
    return next((each for each in cheap if each.growth.gradual > least), None)


def _latest(now: float, growers: Iterable[Grower]) -> Grower | None:
    recent = (each for each in growers if now - each.growth.rose_at <= RECENT)
    return max(recent, key=lambda each: (each.growth.rose_at, each.growth.rise), default=None)


def _last_resorts(
    now: float,
    room: Room,
    loading: Sequence[Loaded],
    growers: Sequence[Grower],
    coming: int,
    lack: int,
) -> list[tuple[Do, Hashable]]:
    """These do not wait for anything to finish. `lack` is what the milder remedies leave."""
    stoppable = [each for each in reversed(loading) if not each.insists]  # the latest first
    if stoppable and min(lack, -room.usable - coming) > 0:
        return [(Do.STOP_LOADING, min(stoppable, key=lambda each: each.importance).key)]
    latest = _latest(now, growers)
    if latest is None or latest.growth.grown < NOTABLE * room.total:
        return []
    if latest.leaving:
        hopeless = room.before_the_end < 0 and latest.growth.rise > 0
    else:
        others = sum(each.growth.surplus for each in growers if not each.busy)
        earlier = latest.growth.grown - latest.growth.step
        hopeless = latest.busy and room.before_the_end + coming + others + earlier < 0
    return [(Do.KILL, latest.key)] if hopeless else []
