import weakref
from contextlib import closing

from inferd.ipc.loop import Loop


def test_cancelled_timers_do_not_pile_up_behind_a_live_one():
    fired, timers = [], weakref.WeakSet()
    with closing(Loop()) as loop:
        loop.call_later(0, lambda: fired.append("first"))
        for _ in range(1000):
            timer = loop.call_later(86400, lambda: fired.append("cancelled"))
            timers.add(timer)
            timer.cancel()
        assert len(timers) < 100
        loop.turn()
    assert fired == ["first"]


def test_a_timer_that_is_always_late_leaves_the_descriptors_their_turn():
    events = []

    def tick():
        events.append("tick")
        loop.post(lambda: events.append("posted"))
        if len(events) < 10:
            loop.call_later(-1, tick)

    with closing(Loop()) as loop:
        loop.call_later(0, tick)
        loop.turn()
        loop.turn()
    assert events == ["tick", "posted", "tick"]
