import os
import signal
from pathlib import Path
from pkgutil import resolve_name

import psutil
import pytest

from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.shared.preload import modules_for
from inferd.sdk import Client, LoadFailed, Service
from tests.support import is_gone, wait_until, worker_pid
from tests.support.rig import PLUGINS, answer, config, submit
from tests.support.tflite import add_constant

LOOK = """
import ctypes, os, random, subprocess, sys
import numpy as np
from inferd.sdk.plugin import Plugin, Response, decode, plugin_interface_impl

@plugin_interface_impl(name="look", version=1, api="1.0")
class Look(Plugin):
    stateless = True

    def sync_process(self, request):
        return Response(request.encode(eval(decode(request.msg)[0])))
"""


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugins")
    (folder / "look.py").write_text(LOOK)
    (folder / "crash.py").write_text(LOOK.replace("look", "crash") + "ctypes.string_at(0)\n")
    return folder


def looking(plugins, **engines):
    tables = {name: {"plugin": "look", **table} for name, table in engines.items()}
    return config({"plugin_path": [PLUGINS, plugins]}, **tables)


@pytest.fixture(scope="module")
def service(plugins):
    engines = {
        "one": {},
        "two": {"threads": 2},
        "fresh": {"template": False},
        "crash": {"plugin": "crash"},
        "rig": {"plugin": "rig", "options": {"label": "what only rig may know"}},
        "add": {"plugin": "model", "model": add_constant(plugins / "add.tflite")},
    }
    with Service(config=looking(plugins, **engines)) as service:
        yield service


def look(client, engine, expression):
    with client.prepare(engine) as session:
        return session.infer(expression)


def template_of(client):
    return psutil.Process(client.status()["template"]["pid"])


def test_a_worker_is_a_fork_with_a_life_of_its_own(service, client):
    facts = "[id(np), os.getpid(), os.getpgrp(), os.getppid(), random.random(), np.random.rand()]"
    one, two, fresh = (look(client, name, facts) for name in ("one", "two", "fresh"))
    assert one[0] == two[0] != fresh[0]
    assert one[4] != two[4] and one[5] != two[5]
    for name, (_, pid, group, parent, *_) in {"one": one, "fresh": fresh}.items():
        assert (group, parent) == (pid, service.pid)
        assert f"inferd.runtime.worker {name}" in " ".join(psutil.Process(pid).cmdline())
        assert 500 < int(Path(f"/proc/{pid}/oom_score_adj").read_text()) <= 600
    assert psutil.Process(one[1]).name() == "inferd:one"


def test_a_worker_inherits_nothing_of_other_engines(client):
    for other in ("rig", "add"):
        client.prepare(other).close()
    os.kill(look(client, "one", "os.getpid()"), signal.SIGKILL)
    wait_until(lambda: client.status()["engines"]["one"]["restarts"])
    pid = worker_pid(client, "one")

    def opened(pid):
        targets = (str(fd.readlink()) for fd in Path(f"/proc/{pid}/fd").iterdir())
        return {each for each in targets if each.startswith(("socket:", "/memfd:inferd-model"))}

    def knows(pid):
        with Path(f"/proc/{pid}/mem").open("rb") as memory:
            for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
                start, end = (int(each, 16) for each in line.split()[0].split("-"))
                if " rw-p " in line and b"only rig" in os.pread(
                    memory.fileno(), end - start, start
                ):
                    return True
        return False

    supervisor = psutil.Process(pid).parent()
    for other in (supervisor, *supervisor.children()):
        assert other.pid == pid or not opened(pid) & opened(other.pid)
    assert knows(worker_pid(client, "rig")) and not knows(pid)


def test_a_plugin_can_change_the_encoding_of_a_log_that_goes_to_a_file(capfd, plugins):
    with Service(config=looking(plugins, one={})) as service, Client(service.dir) as client:
        change = "[each.reconfigure(encoding='utf-8') for each in (sys.stdout, sys.stderr)]"
        look(client, "one", f"{change}, print('é')")
    assert capfd.readouterr().out == "é\n"


def test_all_that_is_preloaded_exists():
    """The template passes over a name that it cannot import."""
    files = {"a": "a.onnx", "b": "b.tflite"}
    for plugin in ("object-detection", "keyword-spotting"):
        names = modules_for(EngineConfig(plugin=plugin, device="ethos-u", models=files))
        assert all(map(resolve_name, names))


def test_numpy_gets_the_engines_threads(client):
    threads = "[each['num_threads'] for each in __import__('threadpoolctl').threadpool_info()]"
    assert look(client, "one", threads) == [1]
    assert look(client, "two", threads) == [min(2, len(os.sched_getaffinity(0)))]


def test_a_plugin_that_crashes_on_import_leaves_the_template_alone(client):
    look(client, "one", "0")
    template = template_of(client)
    with pytest.raises(LoadFailed, match="SIGSEGV while it loaded"):
        client.prepare("crash")
    assert template_of(client) == template


def test_a_plugins_orphans_are_reaped(client):
    orphan = int(look(client, "one", "subprocess.check_output('true & echo $!', shell=True)"))
    wait_until(lambda: not psutil.pid_exists(orphan))


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_blow_to_the_template_costs_no_request(blow):
    with Service(config=config(rig={}, late={})) as service, Client(service.dir) as client:
        session, supervisor = client.prepare("rig"), psutil.Process(service.pid)
        pid, template = session.infer("pid"), template_of(client)
        supervisor.suspend()  # so that it hears of this only when it needs the template
        template.send_signal(blow)
        queued = submit(session, "pid")
        supervisor.resume()
        assert client.prepare("late").infer("echo", 1) == 1
        assert answer(queued) == session.infer("pid") == pid
        assert [each["restarts"] for each in client.status()["engines"].values()] == [0, 0, 0]


def with_runtime(tmp_path, monkeypatch, plugins, code, **others):
    """A service whose template imports `code` in place of LiteRT."""
    (tmp_path / "ai_edge_litert.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    return Service(
        config=looking(plugins, one={"model": add_constant(tmp_path / "add.tflite")}, **others)
    )


def test_a_reload_sees_an_upgraded_runtime(tmp_path, monkeypatch, plugins):
    with (
        with_runtime(tmp_path, monkeypatch, plugins, "VERSION = 1") as service,
        Client(service.dir) as client,
    ):
        version = "sys.modules['ai_edge_litert'].VERSION"
        assert look(client, "one", version) == 1
        (tmp_path / "ai_edge_litert.py").write_text("VERSION = 2")
        add_constant(tmp_path / "add.tflite", 2.0)
        assert client.reload()["replaced"] == ["one"]
        assert look(client, "one", version) == 2


@pytest.mark.parametrize(
    "code",
    [
        "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
        "import ctypes; ctypes.string_at(0)",
    ],
)
def test_a_runtime_that_spoils_the_template_means_a_fresh_interpreter(
    tmp_path, monkeypatch, plugins, code
):
    with (
        with_runtime(tmp_path, monkeypatch, plugins, code) as service,
        Client(service.dir) as client,
    ):
        assert not look(client, "one", "'ai_edge_litert' in sys.modules")
        assert "-m" in psutil.Process(worker_pid(client, "one")).cmdline()


_CROWDED = """
import os, time
cpus, until = os.sched_getaffinity(0), time.monotonic() + 2.5
os.sched_setaffinity(0, [max(cpus)])
first = all(os.fork() for _ in range(5))
while time.monotonic() < until:
    pass
if not first:
    os._exit(0)
os.sched_setaffinity(0, cpus)
"""


def test_a_template_that_waits_for_a_cpu_is_given_that_time(tmp_path, monkeypatch, plugins, capfd):
    patch = "from inferd.runtime.supervisor import spawner; spawner.FORK_TIME = 2.0"
    (tmp_path / "sitecustomize.py").write_text(patch)
    with (
        with_runtime(tmp_path, monkeypatch, plugins, _CROWDED) as service,
        Client(service.dir) as client,
    ):
        client.prepare("one").close()
    assert "has not forked a worker" not in capfd.readouterr().err


def test_the_template_ends_after_the_last_worker():
    with Service(config=config(rig={"idle_unload": 0.2})) as service, Client(service.dir) as client:
        with client.prepare("rig"):
            template = template_of(client)
        wait_until(lambda: is_gone(template))
        assert client.prepare("rig").infer("echo", 1) == 1


def test_another_engines_runtime_does_not_count_towards_memory_limit(
    tmp_path, monkeypatch, plugins
):
    heavy, limited = "WEIGHT = b'x' * 50_000_000", {"memory_limit": "50 MB"}
    with (
        with_runtime(tmp_path, monkeypatch, plugins, heavy, limited=limited) as service,
        Client(service.dir) as client,
    ):
        for engine in ("one", "limited"):
            assert look(client, engine, "'ai_edge_litert' in sys.modules")
