"""Several workers, unloading and reloading."""

import hashlib
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from inferd.sdk import Client, ConfigError, EngineNotFound, LoadFailed, Service, StateLost
from tests.support import inferd, wait_until, worker_pid
from tests.support.rig import PLUGINS, Listening, config, engine_status
from tests.support.served import write_config
from tests.support.tflite import add_constant

ZEROS = np.zeros((1, 4), "float32")


@contextmanager
def traffic(call):
    """Calls without a pause. Any error surfaces when the block ends."""
    stop, seen = threading.Event(), []

    def work():
        while not stop.is_set():
            seen.append(call())

    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        try:
            yield seen
        finally:
            stop.set()
        running.result()


def test_sessions_are_spread_over_workers_that_run_where_they_are_told():
    cpu, nice = max(os.sched_getaffinity(0)), min(os.nice(0) + 3, 19)
    engine = {"plugin": "stateful", "workers": 2, "cpus": [cpu], "nice": nice}
    with Service(config=config(rig=engine)) as service, Client(service.dir) as client:
        sessions = [client.prepare("rig") for _ in range(4)]
        pids = [session.infer("pid") for session in sessions]
        assert [pids.count(pid) for pid in pids] == [2] * 4
        assert sessions[0].infer("scheduling") == [[cpu], nice]
        os.kill(pids[0], signal.SIGKILL)
        assert [s.infer("pid") for s, p in zip(sessions, pids, strict=True) if p != pids[0]] == [
            pid for pid in pids if pid != pids[0]
        ]


def test_an_idle_worker_is_unloaded_unless_a_session_has_state(channel):
    engines = {"rig": {"idle_unload": 0.3}, "stateful": {"plugin": "stateful", "idle_unload": 0.1}}
    with Service(config=config(**engines)) as service, Listening(service.dir) as client:
        stateful, stateless = (
            client.prepare(name, channel=channel) for name in ("stateful", "rig")
        )
        stateless.set_option(1, b"kept")
        first = stateless.infer("pid")
        wait_until(lambda: not psutil.pid_exists(first))
        wait_until(lambda: engine_status(client, "rig")["state"] == "idle")
        assert stateless.infer("state")["options"] == {1: b"kept"}
        assert stateful.infer("count") == 1
        stateful.close()
        wait_until(lambda: not engine_status(client, "stateful")["workers"])
        assert engine_status(client, "rig")["restarts"] == 0
        assert client.no_more_events()


def test_a_new_model_takes_over_under_traffic(tmp_path, channel):
    model = add_constant(tmp_path / "add.tflite", 0)
    with Service([model]) as service, Listening(service.dir) as client:
        session = client.prepare("add", channel=channel)
        with traffic(lambda: session.infer(ZEROS)[0, 0]) as seen:
            for constant in (1, 2):
                add_constant(model, constant)
                assert client.reload()["replaced"] == ["add"]
                assert session.infer(ZEROS)[0, 0] == constant
            add_constant(model, 3)
            os.kill(service.pid, signal.SIGHUP)
            wait_until(lambda: seen[-1] == 3)
        assert seen == sorted(seen)
        status = engine_status(client, "add")
        assert status["sha256"] == hashlib.sha256(model.read_bytes()).hexdigest()
        assert status["requests"] >= len(seen)
        assert client.no_more_events()


def test_a_bad_model_is_refused_and_cannot_take_the_engine_down(tmp_path):
    model = add_constant(tmp_path / "add.tflite", 1)
    with Service([model]) as service, Listening(service.dir) as client:
        session = client.prepare("add")
        add_constant(model, 2)
        checked = inferd("reload", "--check", "--dir", service.dir)
        assert (checked.returncode, checked.stdout) == (0, "would be replaced: add\n")
        add_constant(model, 2, width=5)
        with pytest.raises(ConfigError, match="open sessions, and its inputs would change"):
            client.reload()
        model.write_bytes(model.read_bytes()[:100])
        refused = inferd("reload", "--dir", service.dir)
        assert refused.returncode == 1
        assert "add.tflite" in refused.stderr
        for victim in (worker_pid(client, "add"), client.status()["server"]["pid"]):
            os.kill(victim, signal.SIGKILL)
            client.next_event()
            assert session.infer(ZEROS)[0, 0] == 1


def test_a_reload_changes_only_what_differs_and_all_or_nothing(tmp_path):
    path = tmp_path / "inferd.toml"

    def configure(label, **more):
        changed = {"plugin": "stateful", "options": {"label": label}}
        write_config(path, config(same={"plugin": "stateful"}, changed=changed, **more))

    configure("old", dropped={})
    with Service(config=path) as service, Listening(service.dir) as client:
        same, changed, dropped = map(client.prepare, ("same", "changed", "dropped"))
        assert same.infer("count") == 1
        configure("new", added={"plugin": "missing"})
        with pytest.raises(LoadFailed, match="'added' cannot load"):
            client.reload()
        configure("new", added={"wrokers": 2})
        with pytest.raises(ConfigError, match="did you mean 'workers'"):
            client.reload()
        assert changed.infer("label") == "old"

        configure("new", added={})
        report = client.reload()
        assert [report[key] for key in ("added", "replaced", "removed")] == [
            ["added"],
            ["changed"],
            ["dropped"],
        ]
        with pytest.raises(StateLost, match="reload"):
            changed.infer("label")
        assert (changed.infer("label"), same.infer("count")) == ("new", 2)
        with pytest.raises(EngineNotFound):
            dropped.infer("pid")

        path.write_text("broken")
        os.kill(client.status()["server"]["pid"], signal.SIGKILL)
        client.next_event()
        assert client.prepare("changed").infer("label") == "new"


def test_a_changed_plugin_file_is_reloaded(tmp_path):
    shutil.copy(f"{PLUGINS}/rig.py", tmp_path)
    plugin = tmp_path / "rig.py"
    with Service(config=config({"plugin_path": [tmp_path]}, rig={})) as service:
        with Client(service.dir) as client, client.prepare("rig") as session:
            assert client.reload()["replaced"] == []
            plugin.write_text(plugin.read_text().replace("self.options.label", "'edited'"))
            assert client.reload()["replaced"] == ["rig"]
            assert session.infer("label") == "edited"
        assert list(tmp_path.iterdir()) == [plugin]


def test_an_exclusive_engine_stops_first_and_requests_wait(tmp_path):
    path, on_load = tmp_path / "inferd.toml", tmp_path / "on-load"

    def configure(**options):
        write_config(path, config(npu={"exclusive": True, "options": {"device": "npu", **options}}))

    configure(label="old")
    with Service(config=path) as service, Client(service.dir) as client:
        session = client.prepare("npu")
        with traffic(lambda: session.infer("label")) as seen:
            on_load.write_text("raise")
            configure(label="bad", on_load=on_load)
            assert client.reload(check_only=True)["untried"] == ["npu"]
            with pytest.raises(LoadFailed, match="told to fail"):
                client.reload()
            assert session.infer("label") == "old"
            configure(label="new")
            client.reload()
            wait_until(lambda: seen[-1] == "new")
        assert set(seen) == {"old", "new"}


def test_a_reload_tries_unused_engines_one_at_a_time(tmp_path, gate):
    """Both need the one device, and the second may not start on it in the meantime."""
    path, on_load = tmp_path / "inferd.toml", tmp_path / "on-load"

    def configure(**options):
        second = {"exclusive": True, "options": {"device": "npu", **options}}
        write_config(
            path, config(first={"options": {"device": "npu", "label": str(options)}}, second=second)
        )

    configure(label="old")
    with Service(config=path) as service, Client(service.dir) as client:
        on_load.write_text(gate.path)
        configure(label="new", on_load=on_load)
        with ThreadPoolExecutor(2) as pool:
            reloading = pool.submit(client.reload)
            gate.wait_reached()
            preparing = pool.submit(client.prepare, "second")
            wait_until(lambda: engine_status(client, "second")["sessions"])
            started = engine_status(client, "second")["workers"]
            gate.open()
        assert not started
        assert reloading.result()["replaced"] == ["first", "second"]
        assert preparing.result().infer("label") == "new"


def test_a_session_with_no_worker_learns_that_its_tensors_have_changed(tmp_path):
    model = add_constant(tmp_path / "add.tflite", 1)
    with Service([model]) as service, Client(service.dir) as client:
        session = client.prepare("add", channel="lane")
        for width in (4, 5):  # after the first, the idle session has no worker
            add_constant(model, 2, width=width)
            client.reload()
        wider = np.zeros((1, 5), "float32")
        with pytest.raises(StateLost, match="other inputs or outputs"):
            session.infer(wider)
        assert (session.inputs[0].shape[1], session.infer(wider).shape) == (5, (1, 5))
