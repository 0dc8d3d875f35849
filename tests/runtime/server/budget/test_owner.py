"""The service under the setting `memory`, with real processes."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from inferd.sdk import EngineNotFound, LimitExceeded, LoadFailed, Service, StateLost, WorkerDied
from tests.support import inferd, onnx, wait_until, worker_pid
from tests.support.plugins import algorithm
from tests.support.rig import Listening, answer, engine_status, submit
from tests.support.served import write_config

MB = 10**6
BUDGET = 300 * MB  # of which the service and a few workers take about 80
PLUGIN = """
    def load(self, context):
        self.stateless = not context.options.get("state")
        self.kept, self.children = [b"x" * context.options.get("size", 0)], []
        __import__("time").sleep(context.options.get("pause", 0))

    def sync_process(self, request):
        import os, subprocess, sys
        match decode(request.msg):
            case ["keep", size]:
                self.kept.append(b"x" * size)
            case ["use", size]:
                b"x" * size
            case ["hoard"]:
                while True:
                    self.kept.append(b"x" * 5_000_000)
                    __import__("time").sleep(0.01)
            case ["result", size]:
                return Response(request.encode(request.empty(size, "uint8")))
            case ["child"]:
                leak = "import time; [time.sleep(0.02) or b'x' * 5_000_000 for _ in range(200)]"
                command = [sys.executable, "-c", leak + "; time.sleep(60)"]
                self.children.append(subprocess.Popen(command, start_new_session=True))
        return Response(request.encode(os.getpid()))
"""


def engine(size=0, state=False, **settings):
    return {"plugin": "hog", "options": {"size": size * MB, "state": state}, **settings}


@pytest.fixture
def serve(tmp_path):
    (tmp_path / "hog.py").write_text(algorithm("hog", body=PLUGIN))

    @contextmanager
    def serve(**engines):
        config = {"plugin_path": [tmp_path], "memory": BUDGET, "engines": engines}
        with Service(config=config) as service, Listening(service.dir) as client:
            yield client

    return serve


def actions(client):
    return " ".join(each["text"] for each in client.status()["budget"]["actions"])


def test_more_engines_than_fit_take_turns_around_a_critical_one(serve):
    turns = {name: engine(120) for name in "ab"}
    with serve(wake=engine(30, importance="critical"), huge=engine(400), **turns) as client:
        wake = client.prepare("wake")
        critical, sessions = wake.infer(0), [client.prepare(name) for name in turns]
        for session in sessions * 2:
            assert session.infer(0)
            wait_until(lambda: client.status()["memory"] < BUDGET)
        assert re.search("'a' was unloaded, with .* to make room for engine 'b'", actions(client))
        with pytest.raises(LimitExceeded, match=r"no room to load it.* the setting `memory`"):
            client.prepare("huge")
        assert not client.status()["healthy"]
        assert sessions[0].infer(0) and wake.infer(0) == critical
        scores = (Path(f"/proc/{pid}/oom_score_adj") for pid in (critical, sessions[0].infer(0)))
        assert [round(int(each.read_text()), -2) for each in scores] == [200, 600]
        assert client.no_more_events()


def test_engines_that_are_called_at_once_all_get_their_turn(serve):
    with serve(**{name: engine(140) for name in "abc"}) as client, ThreadPoolExecutor() as pool:
        sessions = [client.prepare(name) for name in "abc"]
        stopped = actions(client).count("stopped loading")
        assert all(pool.map(lambda session: session.infer(0), sessions))
        assert actions(client).count("stopped loading") == stopped


def test_a_client_that_keeps_its_results_is_refused_and_harms_nobody(serve):
    with serve(a=engine(), other=engine(100, state=True)) as client:
        other, session, kept = client.prepare("other"), client.prepare("a"), []
        worker = other.infer(0)
        for _ in range(3):  # results outlive their worker, and still count
            with pytest.raises(LimitExceeded):
                while len(kept) < 100:
                    kept.append(session.infer("result", 10 * MB))
            client.unload("a")
        assert 5 < len(kept) < 15
        kept.clear()
        wait_until(lambda: client.status()["budget"]["free"] > 60 * MB)
        assert session.infer("result", 10 * MB).size and other.infer(0) == worker


def test_results_that_outlive_their_session_count_once(tmp_path):
    (tmp_path / "hog.py").write_text(algorithm("hog", body=PLUGIN))
    limits = {"shared_memory": 70 * MB, "client_memory": 70 * MB}
    config = {"plugin_path": [tmp_path], "engines": {"a": engine()}, **limits}
    with Service(config=config) as service, Listening(service.dir) as client:
        session = client.prepare("a")
        kept = [session.infer("result", 20 * MB) for _ in range(2)]
        client.unload("a")
        with_both = client.status()["memory"]
        del kept[0]
        assert with_both - client.status()["memory"] > 15 * MB
        with Listening(service.dir) as other, pytest.raises(LimitExceeded, match="all clients"):
            other.prepare("a").infer("result", 60 * MB)
        kept[0] = session.infer("result", 20 * MB)
        client.status()  # which has the client count, and all that it holds is its session's now
        assert session.infer("result", 40 * MB).size


def test_a_plugins_leaking_child_costs_that_engine_alone(serve):
    with serve(a=engine(state=True), other=engine(100, state=True)) as client:
        other, session = client.prepare("other"), client.prepare("a")
        worker = other.infer(0)
        session.infer("child")
        wait_until(lambda: engine_status(client, "a")["restarts"])
        assert "grew from" in engine_status(client, "a")["error"]
        wait_until(lambda: client.status()["budget"]["free"] > 50 * MB)
        assert other.infer(0) == worker


def test_a_cache_that_fits_stays_and_a_leak_after_a_large_request_does_not(serve):
    with serve(a=engine()) as client, client.prepare("a") as session:
        first = session.infer("use", 200 * MB)
        for _ in range(20):
            session.infer("keep", 10 * MB)
            time.sleep(0.02)  # the cache's pace
        assert (session.infer(0), actions(client)) == (first, "")
        for _ in range(100):
            if session.infer("keep", 2 * MB) != first:
                break
            time.sleep(0.02)
        assert re.search(r"was replaced, as it grew from \d+ MB to 2\d\d MB", actions(client))
        assert client.no_more_events()


def test_a_request_that_never_stops_growing_is_killed(serve):
    with serve(a=engine()) as client, pytest.raises(WorkerDied, match=r"grew from .* SIGKILL"):
        client.prepare("a").infer("hoard")


def test_without_room_for_two_versions_a_check_says_so_and_a_reload_stops_the_old(serve, tmp_path):
    with serve(a=engine(165)) as client, client.prepare("a") as session:
        first = session.infer(0)
        (tmp_path / "hog.py").write_text(algorithm("hog", 2, body=PLUGIN))
        checked = inferd("reload", "--check", "--dir", client.dir)
        assert (checked.returncode, "no room for two versions" in checked.stderr) == (1, True)
        assert session.infer(0) == first
        assert client.reload()["replaced"] == ["a"]
        assert session.infer(0) != first
        assert client.status()["healthy"] and client.no_more_events()


def test_a_call_and_a_reload_both_succeed_with_room_for_one_version(serve):
    slow = engine(options={"size": 160 * MB, "pause": 0.2})
    with serve(a=slow) as client, ThreadPoolExecutor() as pool:
        reloaded = pool.submit(client.reload, engines=["a"])
        assert client.prepare("a").infer(0)
        assert reloaded.result()["replaced"] == ["a"]


def test_a_reload_is_held_to_the_budget_and_may_raise_it(serve, tmp_path):
    def configure(memory, **engines):
        config = {"plugin_path": [str(tmp_path)], "memory": memory * MB, "engines": engines}
        write_config(tmp_path / "inferd.toml", config)

    configure(80, a=engine())
    with Service(config=tmp_path / "inferd.toml") as service, Listening(service.dir) as client:
        configure(80, a=engine(), b=engine(options={"size": 100 * MB, "pause": 10}))
        with pytest.raises(LoadFailed, match="no room to load it"):
            client.reload()
        configure(400, a=engine(), b=engine(options={"size": 100 * MB, "pause": 0.1}))
        assert client.reload()["added"] == ["b"]


def test_no_request_of_a_model_with_inputs_of_any_size_is_lost(serve, tmp_path):
    model = onnx.save(
        tmp_path / "wide.onnx",
        """g (float[N, 1] x) => (float y) {
            t = Transpose(x) wide = Add(x, t) squared = Mul(wide, wide)
            both = Concat <axis = 0> (wide, squared)
            y = ReduceMax <keepdims = 0> (both)
        }""",
    )
    with serve(a={"model": model}) as client, client.prepare("a") as session:
        for size in np.random.default_rng(0).integers(500, 3200, 30):  # at most 165 MB
            assert session.infer(np.ones((size, 1), "float32")) == 4
        assert client.no_more_events()


def test_a_request_too_large_for_a_shared_worker_fails_once_and_moves_apart(serve, tmp_path):
    model = onnx.save(
        tmp_path / "piles.onnx",
        """g (int64 n) => (int64 length) <bool yes = {1}, int64[1] size = {100000}> {
            none = SequenceEmpty()
            all = Loop (n, yes, none) <body = step (int64 i, bool on, seq(float) pile)
                => (bool go, seq(float) more) {
                    go = Identity(on) like = ConstantOfShape(size) noise = RandomUniformLike(like)
                    more = SequenceInsert(pile, noise)
                }>
            length = SequenceLength(all)
        }""",
    )
    with serve(**{name: {"model": model, "process": "all"} for name in "ab"}) as client:
        session, other = client.prepare("a"), client.prepare("b")
        large = submit(session, np.array(2000), timeout=30)
        while not large.done():  # another engine's answers must not hide that this is one request
            assert other.infer(np.array(0)) == 0
        with pytest.raises(WorkerDied, match=r"grew from .* while it ran this request"):
            answer(large)
        assert engine_status(client, "a")["apart"] and not engine_status(client, "b")["apart"]
        assert other.infer(np.array(3)) == 3


def test_unload_gives_the_memory_back_until_the_next_call(serve):
    with serve(a=engine(100), b=engine(state=True)) as client:
        stateless, stateful = client.prepare("a"), client.prepare("b")
        first, before = worker_pid(client, "a"), client.status()["memory"]
        assert inferd("unload", "a", "--dir", client.dir).returncode == 0
        assert not os.path.exists(f"/proc/{first}")  # noqa: PTH110
        assert client.status()["memory"] < before - 100 * MB
        assert stateless.infer(0) != first
        client.unload("b")
        with pytest.raises(StateLost, match="unloaded"):
            stateful.infer(0)
        with pytest.raises(EngineNotFound, match="no engine 'c'"):
            client.unload("c")
        assert client.no_more_events()
