"""What `inferd stress` must not excuse, tried without a service."""

import os
from types import SimpleNamespace

import msgspec
import psutil
import pytest

from inferd.sdk import DeadlineExceeded, LimitExceeded, ServiceDeadEvent
from inferd.tools.commands.stress.chaos import Chaos
from inferd.tools.commands.stress.crowd import Crowd, Member
from inferd.tools.commands.stress.run import Length
from inferd.tools.commands.stress.usage import Usage, residue
from inferd.tools.commands.stress.workload import Plan, Progress, Workload


def plan(chaos=True):
    return Plan("", built_in=True, seed=0, timeout=1, chaos=chaos)


@pytest.mark.parametrize(
    ("text", "planned"),
    [
        ("engine 'a' cannot start: there is no room to load it: 1 MB of memory is left", True),
        ("8 more bytes of shared memory do not fit: this client holds 9 of its 9", False),
    ],
)
def test_a_tight_budget_does_not_explain_a_clients_quota(text, planned):
    assert Workload(None, plan())._is_planned(LimitExceeded(text)) == planned


@pytest.mark.parametrize(("chaos", "kind"), [(True, "death"), (False, "failed")])
def test_only_chaos_explains_a_killed_worker(chaos, kind):
    workload, cause = Workload(None, plan(chaos)), "the worker of engine 'a' was killed by SIGKILL"
    workload._on_death(ServiceDeadEvent("worker", cause, "a"))
    assert workload._endings == [(kind, cause)]


def test_no_blow_explains_an_error_in_the_calm():
    crowd, (reading, writing) = Crowd(plan(), 0), os.pipe()
    line = msgspec.json.encode(Progress({"interrupted": 2}, {"interrupted": "WorkerDied"})) + b"\n"
    with os.fdopen(reading, "rb") as output, os.fdopen(writing, "wb", 0) as client:
        for calm in (False, True):
            crowd.is_calm = calm
            client.write(line)
            crowd._read(Member(SimpleNamespace(stdout=output), 0.0))
    crowd.close()
    assert crowd.counts == {"interrupted": 2, "failed": 2}


def test_a_run_is_not_prolonged_for_a_service_that_stays_dead():
    crowd, chaos = Crowd(plan(), 0), SimpleNamespace(problems=[], dealt={})
    assert Length(1, 10, 10).wants_more(crowd, chaos)
    crowd._answered -= 60
    assert not Length(1, 10, 10).wants_more(crowd, chaos)
    crowd.close()


def test_a_blow_that_fails_is_a_problem():
    def unload(engine, timeout):
        raise DeadlineExceeded("no answer")

    chaos = Chaos(psutil.Process(), SimpleNamespace(unload=unload), None, plan(), interval=1)
    chaos._deal_to_an_engine("unload", "a", 0.0)
    chaos.close()
    assert chaos.problems == ["a blow failed: DeadlineExceeded: no answer"]


def test_an_engine_that_has_moved_apart_explains_one_process():
    before = Usage(0, 0, 100, 0, 0, 5)
    assert not list(residue(before, before._replace(descriptors=110, processes=6), moved=1))
    assert len(list(residue(before, before._replace(descriptors=200, processes=7), moved=1))) == 2
