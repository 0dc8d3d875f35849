"""Closing, forking, interrupting and replacing, each when it is least welcome."""

import fcntl
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from inferd.sdk import (
    Client,
    DeadlineExceeded,
    PluginError,
    Service,
    ServiceDead,
    Session,
    WorkerDied,
    encode,
)
from inferd.sdk._client.link import Ticket
from inferd.sdk._client.state import State
from tests.support import is_gone, wait_until, worker_pid
from tests.support.rig import answer, config, engine_status, script, submit

BIG = 100_000
LIMIT = 60_000_000


@pytest.fixture(scope="module")
def service():
    engines = {"rig": {"memory_limit": LIMIT}, "threaded": {"plugin": "threaded"}}
    with Service(config=config({"max_client_sessions": 4}, **engines)) as service:
        yield service


def test_a_result_outlives_a_session_that_closed_while_the_plugin_held_a_request(client, gate):
    session = client.prepare("threaded", channel="lane")
    kept = session.infer("echo", np.ones(BIG, "uint8"))
    gate.hold(session, then=np.zeros(BIG, "uint8"))
    session.close(timeout=0)
    wait_until(lambda: not engine_status(client, "threaded")["workers"][0]["buffers"]["live"])
    gate.open()
    wait_until(lambda: not engine_status(client, "threaded")["sessions"])
    assert kept.all()


@pytest.mark.parametrize("daemon", [False, True])
def test_a_forked_child_never_sees_later_data_in_its_arrays(service, daemon):
    code = """
import time
import numpy as np
with Client(dir) as client, client.prepare("rig", channel="lane") as session:
    result, frame = session.infer("echo", np.ones(9999)), client.empty(9999)
    frame[:] = 1
    readable, writable = os.pipe()
    if not (child := os.fork()):
        if sys.argv[2] == "True":
            os.closerange(3, readable)
            os.closerange(writable, 9999)
        os.read(readable, 1)
        print(result.all(), frame.all())
        os._exit(0)
    del result, frame
    for _ in range(4):
        client.status()  # by when frees have been sent
        session.infer("echo", np.zeros(9999))
    os.write(writable, b"x")
    os.waitpid(child, 0)
    while client.buffers():
        time.sleep(0.005)
    print("returned")
"""
    with script(code, service.dir, daemon) as parent:
        assert parent.stdout.read() == "True True\nreturned\n"


def test_interrupts_at_any_moment_leave_a_session_whole(service, channel):
    code = """
import random, signal

def interrupt(number, frame):
    while frame and frame.f_code.co_name != "call":
        frame = frame.f_back
    if frame:
        raise KeyboardInterrupt

signal.signal(signal.SIGALRM, interrupt)
with Client(dir) as client, client.prepare("rig", channel=sys.argv[2]) as session:
    with client.encode("pid") as request:
        for number in range(100):
            try:
                while True:
                    if not signal.getitimer(signal.ITIMER_REAL)[0]:
                        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 3e-4))
                    session.process(request).free()
            except KeyboardInterrupt:
                assert session.infer("echo", number) == number
        print(request.wait_returned(10))
"""
    with script(code, service.dir, channel) as caller:
        assert caller.stdout.read() == "True\n"


def test_sessions_that_gave_up_on_an_absent_service_are_not_opened_later(service, tmp_path):
    with Client(tmp_path / "later") as client:
        for _ in range(50):
            with pytest.raises(ServiceDead):
                client.prepare("rig", timeout=0)
        (tmp_path / "later").symlink_to(service.dir)
        assert client.prepare("rig").infer("echo", 1) == 1


@pytest.mark.parametrize("fate", ["killed", "leaving", "left"])
def test_a_client_that_is_slow_to_meet_its_worker_gets_the_next(service, client, fate):
    code = """
with Client(dir) as client, client.prepare("rig", timeout=10) as session:
    print(session.infer("echo", "served"))
"""
    session = client.prepare("rig", channel="lane")
    worker = psutil.Process(session.infer("pid"))
    worker.suspend()
    with script(code, service.dir) as slow:
        wait_until(lambda: engine_status(client, "rig")["sessions"] == 2)
        slow.send_signal(signal.SIGSTOP)
        worker.resume()
        client.prepare("rig", channel="lane").close()  # so the slow one has its introduction too
        if fate == "killed":
            worker.kill()
        else:
            session.infer("leak", LIMIT)
        if fate != "leaving":
            wait_until(lambda: is_gone(worker))
            session.infer("pid")
        slow.send_signal(signal.SIGCONT)
        assert slow.stdout.read() == "served\n"


def test_closing_waits_for_calls_that_move_to_another_worker(client, gate):
    session = client.prepare("rig", channel="lane")
    worker = session.infer("pid")
    fatal, queued = gate.hold(session), submit(session, "echo", "served")
    with ThreadPoolExecutor(1) as pool:
        closing = pool.submit(session.close)
        wait_until(lambda: len(session._rules.calls) == 3)
        os.kill(worker, signal.SIGKILL)
        closing.result()
    assert isinstance(fatal.exception(), WorkerDied)
    assert answer(queued) == "served"


def test_a_session_that_outgrows_the_memory_limit_as_it_is_prepared_is_served(client):
    with client.prepare("rig", b"hoard", channel="lane") as session:
        assert session.infer("echo", "served", timeout=10) == "served"


def test_a_stream_of_new_descriptors_leaves_few_mapped_in_the_worker(client, channel):
    with client.prepare("rig", channel=channel) as session:
        maps = Path(f"/proc/{session.infer('pid')}/maps")
        for _ in range(30):
            with os.fdopen(os.memfd_create("camera", os.MFD_ALLOW_SEALING), "wb") as file:
                file.truncate(BIG)
                fcntl.fcntl(file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
                with client.attach(file.fileno()) as frame:
                    session.infer("file_of", frame.array())
        assert maps.read_text().count("memfd:camera") <= 3


def test_a_stream_that_never_pauses_frees_what_was_live_at_a_fork(service):
    code = """
import time
with Client(dir) as client, client.prepare("rig", channel="lane") as session:
    with session.process(encode("fill", 9999, 1)):
        if not (child := os.fork()):
            os._exit(0)
    until = time.monotonic() + 3
    while session._driver._link._results and time.monotonic() < until:
        session.infer("pid")
    print(len(session._driver._link._results), os.waitpid(child, 0)[1])
"""
    with script(code, service.dir) as parent:
        assert parent.stdout.read() == "0 0\n"


def test_a_deadline_counts_if_the_next_call_keeps_the_io_thread_from_its_turn(client, gate):
    session = client.prepare("rig", channel="lane")
    held, link, loop = gate.hold(session), session._driver._link, client._connection.loop
    send, woken = link.send_now, []

    def send_slowly(call):
        for serve in woken:
            serve()  # as the thread would, which now finds the turn taken
        return send(call)

    client.status()  # so that the thread has nothing more to do
    link.send_now, loop.post = send_slowly, woken.append
    hasty = session.submit(encode("pid"), timeout=0.05)
    del loop.post
    patient = session.submit(encode("pid"))
    assert isinstance(hasty.exception(10), DeadlineExceeded)
    del link.send_now
    gate.open()
    assert answer(held) is None and answer(patient)


def test_a_death_counts_if_a_caller_has_had_the_turn_since_before_the_introduction(gate, tmp_path):
    on_load = tmp_path / "on_load"
    engines = config(rig={"options": {"on_load": str(on_load)}})
    with Service(config=engines) as service, Client(service.dir) as client:
        session = client.prepare("rig", channel="lane")
        driver, first = session._driver, session.infer("pid")
        on_load.write_text(gate.path)
        os.kill(first, signal.SIGKILL)
        gate.wait_reached()
        wait_until(lambda: session._rules.state is State.OPENING)
        caller = SimpleNamespace(handed_over=False, step="unsent")
        wait_until(lambda: driver._turn.setdefault(0, caller) is caller)
        gate.open()
        wait_until(lambda: driver._inbox)
        os.kill(second := worker_pid(client, "rig"), signal.SIGKILL)
        wait_until(lambda: worker_pid(client, "rig") != second)
        caller.handed_over = True
        assert session.infer("echo", 1, timeout=10) == 1


def test_the_error_of_a_release_that_outruns_its_caller_is_raised(client):
    session = client.prepare("rig")
    driver, closed, returned = session._driver, Event(), Event()
    post, close, on_closed = driver._post, driver.close, driver._on_closed
    driver._post = lambda event: (post(event), closed.wait(30))
    driver._on_closed = lambda: (closed.set(), returned.wait(30), on_closed())
    driver.close = lambda *arguments: (close(*arguments), returned.set())
    with pytest.raises(PluginError):
        session.close(b"raise")


def test_a_request_that_was_answered_as_its_session_closed_has_its_result(client):
    session = client.prepare("rig", channel="lane")
    post = session._driver._post

    def post_and_close(event):
        del session._driver._post
        post(event)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(session.close).result()

    session._driver._post = post_and_close
    assert answer(submit(session, "echo", "served")) == "served"


def test_a_cancelled_call_does_not_give_away_the_next_callers_turn(client, gate):
    session = client.prepare("rig", channel="lane")
    driver, loop = session._driver, client._connection.loop
    gate.hold(session).cancel()
    wait_until(lambda: not driver._inbox)
    client.status()  # so that the thread has nothing more to do
    cancelled = Ticket(*driver.rules.calls.values(), step="sent", handed_over=True)
    caller = SimpleNamespace(handed_over=False)

    class Turn(dict):
        def setdefault(self, key, taker):
            return cancelled  # which had the turn when the thread looked, before it was held up

    turn, driver._turn = driver._turn, Turn({0: caller})
    loop.post(driver._serve)
    client.status()
    held, driver._turn = driver._turn, turn
    gate.open()
    assert held == {0: caller}


def test_a_client_closes_while_another_thread_opens_a_session(service):
    client = Client(service.dir)
    sessions = [client.prepare("rig", channel="lane") for _ in range(2)]

    def switch(frame, event, result):
        if event == "return" and isinstance(result, Session):  # as it lists them
            sys.setprofile(None)
            sessions.append(client.prepare("rig", channel="lane"))

    sys.setprofile(switch)
    try:
        client.close()
    finally:
        sys.setprofile(None)
    assert all(each._rules.state is State.CLOSED for each in sessions)


def test_a_finalizer_on_the_io_thread_may_close_but_not_wait(service):
    code = """
class Owner:
    def __del__(self):
        try:
            session.reset()
        except InferdError as error:
            print(error)
        client.close()

client = Client(dir)
session = client.prepare("rig", channel="lane")
client._connection.loop.post(Owner)
client._connection._thread.join(10)
print(client._connection._thread.is_alive())
"""
    with script(code, service.dir) as caller:
        said = caller.stdout.read()
        assert said.startswith("a finalizer cannot wait") and said.endswith("\nFalse\n")


def test_a_program_exits_although_a_generator_is_left_to_close_its_client(service, tmp_path):
    (tmp_path / "camera.py").write_text("""
from inferd.sdk import Client

def results(folder):
    with Client(folder) as client, client.prepare("rig", channel="lane") as session:
        yield session.infer("echo", 1)
""")
    code = "sys.path.append(sys.argv[2])\nimport camera\nnext(results := camera.results(dir))"
    with script(code, service.dir, tmp_path) as caller:
        assert caller.wait(20) == 0


def test_a_child_that_was_forked_during_an_allocation_is_told_so(service):
    code = """
import signal, threading
import numpy as np
with Client(dir) as client, client.prepare("rig", channel="lane") as session:
    lock, turn = client._connection.memory.pool._lock, threading.Barrier(2)
    allocate = lambda: (lock.acquire(), turn.wait(), turn.wait(), lock.release())
    threading.Thread(target=allocate).start()
    turn.wait()
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            session.infer(np.zeros(3))
        except Closed as error:
            print(error)
        os._exit(0)
    turn.wait()
    os.waitpid(child, 0)
"""
    with script(code, service.dir) as parent:
        assert "make a new Client after a fork" in parent.stdout.read()
