"""Engines that share a resource or the CPUs, with real processes."""

import itertools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.runtime.shared import watchdog
from inferd.runtime.shared.turn_rules import PATIENCE
from inferd.sdk import Client, ConfigError, DeadlineExceeded, PluginError, Service, WorkerDied
from tests.support import inferd, wait_until, worker_pid
from tests.support.plugins import algorithm
from tests.support.rig import Gate, answer, config, engine_status, script, submit

# Whoever uses its device at the same time as another fails.
DEVICE = """
    stateless = True

    def load(self, context):
        self.dir, self.name = context.service_dir, context.engine
        self.device = context.options["at"]
        self.used = False

    def use(self):
        import os, time
        os.mkdir(self.device)
        time.sleep(0.001)
        os.rmdir(self.device)

    def check(self):
        if self.used:
            self.use()
            open(self.device + ".checks", "a").write(".")

    def stream_process(self, request):
        for index in range(decode(request.msg)[0]):
            self.use()
            yield Response(request.encode(index))

    def sync_process(self, request):
        import os, threading, time
        from inferd.sdk import Client
        self.used = True
        self.use()
        match decode(request.msg):
            case ["fail"]:
                raise PluginError("told to")
            case ["call", engine, *values]:
                with Client(self.dir) as client, client.prepare(engine) as session:
                    return Response(request.encode(session.infer(*values)))
            case ["fork"]:
                if not (pid := os.fork()):
                    os.setsid()
                    time.sleep(60)
                    os._exit(0)
                return Response(request.encode(pid))
            case ["pin", cpu]:
                thread = threading.Thread(target=time.sleep, args=[60], daemon=True)
                thread.start()
                os.sched_setaffinity(thread.native_id, [cpu])
                return Response(request.encode(thread.native_id))
            case ["now"]:
                return Response(request.encode(time.monotonic()))
            case ["exit"]:
                os._exit(1)
        return Response(request.encode(self.name))
"""
NPU = {"resource": "npu"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("turns")


@pytest.fixture(scope="module")
def service(folder):
    (folder / "device.py").write_text(algorithm("device", body=DEVICE))
    device = {**NPU, "plugin": "device", "options": {"at": str(folder / "npu")}}
    table = config(
        one=device,
        two={**device, "workers": 2},
        batched={**NPU, "max_batch": 4},
        holder=NPU,
        hasty={**NPU, "hang_timeout": 0.2},
        threaded={**NPU, "plugin": "threaded"},
        first={**device, "importance": "critical"},
        last={**device, "importance": "background"},
        critical={**NPU, "importance": "critical"},
        normal=NPU,
        background={**NPU, "importance": "background"},
        guest={**NPU, "plugin": "probe", "process": "small"},
        second_guest={**NPU, "plugin": "probe", "process": "small"},
        lowly={"importance": "background", "hang_timeout": 0.1, "cpus": [0]},
        pinned={**device, "resource": "", "cpus": [0], "hang_timeout": 1},
    )
    table["plugin_path"].append(str(folder))
    with Service(config=table) as service:
        yield service


@pytest.fixture
def client(service):
    with Client(service.dir) as client:
        yield client


@pytest.fixture
def gate(tmp_path):
    gate = Gate(tmp_path / "gate")
    yield gate
    gate.open()


def turns(client, engine):
    return engine_status(client, engine)["workers"][0]["turns"]


def waiting(client):
    workers = ((n, w) for n, each in client.status()["engines"].items() for w in each["workers"])
    return {name for name, each in workers if each["turns"] and each["turns"]["state"] == "waiting"}


def test_jobs_chunks_and_checks_never_overlap(client, folder):
    sessions = [client.prepare(name) for name in ("one", "two", "two")]
    with sessions[0].stream(30) as stream:
        futures = [submit(session, "use") for _ in range(30) for session in sessions]
        assert list(stream) == list(range(30))
    assert {answer(each) for each in futures} == {"one", "two"}
    for _ in range(2):  # the second check comes later, between calls
        with pytest.raises(PluginError, match="told to"):
            sessions[0].infer("fail")

    def checked_twice():
        assert [answer(each) for each in [submit(s, "use") for s in sessions]]
        return (folder / "npu.checks").read_text() == ".."

    wait_until(checked_twice)


def test_importance_goes_first_and_then_priority(client, tmp_path):
    priorities = {"last": 100, "one": 0, "two": 1, "first": -100}
    sessions = {name: client.prepare(name, priority=each) for name, each in priorities.items()}
    holder, numbers, starts = client.prepare("holder"), itertools.count(), {}

    def ran_before_any_was_overdue():
        gate = Gate(tmp_path / str(next(numbers)))
        gate.hold(holder)
        began, futures = time.monotonic(), {n: submit(s, "now") for n, s in sessions.items()}
        wait_until(lambda: set(sessions) <= waiting(client))
        gate.open()
        starts.update({name: answer(future) for name, future in futures.items()})
        return max(starts.values()) - began < PATIENCE

    wait_until(ran_before_any_was_overdue)
    assert sorted(starts, key=starts.get) == ["first", "two", "one", "last"]


@pytest.mark.parametrize("engine", ["holder", "threaded", "batched"])
def test_a_wait_is_no_hang_and_ends_at_a_deadline(client, gate, engine, service):
    hasty, pid = client.prepare("hasty"), worker_pid(client, "hasty")
    held = gate.hold(client.prepare(engine), "done")
    patient, cancelled = submit(hasty, "record", "patient"), submit(hasty, "record", "cancelled")
    assert cancelled.cancel()
    with pytest.raises(DeadlineExceeded):
        hasty.infer("record", "late", timeout=0.6 if engine == "holder" else 0.05)
    wait_until(lambda: engine_status(client, "hasty")["queued"] == 1)
    assert (turns(client, engine)["state"], turns(client, "hasty")["state"]) == (
        "holding",
        "waiting",
    )
    if engine == "holder":
        shown = inferd("status", "--dir", service.dir).stdout
        assert ["npu", "hasty", "waiting"] in [line.split()[:3] for line in shown.splitlines()]
    gate.open()
    assert (answer(held), answer(patient)) == ("done", None)
    assert (hasty.infer("recorded"), hasty.infer("pid")) == (["patient"], pid)


@pytest.mark.parametrize("how", ["kill", "stop", "deadlock"])
def test_a_holder_that_dies_or_hangs_frees_it(client, gate, how):
    waiter = client.prepare("normal")
    held = submit(client.prepare("hasty"), "gate_then", gate.path, how)
    gate.wait_reached()
    behind = submit(waiter, "echo", 1)
    gate.open()
    with pytest.raises(WorkerDied):
        held.result()
    assert answer(behind) == 1


def test_a_dead_holders_child_does_not_keep_it(client):
    one, waiter = client.prepare("one"), client.prepare("normal")
    child = psutil.Process(one.infer("fork"))
    try:
        ending = submit(one, "exit")
        wait_until(lambda: engine_status(client, "one")["restarts"])
        assert waiter.infer("echo", 1, timeout=10) == 1
    finally:
        if child.is_running():
            child.kill()
    with pytest.raises(WorkerDied):
        ending.result()


def test_a_waiter_that_is_stopped_holds_nobody_up(client, gate):
    critical, normal = client.prepare("critical"), client.prepare("normal")
    held, pid = gate.hold(client.prepare("holder")), worker_pid(client, "critical")
    first = submit(critical, "echo", 1)
    wait_until(lambda: "critical" in waiting(client))
    os.kill(pid, signal.SIGSTOP)
    try:
        gate.open()
        assert (answer(held), normal.infer("echo", 2, timeout=5)) == (None, 2)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert answer(first) == 1


def test_a_plugin_calls_engines_of_its_own_resource_within_its_turn(client):
    one, rival = client.prepare("one"), client.prepare("two")
    futures = [submit(rival, "use") for _ in range(20)]
    assert one.infer("call", "two", "call", "normal", "echo", 5, timeout=5) == 5
    assert {answer(each) for each in futures} == {"two"}


def test_threads_of_a_shared_worker_take_turns_too(client, gate):
    guests = [client.prepare(name) for name in ("guest", "second_guest")]
    gate.hold(client.prepare("holder"))
    futures = [each.submit(b"x") for each in guests]
    wait_until(lambda: waiting(client) == {"guest", "second_guest"})
    gate.open()
    for future in futures:
        future.result().free()
    assert worker_pid(client, "guest") == worker_pid(client, "second_guest")


def test_a_turn_with_no_rival_wakes_nobody_else(client):
    first, second = client.prepare("normal"), client.prepare("holder")
    second.infer("pid")
    pids = worker_pid(client, "holder"), client.status()["server"]["pid"]

    def wakes():
        return sum(psutil.Process(pid).num_ctx_switches().voluntary for pid in pids)

    before = wakes()
    for _ in range(500):
        first.infer("pid")
    assert wakes() - before < 100  # the watchdogs' own


def test_both_versions_of_a_reload_take_turns_and_a_new_server_starts_afresh(tmp_path, gate):
    def write(label):
        lines = [f"plugin_path = {config()['plugin_path']}"]
        for name, text in (("a", "same"), ("b", label)):
            lines += [f"[engines.{name}]", "plugin = 'rig'", "resource = 'npu'"]
            lines += [f"options.label = '{text}'"]
        (tmp_path / "inferd.toml").write_text("\n".join(lines))

    write("old")
    with Service(config=tmp_path / "inferd.toml") as service, Client(service.dir) as client:
        a = client.prepare("a")
        held = gate.hold(client.prepare("b"))
        old = worker_pid(client, "b")
        write("new")
        with script("Client(dir).reload()", service.dir), ThreadPoolExecutor() as pool:
            wait_until(lambda: old not in [w["pid"] for w in engine_status(client, "b")["workers"]])
            opening = pool.submit(client.prepare, "b")
            wait_until(lambda: "b" in waiting(client))
            assert not opening.done()
            os.kill(client.status()["server"]["pid"], signal.SIGKILL)
        assert held.exception() is not None
        assert (a.infer("label"), client.prepare("b").infer("label")) == ("same", "new")


def test_a_background_engine_yields_unless_it_could_block_a_more_important_one(client):
    assert client.prepare("background").infer("scheduling")[1] == os.nice(0)
    assert os.sched_getscheduler(worker_pid(client, "background")) == os.SCHED_OTHER
    lowly = client.prepare("lowly")
    pid = lowly.infer("pid")
    assert os.sched_getscheduler(pid) == os.SCHED_IDLE
    with script("os.sched_setaffinity(0, [0]); print()\nwhile True: pass", "") as hog:
        hog.stdout.readline()
        starved = submit(lowly, "burn", 0.03)
        with pytest.raises(TimeoutError):
            starved.result(0.7)
    assert (answer(starved), lowly.infer("pid")) == (None, pid)


def test_a_wait_for_a_cpu_counts_where_the_kernel_books_none(monkeypatch):
    monkeypatch.setattr(watchdog, "cpu_waits", lambda pid: {})
    meter, own = watchdog.WaitMeter(), str(os.getpid())
    meter.read(os.getpid(), 100.0)
    assert meter.read(os.getpid(), 105.0)[own] == pytest.approx(5, abs=0.1)


@pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="it needs two CPUs")
def test_a_thread_that_a_library_pins_elsewhere_comes_back(client):
    session = client.prepare("pinned")
    thread = session.infer("pin", 1)
    wait_until(lambda: os.sched_getaffinity(thread) == {0})


def test_engines_on_an_ethos_u_share_it_unless_they_say_otherwise(tmp_path):
    def read(**engines):
        tables = {name: {"model": "m.tflite", **each} for name, each in engines.items()}
        return load(ConfigSource(str(tmp_path), None, {"engines": tables}, [])).engines

    engines = read(
        named={"device": "ethos-u"},
        implied={"delegate": "libvendor.so", "accelerator": "ethos-u65-256"},
        apart={"device": "ethos-u", "resource": ""},
        emulated={"device": "ethos-u-emulator"},
    )
    found = [engines[name].resource for name in ("named", "implied", "apart", "emulated")]
    assert found == ["ethos-u", "ethos-u", "", None]
    with pytest.raises(ConfigError, match=r"engines\.a\.resource"):
        read(a={"resource": "a\nb"})
