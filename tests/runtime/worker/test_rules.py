"""The worker's pure rules, with the time passed in."""

from collections import Counter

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
