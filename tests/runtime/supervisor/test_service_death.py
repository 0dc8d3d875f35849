import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from inferd.runtime.shared import sockets
from inferd.sdk import Client, ConfigError, Service, ServiceDead, StateLost
from inferd.tools.commands.stress.usage import service_processes
from tests.support import ROOT, inferd, is_gone, wait_until, worker_pid
from tests.support.plugins import algorithm
from tests.support.rig import Listening, answer, config, script, submit
from tests.support.served import serve, socket_folder, write_config

ENGINES = config(rig={}, stateful={"plugin": "stateful"})


@pytest.fixture
def folder():
    with socket_folder() as folder:
        yield folder


@pytest.fixture
def config_file(tmp_path):
    return write_config(tmp_path / "inferd.toml", ENGINES)


def in_role(supervisor, role):
    return [process for kind, process in service_processes(supervisor) if kind == role]


def assert_all_end(processes):
    wait_until(lambda: all(map(is_gone, processes)))


def test_the_same_objects_work_after_the_server_is_killed(channel, gate):
    with (
        Service(config=ENGINES) as service,
        Listening(service.dir) as client,
        client.prepare("rig", channel=channel) as busy,
        client.prepare("stateful", channel=channel) as idle,
        client.alloc(9999) as frame,
    ):
        busy.set_option(1, b"kept")
        busy.infer("spawn")
        result, pending = busy.infer("echo", b"r" * 9999), gate.hold(busy, frame)
        below = psutil.Process(service.pid).children(recursive=True)
        os.kill(client.status()["server"]["pid"], signal.SIGKILL)
        assert isinstance(pending.exception(), ServiceDead)
        assert client.next_event().scope == "server"
        assert frame.wait_returned(30)
        assert_all_end(below)
        assert busy.infer("state")["options"] == {1: b"kept"}
        with pytest.raises(StateLost):
            idle.infer("count")
        assert (idle.infer("count"), result) == (1, b"r" * 9999)
        assert client.status()["server"]["restarts"] == 1
        frame.free()
        assert client.no_more_events()


def test_a_client_may_start_first_and_outlive_a_killed_supervisor(folder, config_file, channel):
    with Listening(folder) as client, ThreadPoolExecutor(1) as pool:
        with pytest.raises(ServiceDead, match=f"no inferd service in {folder}"):
            client.prepare("rig", timeout=0.05)
        early = pool.submit(client.prepare, "rig", channel=channel)
        with serve(folder, config_file) as supervisor:
            session = early.result()
            session.infer("spawn")
            hung = submit(session, "misbehave", "deadlock")
            below = supervisor.children(recursive=True)
            supervisor.kill()
            assert_all_end(below)
        assert isinstance(hung.exception(), ServiceDead)
        assert client.next_event().scope == "server"
        meanwhile = submit(session, "echo", 1)
        with serve(folder, config_file):
            assert answer(meanwhile) == 1
            assert client.no_more_events()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("victim", ["supervisor", "server"])
def test_a_kill_at_any_step_of_starting_leaves_nothing_in_the_way(tmp_path, folder, victim):
    settings = write_config(tmp_path / "inferd.toml", config(rig={"preload": True}))
    for delay in (0.0, 0.05, 0.15, 0.3):
        with serve(folder, settings) as supervisor:
            server = wait_until(partial(in_role, supervisor, "server"))[0]
            time.sleep(delay)  # picks the step, and synchronises nothing
            supervisor.suspend()
            below = supervisor.children(recursive=True)
            (supervisor if victim == "supervisor" else server).kill()
            if victim == "server":
                supervisor.resume()
                with Client(folder) as client:
                    assert wait_until(lambda: answers(client))
            assert_all_end(below)
    with serve(folder, settings), Client(folder) as client:
        assert answers(client)


@pytest.fixture
def impatient(folder, config_file):
    """A supervisor whose time limits are short."""
    code = """if True:
        from inferd.runtime.supervisor import __main__, life, supervisor
        supervisor.PING_INTERVAL, supervisor.HANG_TIMEOUT, life.MAX_DELAY = 0.05, 0.5, 0.05
        raise SystemExit(__main__.main())
    """
    command = [sys.executable, "-P", "-c", code, "--dir", folder, "--config", config_file]
    with psutil.Popen(command) as supervisor:
        yield supervisor
        if supervisor.poll() is None:
            supervisor.terminate()


def test_a_frozen_server_is_replaced_by_one_that_gets_its_sighup(impatient, folder, config_file):
    with Listening(folder) as client:
        client.prepare("rig").close()
        os.kill(client.status()["server"]["pid"], signal.SIGSTOP)
        write_config(config_file, config(added={}))
        impatient.send_signal(signal.SIGHUP)
        assert client.next_event().scope == "server"
        wait_until(lambda: "added" in client.status()["engines"])


def test_a_supervisor_exits_when_no_server_can_start_any_more(impatient, folder):
    with Client(folder) as client:
        client.prepare("rig").close()
        server = client.status()["server"]["pid"]
    impatient.suspend()
    os.kill(server, signal.SIGKILL)
    wait_until(lambda: is_gone(psutil.Process(server)))
    (folder / "server.sock").unlink()
    (folder / "server.sock").mkdir()  # which no socket can replace
    impatient.resume()
    assert impatient.wait(30) == 1


def test_a_deleted_folder_is_made_again_or_else_the_service_ends(impatient, folder, tmp_path):
    with Client(folder) as client:
        session = client.prepare("stateful")
        folder.rename(folder.with_name("gone"))
        with Client(folder) as newcomer:
            assert newcomer.prepare("stateful", timeout=20).infer("count") == 1
        assert session.infer("count") == 1
    with pytest.raises(ConfigError, match="another inferd service"):
        sockets.claim(folder)
    impatient.suspend()
    shutil.rmtree(folder)
    folder.touch()
    impatient.resume()
    assert impatient.wait(30) == 1


def test_a_sighup_is_not_lost_with_a_server_that_dies_during_its_reload(tmp_path, gate):
    file = write_config(tmp_path / "inferd.toml", config(rig={}))
    (tmp_path / "on-load").write_text(gate.path)
    with Service(config=file) as service, Listening(service.dir) as client:
        client.prepare("rig").close()
        write_config(file, config(rig={}, added={"options": {"on_load": "on-load"}}))
        os.kill(service.pid, signal.SIGHUP)
        gate.wait_reached()
        os.kill(client.status()["server"]["pid"], signal.SIGKILL)
        client.next_event()
        gate.open()
        wait_until(lambda: "added" in client.status()["engines"])


DAEMONS = """
    stateless = True
    def sync_process(self, request):
        import subprocess
        script = "setsid sh -c 'setsid sleep 99 & echo $$ $!; exec sleep 99' &"
        with subprocess.Popen(script, shell=True, stdout=-1, env={"PATH": "/usr/bin:/bin"}) as sh:
            return Response(request.encode([int(pid) for pid in sh.stdout.readline().split()]))
"""


def test_children_in_sessions_of_their_own_end_with_their_worker_and_no_sooner(tmp_path):
    (tmp_path / "daemons.py").write_text(algorithm("daemons", body=DAEMONS))
    settings = {"plugin_path": [tmp_path], "engines": {n: {"plugin": "daemons"} for n in "ab"}}
    with Service(config=settings) as service, Client(service.dir) as client:
        of_a, of_b = ([*map(psutil.Process, client.prepare(name).infer(0))] for name in "ab")
        os.kill(worker_pid(client, "a"), signal.SIGKILL)
        assert_all_end(of_a)
        assert not any(map(is_gone, of_b))
    assert all(map(is_gone, of_b))


def test_a_server_that_is_slow_to_read_a_prepare_shifts_no_deadline(gate):
    """The client stops after its call, so that only the deadline can keep that from running."""
    code = """
import signal, threading
client = Client(dir)
server = client.status()["server"]["pid"]
os.kill(server, signal.SIGSTOP)
threading.Timer(1, os.kill, [server, signal.SIGCONT]).start()
session = client.prepare("rig", channel="lane")
print("prepared")
sys.stdin.readline()
session.submit(encode("record", "late"), timeout=0.2)
client.status()
os.kill(os.getpid(), signal.SIGSTOP)
"""
    with Service(config=ENGINES) as service, Client(service.dir) as client:
        session = client.prepare("rig")
        with script(code, service.dir) as slow:
            assert slow.stdout.readline() == "prepared\n"
            held = gate.hold(session)
            print(file=slow.stdin, flush=True)
            wait_until(lambda: psutil.Process(slow.pid).status() == psutil.STATUS_STOPPED)
            time.sleep(0.2)  # the deadline passes
            gate.open()
            answer(held)
            assert [session.infer("recorded") for _ in range(2)] == [[], []]


def answers(client):
    with suppress(ServiceDead), client.prepare("rig") as session:
        return session.infer("echo", True)
    return False


def test_sigterm_drains_and_exits_0(tmp_path, folder, channel, gate):
    journal = tmp_path / "journal"
    settings = write_config(tmp_path / "inferd.toml", config(rig={"options": {"journal": journal}}))
    with serve(folder, settings) as supervisor, Client(folder) as client:
        session = client.prepare("rig", channel=channel)
        futures = [gate.hold(session, 0), *(submit(session, "echo", n) for n in range(1, 10))]
        below = supervisor.children()
        supervisor.terminate()
        wait_until(lambda: refuses(folder))
        gate.open()
        assert list(map(answer, futures)) == list(range(10))
        assert supervisor.wait() == 0
    assert all(map(is_gone, below))
    assert journal.read_text() == f"release {os.getpid()} b'' True\nunload\n"
    assert not list(folder.iterdir())


def refuses(folder):
    """A stopping server hangs up at once on all but its own workers."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        return sock.connect_ex(str(folder / "server.sock")) or select.select([sock], [], [], 0.1)[0]


def test_draining_has_a_limit(gate):
    with Service(config=config({"drain_timeout": 0.2}, rig={})) as service:
        with Client(service.dir) as client:
            stuck = gate.hold(client.prepare("rig"))
            service.close()
            assert isinstance(stuck.exception(), ServiceDead)
        assert not service.dir.exists()


def test_of_two_services_in_one_folder_the_second_changes_nothing(folder, config_file):
    with serve(folder, config_file), Listening(folder) as client:
        session = client.prepare("rig")
        second = inferd("serve", "--dir", folder, "--config", config_file)
        assert second.returncode == 2
        assert "another inferd service is running" in second.stderr
        assert session.infer("echo", 1) == 1
        client.prepare("rig").close()
        assert client.no_more_events()


def test_a_private_service_ends_with_its_owner():
    code = f"""
service = Service(config={ENGINES})
session = Client(service.dir).prepare("rig")
print(service.dir)
sys.stdin.read()
"""
    with script(code, "") as owner:
        folder = Path(owner.stdout.readline().strip())
        below = psutil.Process(owner.pid).children(recursive=True)
    assert len(below) == 4
    assert_all_end(below)
    assert not folder.exists()


def test_a_service_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        service = pool.submit(Service, config=config(rig={"preload": True})).result()
    with service, Client(service.dir) as client:
        assert client.status()["engines"]["rig"]["state"] == "ready"
        assert answers(client)
        assert client.status()["engines"]["rig"]["restarts"] == 0


def test_deleted_sockets_are_reported_and_made_again(capfd, request, folder):
    supervisor = request.getfixturevalue("impatient")  # only now does `capfd` see its log
    with Client(folder) as client:
        session = client.prepare("stateful")
        for path in folder.iterdir():
            path.unlink()
        assert session.infer("count") == 1
        with Client(folder) as newcomer:
            newcomer.prepare("stateful").close()
        assert session.infer("count") == 2
    supervisor.terminate()
    supervisor.wait()
    assert "server.sock was deleted" in capfd.readouterr().err


def test_supervisor_and_server_hold_no_heavy_library_and_an_idle_worker_sleeps():
    with Service(config=config(rig={"preload": True})) as service, Client(service.dir) as client:
        for pid in (service.pid, client.status()["server"]["pid"]):
            maps = Path(f"/proc/{pid}/maps").read_text()
            assert not [name for name in ("numpy", "zmq", "litert", "onnx") if name in maps]
        worker = psutil.Process(worker_pid(client, "rig"))
        wait_until(lambda: worker.status() == psutil.STATUS_SLEEPING)
        before = worker.num_ctx_switches().voluntary
        time.sleep(1.5)  # the span that is observed
        assert worker.num_ctx_switches().voluntary - before <= 1


def test_it_runs_with_nothing_writable_but_its_socket_folder(folder, config_file):
    if subprocess.run(["unshare", "-m", "true"], check=False, capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    folder.mkdir()
    steps = f"""set -e
        mount --bind {folder} {folder}
        for point in $(findmnt -rno TARGET | grep -vx {folder}); do
            mount -o remount,bind,ro $point 2>/dev/null || true
        done
        for place in /tmp /dev/shm {ROOT}; do
            if touch $place/writable 2>/dev/null; then exit 9; fi
        done
        exec "$@"
    """
    with (
        serve(folder, config_file, prefix=["unshare", "-m", "sh", "-c", steps, "sh"]),
        Client(folder) as client,
        client.prepare("rig") as session,
    ):
        assert session.infer("echo", b"x" * 5_000_000) == b"x" * 5_000_000


def test_systemd_hears_ready_only_when_preloaded_engines_can_answer(tmp_path, folder, gate):
    (tmp_path / "on-load").write_text(gate.path)
    engine = {"preload": True, "options": {"on_load": "on-load"}}
    settings = write_config(tmp_path / "inferd.toml", config(rig=engine))
    address = f"inferd-test-{os.getpid()}"
    env = {**os.environ, "NOTIFY_SOCKET": f"@{address}", "WATCHDOG_USEC": "100000"}
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0{address}")
        with serve(folder, settings, env=env) as supervisor:
            while not Path(f"{gate.path}.reached").exists():
                assert systemd.recv(99) == b"WATCHDOG=1"
            assert [systemd.recv(99) for _ in range(3)] == [b"WATCHDOG=1"] * 3
            gate.open()
            assert (
                next(m for m in iter(lambda: systemd.recv(99), b"") if b"WATCH" not in m)
                == b"READY=1"
            )
            supervisor.terminate()
            assert b"STOPPING=1" in iter(lambda: systemd.recv(99), b"")


def test_a_clients_text_cannot_forge_a_log_line(capfd):
    with (
        Service(config=ENGINES) as service,
        Client(service.dir) as client,
        pytest.raises(Exception, match="forged"),
    ):
        client.prepare("rig").infer("x\nforged\r\x1b[0m\u2028")
    lines = capfd.readouterr().err.splitlines()
    assert len(lines) == 1
    assert r"x\nforged\r\x1b[0m\u2028" in lines[0]


def test_a_service_that_cannot_start_says_why(tmp_path):
    with pytest.raises(ConfigError, match="no such model file"):
        Service([tmp_path / "missing.tflite"])


def test_a_worker_that_needs_memory_from_a_dead_server_does_not_blame_its_plugin(gate, capfd):
    with Service(config=ENGINES) as service, Client(service.dir) as client:
        held = gate.hold(client.prepare("rig"), then=bytes(100_000))
        worker, supervisor = psutil.Process(worker_pid(client, "rig")), psutil.Process(service.pid)
        server = psutil.Process(client.status()["server"]["pid"])
        supervisor.suspend()  # or it would kill the worker first
        server.kill()
        wait_until(lambda: is_gone(server))
        gate.open()
        wait_until(lambda: is_gone(worker))
        assert isinstance(held.exception(), ServiceDead)
    assert "the plugin raised" not in capfd.readouterr().err
