import concurrent.futures
import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from queue import SimpleQueue

import numpy as np
import psutil
import pytest

from inferd.sdk import (
    Client,
    DeadlineExceeded,
    LoadFailed,
    PluginError,
    Service,
    StateLost,
    WorkerDied,
)
from tests.support import inferd, is_gone, wait_until, worker_pid
from tests.support.rig import Gate, Listening, answer, config, engine_status, script, submit

ENDINGS = {"kill": "SIGKILL", "segfault": "SIGSEGV", "exit": "status 0", "sys.exit": "status 0"}


@pytest.fixture(scope="module")
def service():
    engines = {
        "rig": {},
        "stateful": {"plugin": "stateful"},
        "threaded": {"plugin": "threaded"},
        "limited": {"memory_limit": "150 MB"},
        "limited-stateful": {"plugin": "stateful", "memory_limit": "150 MB"},
    }
    with Service(config=config(**engines)) as service:
        yield service


@pytest.fixture
def client(service):
    with Listening(service.dir) as client:
        yield client


@pytest.mark.parametrize("how", ENDINGS)
def test_a_crash_costs_one_request_and_names_its_cause(service, client, channel, gate, how):
    with (
        client.prepare("rig", channel=channel) as session,
        client.prepare("rig", channel=channel) as sibling,
        Client(service.dir) as neighbour,
        neighbour.prepare("rig", channel=channel) as other,
    ):
        old, kept = session.infer("pid"), session.infer("echo", np.arange(9999))
        fatal = submit(session, "gate_then", gate.path, how)
        gate.wait_reached()
        queued = [submit(each, "echo", np.full(5000, 7)) for each in (session, sibling, other) * 2]
        gate.open()
        with pytest.raises(WorkerDied, match=f"{ENDINGS[how]} while it ran this request"):
            fatal.result()
        assert [answer(future).sum() for future in queued] == [35000] * 6
        assert session.infer("pid") != old
        assert not psutil.pid_exists(old)
    assert kept.sum() == 9999 * 9998 // 2
    event = client.next_event()
    assert (event.scope, event.engine) == ("worker", "rig")
    assert ENDINGS[how] in event.cause
    assert client.no_more_events()


def test_a_synchronous_caller_hears_of_the_crash_and_its_buffer_comes_back(client, channel):
    with client.prepare("rig", channel=channel) as session:
        with client.encode("misbehave", "segfault") as request:
            with pytest.raises(WorkerDied, match="SIGSEGV"):
                session.process(request)
            assert not request.lent
        assert session.infer("echo", 1) == 1


@pytest.mark.parametrize("code", ["E1", ["a detail"], 2**63])
def test_an_error_whose_code_is_no_number_is_no_crash(client, code):
    with client.prepare("rig") as session, pytest.raises(PluginError, match=r"mine.*its code"):
        session.infer("fail", "mine", code)
    assert client.no_more_events()


def test_an_idle_stateless_session_goes_on_with_its_options(client, channel):
    with client.prepare("rig", b"hello", channel=channel) as session:
        for option, value in ((1, b"old"), ("two", b"2" * 9000), (1, b"new")):
            session.set_option(option, value)
        for _ in range(2):
            os.kill(session.infer("pid"), signal.SIGKILL)
            assert "SIGKILL" in client.next_event().cause
        state = session.infer("state")
    assert (state["data"], state["options"]) == (b"hello", {"two": b"2" * 9000, 1: b"new"})


def test_an_idle_stateful_session_sees_one_error(client, channel):
    with client.prepare("stateful", channel=channel) as session:
        assert session.infer("count") == 1
        os.kill(session.infer("pid"), signal.SIGKILL)
        client.next_event()
        with pytest.raises(StateLost, match="SIGKILL"):
            session.infer("count")
        assert session.infer("count") == 1


def test_a_busy_stateful_session_resends_nothing(client, channel, gate):
    with client.prepare("stateful", channel=channel) as session:
        pid, running, queued = session.infer("pid"), gate.hold(session), submit(session, "count")
        os.kill(pid, signal.SIGKILL)
        assert isinstance(running.exception(), WorkerDied)
        assert "may have run" in str(queued.exception())
        assert session.infer("count") == 1


def test_a_stateful_session_whose_only_call_timed_out_still_hears(client, channel, gate):
    with client.prepare("stateful", channel=channel) as session:
        pid = session.infer("pid")
        assert gate.hold(session).cancel()
        os.kill(pid, signal.SIGKILL)
        client.next_event()
        with pytest.raises(StateLost):
            session.infer("count")


def test_a_crash_on_a_plugins_own_thread_costs_the_oldest_request(client, channel):
    with client.prepare("threaded", channel=channel) as session:
        with pytest.raises(WorkerDied, match="SIGSEGV while it ran"):
            session.infer("misbehave", "segfault")
        assert session.infer("echo", 1) == 1


def test_a_crash_in_prepare_fails_that_prepare_alone(client):
    with client.prepare("rig") as bystander:
        with pytest.raises(WorkerDied, match="while it prepared"):
            client.prepare("rig", b"segfault")
        assert bystander.infer("echo", 1) == 1


def test_poison_cannot_park_an_engine_or_starve_others(service, client):
    def poison(session):
        for _ in range(7):
            with pytest.raises(WorkerDied):
                session.infer("misbehave", "kill")

    with (
        Client(service.dir) as bad,
        client.prepare("rig") as good,
        concurrent.futures.ThreadPoolExecutor(1) as pool,
    ):
        poisoning, served = pool.submit(poison, bad.prepare("rig")), 0
        while not poisoning.done():
            served += good.infer("echo", 1)
        poisoning.result()
        assert served >= 7
        assert good.infer("echo", 1) == 1


def test_a_callback_has_its_own_thread_and_may_call_the_client_and_raise(service):
    seen = SimpleQueue()

    def on_dead(event):
        seen.put((threading.current_thread().name, session.infer("pid")))
        raise RuntimeError("which harms nothing")

    with Client(service.dir, on_dead) as client, client.prepare("rig") as session:
        pid = session.infer("pid")
        for _ in range(2):
            os.kill(pid, signal.SIGKILL)
            thread, pid = seen.get(timeout=30)
            assert thread == "inferd-callbacks"


def test_a_workers_children_die_with_it(client):
    with client.prepare("rig") as session:
        grandchild = psutil.Process(session.infer("spawn"))
        os.kill(session.infer("pid"), signal.SIGKILL)
        wait_until(lambda: is_gone(grandchild))


def test_a_leaking_worker_is_replaced_between_requests(client, channel):
    with client.prepare("limited", channel=channel) as session:
        pids = list(map(answer, [submit(session, "leak", 70_000_000) for _ in range(4)]))
        assert len(set(pids)) == 2
    with client.prepare("limited-stateful", channel=channel) as session:
        session.infer("leak", 150_000_000)
        with pytest.raises(StateLost, match="memory_limit"):
            session.infer("count")
        assert session.infer("count") == 1
    assert client.no_more_events()


def test_repeated_kills_while_loading_too_leave_the_server_as_it_was(tmp_path, gate):
    on_load = tmp_path / "on-load"
    with (
        Service(config=config(rig={"options": {"on_load": on_load}})) as service,
        Client(service.dir) as client,
        client.prepare("rig") as session,
    ):
        server, supervisor = psutil.Process(client.status()["server"]["pid"]), service.pid

        def held():
            files = len(list(service.dir.iterdir()))
            return server.num_fds(), psutil.Process(supervisor).num_fds(), files

        pid, counts = session.infer("pid"), []
        for _ in range(10):  # the server has some files open only for a moment
            counts.append(held())
            time.sleep(0.02)
        before = min(counts)
        on_load.write_text(gate.path)
        for _ in range(4):
            os.kill(pid, signal.SIGKILL)
            gate.wait_reached()
            (tmp_path / "gate.reached").unlink()
            pid = wait_until(lambda: engine_status(client, "rig")["workers"])[0]["pid"]
        waiting = submit(session, "pid")
        assert not client.status()["healthy"]
        gate.open()
        assert answer(waiting) == pid
        assert engine_status(client, "rig")["restarts"] == 4
        wait_until(lambda: held() == before)


@pytest.mark.parametrize(
    ("how", "reason"),
    [("raise", "told to fail"), ("segfault", "SIGSEGV while it loaded"), ("loop", "load_timeout")],
)
def test_an_engine_that_cannot_load_is_parked_and_can_be_rearmed(tmp_path, how, reason):
    on_load = tmp_path / "on-load"
    on_load.write_text(how)
    bad = {"options": {"on_load": on_load}, "load_timeout": 2 if how == "loop" else 60}
    with Service(config=config(bad=bad, good={})) as service, Client(service.dir) as client:
        with pytest.raises(LoadFailed, match=reason):
            client.prepare("bad")
        status = engine_status(client, "bad")
        assert (status["state"], status["workers"]) == ("failed", [])
        assert reason in status["error"]
        with client.prepare("good") as session:
            assert session.infer("echo", 1) == 1
        assert inferd("status", "--dir", service.dir).returncode == 3
        on_load.unlink()
        assert client.reload()["replaced"] == ["bad"]
        client.prepare("bad").close()


@pytest.fixture(scope="module")
def impatient():
    engines = {
        "rig": {"hang_timeout": 0.6},
        "threaded": {"plugin": "threaded", "hang_timeout": 0.6},
    }
    with Service(config=config(**engines)) as service:
        yield service


@pytest.mark.parametrize("how", ["loop", "deadlock", "stop"])
def test_a_hung_worker_is_replaced(impatient, channel, how):
    with Listening(impatient.dir) as client, client.prepare("rig", channel=channel) as session:
        hung, queued = submit(session, "misbehave", how), submit(session, "echo", 1)
        with pytest.raises(WorkerDied, match=r"hung for 0\.6 s \(hang_timeout\)"):
            hung.result()
        assert answer(queued) == 1
        assert "hung" in client.next_event().cause


def test_a_deadlocked_workers_stack_is_logged(capfd):
    with Service(config=config(rig={"hang_timeout": 0.3})) as service:
        with Client(service.dir) as client, pytest.raises(WorkerDied):
            client.prepare("rig").infer("misbehave", "deadlock")
        assert "in misbehave" in capfd.readouterr().err


def test_a_worker_that_is_stopped_while_idle_is_replaced(impatient, channel):
    with Client(impatient.dir) as client, client.prepare("rig", channel=channel) as session:
        pid = session.infer("pid")
        wait_until(lambda: not engine_status(client, "rig")["workers"][0]["busy"])
        os.kill(pid, signal.SIGSTOP)
        assert session.infer("pid") != pid


def test_an_asynchronous_plugin_that_never_answers_is_replaced(impatient, channel):
    with Client(impatient.dir) as client, client.prepare("threaded", channel=channel) as session:
        forgotten = submit(session, "never")
        while not forgotten.done():  # answers to others must not hide it
            assert session.infer("echo", 1) == 1
        assert "hang_timeout" in str(forgotten.exception())


def test_a_slow_plugin_on_a_loaded_cpu_is_not_killed(impatient):
    """The request needs a third of hang_timeout, and gets a sixth of one CPU."""
    cpu = {min(os.sched_getaffinity(0))}
    with Client(impatient.dir) as client, client.prepare("rig") as session, ExitStack() as stack:
        pid = session.infer("pid")
        spin = "while True: pass"
        for _ in range(5):
            burner = stack.enter_context(psutil.Popen([sys.executable, "-S", "-c", spin]))
            stack.callback(burner.kill)
            os.sched_setaffinity(burner.pid, cpu)
        os.sched_setaffinity(pid, cpu)
        session.infer("burn", 0.2)
        assert session.infer("pid") == pid
        os.sched_setaffinity(pid, os.sched_getaffinity(0))


def test_neither_a_short_timeout_nor_a_long_queue_gets_a_worker_killed(impatient):
    with Client(impatient.dir) as client, client.prepare("rig") as session:
        pid = worker_pid(client, "rig")
        with pytest.raises(DeadlineExceeded):
            session.infer("burn", 0.1, timeout=0.01)
        for future in [submit(session, "burn", 0.05) for _ in range(20)]:
            answer(future)
        assert session.infer("pid") == pid


def test_a_dead_clients_sessions_are_released_though_its_child_lives(tmp_path, channel):
    journal = tmp_path / "journal"
    code = """
client = Client(dir)
session = client.prepare("rig", channel=sys.argv[2])
result = session.process(encode("fill", 100_000, 1))
if os.fork() == 0:
    for use in (lambda: session.infer("pid"), lambda: client.alloc(1), client.status):
        try:
            use()
        except Closed as error:
            print(error)
    sys.stdin.read()
    os._exit(0)
sys.stdin.read()
"""
    with (
        Service(config=config(rig={"options": {"journal": journal}})) as service,
        Client(service.dir) as observer,
        script(code, service.dir, channel) as doomed,
    ):
        for _ in range(3):
            assert "make a new Client after a fork" in doomed.stdout.readline()
        assert observer.status()["buffers"]["live"] == 1
        doomed.kill()
        wait_until(lambda: not any(observer.status()["buffers"].values()))
        assert journal.read_text() == f"release {doomed.pid} b'' True\n"


def test_a_forked_childs_exit_takes_nothing_from_its_parent(service, channel):
    code = """
with Client(dir) as client, client.prepare("stateful", channel=sys.argv[2]) as session:
    session.infer("count")
    with client.alloc(9, name=f"inferd-test-{os.getpid()}"):
        if child := os.fork():
            print(os.waitpid(child, 0)[1], session.infer("count"))
            client.attach(f"inferd-test-{os.getpid()}").free()
"""
    with script(code, service.dir, channel) as parent:
        assert (parent.stdout.read(), parent.wait()) == ("0 2\n", 0)


@contextmanager
def unable_to_exit(pid):
    """As its tracer, hold a killed process at its exit, like a driver that does not return."""
    seize, detach, trace_exit = 0x4206, 17, 0x40
    libc = ctypes.CDLL(None)
    if libc.ptrace(seize, pid, None, ctypes.c_void_p(trace_exit)):
        pytest.skip("this user cannot trace a process")
    try:
        yield
    finally:
        libc.ptrace(detach, pid, None, None)


def test_a_worker_that_cannot_exit_is_reported_keeps_its_loans_and_holds_up_no_reload(
    tmp_path, monkeypatch, gate
):
    """Two old workers and a reload's new one are stuck together."""
    patch = "from inferd.runtime.server import worker_life; worker_life.STUCK_AFTER = 0.2"
    (tmp_path / "sitecustomize.py").write_text(patch)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    on_load, loading = tmp_path / "on-load", Gate(tmp_path / "loading")
    engines = {
        "rig": {"hang_timeout": 0.3},
        "npu": {"hang_timeout": 0.3, "exclusive": True},
        "other": {"load_timeout": 1, "options": {"on_load": on_load}},
    }
    with (
        concurrent.futures.ThreadPoolExecutor(1) as pool,
        Service(config=config(**engines)) as service,
        Client(service.dir) as client,
        client.prepare("rig") as session,
        client.prepare("npu") as npu,
        client.encode("gate", gate.path, None) as data,
    ):
        supervisor = psutil.Process(service.pid)
        earlier = set(supervisor.children())
        on_load.write_text(loading.path)
        reloading = pool.submit(client.reload, timeout=30, engines=["other"])
        loading.wait_reached()
        on_load.unlink()
        (candidate,) = set(supervisor.children()) - earlier
        with (
            unable_to_exit(candidate.pid),
            unable_to_exit(worker_pid(client, "rig")),
            unable_to_exit(worker_pid(client, "npu")),
        ):
            futures = [session.submit(data), submit(npu, "gate", gate.path)]
            wait_until(lambda: "stuck in the kernel" in str(engine_status(client, "rig")["error"]))
            assert data.lent
            assert not client.status()["healthy"]
            assert client.prepare("other").infer("echo", 1) == 1
            with pytest.raises(LoadFailed, match="stuck in the kernel"):
                reloading.result()
            with pytest.raises(LoadFailed, match="stuck in the kernel"):
                client.reload(timeout=30, engines=["npu"])
            assert client.reload(timeout=30, engines=["rig"])["replaced"] == ["rig"]
        assert [type(each.exception()) for each in futures] == [WorkerDied] * 2
        assert not data.lent
        assert session.infer("echo", 2) == npu.infer("echo", 2) == 2
