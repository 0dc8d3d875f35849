"""The rules of an engine's life and of a worker's record, with the time passed in."""

from inferd.runtime.server import engine_life, worker_life
from inferd.runtime.server.engine_life import LONGEST_DELAY, RETRY_PARKED_AFTER, EngineLife
from inferd.runtime.server.worker_life import STUCK_AFTER, Do, RecordLife
from inferd.runtime.shared.page import Page, buckets, percentile
from inferd.runtime.shared.watchdog import Watchdog


def test_a_crash_loop_backs_off_and_use_ends_it():
    life, delays = EngineLife(), []
    for now in range(0, 300, 10):
        life.on_death(now, lived=0.1, was_used=False)
        delays.append(round(life.not_before - now, 6))
    assert (delays[0], delays[-1], sorted(delays)) == (0, LONGEST_DELAY, delays)
    life.on_death(300, lived=0.1, was_used=True)
    assert life.may_spawn(300)


def test_a_parked_engine_gets_one_try_now_and_then():
    life = EngineLife()
    life.on_wanted(0)
    life.on_load_failure("error", now=0, others_serve=False)
    assert life.may_spawn(1)
    life.on_load_failure("error", now=1, others_serve=False)
    for now, tries in ((RETRY_PARKED_AFTER, False), (1 + RETRY_PARKED_AFTER, True)):
        life.on_wanted(now)
        assert life.may_spawn(now) == tries
    life.on_load_failure("crash", now=20, others_serve=False)
    assert life.state is engine_life.State.PARKED


def test_nothing_brings_a_retired_engine_back():
    life = EngineLife()
    life.on_retired()
    life.on_wanted(0)
    life.on_loaded()
    life.on_death(0, lived=99, was_used=True)
    life.on_load_failure("timeout", now=0, others_serve=False)
    life.on_unwanted()
    assert life.state is engine_life.State.RETIRED


def actions_without_progress(life):
    life.on_work(0)
    while (now := life.wake_at) is not None:
        if action := life.on_time(now, True, 0, dict):
            yield action, now


def test_a_worker_with_no_progress_is_pinged_dumped_killed_and_reported():
    life = RecordLife(load_timeout=100, hang_timeout=10)
    assert life.on_loaded(0)
    times = dict(actions_without_progress(life))
    assert list(times) == [Do.PING, Do.DUMP_STACK, Do.KILL, Do.REPORT_STUCK]
    assert 10 <= times[Do.DUMP_STACK] <= 13
    assert times[Do.REPORT_STUCK] == times[Do.KILL] + STUCK_AFTER
    assert life.hang == "hung for 10 s (hang_timeout)"


def test_a_worker_that_is_no_longer_wanted_is_killed_while_it_loads_and_drained_later():
    loading, ready = RecordLife(100, 10), RecordLife(100, 10)
    ready.on_loaded(0)
    assert (loading.on_unwanted(1), ready.on_unwanted(1)) == (Do.KILL, Do.DRAIN)
    assert not loading.on_loaded(2)
    assert (ready.on_unwanted(2), ready.state) == (None, worker_life.State.LEAVING)


def first_hung_at(watchdog, share_waiting, step):
    watchdog.moved(0)
    times = (index * step for index in range(1000))
    return next(now for now in times if watchdog.hung(now, {"1": now * share_waiting}))


def test_the_watchdog_counts_only_time_that_the_worker_could_use():
    assert first_hung_at(Watchdog(10), share_waiting=0, step=1) == 10
    assert first_hung_at(Watchdog(10), share_waiting=0.75, step=1) == 40


def test_the_watchdog_forgives_a_pause_of_the_whole_machine():
    assert first_hung_at(Watchdog(10), share_waiting=0, step=3600) > 3 * 3600


def test_latency_percentiles_are_within_a_tenth():
    page = Page.create()
    for milliseconds in range(1, 101):
        page.count_request(milliseconds / 1000)
    found = buckets(page.counts().histogram)
    assert 0.050 <= percentile(found, 0.5) <= 0.055
    assert 0.099 <= percentile(found, 0.99) <= 0.109
