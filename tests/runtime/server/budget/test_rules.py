"""The rules of the service's memory, on a board of 500 MB that keeps a margin of 25."""

import math

from hypothesis import given
from hypothesis import strategies as st

from inferd.runtime.config.room import Room, kernel_score
from inferd.runtime.config.settings import IMPORTANCE
from inferd.runtime.server.budget.growth import Growth
from inferd.runtime.server.budget.rules import (
    CRITICAL,
    LONGEST_WAIT,
    RESULT_WAIT,
    Demand,
    Do,
    Grower,
    Loaded,
    plan,
    within_reach,
)

MB, NOW = 10**6, 1000.0
BACKGROUND, NORMAL = IMPORTANCE["background"], IMPORTANCE["normal"]


def room(free, hard=True):
    return Room(free * MB, 500 * MB, "the machine", hard)


def loaded(name, size, importance=NORMAL, idle=60, state="ready", **more):
    since = math.inf if idle is None else NOW - idle
    return Loaded(name, name, importance, size * MB, state, idle_since=since, **more)


def grower(name, sizes, importance=NORMAL, ago=0, trimmed=True, busy=False, **more):
    """It has one request between two samples, or if `busy` one request in all."""
    growth = Growth(20 * MB)
    for at, size in enumerate([*sizes, *sizes[-1:] * bool(ago)]):
        growth.on_sample(NOW - ago, size * MB, 0 if busy else at + 1, busy)
    if trimmed:
        growth.on_trimmed(0)
    return Grower(name, importance, growth, busy, **more)


def demand(size, importance=NORMAL, waited=0, **more):
    return Demand("new", importance, size * MB, NOW - waited, 2.0, **more)


def remedies(free, engines=(), growers=(), asked=None):
    return plan(NOW, room(free), engines, growers, asked).remedies


def test_the_mildest_remedy_that_is_enough_is_taken():
    arena, leak = grower("arena", [60], trimmed=False, ago=9), grower("leak", [*range(21, 90)])
    engines = [loaded("old", 10, idle=90), loaded("new", 10), loaded("spare", 10, BACKGROUND, 1)]
    assert remedies(70, engines, [arena, leak]) == []
    assert remedies(10, engines, [arena, leak]) == [(Do.TRIM, "arena")]
    assert remedies(10, engines, [leak]) == [(Do.UNLOAD, "spare"), (Do.UNLOAD, "old")]
    assert remedies(10, engines[:1], [leak]) == [(Do.UNLOAD, "old"), (Do.REPLACE, "leak")]


def test_a_leak_that_costs_no_state_goes_before_idle_engines():
    engines, sizes = [loaded("old", 10, idle=90), loaded("new", 10)], [*range(21, 90)]
    leak = grower("leak", sizes, stateless=True)
    assert remedies(20, engines, [leak]) == [(Do.REPLACE, "leak")]
    cache = grower("cache", sizes, trimmed=False, stateless=True)
    assert remedies(20, engines, [cache]) == [(Do.TRIM, "cache")]
    assert remedies(20, [loaded("large", 200)], [leak]) == [(Do.UNLOAD, "large")]
    assert remedies(20, [loaded("spare", 10, BACKGROUND)], [leak]) == [(Do.UNLOAD, "spare")]
    assert (Do.UNLOAD, "old") in remedies(5, engines, [leak])  # there is no time to wait for it
    assert plan(NOW, room(-1, hard=False), engines, [leak]).remedies == [(Do.REPLACE, "leak")]


def test_idle_engines_give_way_to_the_result_that_a_leaking_worker_waits_for():
    leak, result = grower("leak", [*range(21, 90)], stateless=True), Demand("leak", NORMAL, MB, NOW)
    assert remedies(20, [loaded("old", 10)], [leak], result) == [(Do.UNLOAD, "old")]


def test_a_cache_that_fits_is_left_alone_however_it_warms():
    for step in (1, 10, 60):
        assert remedies(26, growers=[grower("cache", [*range(20, 400, step)])]) == []


def test_a_large_steady_engine_is_not_blamed_for_a_leak_or_for_another_process():
    steady = grower("steady", [300], ago=60)
    assert remedies(1, growers=[steady]) == []
    leak = grower("leak", [*range(21, 60)])
    assert remedies(20, growers=[steady, leak]) == [(Do.REPLACE, "leak")]


def test_a_leak_is_noticed_after_an_early_large_request():
    for sizes in ([400, 20, *range(21, 90)], [200, *range(201, 270)]):
        assert remedies(20, growers=[grower("a", sizes, ago=9)]) == [(Do.REPLACE, "a")]


def test_a_request_is_killed_only_if_a_fresh_worker_could_not_run_it():
    varied = grower("a", [150, 280], trimmed=False).growth
    varied.on_sample(NOW, 400 * MB, 2, busy=True)
    assert remedies(5, growers=[Grower("a", NORMAL, varied, busy=True)]) == [(Do.TRIM, "a")]
    endless = grower("a", [*range(30, 400, 10)], trimmed=False, busy=True)
    assert (Do.KILL, "a") not in remedies(15, growers=[endless])
    assert (Do.KILL, "a") in remedies(5, growers=[endless])
    assert (Do.KILL, "a") not in remedies(5, [loaded("idle", 50)], [endless])


def test_a_critical_engine_is_replaced_only_for_its_own_growth():
    warm = grower("critical", [*range(21, 200)], CRITICAL, ago=9)
    assert remedies(1, growers=[warm, grower("b", [25, 40])]) == [(Do.REPLACE, "b")]
    leaking = grower("critical", [*range(21, 200)], CRITICAL)
    small = grower("b", [25, 30, 35, 40], ago=9)
    assert remedies(20, growers=[leaking, small]) == [(Do.REPLACE, "critical")]


def test_a_load_waits_for_an_engine_to_fall_idle_and_no_longer():
    busy = [loaded("busy", 200, idle=None)]
    assert plan(NOW, room(100), busy, [], demand(200)).granted is None
    assert plan(NOW, room(100), busy, [], demand(200, waited=2)).granted is False
    assert remedies(100, busy, asked=demand(200, CRITICAL)) == [(Do.UNLOAD, "busy")]
    assert plan(NOW, room(100), [], [], demand(200, waited=2, insists=True)).granted


def test_a_load_waits_for_one_that_came_first_to_have_its_turn():
    first = loaded("first", 50, state="loading", expected=200 * MB)
    assert plan(NOW, room(200), [first], [], demand(200, waited=5)).granted is None
    first = loaded("first", 200, idle=None, ready_since=NOW - 0.1)
    assert plan(NOW, room(50), [first], [], demand(200, waited=5)).granted is None


def test_a_critical_load_does_not_wait_for_nothing():
    assert plan(NOW, room(100), [], [], demand(200, CRITICAL, insists=True)).granted


def test_a_result_waits_a_moment_for_an_engine_to_fall_idle():
    result = Demand("a", NORMAL, 50 * MB, NOW)
    assert plan(NOW, room(40), [loaded("b", 120, idle=0)], [], result).granted is None


def test_a_result_does_not_wait_for_its_own_worker_until_that_hangs():
    own = grower("a", [120], trimmed=False, busy=True)
    result = Demand("a", NORMAL, 50 * MB, NOW - RESULT_WAIT)
    assert plan(NOW, room(40), [loaded("a", 120, idle=None)], [own], result).granted is False


def test_nobody_is_replaced_for_the_next_version_of_an_engine_that_serves():
    warm, serving = grower("new", [*range(21, 200)], ago=9), loaded("new", 200, has_state=True)
    assert remedies(100, [], [warm], demand(200, waited=1)) == [(Do.REPLACE, "new")]
    assert remedies(100, [serving], [warm], demand(200, waited=1)) == []
    candidate = Loaded("next", "new", NORMAL, 100 * MB, "loading")
    assert remedies(5, [serving, candidate], [warm]) == [(Do.STOP_LOADING, "next")]


def test_a_candidate_that_has_been_tried_gives_way_to_the_version_that_serves():
    assert remedies(100, [loaded("new", 200)], asked=demand(200)) == []
    tried = loaded("new", 200, is_candidate=True)
    assert remedies(100, [tried], asked=demand(200)) == [(Do.UNLOAD, "new")]


def test_the_room_of_idle_and_lesser_engines_is_within_reach():
    engines = [loaded("idle", 50), loaded("busy", 70, idle=None), loaded("wake", 9, CRITICAL)]
    assert within_reach(NOW, room(100), engines, NORMAL) == room(150).spare
    assert within_reach(NOW, room(100), engines, CRITICAL) == room(220).spare


@given(st.integers(0, 120), st.integers(0, 60), st.integers(1, 200))
def test_a_load_is_refused_only_beyond_what_is_within_reach(free, idle, size):
    state = NOW, room(free), [loaded("idle", idle)]
    refused = plan(*state, [], Demand("new", NORMAL, size * MB, NOW - 0.5, 2.0)).granted is False
    assert refused == (size * MB > within_reach(*state, NORMAL))


def test_nobody_gives_way_to_a_load_that_cannot_fit():
    found = plan(NOW, room(100), [loaded("idle", 50)], [], demand(200, waited=1))
    assert (found.remedies, found.granted) == ([], False)


def test_a_load_that_outgrows_the_room_stops_and_not_the_version_that_serves():
    engines = [loaded("a", 275), Loaded("next", "a", NORMAL, 200 * MB, "loading")]
    assert remedies(5, engines) == [(Do.STOP_LOADING, "next")]


def test_the_kernel_takes_the_least_important_and_then_the_most_grown():
    def badness(importance, steady, grown):
        return kernel_score(importance, steady, 1000) + steady + grown

    assert badness(NORMAL, 550, 0) < badness(NORMAL, 20, 50)
    assert badness(CRITICAL, 100, 300) < badness(NORMAL, 20, 0)
    assert badness(NORMAL, 400, 300) < badness(BACKGROUND, 20, 0)


RANKS, SIZES = st.sampled_from(sorted(IMPORTANCE.values())), st.integers(1, 200)
ENGINES = st.lists(
    st.tuples(
        SIZES,
        RANKS,
        st.sampled_from([None, 0, 60]),
        st.sampled_from(["loading", "ready", "leaving"]),
        st.booleans(),
    ),
    max_size=5,
)
GROWERS = st.lists(
    st.tuples(st.lists(SIZES, min_size=1), RANKS, st.sampled_from([0, 9]), *[st.booleans()] * 2),
    max_size=3,
)
DEMANDS = st.none() | st.builds(demand, SIZES, RANKS, st.sampled_from([0, 3, LONGEST_WAIT]))


@given(st.integers(-50, 500), st.booleans(), ENGINES, GROWERS, DEMANDS)
def test_no_plan_breaks_a_promise(free, hard, engines, growers, asked):
    engines = {n: loaded(n, *each[:4], has_state=each[4]) for n, each in enumerate(engines)}
    growers = {n: grower(n, *each) for n, each in enumerate(growers)}
    left = room(free, hard)
    found = plan(NOW, left, [*engines.values()], [*growers.values()], asked)
    for action, key in found.remedies:
        if action is Do.UNLOAD:
            assert not engines[key].has_state and engines[key].importance != CRITICAL
        elif action is Do.REPLACE and growers[key].importance == CRITICAL:
            assert asked is None and growers[key].growth.rose_at == NOW
        elif action is Do.KILL:
            assert growers[key].busy and left.before_the_end < 0
        elif action is Do.STOP_LOADING:
            assert engines[key].state == "loading" and left.usable < 0
    if left.spare >= (asked.size if asked else 0):
        assert {action for action, _ in found.remedies} <= {Do.TRIM, Do.UNLOAD}
        assert found.granted is (asked and True)
    elif found.granted:
        assert left.usable >= asked.size
    if asked and asked.since <= NOW - LONGEST_WAIT:
        assert found.granted is not None
