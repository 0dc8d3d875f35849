"""The worker's pure rules, with the time passed in."""

from collections import Counter
from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from inferd.runtime.model.surplus import HOLD_TIME, SLACK, Demand
from inferd.runtime.worker.checks import LEAST_GAP, SHARE, Checks
from inferd.runtime.worker.life import State, WorkerLife
from inferd.runtime.worker.scheduler import PATIENCE, PATIENCE_CALLS, Scheduler


def turns(flooders, count, call_time):
    """Each flooder is a priority, a client and a name, and is always in line."""
    scheduler, order = Scheduler(), []
    for each in flooders:
        scheduler.add(each, *each[:2])
    for number in range(count):
        order.append(scheduler.pop(number * call_time))
        scheduler.add(order[-1], *order[-1][:2])
    return order


def test_clients_share_equally_however_many_sessions_they_have():
    order = turns([*((0, "many", n) for n in range(100)), (0, "one", 0)], 400, 0.001)
    assert Counter(client for _, client, _ in order) == {"many": 200, "one": 200}
    assert len(set(order)) == 101


def test_lower_priorities_get_a_call_now_and_then_and_take_turns_at_it():
    flooders = [(1, "high", 0), (0, "low", 0), (-5, "lowest", 0)]
    quick = Counter(client for _, client, _ in turns(flooders, 4100, PATIENCE / 1000))
    assert quick == {"high": 4096, "low": 2, "lowest": 2}
    slow = [client for _, client, _ in turns(flooders, 2 * PATIENCE_CALLS + 2, 60)]
    assert slow == ["high"] * PATIENCE_CALLS + ["low"] + ["high"] * PATIENCE_CALLS + ["lowest"]


def test_a_worker_leaves_once_for_its_first_reason():
    life = WorkerLife(0, idle_unload=5, memory_limit=100)
    assert not (life.on_no_work() or life.on_memory(100) or life.on_idle_check(4, in_use=True))
    assert not life.on_idle_check(8, in_use=False)
    assert life.on_idle_check(9, in_use=False)
    life.on_drain("a reload")
    assert (life.on_memory(101), life.starts_calls) == (False, False)
    assert (life.on_no_work(), life.on_no_work(), life.state) == (True, False, State.SAID_GOODBYE)
    assert life.reason == "it was not used for 5 s"


@given(st.lists(st.tuples(st.sampled_from("++-p"), st.integers(0, 5), st.integers(0, 2))))
def test_the_scheduler_gives_each_waiting_session_one_turn(steps):
    scheduler, waiting = Scheduler(), {}
    for step, session, priority in steps:
        if step == "+":
            scheduler.add(session, priority, session % 2)
            waiting[session] = priority
        elif step == "-":
            scheduler.discard(session)
            waiting.pop(session, None)
        elif waiting:  # no time passes, so no lower priority has been passed over for long
            assert max(waiting.values()) == waiting.pop(scheduler.pop(0))
    assert sorted(scheduler.pop(0) for _ in waiting) == sorted(waiting)
    assert not scheduler.waiting


EVENTS = {
    "drain": lambda life, now: life.on_drain("drain"),
    "idle": lambda life, now: life.on_idle_check(now, in_use=False),
    "used": lambda life, now: life.on_idle_check(now, in_use=True),
    "memory": lambda life, now: life.on_memory(now * 20),
    "unfit": lambda life, now: life.on_unfit("unfit"),
    "done": lambda life, now: life.on_no_work(),
}


@given(st.lists(st.sampled_from(sorted(EVENTS))))
def test_a_worker_never_comes_back_and_announces_each_step_once(events):
    life, steps = WorkerLife(0, idle_unload=3, memory_limit=100), [(State.SERVING, "")]
    for now, event in enumerate(events):
        announced = EVENTS[event](life, now)
        if moved := (life.state, life.reason) != steps[-1]:
            steps.append((life.state, life.reason))
        assert event == "drain" or announced == moved
        assert not (event == "used" and moved)
    assert [state for state, _ in steps[2:]] in ([], [State.SAID_GOODBYE])
    assert len({reason for _, reason in steps[1:]}) <= 1


@given(st.lists(st.floats(0.001, 2), min_size=1), st.floats(0, 0.5))
def test_every_failure_is_followed_by_a_check_and_checks_take_little_time(gaps, takes):
    checks, now, due, runs = Checks(), 0.0, None, []
    for gap in [*gaps, 100]:
        if (delay := checks.on_failure(now)) is not None:
            assert due is None
            due = now + delay
        assert due is not None
        now += gap
        if due <= now:
            checks.on_checked(due, due + takes, None)
            runs, now, due = [*runs, due], max(now, due + takes), None
    assert due is None
    assert all(b - a > max(LEAST_GAP, takes / SHARE) - 1e-6 for a, b in pairwise(runs))


@given(st.lists(st.tuples(st.floats(0.002, 1), st.integers(0, 4 * SLACK))))
def test_a_surplus_is_due_within_its_hold_time_of_the_latest_growth(calls):
    demand, level = Demand(0), 0
    for now, (took, size) in enumerate(calls):
        demand.on_call(now, took, size)
        if size > level + SLACK:
            level = size
            assert demand.due == now + HOLD_TIME
        assert demand.due <= now + HOLD_TIME if level else demand.due is None
