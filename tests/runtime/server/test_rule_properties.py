"""What holds for the server's rules after any order of events."""

from hypothesis import given
from hypothesis import strategies as st

from inferd.runtime.server import clocks, engine_life, worker_life
from inferd.runtime.server.engine_life import ACTIVE, EngineLife, State
from inferd.runtime.server.leaks import OpenFiles
from inferd.runtime.server.worker_life import Do, RecordLife
from inferd.runtime.shared.watchdog import Watchdog

MB = 2**20
PAUSED = (State.PAUSED, State.PAUSED_IDLE)

ENGINE_EVENTS = {
    "wanted": lambda life, now: life.on_wanted(now),
    "unwanted": lambda life, now: life.on_unwanted(),
    "paused": lambda life, now: life.on_paused(),
    "resumed": lambda life, now: life.on_resumed(),
    "retired": lambda life, now: life.on_retired(),
    "loaded": lambda life, now: life.on_loaded(),
    "other files": lambda life, now: life.on_other_files(),
    "lost": lambda life, now: life.on_worker_lost(),
    "died unused": lambda life, now: life.on_death(now, 0.1, False),
    "died in use": lambda life, now: life.on_death(now, 0.1, True),
    "failed beside others": lambda life, now: life.on_load_failure("timeout", now, True),
    "load error": lambda life, now: life.on_load_failure("error", now, False),
    "load crash": lambda life, now: life.on_load_failure("crash", now, False),
    "load timeout": lambda life, now: life.on_load_failure("timeout", now, False),
}


def timed(names):
    return st.lists(st.tuples(st.sampled_from(list(names)), st.floats(0, 12)), min_size=10)


@given(timed(ENGINE_EVENTS))
def test_only_loads_park_an_engine_and_it_always_gets_another_try(events):
    life, now = EngineLife(), 0.0
    for event, pause in events:
        before, now = life.state, now + pause
        ENGINE_EVENTS[event](life, now)
        if life.state is State.PARKED and before is not State.PARKED:
            assert event.startswith("load ")
        if before is State.RETIRED:
            assert life.state is State.RETIRED
        if before in PAUSED and event not in ("resumed", "retired"):
            assert life.state in PAUSED
        assert life.state in ACTIVE or not life.may_spawn(now + 99)
    life.on_resumed()
    life.on_wanted(later := now + engine_life.RETRY_PARKED_AFTER)
    assert life.may_spawn(later) == (life.state is not State.RETIRED)


@given(timed(["on_work", "on_loaded", "on_unwanted", "on_kill_order", "on_leaving", "on_eof"]))
def test_a_worker_that_stalls_after_any_events_is_killed_once_and_then_reported(events):
    life, now, actions = RecordLife(load_timeout=20, hang_timeout=10), 0.0, []

    def wait_until(end):
        while (due := life.wake_at) is not None and due <= end:
            actions.append(life.on_time(due, True, 0, dict))

    for event, pause in events:
        wait_until(now := now + pause / 4)
        actions.append(getattr(life, event)(now))
    life.on_work(now)
    wait_until(now + 60)
    assert [each for each in actions if each in (Do.KILL, Do.REPORT_STUCK)] == [
        Do.KILL,
        Do.REPORT_STUCK,
    ]
    assert actions.count(Do.DRAIN) <= 1
    assert life.state is worker_life.State.STUCK


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 1), st.booleans()), min_size=10))
def test_the_watchdog_never_counts_more_than_the_time_since_the_last_progress(samples):
    watchdog, now, waited, progress, usable = Watchdog(5), 0.0, 0.0, 0, 0.0
    for pause, share_waiting, moves in samples:
        now, waited, progress = now + pause, waited + pause * share_waiting, progress + moves
        usable += pause * (1 - share_waiting)
        if watchdog.moved(progress):
            usable = 0.0
        elif watchdog.hung(now, {"1": waited}):
            assert usable >= 5 - 1e-6


@given(st.integers(0, 100), st.integers(0, 400), st.integers(0, 2000), st.integers(1024, 2**19))
def test_the_descriptors_of_sessions_and_segments_are_no_leak(start, sessions, segments, limit):
    own = start + 2 * sessions
    assert OpenFiles(start, limit).on_count(own + segments, own, sessions) is None


@given(st.floats(0, 50), st.floats(0, 50), st.sampled_from([0, -3, 3, -500, 500]), st.booleans())
def test_a_message_that_waits_to_be_read_shifts_no_clock(idle, wait, shift, kernel_tells):
    sent = 1000 + idle
    found = clocks.offset(sent - shift, 1000, sent + wait, shift if kernel_tells else None)
    if kernel_tells or not shift:
        assert found == shift
    elif abs(shift) > 100:
        assert shift - 1e-6 <= found <= shift + wait + 1e-6
