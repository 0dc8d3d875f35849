"""Leaks under default settings."""

import mmap
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

from inferd.ipc.segment import Segment
from inferd.runtime.server.leaks import Frames, OpenFiles
from inferd.runtime.server.usage import descriptors_of, own_shared_of
from inferd.runtime.server.watch import SHORTEST
from inferd.sdk import Client, PluginError, Service, StateLost
from tests.support import wait_until, worker_pid
from tests.support.rig import Listening, config, engine_status
from tests.support.served import serve, socket_folder, write_config

MB = 10**6


def test_a_sample_of_page_faults_that_failed_is_not_blamed_on_zeromq():
    assert Frames(20 * MB, (50, 9000)).on_change(120 * MB, (0, 0), 1) is None
    assert Frames(20 * MB, (50, 9000)).on_change(120 * MB, (9050, 18100), 1)


def test_only_descriptors_that_sessions_do_not_explain_are_a_leak():
    small, large = OpenFiles(20, limit=1024), OpenFiles(20, limit=2**19)
    assert not small.on_count(1020, 1020, sessions=495)
    assert not small.on_count(1020, 100, sessions=1)  # the rest are segments
    assert (small.on_count(760, 760, 1), large.on_count(8000, 8000, 1)) == (None, None)
    assert small.on_count(780, 780, 1)
    assert large.on_count(8300, 8300, 1)


def test_a_segments_descriptor_is_counted_apart():
    total, others = descriptors_of(os.getpid())
    segment = Segment.create(1)
    assert descriptors_of(os.getpid()) == (total + 1, others)
    segment.close_fd()


@contextmanager
def limited(tmp_path, prefix, **rig):
    file = write_config(tmp_path / "inferd.toml", config(rig=rig, steady={"plugin": "stateful"}))
    with socket_folder() as folder, serve(folder, file, prefix=prefix), Listening(folder) as client:
        yield client


@pytest.mark.parametrize(
    ("controller", "limit", "use", "prefix"),
    [
        ("", "memory.max", "memory.current", ""),
        ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
    ids=["v2", "v1"],
)
def test_a_leak_is_judged_by_the_cgroup(tmp_path, controller, limit, use, prefix):
    """The kernel's files are stood in for, so that the test changes no cgroup of the machine."""
    if subprocess.run(["unshare", "-m", "true"], check=False, capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    if f":{controller}:/" not in Path("/proc/self/cgroup").read_text():
        pytest.skip("this machine does not use that version of cgroups")
    files = tmp_path / "cgroup" / controller
    files.mkdir(parents=True)
    (files / limit).write_text(f"{400 * MB}\n")
    (files / "memory.high").write_text("max\n")
    (files / "memory.stat").write_text(
        f"{prefix}active_file {30 * MB}\n{prefix}inactive_file {10 * MB}"
    )
    mount = f'mount --bind {tmp_path}/cgroup /sys/fs/cgroup && exec "$@"'

    def use_now(size):
        (tmp_path / "next").write_text(f"{size + 40 * MB}\n")
        (tmp_path / "next").rename(files / use)

    use_now(used := 260 * MB)
    # Without a state, the leaking engine would be unloaded if a sample found it idle.
    with limited(tmp_path, ["unshare", "-m", "sh", "-c", mount, "sh"], plugin="stateful") as client:
        steady, session = client.prepare("steady"), client.prepare("rig")
        large, first = steady.infer("leak", 200 * MB), session.infer("pid")
        with suppress(StateLost):  # which the session gets once its worker has been replaced
            while True:
                assert session.infer("leak", 3 * MB) == first
                use_now(used := used + 3 * MB)
                assert used < 400 * MB
                time.sleep(0.02 if used < 378 * MB else 0.7)  # at last, slower than the samples
        use_now(260 * MB)
        assert engine_status(client, "rig")["restarts"] == 1
        assert session.infer("pid") != first
        assert used > 370 * MB
        assert "400 MB of the service's cgroup" in engine_status(client, "rig")["error"]
        assert steady.infer("pid") == large
        (action,) = (
            each for each in client.status()["budget"]["actions"] if "grew" in each["text"]
        )
        assert action["engines"] == ["rig"]
        assert client.no_more_events()


def test_a_clients_buffers_and_results_are_not_a_workers_own_memory():
    with Service(config=config(rig={})) as service, Client(service.dir) as client:
        session = client.prepare("rig", channel="lane")
        pid, result = session.infer("pid"), session.infer("echo", np.ones(2 * MB, "uint8"))
        assert result.all()
        assert own_shared_of(pid) == 0
        session.infer("leak_shared", 2**21)
        assert own_shared_of(pid) == 2**21


def test_only_shared_pages_that_are_in_use_count(tmp_path):
    before = own_shared_of(os.getpid())
    on_disk = np.memmap(tmp_path / "file", mode="w+", shape=2**21)
    with mmap.mmap(-1, 2**22) as memory:
        on_disk[:], memory[: 2**21] = 1, bytes(2**21)
        assert own_shared_of(os.getpid()) - before == 2**21


def sampled(client):
    """A session on a worker of which the server has taken its first sample."""
    session = client.prepare("rig", channel="lane")
    time.sleep(SHORTEST)
    client.status()
    return session


def test_a_worker_that_has_run_out_of_address_space_is_replaced():
    with Service(config=config(rig={})) as service, Listening(service.dir) as client:
        session = sampled(client)
        worker = psutil.Process(session.infer("pid"))
        worker.rlimit(psutil.RLIMIT_AS, (worker.memory_info().vms + 100 * MB,) * 2)
        for size in (40 * MB, 20 * MB):  # the plugin needs twice as much for a moment
            session.infer("leak", size)
        with pytest.raises(PluginError, match="MemoryError"):
            session.infer("leak", 50 * MB)
        wait_until(lambda: session.infer("pid") != worker.pid)
        assert "ran out of memory" in engine_status(client, "rig")["error"]
        assert client.no_more_events()


def test_a_worker_that_leaks_descriptors_is_replaced_before_it_runs_out(tmp_path):
    with limited(tmp_path, ["prlimit", "--nofile=1024"]) as client:
        session = sampled(client)
        first = session.infer("leak_files", 900)
        wait_until(lambda: session.infer("leak_files", 0) != first)
        assert "has not closed them" in engine_status(client, "rig")["error"]
        assert client.no_more_events()


def test_a_message_of_endless_frames_does_not_stay_in_a_worker():
    with Service(config=config(rig={})) as service, Listening(service.dir) as client:
        session = client.prepare("rig")
        worker = psutil.Process(session.infer("pid"))
        (address,) = service.dir.glob(f"w{worker.pid}-*.sock")
        with zmq.Context() as context, context.socket(zmq.DEALER) as sock:
            sock.linger = 0
            sock.connect(f"ipc://{address}")
            sock.send_multipart([bytes(30_000)] * 8000, copy=False)
            wait_until(lambda: not worker.is_running())
        assert "ZeroMQ frames" in engine_status(client, "rig")["error"]
        assert session.infer("echo", 1) == 1
        assert client.no_more_events()


def test_status_has_memory_and_cpu_time_that_outlasts_a_worker(tmp_path):
    (weights := tmp_path / "weights").write_bytes(bytes(5 * MB))
    engines = config(rig={"model": weights}, twin={"model": weights, "preload": True})
    with Service(config=engines) as service, Client(service.dir) as client:
        session = client.prepare("rig")
        before = client.status()
        session.infer("leak", 30 * MB)
        session.infer("burn", 0.2)
        after = client.status()
        os.kill(session.infer("pid"), 9)
        wait_until(lambda: engine_status(client, "rig")["restarts"] and worker_pid(client, "rig"))
        last = client.status()
    old, new = before["engines"]["rig"], after["engines"]["rig"]
    assert 5 * MB <= new["stored"] < 6 * MB
    assert new["sealed"] == new["memory"] - new["workers"][0]["memory"] in (0, new["stored"])
    for grown in (new["memory"] - old["memory"], after["memory"] - before["memory"]):
        assert 27 * MB < grown < 70 * MB
    assert last["engines"]["rig"]["cpu_seconds"] > new["cpu_seconds"] >= old["cpu_seconds"] + 0.2
    assert last["cpu_seconds"] > after["cpu_seconds"] >= before["cpu_seconds"] + 0.2
