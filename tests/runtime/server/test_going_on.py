"""The server's own limits, and the order in which it stops."""

import os
import resource
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

from inferd.runtime.server.watch import LONGEST
from inferd.sdk import Client, DeadlineExceeded, LimitExceeded, Service, ServiceDead
from tests.support import is_gone, wait_until, worker_pid
from tests.support.rig import PLUGINS, Listening, answer, config, engine_status, submit
from tests.support.tflite import add_constant

OUTER = """
import time
from pathlib import Path
import time
from inferd.runtime.server.watch import LONGEST
from inferd.sdk import Client
from inferd.sdk.plugin import *

@plugin_interface_impl(name="outer", version=1, api="1.0")
class Outer(Plugin):
    def load(self, context):
        self.folder, self.client = context.service_dir, Client(context.service_dir)

    def prepare(self, session, data):
        session.state = self.client.prepare(name) if (name := bytes(data).decode()) else None

    def sync_process(self, request):
        (gate,) = decode(request.msg)
        Path(gate + ".reached").touch()
        while not Path(gate).exists():
            time.sleep(0.005)
        with Client(self.folder) as late:
            label = late.prepare("unused").infer("label")
        return Response(request.encode([request.session.state.infer("count"), label]))
"""


def nested(folder):
    (folder / "outer.py").write_text(OUTER)
    engines = {
        "outer": {"plugin": "outer"},
        "other": {"plugin": "outer"},
        "inner": {"plugin": "stateful"},
        "unused": {"options": {"label": "late"}},
    }
    settings = {"plugin_path": [PLUGINS, str(folder)], "drain_timeout": 100.0}
    return Service(config=config(settings, **engines))


def test_at_sigterm_a_plugin_can_still_call_other_engines(tmp_path, gate):
    with nested(tmp_path) as service, Client(service.dir) as client:
        session, supervisor = client.prepare("outer", b"inner"), psutil.Process(service.pid)
        futures = [submit(session, gate.path) for _ in range(3)]
        gate.wait_reached()
        supervisor.terminate()
        wait_until(lambda: engine_status(client, "outer")["workers"][0]["state"] == "leaving")
        with Client(service.dir) as newcomer, pytest.raises((ServiceDead, DeadlineExceeded)):
            newcomer.status(0.1)
        gate.open()
        assert [answer(future) for future in futures] == [[count, "late"] for count in (1, 2, 3)]
        wait_until(lambda: is_gone(supervisor))


def test_engines_that_hold_each_other_do_not_delay_the_stop(tmp_path):
    with nested(tmp_path) as service, Client(service.dir) as client:
        supervisor = psutil.Process(service.pid)
        with client.prepare("outer", b"other"), client.prepare("other", b"outer"):
            supervisor.terminate()
            wait_until(lambda: is_gone(supervisor))


def test_a_reload_that_is_under_way_does_not_delay_the_stop(tmp_path, gate):
    on_load = tmp_path / "on-load"
    settings = config({"drain_timeout": 100.0}, rig={"options": {"on_load": on_load}})
    on_load.write_text(gate.path)
    with (
        ThreadPoolExecutor(1) as pool,
        Service(config=settings) as service,
        Client(service.dir) as client,
    ):
        reloading = pool.submit(client.reload, engines=["rig"])
        gate.wait_reached()
        supervisor = psutil.Process(service.pid)
        supervisor.terminate()
        wait_until(lambda: is_gone(supervisor))
        assert isinstance(reloading.exception(), ServiceDead)


def test_a_server_that_is_short_of_descriptors_refuses_and_goes_on(tmp_path, capfd):
    model = add_constant(tmp_path / "add.tflite", 1)
    engines = config(rig={}, add={"plugin": "model", "model": str(model)})
    with Service(config=engines) as service, Listening(service.dir) as client:
        session, server = client.prepare("rig", channel="lane"), client.status()["server"]["pid"]
        _, most = resource.prlimit(server, resource.RLIMIT_NOFILE)

        def leave(spare):
            used = len(list(Path(f"/proc/{server}/fd").iterdir()))
            resource.prlimit(server, resource.RLIMIT_NOFILE, (used + spare, most))

        leave(44)
        with ExitStack() as crowd:
            with pytest.raises(LimitExceeded, match="ulimit -n"):
                for _ in range(44):
                    crowd.enter_context(Client(service.dir)).status(5)
            os.kill(worker_pid(client, "rig"), signal.SIGKILL)
            client.next_event()
            assert session.infer("pid") == worker_pid(client, "rig")
            for spare in range(8):
                leave(spare)
                for attempt in (lambda: client.prepare("add"), client.reload):
                    with pytest.raises(LimitExceeded, match="ulimit -n"):
                        attempt()
        resource.prlimit(server, resource.RLIMIT_NOFILE, (3, most))
        with Client(service.dir) as late, ThreadPoolExecutor(1) as pool:
            asking = pool.submit(late.status)
            wait_until(lambda: "cannot accept a client" in capfd.readouterr().err)
            time.sleep(LONGEST + 0.1)  # the span in which it takes a sample
            leave(100)
            assert asking.result()["healthy"]
        assert client.prepare("add").inputs
        assert client.status()["server"] == {"pid": server, "restarts": 0}
