"""Dumps on their way from a plugin to a callback, a folder or a capture."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
import threading
import tracemalloc
import zlib
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

from inferd.sdk import Client, InvalidInput, PluginError, Service, StateLost, decode, dump, encode
from inferd.sdk.dump import AclError, DumpError
from tests.support import wait_until, worker_pid
from tests.support.served import serve, socket_folder, write_config
from tests.support.tflite import add_constant

MIB = 2**20
PLUGINS = Path(__file__).parent / "plugins"
X = np.arange(4, dtype="float32").reshape(1, 4)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    engines = {
        "one": {"plugin": "publisher"},
        "tight": {"plugin": "publisher", "dump_memory": "1 MiB", "max_in_flight": 8},
        "threaded": {"plugin": "threaded", "dump_memory": "2 MiB"},  # for three requests at once
        "batcher": {"plugin": "batcher", "dump_memory": "1 MiB"},
        "add": {"model": add_constant(tmp_path_factory.mktemp("models") / "add.tflite")},
    }
    config = {"plugin_path": [PLUGINS], "engines": engines, "client_memory": "48 MiB"}
    with Service(config=config) as service:
        yield service


@pytest.fixture(autouse=True)
def dumping_ends():
    yield
    dump.acldump_unreg_callback()
    dump.aclmdl_finalize_dump()


class Files(defaultdict):
    """A callback that joins chunks. It waits at `gate`."""

    def __init__(self):
        super().__init__(bytes)
        self.finished, self.gate, self.called = [], threading.Event(), threading.Event()
        self.gate.set()

    def __call__(self, chunk, length):
        self.called.set()
        assert self.gate.wait(60)
        assert (chunk.offset, chunk.flag, chunk.buf_len) == (-1, 0, len(chunk.data_buf))
        assert length == 4120 + chunk.buf_len
        assert chunk.file_name not in self.finished
        self[chunk.file_name] += chunk.data_buf
        self.finished += [chunk.file_name] * chunk.is_last_chunk
        return 0

    def places(self):
        """The engine, step and layer of each whole file."""
        return [
            (p.parts[-4], int(p.parts[-2]), p.name.split(".")[1]) for p in map(Path, self.finished)
        ]


def registered(callback):
    assert dump.aclmdl_init_dump() == 0
    assert dump.acldump_reg_callback(callback, 0) == 0
    return callback


def config(folder, **keys):
    return {"dump": {"dump_path": str(folder), **keys}}


def written(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_one_registration_serves_two_models(client):
    files = registered(Files())
    with client.prepare("add") as add, client.prepare("one") as one:
        np.testing.assert_array_equal(add.infer(X), X + 1)
        np.testing.assert_array_equal(one.infer("double", X), 2 * X)
        assert dump.acldump_unreg_callback() == 0
        assert sorted(files.places()) == [
            ("add", 0, "y"),
            ("one", 0, "doubled"),
            ("one", 0, "given"),
        ]
        assert dump.aclmdl_finalize_dump() == 0
        assert one.infer("nothing") is False


def test_a_callback_replaces_the_disk_and_gets_the_same_files(service, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (file := tmp_path / "acl.json").write_text(json.dumps(config(folder, dump_mode="all")))
    given, files = np.arange(500_000.0), Files()
    with Client(service.dir, dump=file) as client:
        assert dump.acldump_reg_callback(files, 0) == 0
        with client.prepare("one") as session:
            session.infer("double", given)
            assert dump.acldump_unreg_callback() == 0
            assert list(folder.iterdir()) == []
            session.infer("double", given)
    assert len(written(folder)) == 2
    for name, path in zip(sorted(files.finished), written(folder), strict=True):
        assert re.fullmatch(
            r"\d{14}/0/one/\d+/1/Plugin\.(given\.0|doubled\.1)\.\d+\.\d{16}",
            str(path.relative_to(folder)),
        )
        assert Path(name).parent == path.parent.with_name("0")
        joined, stored = files[name], path.read_bytes()
        assert joined[:14] + joined[22:] == stored[:14] + stored[22:]  # all but the time
    doubled, first = map(dump.read_layer, written(folder))
    np.testing.assert_array_equal(first.outputs["given"], given)
    np.testing.assert_array_equal(doubled.inputs["doubled:input0"], given)
    np.testing.assert_array_equal(doubled.outputs["doubled"], 2 * given)


def test_processes_that_start_in_the_same_second_share_no_folder(service, tmp_path):
    code = """
import sys, time, numpy
from inferd.sdk import Client
time.time = lambda: 1e9
time.strftime = lambda form, when=time.localtime(1e9), real=time.strftime: real(form, when)
with Client(sys.argv[1], dump={"dump": {"dump_path": sys.argv[2]}}) as client:
    session = client.prepare("one", channel="lane")
    session.infer("double", numpy.ones(2))
"""
    for _ in range(2):
        subprocess.run([sys.executable, "-P", "-c", code, service.dir, tmp_path], check=True)
    pids = [{path.name.split(".")[3] for path in written(each)} for each in tmp_path.iterdir()]
    assert list(map(len, pids)) == [1, 1]


def test_calls_out_of_order_return_codes(tmp_path):
    assert dump.aclmdl_set_dump(config(tmp_path)) == AclError.DUMP_NOT_RUN == 100045
    assert dump.aclmdl_finalize_dump() == AclError.DUMP_NOT_RUN
    assert dump.acldump_unreg_callback() == 0
    assert dump.acldump_reg_callback(None, 0) == AclError.FAILURE == 500001
    assert dump.acldump_reg_callback(print, 1) == AclError.FAILURE
    assert "flag must be 0" in dump.last_error()
    registered(print)
    assert dump.acldump_reg_callback(repr, 0) == AclError.FAILURE
    assert dump.aclmdl_init_dump() == AclError.REPEAT_INITIALIZE == 100002
    assert dump.aclmdl_set_dump(config(tmp_path, dump_scene="watcher")) == 100009
    assert "'dump_scene'" in dump.last_error()
    assert [dump.aclmdl_finalize_dump(), dump.aclmdl_init_dump()] == [0, 0]


def test_the_configuration_picks_models_layers_and_steps(client, tmp_path, caplog):
    files = registered(Files())
    wanted = [{"model_name": "one", "layer": ["doubled", "misspelt"]}, {"model_name": "ad"}]
    with client.prepare("one") as one, client.prepare("add") as add:
        assert dump.aclmdl_set_dump(config(tmp_path, dump_list=wanted, dump_step="1|3-4")) == 0
        for _ in range(6):
            one.infer("double", X)
            add.infer(X)
    assert files.places() == [("one", step, "doubled") for step in (1, 3, 4)]
    assert dump.aclmdl_finalize_dump() == 0
    assert "no layers named ['misspelt']" in caplog.text
    assert "dump_list names ['ad']" in caplog.text


def test_statistics_take_the_place_of_tensors(service, tmp_path):
    given = np.array([[1, 2, 6], [np.nan, -np.inf, np.nan]], "float32")
    settings = config(tmp_path, dump_data="stats", dump_mode="all")
    with Client(service.dir, dump=settings) as client, client.prepare("one") as session:
        session.infer("double", given)
    doubled, _ = written(tmp_path)
    assert doubled.suffix == ".csv"
    heading, taken, made = csv.reader(doubled.read_text().splitlines())
    assert heading[5:10] == ["Shape", "Max Value", "Min Value", "Avg Value", "Count"]
    assert taken == "Input 0 24 DT_FLOAT ND 2x3 6.0 1.0 3.0 6 2 1 0".split()  # noqa: SIM905
    assert made[:1] + made[6:9] == ["Output", "12.0", "2.0", "6.0"]


def test_a_model_name_that_is_no_engine_is_reported_once(service, tmp_path, caplog):
    listed = [{"model_name": name} for name in ("one", "add", "ad")]
    table = {"dump": {"dump_path": str(tmp_path), "dump_list": listed}}
    with Client(service.dir, dump=table) as client, client.prepare("one"), client.prepare("one"):
        (message,) = caplog.messages
    assert message.startswith("dump_list names ['ad'], but the service's engines are ['add', ")


def test_no_name_leaves_the_folder(service, tmp_path):
    names = ["../../../../../../../up", "/tmp/x", "..", "", "a\0b\n\\c", "é" * 5000]
    (folder := tmp_path / "out").mkdir()
    with Client(service.dir, dump=config(folder)) as client, client.prepare("one") as session:
        session.infer("named", *names)
    paths = written(tmp_path)
    assert {len(path.relative_to(folder).parts) for path in paths} == {6}
    assert sorted(
        dump.read_layer(path).name for path in paths if "Plugin._." not in path.name
    ) == sorted(filter(None, names))
    assert len(paths) == len(names)


@pytest.mark.parametrize("channel", ["zmq", "lane"])
@pytest.mark.parametrize("engine", ["tight", "threaded"])
def test_a_capture_has_every_layer_of_every_request(client, engine, channel):
    inputs = [np.full(20_000, float(index)) for index in range(3)]
    with client.prepare(engine, channel=channel) as session:
        session.infer("double", X)
        with dump.capture(session) as layers:
            for future in [session.submit(encode("double", each)) for each in inputs]:
                future.result().free()
            assert len(layers) == 6
            session.infer("named", *map(str, range(3000)))
        session.infer("double", X)
    doubled = {each.step: each.outputs["doubled"][-1] for each in layers if each.name == "doubled"}
    assert doubled == {0: 0, 1: 2, 2: 4}
    assert [each.outputs[each.name] for each in list(layers)[6:]] == list(range(3000))


def test_any_layout_arrives_with_its_values(client):
    with client.prepare("tight") as session, dump.capture(session) as layers:
        session.infer("odd")
    grid, empty, words, flags = layers["odd"].outputs.values()
    np.testing.assert_array_equal(grid, np.arange(600_000).reshape(600, 1000).T)
    assert (empty.shape, words.tolist(), flags.tolist()) == ((0, 3), ["é", "ab"], [True, False])


@pytest.mark.parametrize("engine", ["one", "threaded"])
def test_a_failed_request_keeps_what_it_published(client, engine):
    with client.prepare(engine) as session, dump.capture(session) as layers:  # noqa: SIM117
        with pytest.raises(PluginError, match="as ordered"):
            session.infer("raise")
    assert [each.name for each in layers] == ["before"]


@pytest.mark.parametrize(
    ("engine", "order", "cause", "kept"),
    [
        ("one", ["objects"], "of the type object", ["later"]),
        ("tight", ["changed", MIB], "'large' was changed after it was published", []),
    ],
)
def test_a_loss_is_reported_and_the_answer_stands(client, engine, order, cause, kept):
    with client.prepare(engine) as session:
        with pytest.raises(DumpError, match=cause), dump.capture(session) as layers:
            answer = session.infer(*order)
        assert answer is True
    assert [each.name for each in layers] == kept


def test_concurrent_requests_share_the_room_for_copies(client):
    with client.prepare("batcher") as session, dump.capture(session) as layers:
        for rounds in (1, 2):
            taken = 0
            for future in [session.submit(b"") for _ in range(8)]:
                with future.result() as result:
                    taken += decode(result)[0]
            assert 400_000 < taken < MIB // 2
            assert [each.outputs["table"].sum() for each in layers] == [400_000] * 8 * rounds


def test_a_dump_with_no_shared_memory_left_is_reported(client):
    with client.prepare("one") as session:
        hoard = session.infer("double", np.zeros(48 * MIB - 65536, "uint8"))
        with pytest.raises(DumpError, match="client_memory"), dump.capture(session):
            assert session.infer("large", MIB) is True
        del hoard
        with dump.capture(session) as layers:
            session.infer("large", MIB)
    assert layers["large"].outputs["large"].nbytes == MIB


def test_a_session_is_captured_once_and_alone(client):
    with (
        client.prepare("one") as mine,
        client.prepare("one") as other,
        dump.capture(mine) as layers,
    ):
        assert other.infer("named", "theirs") is False
        assert mine.infer("named", "mine") is True
        with pytest.raises(InvalidInput, match="has a capture already"), dump.capture(mine):
            pass
    assert [each.name for each in layers] == ["mine"]


def test_a_slow_callback_holds_up_its_own_session_alone(service, client, tmp_path):
    files = Files()
    files.gate.clear()
    assert dump.acldump_reg_callback(files, 0) == 0
    with (
        Client(service.dir, dump=config(tmp_path)) as dumped,
        dumped.prepare("tight") as slow,
        client.prepare("tight") as other,
    ):
        try:
            futures = [slow.submit(encode("large", 2 * MIB)) for _ in range(8)]
            assert files.called.wait(60)
            assert [other.infer("nothing") for _ in range(50)] == [False] * 50
            wait_until(futures[0].done)
            assert not any(future.done() for future in futures[1:])
        finally:
            files.gate.set()
        for future in futures:
            with future.result() as result:
                assert decode(result) == (True,)
        assert dump.acldump_unreg_callback() == 0
    assert files.places() == [("tight", step, "large") for step in range(8)]
    assert all(data.endswith(np.arange(MIB // 2, dtype="<u4").tobytes()) for data in files.values())


@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (lambda: 1 / 0, "raised ZeroDivisionError"),
        (sys.exit, "raised SystemExit"),
        (lambda: 7, "returned 7"),
        (dump.acldump_unreg_callback, "returned <AclError.FAILURE"),
    ],
)
def test_a_failing_callback_is_reported_and_gets_the_rest(client, caplog, fault, text):
    files = Files()
    registered(lambda chunk, length: files(chunk, length) or (len(files) == 1 and fault()))
    with client.prepare("one") as session:
        session.infer("named", "a", "b", "c")
        assert dump.acldump_unreg_callback() == AclError.FAILURE
    assert text in dump.last_error()
    assert text in caplog.text
    assert [name for _, _, name in files.places()] == ["a", "b", "c"]
    assert dump.aclmdl_finalize_dump() == 0


def test_a_folder_that_cannot_be_written_is_reported(client, tmp_path):
    (folder := tmp_path / "out").mkdir()
    assert [dump.aclmdl_init_dump(), dump.aclmdl_set_dump(config(folder))] == [0, 0]
    folder.rmdir()
    folder.write_text("")
    with client.prepare("one") as session:
        np.testing.assert_array_equal(session.infer("double", X), 2 * X)
    assert dump.aclmdl_finalize_dump() == AclError.FAILURE
    assert "Not a directory" in dump.last_error()


def test_a_workers_death_loses_a_dump_loudly_and_dumping_goes_on(service):
    files, died = registered(Files()), threading.Event()
    files.gate.clear()
    with Client(service.dir, lambda _: died.set()) as client, client.prepare("threaded") as session:
        try:
            session.infer("large", 4 * MIB)
            assert files.called.wait(60)
            os.kill(worker_pid(client, "threaded"), signal.SIGKILL)
            assert died.wait(60)
        finally:
            files.gate.set()
        with pytest.raises(StateLost):
            session.infer("named", "never")
        session.infer("named", "afterwards")
        assert dump.acldump_unreg_callback() == AclError.FAILURE
    assert "lost its worker" in dump.last_error()
    assert files.places() == [("threaded", 0, "afterwards")]
    assert len({Path(name).parent for name in files}) == 2


def test_a_program_that_just_ends_still_writes_its_files(service, tmp_path):
    script = (
        "import sys; from inferd.sdk import Client\n"
        "assert not [name for name in sys.modules if 'protobuf' in name or 'sdk.dump' in name]\n"
        "client = Client(sys.argv[1], dump={'dump': {'dump_path': sys.argv[2]}})\n"
        "session = client.prepare('tight'); session.infer('large', 2**23)"
    )
    subprocess.run([sys.executable, "-P", "-c", script, service.dir, tmp_path], check=True)
    (path,) = written(tmp_path)
    assert dump.read_layer(path).outputs["large"][-1] == 2**21 - 1


AS_USER = """
import os, sys, inferd.ipc.zeromq
from inferd.sdk import Client, dump
os.setuid(54322)
with Client(sys.argv[1]) as client:
    for engine in ("open", "closed"):
        try:
            with client.prepare(engine) as session, dump.capture(session) as layers:
                session.infer("named", "secret")
        except dump.DumpError as error:
            print(error)
        print(len(layers))
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_other_users_may_dump_only_where_that_is_allowed(tmp_path):
    closed = {"plugin": "publisher", "allow": [54322]}
    engines = {"open": {**closed, "allow_dumps": True}, "closed": closed}
    settings = write_config(tmp_path / "s.toml", {"plugin_path": [PLUGINS], "engines": engines})
    with socket_folder() as folder, serve(folder, settings), Client(folder) as root:
        root.status()
        printed = subprocess.check_output([sys.executable, "-P", "-c", AS_USER, folder], text=True)
    allowed, refusal, refused = printed.splitlines()
    assert (allowed, refused) == ("1", "0")
    assert "user 54322 may dump only if the engine sets `allow_dumps`" in refusal


def test_a_huge_tensor_streams_within_the_quota(client):
    size, quota, got = 256 * MIB, 32 * MIB, {"bytes": 0, "crc": 0, "header": None}

    def callback(chunk, length):
        if got["header"] is None:
            got["header"] = chunk
        else:
            got["bytes"] += chunk.buf_len
            got["crc"] = zlib.crc32(chunk.data_buf, got["crc"])

    def kilobytes(key):
        return int(re.search(rf"{key}:\s*(\d+)", (worker / "status").read_text())[1])

    registered(callback)
    with client.prepare("one") as session:
        worker = Path(f"/proc/{worker_pid(client, 'one')}")
        (worker / "clear_refs").write_text("5")  # starts the peak afresh
        before = kilobytes("VmRSS")
        tracemalloc.start()
        try:
            session.infer("large", size)
            assert dump.acldump_unreg_callback() == 0
            _, own_peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert size < (kilobytes("VmHWM") - before + 4096) * 1024 < size + quota
        assert own_peak < 8 * MIB
        wait_until(lambda: (kilobytes("VmRSS") - before) * 1024 < quota)
    expected = 0
    for start in range(0, size // 4, MIB):
        expected = zlib.crc32(np.arange(start, start + MIB, dtype="<u4"), expected)
    assert (got["bytes"], got["crc"]) == (size, expected)
