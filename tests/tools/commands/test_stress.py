import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from inferd.sdk import Client, Service
from inferd.tools.commands.stress.chaos import Chaos
from inferd.tools.commands.stress.crowd import Member
from inferd.tools.commands.stress.damage import Damage
from inferd.tools.commands.stress.run import SAMPLES, calm_time
from inferd.tools.commands.stress.usage import History, Usage
from inferd.tools.commands.stress.workload import Plan, chaos_explains
from tests.support import inferd
from tests.support.rig import config
from tests.support.served import write_config
from tests.support.tflite import add_constant


def stress(*arguments):
    done = inferd("stress", "--json", *arguments)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    assert done.returncode == (report["verdict"] == "fail")
    return report


def test_the_service_passes_under_chaos(tmp_path):
    plot = tmp_path / "plot.svg"
    beside = add_constant(tmp_path / 'a "model".tflite')
    length = "--duration", 5, "--kills", 8, "--requests", 3000
    load = "--interval", 0.1, "--clients", 3, "--beside", beside
    report = stress("--chaos", *length, *load, "--plot", plot)
    assert report["problems"] == []
    assert report["kills"] >= 8
    assert report["endings"]["right"] >= 3000
    assert all(report["streams"].values())
    assert [blow for blow in report["blows"] if blow.startswith("damage")]
    assert "descriptors" in plot.read_text()


@pytest.mark.parametrize(
    ("fault", "seconds", "problem"),
    [
        ("memory", 3, "private memory"),
        ("descriptors", 3, "descriptors"),
        ("answers", 0.5, "wrong answers"),
    ],
)
def test_a_faulty_plugin_fails(tmp_path, fault, seconds, problem):
    engine = {"plugin": "faulty", "options": {"fault": fault}}
    path = write_config(tmp_path / "inferd.toml", config(faulty=engine))
    more = ["--requests", 10**9] if fault == "answers" else []  # which a failed run gives up
    report = stress("faulty", "--config", path, "--duration", seconds, "--clients", 1, *more)
    assert report["problems"]
    assert all(problem in each for each in report["problems"])


@pytest.mark.parametrize(
    ("fault", "lines"),
    [
        ("worker", ["reload engine: 1", "'faulty' exited with status 3"]),
        ("server", ["deaths of the server that no blow explains: 1"]),
    ],
)
def test_chaos_does_not_excuse_a_crash(tmp_path, fault, lines):
    (fuse := tmp_path / "fuse").touch()
    engine = {"plugin": "faulty", "options": {"fault": fault, "fuse": fuse}}
    path = write_config(tmp_path / "inferd.toml", config(faulty=engine))
    one_reload = ["--chaos", "--seed", 26, "--interval", 10**6]
    done = inferd(
        "stress", "faulty", "--config", path, *one_reload, "--duration", 1, "--clients", 1
    )
    assert all(line in done.stdout for line in lines), done.stdout + done.stderr
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "FAIL")


@pytest.mark.parametrize(
    ("cause", "explained"),
    [
        ("was killed by SIGKILL", True),
        ("may have read stored files that were being damaged and was killed by SIGKILL", True),
        ("was killed by SIGSEGV", False),
        ("was killed by SIGSEGV because of engine 'b'", False),
        ("hung for 2 s (hang_timeout) and was killed by SIGKILL", True),
        ("hung for 10 s (hang_timeout) and was killed by SIGKILL", False),
    ],
)
def test_chaos_explains_only_the_deaths_that_it_can_cause(cause, explained):
    assert chaos_explains(f"the worker of engine 'a' {cause}") == explained


def test_the_last_good_bytes_of_a_model_are_never_damaged(tmp_path, monkeypatch):
    damage = Damage(tmp_path, seed=0)
    file = damage.make_built_in({})
    monkeypatch.setenv("STATE_DIRECTORY", str(damage.state_dir))
    with Service(config=file) as service, Client(service.dir) as client:
        for engine, is_stored in (("first", False), ("probe", True)):
            client.prepare(engine).close()
            with damage.of_an_original() as victim:
                assert (victim is not None) == is_stored


def test_no_blow_hides_a_request_that_is_stuck():
    stuck, busy = members = [Member(None, 0.0, answered=time.monotonic()) for _ in range(2)]
    crowd = SimpleNamespace(members=members, kill=lambda member: None)
    plan = Plan("", True, seed=9, timeout=1, chaos=True)  # whose first blow kills a client
    chaos = Chaos(psutil.Process(), None, crowd, plan, interval=1)
    for member, blows in ((busy, 0), (stuck, 1)):
        member.answered = time.monotonic()
        chaos.step()
        assert chaos.dealt.total() == blows


@pytest.mark.parametrize("duration", [30, 3600, 86400])
def test_the_calm_of_any_run_shows_a_leak(duration):
    history, calm = History(), calm_time(duration)
    for number, when in enumerate(np.arange(0, calm, duration / SAMPLES)):
        history.add(when, {("worker", 1): Usage(0, number * 2**20, 0, 0, 0, 1)})
    assert list(history.growth(shortest_life=calm / 2))


@pytest.mark.parametrize(("seconds", "leaks"), [(2, False), (20, True)])
def test_a_template_may_grow_only_while_it_starts(seconds, leaks):
    history = History()
    for number in range(10 * seconds):
        history.add(number / 10, {("template", 1): Usage(0, number * 2**20, 0, 0, 0, 1)})
    assert bool(list(history.growth(shortest_life=1))) == leaks


@pytest.mark.parametrize(("expected", "verdict"), [(1, "pass"), (2, "fail")])
def test_a_model_is_checked_against_the_expected_output(tmp_path, expected, verdict):
    np.save(tmp_path / "in.npy", np.zeros((1, 4), "float32"))
    np.save(tmp_path / "out.npy", np.full((1, 4), expected, "float32"))
    files = ["--input", tmp_path / "in.npy", "--expect", tmp_path / "out.npy"]
    report = stress(
        add_constant(tmp_path / "add.tflite"), *files, "--duration", 0.5, "--clients", 1
    )
    assert (report["verdict"], report["blows"]) == (verdict, {})


def test_an_expected_output_is_not_compared_with_a_made_up_input(tmp_path):
    np.save(tmp_path / "out.npy", np.ones((1, 4), "float32"))
    model = add_constant(tmp_path / "add.tflite")
    done = inferd("stress", model, "--expect", tmp_path / "out.npy", "--duration", 0.1)
    assert (done.returncode, "takes 1 inputs, ['x']; given 0" in done.stderr) == (1, True)


def test_chaos_is_never_aimed_at_a_running_service():
    done = inferd("stress", "kws", "--chaos")
    assert (done.returncode, "a service of its own" in done.stderr) == (2, True)


def test_several_engines_that_batch_get_made_up_requests_under_chaos(tmp_path):
    models = {name: add_constant(tmp_path / f"{name}.tflite", len(name)) for name in ("a", "bb")}
    engines = {name: {"model": model, "max_batch": 4} for name, model in models.items()}
    engines |= {f"{name}2": {**table, "process": "both"} for name, table in engines.items()}
    path = write_config(tmp_path / "inferd.toml", {"engines": engines, "state_dir": "state"})
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    chaos = ["--chaos", "--seed", 1]  # whose first blow kills: a busy machine has time for few
    report = stress(*engines, "--config", path, *chaos, "--duration", 4, "--interval", 0.05)
    assert (report["problems"], report["kills"] > 0) == ([], True)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == before


_AS_A_USER = """
import os, psutil
from inferd.tools.commands.stress.usage import measure
os.setuid(54321)
if not (pid := os.fork()):
    os._exit(0)
os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
print(measure([("worker", psutil.Process(pid))]))
measure([("supervisor", psutil.Process(os.getppid()))])
"""


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_a_user_passes_over_an_ending_process_but_not_over_a_strangers():
    done = subprocess.run([sys.executable, "-c", _AS_A_USER], capture_output=True, text=True)
    assert done.stdout == "{}\n", done.stderr
    assert done.stderr.splitlines()[-1].startswith("PermissionError")
