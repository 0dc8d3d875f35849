"""An update that does not fit in memory leaves the last good version serving."""

import os

import pytest

from inferd.sdk import Client, LoadFailed, Service
from tests.runtime.store.test_restart import added, kill
from tests.support.rig import Listening
from tests.support.served import write_config
from tests.support.tflite import add_constant


def test_it_stays_out_after_a_reload_the_servers_death_and_a_restart(tmp_path):
    model, engines = add_constant(tmp_path / "add.tflite", 1), {"add": {"model": "add.tflite"}}
    settings = {"memory": "200 MB", "state_dir": tmp_path / "state", "engines": engines}
    file = write_config(tmp_path / "inferd.toml", settings)
    with Service(config=file) as service, Listening(service.dir) as client:
        assert added(client) == 1
        os.truncate(add_constant(model, 2), 210 * 10**6)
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
