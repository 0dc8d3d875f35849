"""What holds for the supervisor's rules after any order of events."""

from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from inferd.runtime.supervisor.life import MAX_DELAY, RELOAD_TRIES, State, SupervisorLife
from inferd.runtime.supervisor.relay import REPEATS, Repeats

EVENTS = st.sampled_from(["start"] * 4 + ["up", "up", "killed", "killed", "gave up", "stop"])


@given(st.lists(st.tuples(EVENTS, st.floats(0, 6)), min_size=10))
def test_there_is_one_server_at_a_time_until_a_stop_or_a_failure_to_start(events):
    life, now, alive, up, stopped = SupervisorLife(), 0.0, False, False, False
    for event, pause in events:
        now += pause
        if event == "start" and life.on_chance_to_start(now):
            assert not (alive or stopped or life.exit_status)
            alive, up = True, False
        elif event == "stop":
            assert life.on_stop() == (not stopped and not life.exit_status)
            stopped = True
        elif event == "up" and alive:
            life.on_up(now)
            up = True
        elif event in ("killed", "gave up") and alive:
            life.on_server_exit(-9 if event == "killed" else 1, now)
            alive = False
            assert not life.exit_status or (event == "gave up" and not up and not stopped)
        assert (life.state is State.ENDED) == (not alive and bool(stopped or life.exit_status))
    assert life.on_chance_to_start(now + MAX_DELAY) == (not alive and life.state is not State.ENDED)


@given(st.lists(st.sampled_from(["hangup", "reloaded", "new server"]), min_size=10))
def test_a_hangup_is_passed_on_until_a_reload_has_followed_it_but_not_for_ever(events):
    life, sent, owed, servers = SupervisorLife(), [], False, 0
    life.on_chance_to_start(0)
    for event in events:
        if event == "hangup":
            assert life.on_hangup()
            sent, owed, servers = [*sent, life.hangups], True, 0
        elif event == "reloaded" and sent:
            life.on_reloaded(sent.pop(0))
            owed = bool(sent)
        elif event == "new server":
            sent, servers = [life.hangups] * life.on_new_server(), servers + 1
            assert bool(sent) == (owed and servers <= RELOAD_TRIES)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 99), st.booleans()), min_size=45))
def test_every_line_of_the_log_passes_whole_or_is_counted(lines):
    repeats, passed = Repeats(), Counter()
    for word, number, in_two in lines:
        verdict = repeats.passes(f"{word} {number}".encode() + (b"" if in_two else b"\n"))
        assert not in_two or repeats.passes(b"\n") == verdict
        passed[word, in_two] += verdict
    assert max(passed.values()) <= REPEATS
    assert passed.total() + sum(count for count, _ in repeats.restart()) == len(lines)
