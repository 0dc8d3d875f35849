"""How the gateway holds its sessions, with the gateway's event loop in this process."""

import asyncio
import os
from pathlib import Path

import pytest

from inferd.sdk import Client, LimitExceeded, Service
from inferd.tools.gateway import engines
from tests.support import inferd
from tests.support.tflite import add_constant

PLUGINS = Path(__file__).parent / "plugins"


def test_workers_that_a_reload_adds_get_sessions_under_traffic(tmp_path, monkeypatch):
    def configure(workers):
        engine = f'engines.puppet = {{ plugin = "puppet", workers = {workers} }}'
        (tmp_path / "inferd.toml").write_text(f'plugin_path = ["{PLUGINS}"]\n{engine}')

    async def overlapping_requests(held):
        async with held.session("puppet") as first:
            configure(2)
            assert inferd("reload", f"--dir={service.dir}").returncode == 0
            monkeypatch.setattr(engines, "IDLE_TIME", 0)
            async with held.session("puppet") as second:
                assert second is not first

    configure(1)
    with Service(config=tmp_path / "inferd.toml") as service, Client(service.dir) as client:
        asyncio.run(overlapping_requests(engines.Engines(client, 0)))


def test_an_idle_engine_that_cannot_start_does_not_count_as_ready(tmp_path):
    models = {name: add_constant(tmp_path / f"{name}.tflite") for name in ("fine", "gone", "huge")}
    os.truncate(models["huge"], 2**28)
    config = {"memory": "200 MiB", "engines": {name: {"model": it} for name, it in models.items()}}
    with Service(config=config) as service, Client(service.dir) as client:
        models["gone"].unlink()
        with pytest.raises(LimitExceeded, match="no room"):
            client.prepare("huge")
        unable = dict.fromkeys(["gone", "huge"], "unable to start")
        assert engines.served(client.status()) == {"fine": "idle", **unable}


def test_an_engine_that_lacks_its_model_is_ready_if_an_older_one_will_serve(tmp_path):
    for version in "12":
        (tmp_path / "add" / version).mkdir(parents=True)
    add_constant(tmp_path / "add/1/model.tflite")
    (tmp_path / "add/2/model.tflite.part").touch()
    with Service([tmp_path]) as service, Client(service.dir) as client:
        status = client.status()
        assert "is missing" in status["engines"]["add"]["problem"]
        assert engines.served(status) == {"add": "idle"}
