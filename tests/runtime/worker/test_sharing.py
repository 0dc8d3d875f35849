"""One worker among several callers: floods, stale frames, batches, and the last descriptors."""

import resource
import signal
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from threading import Event

import numpy as np
import pytest

from inferd.sdk import (
    Client,
    InvalidInput,
    LimitExceeded,
    LoadFailed,
    PluginError,
    Service,
    Superseded,
    WorkerDied,
    encode,
)
from tests.support import wait_until
from tests.support.rig import answer, config, engine_status, script, submit


@pytest.fixture(scope="module")
def service():
    engines = {
        "rig": {},
        "cramped": {},
        "stateful": {"plugin": "stateful"},
        "unresettable": {"plugin": "unresettable"},
        "batching": {"max_batch": 4},
        "unbatchable": {"plugin": "stateful", "max_batch": 4},
    }
    with Service(config=config(**engines)) as service:
        yield service


@contextmanager
def flood(service, **how):
    def work(session):
        futures = deque(submit(session, "burn", 0.002) for _ in range(60))
        while futures:
            answer(futures.popleft())
            if not stop.is_set():
                futures.append(submit(session, "burn", 0.002))

    stop = Event()
    with Client(service.dir) as client, ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(work, client.prepare("rig", channel="lane", **how))
        try:
            yield
        finally:
            stop.set()
        flooding.result()


def test_a_flood_at_a_higher_priority_starves_nobody(service, client, channel):
    with flood(service, priority=1), client.prepare("rig", channel=channel) as session:
        assert [session.infer("echo", number) for number in range(2)] == [0, 1]


def test_a_client_gets_one_turn_however_many_sessions_it_has(service, client, gate):
    many = [client.prepare("rig", channel="lane") for _ in range(6)]
    with Client(service.dir) as other, other.prepare("rig", channel="lane") as one:
        futures = [gate.hold(one), *(submit(each, "record", "many") for each in many)]
        futures += [submit(one, "record", "one") for _ in range(3)]
        gate.open()
        deque(map(answer, futures))
        assert one.infer("recorded")[:6].count("one") == 3


@pytest.mark.parametrize("busy_with", ["its own frame", "another session"])
def test_the_newest_frame_wins_and_few_are_held(service, channel, gate, busy_with):
    frame = np.zeros(1_000_000, "uint8")
    with (
        Client(service.dir, quota=5 * frame.size) as client,
        client.prepare("rig", channel=channel, latest_only=True) as camera,
    ):
        held = gate.hold(camera if busy_with == "its own frame" else client.prepare("rig"))
        frames = [submit(camera, "echo", number, frame) for number in range(100)]
        wait_until(lambda: engine_status(client, "rig"))  # by when the frames have been passed on
        gate.open()
        answer(held)
        assert answer(frames[-1]) == 99
        assert {type(each.exception()) for each in frames[1:-1]} == {Superseded}


def test_a_camera_is_served_beside_a_flood(service, client):
    with flood(service), client.prepare("rig", channel="lane", latest_only=True) as camera:
        frames, served = deque(), 0
        while served < 5:  # each frame is overtaken at once
            frames.append(submit(camera, "echo", 1))
            while frames and frames[0].done():
                future = frames.popleft()
                served += 0 if future.exception() else answer(future)
        camera.close()
        assert all(future.exception() or answer(future) for future in frames)


def queue_behind(gate, client, requests):
    sessions = [client.prepare("batching", channel="lane") for _ in requests]
    held = gate.hold(client.prepare("batching", channel="lane"))
    futures = [submit(each, *request) for each, request in zip(sessions, requests, strict=True)]
    gate.open()
    answer(held)
    return futures


def test_queued_requests_run_as_one_and_each_gets_its_own_outcome(client, gate):
    requests = [("batch",), ("fail", "mine", 9), ("echo", 7), ("batch",), ("batch",)]
    first, failed, echo, fourth, fifth = queue_behind(gate, client, requests)
    assert [answer(each) for each in (first, echo, fourth, fifth)] == [4, 7, 4, 1]
    with pytest.raises(PluginError, match="mine"):
        failed.result()


def test_a_batch_that_raises_runs_one_by_one(client, gate):
    good, bad = queue_behind(gate, client, [("batch",), ("misbehave", "raise")])
    assert answer(good) == 1
    assert "told to fail" in str(bad.exception())


def test_after_a_crash_in_a_batch_the_guilty_request_is_found(client, gate):
    before, guilty, after = queue_behind(
        gate, client, [("echo", 1), ("misbehave", "kill"), ("echo", 2)]
    )
    assert (answer(before), answer(after)) == (1, 2)
    assert isinstance(guilty.exception(), WorkerDied)
    assert "while it ran this request" in str(guilty.exception())


def test_a_stateful_engine_cannot_batch(client):
    with pytest.raises(LoadFailed, match="max_batch is for stateless engines"):
        client.prepare("unbatchable")


def test_a_reset_needs_the_hook_of_a_stateful_plugin(client):
    with client.prepare("stateful") as session:
        assert [session.infer("count"), session.reset(), session.infer("count")] == [1, None, 1]
    with (
        client.prepare("unresettable") as session,
        pytest.raises(InvalidInput, match="cannot reset"),
    ):
        session.reset()


def test_a_worker_refuses_sessions_before_its_descriptors_run_out(client, channel):
    first = client.prepare("cramped", channel=channel)
    pid = first.infer("pid")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as stack, pytest.raises(LimitExceeded, match="ulimit -n"):
        for count in range(128):  # noqa: B007
            session = stack.enter_context(client.prepare("cramped", channel=channel))
            stack.enter_context(session.process(encode("fill", 9999, 1)))
    assert count > 20
    assert first.infer("pid") == pid


OPEN_AT_ONCE = """
import resource
from concurrent.futures import ThreadPoolExecutor
resource.setrlimit(resource.RLIMIT_NOFILE, (int(sys.argv[3]),) * 2)
with Client(dir, print) as client, ThreadPoolExecutor(70) as pool:
    futures = [pool.submit(client.prepare, sys.argv[2]) for _ in range(70)]
    print(*{type(error).__name__ for each in futures if (error := each.exception())})
"""


def test_sessions_that_open_at_once_are_refused_before_the_client_runs_out(service, client, gate):
    held = gate.hold(client.prepare("rig"))
    with script(OPEN_AT_ONCE, service.dir, "rig", 100) as cramped:
        wait_until(lambda: engine_status(client, "rig")["sessions"] == 71)
        gate.open()
        assert cramped.stdout.read() == "LimitExceeded\n"
    answer(held)


def test_a_worker_keeps_descriptors_for_clients_that_have_yet_to_connect(service, client, gate):
    first = client.prepare("cramped")
    pid = first.infer("pid")
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (128, 128))
    held = gate.hold(first)
    with script(OPEN_AT_ONCE, service.dir, "cramped", 1000) as slow:
        wait_until(lambda: engine_status(client, "cramped")["sessions"] == 71)
        slow.send_signal(signal.SIGSTOP)
        gate.open()
        answer(held)
        with suppress(LimitExceeded):
            client.prepare("cramped", channel="lane")  # so the worker has seen all the others
        slow.send_signal(signal.SIGCONT)
        assert slow.stdout.read() == "LimitExceeded\n"
    assert first.infer("pid") == pid


def test_a_client_takes_a_large_result_with_its_last_descriptor(service):
    code = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
with Client(dir) as client, client.prepare("rig", channel="lane") as session:
    try:
        while last := os.dup(0):
            pass
    except OSError:
        os.close(last)
    with session.process(encode("fill", 9999, 1), timeout=10) as result:
        print(result.length)
"""
    with script(code, service.dir) as cramped:
        assert cramped.stdout.read() == "9999\n"


def test_a_client_is_refused_before_its_descriptors_run_out(service, channel):
    code = """
import resource
import numpy as np
resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
with Client(dir) as client:
    kept = []
    for _ in range(120):
        with client.prepare("rig", channel=sys.argv[2]) as session:
            kept.append(session.infer("echo", np.ones(999)))
    sessions = []
    try:
        while True:
            sessions.append(client.prepare("rig", channel=sys.argv[2]))
    except LimitExceeded as error:
        print("ulimit" in str(error), len(sessions) > 9, {s.infer("echo", 1) for s in sessions})
"""
    with script(code, service.dir, channel) as cramped:
        assert cramped.stdout.read() == "True True {1}\n"


@pytest.mark.parametrize(
    "container",
    [
        ["--time", "--monotonic", "-100", "--fork"],
        ["--mount", "sh", "-c", 'mount --bind "$0" /mnt && mount -t tmpfs none "$0" && exec "$@"'],
    ],
    ids=["time namespace", "folder mounted elsewhere"],
)
def test_a_client_in_a_container_is_served(service, channel, container):
    if subprocess.run(["unshare", container[0], "true"], check=False).returncode:
        pytest.skip("this user cannot make such a namespace")
    mounts = container[0] == "--mount"
    code = f"""
from inferd.sdk import Client
with Client({"/mnt" if mounts else str(service.dir)!r}) as client:
    print(client.prepare("rig", channel={channel!r}).infer("echo", 1, timeout=20))
"""
    command = ["unshare", *container, *[service.dir] * mounts, sys.executable, "-P", "-c", code]
    assert subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout == b"1\n"
