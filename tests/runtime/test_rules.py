"""The rules that are pure code, with the time passed in."""

from inferd.runtime.backoff import LONGEST_DELAY, RETRY_PARKED_AFTER, Backoff
from inferd.runtime.page import LATENCY, Page, buckets, percentile
from inferd.runtime.watchdog import Watchdog


def test_a_crash_loop_backs_off_and_use_ends_it():
    backoff = Backoff()
    delays = [backoff.on_death(lived=0.1, was_used=False) for _ in range(30)]
    assert (delays[0], delays[-1], sorted(delays)) == (0, LONGEST_DELAY, delays)
    assert backoff.on_death(lived=0.1, was_used=True) == 0
    assert backoff.may_try(now=0)


def test_a_parked_engine_gets_one_try_now_and_then():
    backoff = Backoff()
    assert backoff.on_load_failure("error", now=0, can_park=True) is not None
    assert backoff.on_load_failure("error", now=1, can_park=True) is None
    assert not backoff.may_try(now=RETRY_PARKED_AFTER)
    assert backoff.may_try(now=1 + RETRY_PARKED_AFTER)
    assert backoff.on_load_failure("crash", now=20, can_park=True) is None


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
    found = buckets(page.words[LATENCY : LATENCY + 240])
    assert 0.050 <= percentile(found, 0.5) <= 0.055
    assert 0.099 <= percentile(found, 0.99) <= 0.109
