"""Reloads of an engine that does not load, because its device is away."""

import pytest

from inferd.sdk import Client, LoadFailed, Service

DEVICE = """
from inferd.sdk.plugin import *

@plugin_interface_impl(name="device", version=1, api="1.0")
class Device(Plugin):
    def load(self, context):
        (context.folder / "plugged").stat()

    def sync_process(self, request):
        return Response(request.encode(1))
"""


@pytest.fixture
def client(tmp_path):
    (tmp_path / "device.py").write_text(DEVICE)
    table = 'plugin_path = ["."]\n[engines.device]\nplugin = "device"\nexclusive = true'
    (tmp_path / "inferd.toml").write_text(table)
    with Service(config=tmp_path / "inferd.toml") as service, Client(service.dir) as client:
        yield client


def test_it_answers_after_a_check(client, tmp_path):
    with pytest.raises(LoadFailed):
        client.prepare("device")
    (tmp_path / "plugged").touch()
    client.reload(check_only=True)
    assert client.prepare("device").infer() == 1


def test_an_update_that_it_missed_is_a_problem_until_a_reload_succeeds(client, tmp_path):
    (plugged := tmp_path / "plugged").touch()
    client.prepare("device").close()
    client.unload("device")
    plugged.unlink()
    with pytest.raises(LoadFailed):
        client.prepare("device")
    (tmp_path / "device.py").write_text(DEVICE.replace("encode(1)", "encode(2)"))
    assert "device" in client.reload()["failed"]
    assert "its present files do not load" in client.status()["engines"]["device"]["problem"]
    plugged.touch()
    client.reload()
    assert (client.prepare("device").infer(), client.status()["healthy"]) == (2, True)
