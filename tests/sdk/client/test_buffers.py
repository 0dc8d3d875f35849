"""Each rule of ownership, on both channels."""

import copy
import ctypes
import fcntl
import gc
import os
import socket
import uuid
from contextlib import suppress
from pathlib import Path

import numpy as np
import posix_ipc
import pytest

from inferd.sdk import (
    Client,
    DeadlineExceeded,
    InvalidInput,
    LimitExceeded,
    OwnershipError,
    PluginError,
    Service,
    decode,
)
from tests.support import wait_until
from tests.support.rig import answer, config, submit
from tests.support.rigs.rig import inode_of

BIG = 100_000


@pytest.fixture(scope="module")
def service():
    engines = {"rig": {}, "trusting": {"trust_named_segments": True}, "probe": {"plugin": "probe"}}
    with Service(config=config(**engines)) as service:
        yield service


@pytest.fixture
def session(client, channel):
    with client.prepare("rig", channel=channel) as session:
        yield session
        gc.collect()
        wait_until(lambda: client.status()["buffers"]["live"] == 0)


@pytest.fixture
def name():
    return f"inferd-test-{uuid.uuid4().hex}"


def fill(session, length, byte):
    with session.client.encode("fill", length, byte) as request:
        return session.process(request)


@pytest.mark.parametrize("length", [0, 10, BIG])
def test_a_result_is_the_callers_to_free_once(session, length):
    result = fill(session, length, 7)
    assert (result.length, bytes(result.data)) == (length, bytes([7]) * length)
    assert not result.data.readonly
    assert session.client.status()["buffers"]["live"] == 1
    result.free()
    for use in (result.free, result.array, lambda: result.data, lambda: session.process(result)):
        with pytest.raises(OwnershipError):
            use()


def test_a_buffer_is_lent_until_the_answer(session, gate):
    with session.client.alloc(BIG) as frame:
        future = gate.hold(session, frame)
        assert frame.lent
        assert not frame.wait_returned(0)
        gate.open()
        assert frame.wait_returned(30)
        future.result().free()


def test_a_timeout_does_not_end_the_loan_and_the_late_result_frees_itself(session, gate):
    with session.client.alloc(BIG) as frame:
        future = gate.hold(session, frame, timeout=1)
        with pytest.raises(DeadlineExceeded):
            future.result()
        assert frame.lent
        gate.open()
        assert frame.wait_returned(30)
    wait_until(lambda: not session.client.buffers())


def test_a_buffer_that_is_freed_while_lent_is_not_reused(session, gate):
    frame = session.client.empty(BIG, "uint8")
    frame[:] = 1
    future = gate.hold(session, frame)
    del frame
    others = [session.client.empty(BIG, "uint8") for _ in range(4)]
    for other in others:
        other[:] = 2
    gate.open()
    assert (answer(future) == 1).all()


def test_closing_a_session_does_not_end_a_loan(client, channel, gate):
    with client.alloc(BIG) as frame:
        with client.prepare("rig", channel=channel) as session:
            assert gate.hold(session, frame).cancel()
        assert frame.lent
        gate.open()
        assert frame.wait_returned(30)


@pytest.mark.parametrize("view_of", [lambda r: r.array()[5:], lambda r: r.data[5:]])
def test_a_view_outlives_the_free_and_never_shows_later_data(session, view_of):
    with fill(session, BIG, 1) as result:
        view = view_of(result)
    for _ in range(5):
        fill(session, BIG, 2).free()
    assert bytes(view) == b"\1" * (BIG - 5)


def test_a_view_outlives_its_client(service, channel):
    with Client(service.dir) as client, client.prepare("rig", channel=channel) as session:
        result, own = session.infer("echo", np.arange(BIG)), client.empty(9, "int8")
        own[:] = 3
    assert (result.sum(), own.sum()) == (BIG * (BIG - 1) // 2, 27)


def test_a_forgotten_buffer_is_reclaimed_with_a_warning(session):
    with pytest.warns(ResourceWarning, match=f"{BIG} bytes was never freed"):
        fill(session, BIG, 1)


def test_frees_reach_the_worker_and_idle_segments_go(session):
    """With no call of ours to carry them: a second client looks."""
    with Client(session.client.dir) as observer:
        with fill(session, BIG, 1) as result:
            inode = inode_of(result.array())
            assert observer.status()["buffers"]["reserved"] >= BIG
        wait_until(lambda: f" {inode} " not in Path("/proc/self/maps").read_text())
        assert observer.status()["buffers"]["reserved"] == 0


def test_shared_arrays_and_results_travel_without_a_copy(session, channel):
    client = session.client
    own = client.empty((50, 1000), "float32")
    assert session.infer("file_of", own[10:20]) == inode_of(own)
    result = session.infer("echo", np.zeros(BIG))
    with client.prepare("trusting", channel=channel) as other:
        assert other.infer("file_of", result) == inode_of(result) != inode_of(own)


def test_a_shared_array_that_is_not_contiguous_is_copied(session):
    own = session.client.empty((6, 6), "int32")
    own[:] = np.arange(36).reshape(6, 6)
    np.testing.assert_array_equal(session.infer("echo", own.T[::2]), own.T[::2])


def test_more_shared_arrays_than_a_message_can_name(session):
    rows = session.client.empty((400, 2), "int16")
    rows[:] = np.arange(800).reshape(400, 2)
    np.testing.assert_array_equal(session.infer("echo", list(rows)), rows)


def test_encoded_references_survive_an_echo_but_not_a_copy_of_the_bytes(client, channel):
    own = client.empty(BIG, "uint8")
    own[:] = 9
    with client.prepare("probe", channel=channel) as probe, client.encode(own) as request:
        with probe.process(request, operation=1) as echoed:
            assert decode(echoed)[0].sum() == 9 * BIG
        with pytest.raises(InvalidInput, match="did not come with it"):
            decode(bytes(request))


def test_each_slot_of_a_ring_has_its_own_loan(session, gate):
    ring = session.client.alloc(3000)
    ring.array()[:] = np.repeat([1, 2, 3], 1000)
    slots = [ring.view(start, 1000) for start in (0, 1000, 2000)]
    future = gate.hold(session, slots[1])
    assert [each.lent for each in (*slots, ring)] == [False, True, False, True]
    ring.free()
    with pytest.raises(OwnershipError):
        slots[0].array()
    gate.open()
    assert bytes(answer(future)) == b"\2" * 1000


@pytest.mark.parametrize(("offset", "length"), [(-1, 1), (0, -1), (0, 101), (100, 1), (2**70, 1)])
def test_a_view_stays_inside_its_buffer(client, offset, length):
    with client.alloc(200) as buffer, pytest.raises(InvalidInput, match="outside"):
        buffer.view(50, 100).view(offset, length)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("f4", 26), ("f8", -1), ("O", 1), ("u1", (2**62, 4)), ("u1", -2)]
)
def test_an_array_stays_inside_its_buffer(client, dtype, shape):
    with client.alloc(100) as buffer, pytest.raises(InvalidInput):
        buffer.array(dtype, shape)


def test_a_buffer_cannot_be_given_a_second_owner(client):
    with client.alloc(1) as buffer, pytest.raises(TypeError, match="one owner"):
        copy.copy(buffer)


def test_plain_bytes_are_copied_when_they_are_sent(client, channel):
    with client.prepare("probe", channel=channel) as probe:
        for length in (0, 1, 4096, 4097, 3_000_000):
            data = bytearray(os.urandom(length))
            future, sent = probe.submit(data, operation=1), bytes(data)
            data[:] = bytes(length)
            with future.result() as result:
                assert bytes(result) == sent


def test_an_array_of_records_is_sent_as_its_bytes_unless_it_holds_objects(client):
    records = np.array([(1, 2.5)], [("Offset", "<u2"), ("gain", "<f4")])
    with client.prepare("probe", channel="lane") as probe:
        with probe.process(records, operation=1) as result:
            assert bytes(result) == records.tobytes()
        for objects in (memoryview(np.zeros(1, [("name", object)])), ctypes.py_object("a")):
            with pytest.raises(InvalidInput, match="Python objects"):
                probe.process(objects)


def test_a_plugin_only_borrows_its_input(session):
    session.infer("keep")
    with pytest.raises(PluginError, match="only borrowed"):
        session.infer("use_kept")
    with pytest.raises(PluginError, match="cannot free"):
        session.infer("free_input")


def test_a_failed_calls_buffer_goes_back_without_the_garbage_collector(client, session):
    gc.disable()
    try:
        with suppress(PluginError):
            session.infer("fail", "no", 5)
        assert client.buffers() == []
    finally:
        gc.enable()


def test_a_client_has_a_quota(service):
    with Client(service.dir, quota=2**20) as client:
        with client.alloc(2**20), pytest.raises(LimitExceeded, match="quota"):
            client.alloc(1)
        client.alloc(2**20).free()


def test_buffers_lists_what_is_live_and_where_it_came_from(service):
    with Client(service.dir, trace=True) as client, client.prepare("probe") as session:
        with client.alloc(123) as frame, session.process(frame):
            found = client.buffers()
        assert client.buffers() == []
    assert [(each.kind, each.length) for each in found] == [("allocated", 123), ("result", 1)]
    assert all(each.origin.startswith(f"{__file__}:") for each in found)


def test_a_named_segment_can_be_read_by_other_programs_until_it_is_freed(client, name):
    path = Path("/dev/shm", name)
    with client.alloc(5, name=name) as buffer:
        buffer.data[:] = b"hello"
        assert (path.read_bytes(), path.stat().st_mode & 0o777) == (b"hello", 0o600)
        with pytest.raises(InvalidInput, match="exists already"):
            client.alloc(5, name=name)
    assert not path.exists()
    with pytest.raises(InvalidInput, match="does not exist"):
        client.attach(name)


def test_a_named_segment_that_cannot_be_made_leaves_no_name(client, name):
    with pytest.raises(TypeError):
        client.alloc(640 * 480 * 1.5, name=name)
    client.alloc(640 * 480 * 3 // 2, name=name).free()


@pytest.mark.parametrize(("engine", "in_place"), [("rig", False), ("trusting", True)])
def test_a_named_segment_is_copied_unless_the_engine_trusts_it(
    client, channel, name, engine, in_place
):
    camera = posix_ipc.SharedMemory(f"/{name}", posix_ipc.O_CREX, size=2 * BIG)
    try:
        os.pwrite(camera.fd, b"\5" * BIG, BIG)
        with client.prepare(engine, channel=channel) as session, client.attach(name) as ring:
            frame = ring.view(BIG, BIG).array()
            assert session.infer("echo", frame).sum() == 5 * BIG
            assert (session.infer("file_of", frame) == os.fstat(camera.fd).st_ino) == in_place
            pid = session.infer("pid")
            os.ftruncate(camera.fd, 10)
            with pytest.raises(InvalidInput, match=f"shrunk from {2 * BIG} to 10"):
                submit(session, "echo", frame)
            assert session.infer("pid") == pid
        assert Path("/dev/shm", name).exists()
    finally:
        camera.close_fd()
        camera.unlink()


@pytest.mark.parametrize("engine", ["rig", "trusting"])
@pytest.mark.parametrize("kind", ["sealed", "sparse", "unsealed", "file"])
def test_a_frame_by_descriptor_is_read_in_place_unless_it_could_shrink(
    client, channel, tmp_path, engine, kind
):
    if kind == "file":
        fd = os.open(tmp_path / "frame", os.O_RDWR | os.O_CREAT)
    else:
        fd = os.memfd_create("camera", os.MFD_ALLOW_SEALING)
    with (
        os.fdopen(fd, "wb", buffering=0) as file,
        client.prepare(engine, channel=channel) as session,
    ):
        file.write(b"\5" * BIG)
        file.truncate(BIG * (1 + (kind == "sparse")))
        if in_place := kind in ("sealed", "sparse"):
            fcntl.fcntl(fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)  # as GStreamer does
        with client.attach(fd) as frame:
            assert session.infer("echo", frame.array()).sum() == 5 * BIG
            assert (session.infer("file_of", frame.array()) == os.fstat(fd).st_ino) == in_place
            if not in_place:
                file.truncate(10)
                with pytest.raises(InvalidInput, match=f"descriptor {fd} has shrunk"):
                    session.process(frame)


def test_a_descriptor_that_is_not_memory_is_refused(client):
    with socket.socket(socket.AF_UNIX) as sock, pytest.raises(InvalidInput, match="not memory"):
        client.attach(sock.fileno())


def test_a_stream_reuses_its_memory_and_no_result_shows_a_later_one(session):
    frames = [
        np.full(shape, n, "int16") for shape in [(3,), (3,), (), (2, 3000)] for n in range(70)
    ]
    results = [session.infer(frame) for frame in frames]
    for frame, result in zip(frames, results, strict=True):
        np.testing.assert_array_equal(result, frame, strict=True)
        assert (result.ctypes.data % 64, result.flags.writeable) == (0, True)
