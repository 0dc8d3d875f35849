"""The codegen worker as a member of the pool."""

import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import psutil
import pytest

from inferd.sdk import Client, DeadlineExceeded, InvalidInput, LimitExceeded, Service, WorkerDied
from inferd.sdk.npu import Codegen
from tests.plugins.ethosu.compiler.models import chain
from tests.support import is_gone, wait_until, worker_pid

VELA_ALONE = {"check": False}
U55 = "ethos-u55-128"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    engines = {
        "npu-codegen": {"options": {"cache_size": 0}},
        "brief": {"plugin": "npu-codegen", "idle_unload": 0.2},
        "probe": {"plugin": "probe"},
    }
    with Service(
        config={"cache_dir": tmp_path_factory.mktemp("cache"), "engines": engines}
    ) as service:
        yield service


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "m.tflite"
    return chain(path, *["CONV_2D"] * 4, depth=64).read_bytes()


def stop_a_child(worker):
    with suppress(psutil.NoSuchProcess):
        for child in worker.children():
            child.suspend()
            wait_until(lambda c=child: c.status() in ("stopped", "zombie"))
            if child.status() == "stopped":
                return child
    return None


@contextmanager
def stopped_compiler(codegen, model):
    """A compilation's future, and the process that was stopped in the middle of it."""
    worker, caught = psutil.Process(worker_pid(codegen.session.client, "npu-codegen")), []
    enough = threading.Event()

    def compile_until_caught():
        while not enough.is_set():
            done = codegen.compile(model, U55, VELA_ALONE)
        return done

    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(compile_until_caught)
        try:
            caught.append(wait_until(lambda: stop_a_child(worker)))
            enough.set()
            yield future, caught[0]
        finally:
            enough.set()
            for each in caught:
                with suppress(psutil.NoSuchProcess):
                    each.resume()


def test_other_engines_answer_during_a_compile(codegen, model):
    with stopped_compiler(codegen, model) as (future, _):
        with codegen.session.client.prepare("probe") as probe, probe.process(b"abc") as result:
            assert bytes(result.data) == b"a"
        assert not future.done()
    assert future.result().report.npu_operations


def test_vela_is_stopped_at_the_deadline(service, tmp_path):
    slow = chain(tmp_path / "m.tflite", *["CONV_2D"] * 300, size=64).read_bytes()
    with Client(service.dir) as client, Codegen(client, engine="brief") as codegen:
        codegen.npu_get_api_version()
        codegen.timeout = 0.03
        with pytest.raises(DeadlineExceeded):
            codegen.compile(slow, U55, VELA_ALONE)
        codegen.timeout = 60
        assert not codegen.compile(slow, U55, VELA_ALONE).cached  # as it would be, had Vela gone on


@pytest.mark.parametrize(
    ("number", "error", "words"),
    [(signal.SIGSEGV, InvalidInput, "crashed .SIGSEGV"), (signal.SIGKILL, LimitExceeded, "memory")],
)
def test_the_compilers_death_fails_one_call(codegen, model, number, error, words):
    before = worker_pid(codegen.session.client, "npu-codegen")
    with stopped_compiler(codegen, model) as (future, compiler):
        compiler.send_signal(number)
    with pytest.raises(error, match=words):
        future.result()
    assert codegen.compile(model, U55).model
    assert worker_pid(codegen.session.client, "npu-codegen") == before


def test_the_workers_death_ends_its_compiler(codegen, model):
    with stopped_compiler(codegen, model) as (future, compiler):
        compiler.parent().kill()
        wait_until(lambda: is_gone(compiler))
    with pytest.raises(WorkerDied):
        future.result()
    assert codegen.compile(model, U55).model


CLIENT = """
import sys
from inferd.sdk import Client, npu
codegen, model = npu.Codegen(Client(sys.argv[1])), sys.stdin.buffer.read()
while True:
    codegen.compile(model, "ethos-u55-128", {"check": False})
"""


def test_a_clients_death_ends_its_compiler(service, codegen, model):
    worker = psutil.Process(worker_pid(codegen.session.client, "npu-codegen"))
    command = [sys.executable, "-P", "-c", CLIENT, service.dir]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as client:
        try:
            client.stdin.write(model)
            client.stdin.close()
            compiler = wait_until(lambda: stop_a_child(worker))
        finally:
            client.kill()
    wait_until(lambda: is_gone(compiler))
    assert codegen.compile(model, U55).model


def test_an_idle_worker_exits_and_comes_back(service, model):
    with Client(service.dir) as client, Codegen(client, engine="brief") as codegen:
        first = codegen.compile(model, U55).model
        workers = client.status()["engines"]["brief"]["workers"]
        wait_until(lambda: not any(psutil.pid_exists(each["pid"]) for each in workers))
        wait_until(lambda: not client.status()["engines"]["brief"]["workers"])
        assert codegen.compile(model, U55).model == first
