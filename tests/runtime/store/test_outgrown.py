"""An update that does not fit in memory leaves the last good version serving."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from inferd.runtime.server.engine_life import RETRY_PARKED_AFTER
from inferd.sdk import Client, InvalidInput, LimitExceeded, LoadFailed, Service
from tests.runtime.server.budget.test_owner import MB, PLUGIN, engine
from tests.runtime.store.test_restart import added, kill
from tests.support.plugins import algorithm
from tests.support.rig import Gate, Listening
from tests.support.served import write_config
from tests.support.tflite import add_constant

APP = """
    def load(self, context):
        self.stateless, self.kept = True, []
        context.accept({table!r})
        {first}
        for _ in range({size} // 5):
            self.kept.append(b"x" * 5_000_000)
            __import__("time").sleep(0.01)

    def sync_process(self, request):
        return Response(request.encode({version}))
"""
GATED = """
    def load(self, context):
        import os, time
        self.stateless, self.options, self.kept = True, context.options, []
        for _ in range(self.options.get("size", 0) // 5):
            self.kept.append(b"x" * 5_000_000)
            time.sleep(0.01)
        if gate := self.options.get("gate"):
            open(gate + ".reached", "w").close()
            while not os.path.exists(gate):
                time.sleep(0.002)
        os.stat(self.options.get("device", "/"))

    def sync_process(self, request):
        return Response(request.encode(self.options["version"]))
"""


@pytest.fixture
def install(tmp_path):
    """Install a version of a plugin whose memory has nothing to do with the size of its files."""
    (tmp_path / "hog.py").write_text(algorithm("hog", body=PLUGIN))
    (table := tmp_path / "table.bin").touch()
    engines = {"app": {"plugin": "app"}, "hog": engine(170, importance="critical")}
    settings = {"memory": "300 MB", "state_dir": tmp_path / "state", "plugin_path": ["."]}

    def install(version, size, first=""):
        body = APP.format(table=str(table), size=size, version=version, first=first)
        (tmp_path / "app.py").write_text(algorithm("app", body=body))
        return write_config(tmp_path / "inferd.toml", settings | {"engines": engines})

    return install


def version(client):
    with client.prepare("app") as session:
        return session.infer(0)


def test_it_stays_out_after_a_reload_the_servers_death_and_a_restart(tmp_path):
    model, engines = add_constant(tmp_path / "add.tflite", 1), {"add": {"model": "add.tflite"}}
    settings = {"memory": "200 MB", "state_dir": tmp_path / "state", "engines": engines}
    file = write_config(tmp_path / "inferd.toml", settings)
    with Service(config=file) as service, Listening(service.dir) as client:
        assert added(client) == 1
        os.truncate(add_constant(model, 2), 210 * MB)
        with pytest.raises(LoadFailed, match="no room"):
            client.reload()
        assert added(client) == 1
        kill(client, client.status()["server"]["pid"])
        assert added(client) == 1
    with Service(config=file) as service, Client(service.dir) as client:
        assert added(client) == 1
        assert "no room" in client.status()["engines"]["add"]["problem"]
        add_constant(model, 3)
        client.reload()
        assert (added(client), client.status()["healthy"]) == (3, True)


def test_a_shortage_that_keeps_both_versions_out_does_not_undo_it(tmp_path):
    os.truncate(model := add_constant(tmp_path / "add.tflite", 1), 80 * MB)
    (tmp_path / "hog.py").write_text(algorithm("hog", body=PLUGIN))
    engines = {"add": {"model": "add.tflite"}, "hog": engine(200, importance="critical")}
    settings = {"memory": "300 MB", "state_dir": tmp_path / "state", "plugin_path": ["."]}
    file = write_config(tmp_path / "inferd.toml", settings | {"engines": engines})
    with Service(config=file) as service, Client(service.dir) as client:
        assert added(client) == 1
    os.truncate(add_constant(model, 2), 81 * MB)
    with Service(config=file) as service, Client(service.dir) as client:
        with client.prepare("hog"), pytest.raises(LimitExceeded):
            added(client)
        client.unload("hog")
        assert (added(client), client.status()["healthy"]) == (2, True)


def test_nor_does_it_when_the_last_good_version_finds_room_but_no_worker(tmp_path):
    (tmp_path / "hog.py").write_text(algorithm("hog", body=PLUGIN))
    model = add_constant(tmp_path / "add.tflite", 1)
    engines = {"add": {"model": "add.tflite"}, "hog": engine(200, importance="critical")}
    settings = {"memory": "300 MB", "state_dir": tmp_path / "state", "plugin_path": ["."]}
    file = write_config(tmp_path / "inferd.toml", settings | {"max_workers": 1, "engines": engines})
    with Service(config=file) as service, Client(service.dir) as client:
        assert added(client) == 1
    os.truncate(add_constant(model, 2), 81 * MB)
    with Service(config=file) as service, Client(service.dir) as client:
        with client.prepare("hog"), pytest.raises(LimitExceeded, match="max_workers"):
            added(client)
        client.unload("hog")
        assert (added(client), client.status()["healthy"]) == (2, True)


def test_nor_does_it_where_only_a_load_shows_the_size(install):
    with Service(config=install(1, 120)) as service, Client(service.dir) as client:
        assert version(client) == 1
    with Service(config=install(2, 120)) as service, Client(service.dir) as client:
        with client.prepare("hog"):
            for _ in range(2):
                with pytest.raises(LimitExceeded):
                    version(client)
        client.unload("hog")
        assert (version(client), client.status()["healthy"]) == (2, True)


def test_a_last_good_version_that_is_broken_does_not_hold_up_the_update(install, tmp_path):
    (library := tmp_path / "library").touch()
    file = install(1, 120, first=f"__import__('os').stat({str(library)!r})")
    with Service(config=file) as service, Client(service.dir) as client:
        assert version(client) == 1
    library.unlink()
    with Service(config=install(2, 120)) as service, Client(service.dir) as client:
        with client.prepare("hog"), pytest.raises(LimitExceeded):
            version(client)
        client.unload("hog")
        assert (version(client), client.status()["healthy"]) == (2, True)


def test_a_last_good_version_that_fails_for_a_while_is_tried_again(install, tmp_path):
    (device := tmp_path / "device").touch()
    file = install(1, 10, first=f"__import__('os').stat({str(device)!r})")
    with Service(config=file) as service, Client(service.dir) as client:
        assert version(client) == 1
    device.unlink()
    with Service(config=install(2, 400)) as service, Client(service.dir) as client:
        with pytest.raises(LimitExceeded):
            version(client)
        assert not client.status()["healthy"]
        device.touch()
        time.sleep(RETRY_PARKED_AFTER)
        assert version(client) == 1


def test_large_files_that_it_does_not_load_do_not_keep_the_last_good_version_out(install, tmp_path):
    os.truncate(tmp_path / "table.bin", 250 * MB)
    with Service(config=install(1, 10)) as service, Client(service.dir) as client:
        assert version(client) == 1
    with Service(config=install(2, 400)) as service, Listening(service.dir) as client:
        assert version(client) == 1
        kill(client, client.status()["server"]["pid"])
        assert "no room" in client.status()["engines"]["app"]["problem"]


def test_a_reload_forgets_the_size_of_files_that_never_loaded(install):
    with Service(config=install(1, 400)) as service, Client(service.dir) as client:
        with pytest.raises(LimitExceeded):
            version(client)
        install(2, 10)
        client.reload()
        assert version(client) == 2


@pytest.fixture
def trial(tmp_path):
    """An update of the settings has found no room, and the last good version is held in its load.

    `fail` ends that load for want of a device, so that the engine turns back.
    """
    gate, device = Gate(tmp_path / "trial"), tmp_path / "device"
    update = Gate(tmp_path / "update")  # so that its load cannot end before the budget has seen it
    (tmp_path / "hog.py").write_text(algorithm("hog", body=PLUGIN))
    (tmp_path / "app.py").write_text(algorithm("app", body=GATED))
    settings = {"memory": "300 MB", "state_dir": tmp_path / "state", "plugin_path": ["."]}
    last_good = {"version": 1, "gate": gate.path, "device": str(device)}

    def configure(options, **others):
        app, hog = {"plugin": "app", "options": options}, engine(170, importance="critical")
        engines = others | {"app": app, "hog": hog}
        return write_config(tmp_path / "inferd.toml", settings | {"engines": engines})

    def fail():
        device.unlink()
        gate.open()
        with pytest.raises(LimitExceeded):
            asked.result()
        device.touch()
        update.open()

    gate.open()
    device.touch()
    with Service(config=configure(last_good)) as service, Client(service.dir) as client:
        assert version(client) == 1
    (tmp_path / "trial").unlink()
    (tmp_path / "trial.reached").unlink()
    file = configure({"version": 2, "size": 120, "gate": update.path})
    with (
        ThreadPoolExecutor() as pool,
        Service(config=file) as service,
        Client(service.dir) as client,
    ):
        client.prepare("hog").close()
        asked = pool.submit(version, client)
        gate.wait_reached()
        yield SimpleNamespace(
            client=client, pool=pool, last_good=last_good, configure=configure, fail=fail
        )


def test_turning_back_keeps_the_reason_of_a_reload_that_was_refused_meanwhile(trial, tmp_path):
    trial.configure({"version": 3, "device": str(tmp_path / "missing")})
    with pytest.raises(LoadFailed, match="missing"):
        trial.client.reload()
    trial.fail()
    trial.client.unload("hog")
    assert version(trial.client) == 2
    status = trial.client.status()["engines"]["app"]
    assert not status["healthy"] and "a reload was refused" in status["problem"]


def test_an_update_that_is_withdrawn_during_the_trial_does_not_come_back(trial, gate):
    slow = {"plugin": "app", "options": {"gate": gate.path}, "importance": "critical"}
    trial.configure(trial.last_good, slow=slow)
    reloaded = trial.pool.submit(trial.client.reload)
    gate.wait_reached()  # so the reload has compared the settings, and cannot end yet
    trial.fail()
    gate.open()
    reloaded.result()
    trial.client.unload("hog")
    assert (version(trial.client), trial.client.status()["healthy"]) == (1, True)


@pytest.mark.parametrize("old, new", [("lane", "zmq"), ("zmq", "lane")])
def test_the_last_good_version_takes_the_present_channels(tmp_path, old, new):
    def config(channel):
        engines = {"add": {"model": "add.tflite", "channels": [channel]}}
        settings = {"memory": "200 MB", "state_dir": tmp_path / "state", "engines": engines}
        return write_config(tmp_path / "inferd.toml", settings)

    model = add_constant(tmp_path / "add.tflite", 1)
    with Service(config=config(old)) as service, Client(service.dir) as client:
        client.prepare("add", channel=old).close()
    os.truncate(add_constant(model, 2), 210 * MB)
    with Service(config=config(new)) as service, Client(service.dir) as client:
        for _ in range(2):
            client.prepare("add", channel=new).close()
        with pytest.raises(InvalidInput, match=f"only the channel '{new}'"):
            client.prepare("add", channel=old)
        assert "no room" in client.status()["engines"]["add"]["problem"]
