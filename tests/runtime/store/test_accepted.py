"""What the loader notes for a reload. tests/runtime/server/test_updating.py has the rest."""

import os
import signal

from inferd.sdk import Client, Service
from tests.support import worker_pid
from tests.support.plugins import algorithm
from tests.support.rig import Listening

OPTIONAL = """
try:
    from _local import WORD
except ImportError:
    WORD = "default"
"""
BODY = """
    stateless = True
    def sync_process(self, request): return Response(request.encode(WORD))
"""


def test_an_optional_module_that_appears_waits_for_a_reload(tmp_path):
    (tmp_path / "a.py").write_text(OPTIONAL + algorithm("a", body=BODY))
    config = {"plugin_path": [tmp_path], "engines": {"a": {"plugin": "a"}}}
    with Service(config=config) as service, Listening(service.dir) as client:
        session = client.prepare("a")
        assert client.reload()["replaced"] == []
        (tmp_path / "_local.py").write_text("WORD = 'local'")
        os.kill(worker_pid(client, "a"), signal.SIGKILL)
        client.next_event()
        assert session.infer(0) == "default"
        assert client.reload()["replaced"] == ["a"]
        assert session.infer(0) == "local"


def test_a_reload_sees_files_that_numpy_and_pkgutil_have_read(tmp_path):
    load = """
    def load(self, context):
        global WORD
        mean = __import__("numpy").loadtxt(context.folder / "mean.txt")
        WORD = f"{mean:g} {__import__('pkgutil').get_data(__name__, 'name.txt').decode()}"
    """
    (tmp_path / "a.py").write_text(algorithm("a", body=load + BODY))
    (tmp_path / "inferd.toml").write_text('plugin_path = ["."]\nengines.a.plugin = "a"')
    for name in ("mean.txt", "name.txt"):
        (tmp_path / name).write_text("1")
    with Service(config=tmp_path / "inferd.toml") as service, Client(service.dir) as client:
        session = client.prepare("a")
        assert client.reload()["replaced"] == []
        for name, answer in (("mean.txt", "2 1"), ("name.txt", "2 2")):
            (tmp_path / name).write_text("2")
            assert client.reload()["replaced"] == ["a"]
            assert session.infer(0) == answer
