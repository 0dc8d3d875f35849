"""The rules that name the engine behind the end of a shared worker."""

import pytest

from inferd.runtime.server.blame import Suspicions, behind_hang


@pytest.mark.parametrize(
    ("answered", "host_wakes", "wakes", "suspects"),
    [
        (True, 2, {"hung": 0, "busy": 0}, {"hung"}),
        (False, 20, {"hung": 19, "busy": 0}, {"busy"}),
        (False, 20, {"hung": 0, "busy": 19}, {"hung"}),
        (False, 20, {"hung": 19, "busy": 19}, {"hung", "busy"}),
        (False, 0, {"hung": 0, "busy": 0}, set()),
    ],
)
def test_an_engine_that_waits_for_the_interpreter_is_not_the_one_that_hangs(
    answered, host_wakes, wakes, suspects
):
    assert behind_hang("hung", answered, host_wakes, wakes) == suspects


def test_several_suspects_are_narrowed_down_by_the_next_death():
    rules = Suspicions()
    assert rules.on_fault({"a"}) == {"a"}
    assert rules.on_fault({"a", "b"}) == set()
    assert rules.on_fault({"b", "c"}) == {"b"}
    assert rules.on_fault({"a", "c"}) == set()


def test_a_kill_from_outside_is_blamed_only_on_the_same_call_twice():
    rules = Suspicions()
    assert rules.on_killed({"a": 1}) == set()
    assert rules.on_killed({"a": 2, "b": 7}) == set()
    assert rules.on_killed({"a": 3, "b": 7}) == {"b"}
