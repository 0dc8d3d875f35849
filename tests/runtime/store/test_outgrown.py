"""An update that does not fit in memory leaves the last good version serving."""

import os
import time

import pytest

from inferd.runtime.server.engine_life import RETRY_PARKED_AFTER
from inferd.sdk import Client, LimitExceeded, LoadFailed, Service
from tests.runtime.server.budget.test_owner import MB, PLUGIN, engine
from tests.runtime.store.test_restart import added, kill
from tests.support.plugins import algorithm
from tests.support.rig import Listening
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
