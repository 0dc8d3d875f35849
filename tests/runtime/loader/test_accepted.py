"""What a worker imports after a crash. tests/runtime/server/test_updating.py has the reloads."""

import os
import signal

from inferd.sdk import Service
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
