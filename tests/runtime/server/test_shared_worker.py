"""Engines that share a worker."""

import operator
import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest

from inferd.sdk import Client, LoadFailed, Service, WorkerDied
from tests.support import onnx, tflite, wait_until
from tests.support.rig import answer, engine_status, submit
from tests.support.served import write_config

X = np.zeros((1, 4), np.float32)
COUNTS = """count (int64 n) => (int64 total) <int64 zero = {0}, bool yes = {1}> {
    total = Loop (n, yes, zero) <body = step (int64 i, bool on, int64 sum) => (bool go, int64 next)
        { go = Identity(on) next = Add(sum, i) }>
}"""
SOME, FOR_EVER = np.array(300_000), np.array(2**62)


@pytest.fixture
def files(tmp_path):
    tflite.add_constant(tmp_path / "adds.tflite")
    onnx.save(tmp_path / "counts.onnx", COUNTS)
    engines = {
        "adds": {"model": "adds.tflite"},
        "slow": {"model": "counts.onnx"},
        "risky": {"model": "counts.onnx", "hang_timeout": 0.3},
    }
    shared = {name: {**each, "process": "all", "preload": True} for name, each in engines.items()}
    write_config(tmp_path / "inferd.toml", {"engines": shared, "plugin_path": [str(tmp_path)]})
    return tmp_path


@pytest.fixture
def client(files):
    with Service(config=files / "inferd.toml") as service, Client(service.dir) as client:
        yield client


def pids(client):
    """Give each engine's process, once all of them are ready."""

    def look():
        engines = client.status()["engines"].items()
        ours = {name: each for name, each in engines if each["process"]}
        ready = all(each["state"] == "ready" for each in ours.values())
        return ready and {name: each["workers"][-1]["pid"] for name, each in ours.items()}

    wait_until(look)
    return look()


def running(client, session, count):
    future = submit(session, count, timeout=60)
    wait_until(lambda: future.done() or engine_status(client, session.engine)["workers"][0]["busy"])
    return future


def crash(pid, engine):
    """Send SIGSEGV to the engine's own thread, as a bad pointer would."""
    names = Path(f"/proc/{pid}/task").glob("*/comm")
    (tid,) = (int(each.parent.name) for each in names if each.read_text().endswith(f":{engine}\n"))
    os.kill(tid, signal.SIGSEGV)


def test_engines_run_at_once_in_one_process_and_updates_harm_no_other(client, files):
    before = pids(client)
    assert len(set(before.values())) == 1
    worker = psutil.Process(before["adds"])
    with client.prepare("adds") as adds, client.prepare("slow", channel="lane") as slow:
        assert answer(submit(slow, SOME)) == SOME * (SOME - 1) // 2
        assert adds.infer(X).tolist() == [[1.0] * 4]
        wait_until(lambda: engine_status(client, "adds")["requests"])  # counted after the reply
        engines = client.status()["engines"]
        assert [engines[name]["requests"] for name in before] == [1, 1, 0]
        assert engines["slow"]["cpu_seconds"] > engines["risky"]["cpu_seconds"]
        assert sum(engines[name]["memory"] for name in before) < worker.memory_info().rss

        def held():
            return worker.num_fds(), worker.num_threads(), len(list(client.dir.glob("w*")))

        at_first = held()
        for constant in (2.0, 3.0):
            tflite.add_constant(files / "adds.tflite", constant)
            assert client.reload()["replaced"] == ["adds"]
            assert adds.infer(X).tolist() == [[constant] * 4]
        wait_until(lambda: all(map(operator.le, held(), at_first)))
        assert sum("adds.tflite" in each.path for each in worker.memory_maps()) == 1

        (files / "adds.tflite").write_bytes(b"torn")
        with pytest.raises(LoadFailed, match="adds"):
            client.reload()
        tflite.add_constant(files / "adds.tflite", 4.0)
        (files / "model.py").write_text(
            "from inferd.sdk.plugin import *\n@plugin_interface_impl(name='model')\nclass A: ..."
        )
        with pytest.raises(LoadFailed, match=r"cannot share 'all': it needs .*model.py"):
            client.reload()
        assert adds.infer(X).tolist() == [[3.0] * 4]
    assert pids(client) == before
    assert not any(each["restarts"] for each in client.status()["engines"].values())


def test_only_the_engine_at_fault_fails_and_it_stays_apart_until_its_files_change(client, files):
    with client.prepare("slow") as slow, client.prepare("risky") as risky:
        innocent = running(client, slow, SOME)
        os.kill(pids(client)["slow"], signal.SIGKILL)
        assert answer(innocent) == SOME * (SOME - 1) // 2
        wait_until(lambda: engine_status(client, "adds")["restarts"])
        assert len(set(pids(client).values())) == 1

        innocent = running(client, slow, SOME)
        crash(pids(client)["adds"], "adds")
        assert answer(innocent) == SOME * (SOME - 1) // 2
        wait_until(lambda: engine_status(client, "adds")["apart"])
        assert "SIGSEGV" in engine_status(client, "adds")["apart"]
        assert "because of engine 'adds'" in engine_status(client, "slow")["error"]
        now = pids(client)
        assert now["slow"] == now["risky"] != now["adds"]

        innocent, guilty = running(client, slow, SOME * 3), submit(risky, FOR_EVER, timeout=60)
        with pytest.raises(WorkerDied, match="hang_timeout"):
            guilty.result()
        assert answer(innocent) == SOME * 3 * (SOME * 3 - 1) // 2
    assert len(set(pids(client).values())) == 3
    assert engine_status(client, "slow")["apart"] is None

    tflite.add_constant(files / "adds.tflite", 2.0)
    client.reload(engines=["adds", "risky"])
    now = pids(client)
    assert now["adds"] == now["slow"] != now["risky"]
    assert engine_status(client, "adds")["apart"] is None
    assert "hang_timeout" in engine_status(client, "risky")["apart"]


def test_the_process_ends_with_its_last_engine():
    table = {"plugin": "probe", "process": "p", "idle_unload": 0.2}
    config = {"engines": {"a": table, "b": table}, "max_workers": 1}
    with Service(config=config) as service, Client(service.dir) as client:
        with client.prepare("a"), client.prepare("b"):
            assert engine_status(client, "b")["error"] is None
        wait_until(lambda: not any(each["workers"] for each in client.status()["engines"].values()))
        names = [each.name() for each in psutil.Process(service.pid).children()]
        assert "inferd:p" not in names
