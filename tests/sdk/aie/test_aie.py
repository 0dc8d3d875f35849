"""The behaviours of the original's functional suite, and the places where this tier differs."""

import gc
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from queue import SimpleQueue

import numpy as np
import pytest

from inferd.sdk import Client, OwnershipError, Service, aie
from inferd.sdk.aie import DataInfo, RetCode
from inferd.sdk.aie import _state as _aie_state
from tests.support import wait_until

ECHO, VERSION, RAISE, OWN_CODE, EXIT, WAIT, CODE_ZERO = range(7)
BIG = random.Random(0).randbytes(2 * 2**20)
CONFIG = {
    "plugin_path": [Path(__file__).parent / "aie_plugins"],
    "engines": {
        "sync": {"plugin": "sample-sync", "version": 1},
        "second": {"plugin": "sample-sync", "version": 2},
        "async": {"plugin": "sample-async"},
    },
}

both_modes = pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
payloads = pytest.mark.parametrize("data", [b"hello", None, BIG], ids=["small", "empty", "2MiB"])


class Sdk(aie.IClientCb, aie.IServiceDeadCb):
    def __init__(self, folder, is_async=False, **algorithm):
        self.config, self.info = aie.ConfigInfo("a test", folder), aie.ClientInfo()
        chosen = {"algorithm_type": int(is_async), "algorithm_version": 1, **algorithm}
        self.algorithm = aie.AlgorithmInfo(is_async=is_async, **chosen)
        self.results, self.deaths = SimpleQueue(), SimpleQueue()

    def on_result(self, result, result_code, request_id):
        self.results.put((result_code, bytes(result), request_id))

    def on_service_dead(self):
        self.deaths.put(aie.last_error())

    def init(self):
        return aie.aie_client_init(self.config, self.info, self.algorithm, self)

    def prepare(self, data=None, **changes):
        with DataInfo(b"stale") as output:
            algorithm = replace(self.algorithm, **changes)
            return aie.aie_client_prepare(self.info, algorithm, data, output, self), bytes(output)

    def sync(self, data=None, **changes):
        with DataInfo(b"stale") as output:
            algorithm = replace(self.algorithm, **changes)
            return aie.aie_client_sync_process(self.info, algorithm, data, output), bytes(output)

    def submit(self, data=None, **changes):
        return aie.aie_client_async_process(self.info, replace(self.algorithm, **changes), data)

    def process(self, data=None, **changes):
        if not self.algorithm.is_async:
            return self.sync(data, **changes)
        code = self.submit(data, **changes)
        return (code, b"") if code else self.results.get()[:2]

    def set(self, option, data):
        return aie.aie_client_set_option(self.info, option, data)

    def get(self, option, data=None):
        with DataInfo(b"stale") as output:
            return aie.aie_client_get_option(self.info, option, data, output), bytes(output)

    def release(self, data=None):
        return aie.aie_client_release(self.info, self.algorithm, data)

    def destroy(self):
        return aie.aie_client_destroy(self.info)


@pytest.fixture(scope="module")
def service():
    with Service(config=CONFIG) as service:
        yield service


@pytest.fixture
def observer(service):
    with Client(service.dir) as client:
        wait_until(lambda: sessions(client) == 0)
        yield client


@pytest.fixture
def make(service):
    made = []

    def make(is_async=False, stage="prepared", folder=service.dir, **algorithm):
        made.append(sdk := Sdk(folder, is_async, **algorithm))
        assert stage == "new" or sdk.init() == 0, aie.last_error()
        assert stage != "prepared" or sdk.prepare() == (0, b"default"), aie.last_error()
        return sdk

    yield make
    for sdk in made:
        sdk.destroy()


@pytest.fixture
def gate(tmp_path):
    """A WAIT request that is given this path runs until the file is gone."""
    (path := tmp_path / "gate").touch()
    yield path
    path.unlink(missing_ok=True)


def sessions(client):
    return sum(engine["sessions"] for engine in client.status()["engines"].values())


@both_modes
def test_init_gives_ids_for_any_algorithm_and_destroy_takes_them(make, is_async):
    sdk = make(is_async, "new", algorithm_type=66)
    assert sdk.init() == 0
    first = replace(sdk.info)
    assert first.client_id > 0 and first.session_id > 0
    assert sdk.init() == 0 and sdk.info == first
    assert sdk.destroy() == 0
    assert (sdk.info.client_id, sdk.info.session_id) == (-1, -1)
    assert sdk.destroy() == aie.aie_client_destroy(first) == RetCode.FAILURE


def test_init_needs_no_preset_ids_and_no_callback(make):
    other, sdk = make(), make(stage="new")
    sdk.info.session_id = other.info.session_id
    assert aie.aie_client_init(sdk.config, sdk.info, sdk.algorithm, None) == 0
    assert sdk.info.session_id != other.info.session_id
    assert sdk.prepare()[0] == 0


def test_init_without_a_service_fails_and_can_be_repeated(make, service, tmp_path, monkeypatch):
    sdk = make(stage="new", folder=tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(_aie_state, "CONNECT_TIME", 0.05)
        assert sdk.init() == sdk.init() == 1100
    assert str(tmp_path) in aie.last_error() and sdk.info == aie.ClientInfo()
    sdk.config.dir = None
    monkeypatch.setenv("INFERD_DIR", str(service.dir))
    assert sdk.init() == 0


@both_modes
@payloads
def test_a_whole_cycle_carries_the_data(make, observer, is_async, data):
    sdk, echo = make(is_async, "initialised"), (0, data or b"default")
    assert sdk.prepare(data) == echo
    for _ in range(5):
        assert sdk.process(data) == echo
    assert sdk.set(1, b"replaced") == sdk.set(1, data) == 0
    assert sdk.get(1) == (0, data or b"")
    assert sdk.release() == 0 and sdk.info.client_id > 0
    wait_until(lambda: sessions(observer) == 0 and observer.status()["buffers"]["live"] == 0)
    assert sdk.destroy() == 0 and sdk.results.empty() and sdk.deaths.empty()


@both_modes
def test_calls_out_of_order_return_their_codes(make, is_async):
    sdk = make(is_async, "new")
    for _ in ("before init", "after destroy"):
        assert sdk.prepare() == sdk.process() == sdk.get(1) == (1005, b"")
        assert (sdk.set(1, b"x"), sdk.release(), sdk.destroy()) == (1005, 0, -1)
        assert sdk.init() == 0
        for _ in ("before prepare", "after release"):
            assert sdk.process() == sdk.get(1) == (1204, b"")
            assert sdk.set(1, b"x") == sdk.release() == 1204
            assert "aie_client_prepare" in aie.last_error()
            assert sdk.prepare()[0] == sdk.process()[0] == sdk.release() == 0
        assert sdk.destroy() == 0


@both_modes
def test_the_mode_must_be_the_plugins(make, observer, is_async):
    sdk = make(is_async, "initialised")
    assert sdk.prepare(is_async=not is_async) == (1207, b"")
    wait_until(lambda: sessions(observer) == 0)
    assert sdk.prepare()[0] == 0
    assert sdk.sync(is_async=True) == (1006, b"") and sdk.submit(is_async=False) == 1006
    assert (sdk.sync(is_async=False)[0] if is_async else sdk.submit(is_async=True)) == 1207


def test_missing_and_wrong_arguments_change_nothing(make):
    sdk, output = make(True), DataInfo()
    assert aie.aie_client_prepare(sdk.info, sdk.algorithm, b"x", output, None) == 1002
    assert aie.aie_client_prepare(sdk.info, sdk.algorithm, b"x", output, print) == 1006
    assert aie.aie_client_prepare(sdk.info, sdk.algorithm, b"x", None, sdk) == 1002
    assert aie.aie_client_init(sdk.config, None, sdk.algorithm) == 1002
    assert aie.aie_client_init(sdk.info, sdk.config, sdk.algorithm) == 1006
    assert sdk.submit("text") == sdk.release("text") == 1006
    assert output.length == 0 and sdk.process(b"x") == (0, b"x")


def test_algorithms_are_found_by_type_and_version(make):
    first, second, other = make(), make(algorithm_version=2), make(stage="initialised")
    assert [sdk.sync(operate_id=VERSION) for sdk in (first, second)] == [(0, b"\1"), (0, b"\2")]
    assert other.prepare(algorithm_type=66) == (1003, b"")
    assert other.prepare(algorithm_version=3) == (1204, b"")
    assert first.sync(algorithm_version=2) == (1204, b"")
    assert first.prepare(algorithm_version=2) == (1006, b"")


def test_no_way_of_ending_leaves_a_session(make, observer):
    twice, failing, unreleased = make(), make(), make(True)
    assert twice.prepare(b"again") == (0, b"again")
    assert twice.prepare(b"fail") == (3002, b"") and twice.sync(b"x") == (0, b"x")
    assert (twice.release(), failing.release(b"fail"), unreleased.destroy()) == (0, 3002, 0)
    wait_until(lambda: sessions(observer) == 0)


def test_release_passes_its_input_on(make, observer, tmp_path):
    sdks, note = [make(), make()], tmp_path / "is_full_unload"
    told = [(sdk.release(bytes(note)), note.read_text()) for sdk in sdks]
    assert told == [(0, "False"), (0, "True")]


def test_options_belong_to_the_session(make):
    first, second = make(), make()
    assert first.set(7, b"one") == second.set(7, b"two") == 0
    assert first.get(7, b"!") == (0, b"one!") and first.release() == 0
    assert second.get(7) == (0, b"two")


@both_modes
def test_errors_keep_their_code(make, is_async):
    sdk = make(is_async)
    outcomes = [sdk.process(operate_id=each) for each in (RAISE, OWN_CODE, CODE_ZERO)]
    assert outcomes == [(1700, b""), (3001, b""), (-1, b"")]


@both_modes
def test_a_call_has_a_deadline(make, gate, is_async):
    sdk = make(is_async)
    sdk.config.timeout = 0.05
    assert sdk.process(bytes(gate), operate_id=WAIT) == (1301 if is_async else 1300, b"")
    gate.unlink()
    sdk.config.timeout = 30
    assert sdk.process(b"next") == (0, b"next")


@pytest.mark.parametrize("end", [Sdk.release, Sdk.destroy])
def test_every_accepted_request_is_answered_before_the_end(make, gate, end):
    sdk, reused = make(True), bytearray(8000)
    assert sdk.submit(bytes(gate), operate_id=WAIT) == 0
    for number in range(1, 64):
        reused[0] = number
        assert sdk.submit(reused, request_id=number) == 0
    assert sdk.submit(reused) == 1500
    gate.unlink()
    assert end(sdk) == 0
    assert sdk.results.qsize() == 64
    results = [sdk.results.get() for _ in range(64)][1:]
    assert [(code, data[0], id) for code, data, id in results] == [(0, n, n) for n in range(1, 64)]


def test_sdks_share_a_connection_and_not_their_troubles(make, observer, monkeypatch):
    monkeypatch.setattr(_aie_state, "MAX_UNDELIVERED", 3)
    slow, raising, gone, sound = (make(True) for _ in range(4))
    wait_until(lambda: [c["sessions"] for c in observer.status()["clients"]] == [0, 4])
    go_on = threading.Event()
    slow.on_result = lambda *result: go_on.wait()
    raising.on_result = lambda *result: 1 / 0
    try:
        assert [slow.submit() for _ in range(4)] == [0, 0, 0, 1500]
        assert raising.submit() == raising.release() == gone.destroy() == 0
        assert sound.process(b"x") == (0, b"x")
    finally:
        go_on.set()


def test_a_callback_may_call_and_destroy(make):
    sdk, codes, kept = make(True), SimpleQueue(), []

    def on_result(result, code, request_id):
        kept.append(result)
        codes.put(sdk.submit(request_id=1) if request_id == 0 else (sdk.release(), sdk.destroy()))

    sdk.on_result = on_result
    assert sdk.submit(b"x") == 0
    assert [codes.get(), codes.get()] == [0, (0, 0)]
    with pytest.raises(OwnershipError):
        bytes(kept[0])


def test_threads_run_whole_cycles_side_by_side(make):
    def cycles(number):
        sdk, data = make(bool(number % 2), "new"), bytes([number])
        for _ in range(10):
            outcomes = (sdk.init(), sdk.prepare()[0], sdk.process(data), sdk.destroy())
            assert outcomes == (0, 0, (0, data), 0), aie.last_error()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cycles, range(4)))


@both_modes
def test_a_workers_death_is_told_to_its_sessions_alone(make, is_async):
    sdk, bystander = make(is_async), make(not is_async)
    assert sdk.set(1, b"kept") == 0
    assert sdk.process(operate_id=EXIT) == (RetCode.WORKER_DIED, b"")
    assert "the worker of engine" in sdk.deaths.get()
    assert sdk.get(1) == (0, b"kept") and bystander.process(b"x") == (0, b"x")
    assert sdk.deaths.empty() and bystander.deaths.empty()


def test_the_servers_death_is_told_once_to_every_sdk(make, gate):
    with Service(config=CONFIG) as own, Client(own.dir) as client:
        stages = ("prepared", "initialised", "prepared")
        busy, unprepared, gone = (make(True, stage, own.dir) for stage in stages)
        elsewhere = make()
        assert gone.destroy() == busy.submit(bytes(gate), operate_id=WAIT, request_id=5) == 0
        os.kill(client.status()["server"]["pid"], signal.SIGKILL)
        assert "server" in busy.deaths.get() and "server" in unprepared.deaths.get()
        assert busy.results.get() == (1100, b"", 5)
        assert busy.process(b"again") == (0, b"again")
        assert all(sdk.deaths.empty() for sdk in (busy, unprepared, gone, elsewhere))
        assert busy.destroy() == unprepared.destroy() == 0


def test_a_forked_child_starts_afresh(service):
    script = """if True:
        import os
        from inferd.sdk.aie import *
        config, info, output = ConfigInfo(), ClientInfo(), DataInfo()
        algorithm = AlgorithmInfo(algorithm_type=0, algorithm_version=1)
        def prepare():
            print(int(aie_client_prepare(info, algorithm, None, output)), flush=True)
        aie_client_init(config, info, algorithm)
        if os.fork() == 0:
            prepare()
            aie_client_init(config, info, algorithm)
        else:
            os.wait()
        prepare()
        aie_client_destroy(info)
    """
    env = {**os.environ, "INFERD_DIR": str(service.dir)}
    ended = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert ended.stdout.split() == ["1005", "0", "0"], ended.stderr


def test_values_survive_the_codec_and_damage_does_not():
    given, values = [12, "d", 0.99, 2**40, "", {"top": [1, 2]}], ["stale"]
    with DataInfo() as data:
        assert aie.process_encode(data, *given) == aie.process_decode(data, values) == 0
        assert values == given
        for damaged in (bytes(data)[:-1], bytes(data) + b"\0", b"", None):
            assert aie.process_decode(damaged, values) == -1 and values == []
        assert aie.process_encode(data, object()) == -1 and data.length == 0
    assert "cannot encode" in aie.last_error()


def test_shared_memory_is_lent_and_not_copied(make, gate):
    sdk = make(True)
    with DataInfo() as frame, DataInfo() as request:
        assert aie.aie_client_alloc(sdk.info, len(BIG), frame) == 0
        frame.data[:] = BIG
        assert aie.process_encode(request, frame.array("uint8", (-1, 1024)), "label") == 0
        assert request.length < 100
        values = []
        sdk.on_result = lambda result, *rest: aie.process_decode(result, values)
        assert sdk.submit(bytes(gate), operate_id=WAIT) == sdk.submit(request) == 0
        assert frame.lent
    gate.unlink()
    assert sdk.release() == 0
    assert values.pop() == "label" and values.pop().tobytes() == BIG


def test_an_output_has_one_owner_and_can_be_filled_again(make):
    sdk, data = make(), DataInfo(np.frombuffer(b"abc", "uint8"))
    assert aie.aie_client_sync_process(sdk.info, sdk.algorithm, data, data) == 0
    part = data.view(1, 2)
    assert bytes(part) == b"bc"
    assert aie.aie_client_sync_process(sdk.info, sdk.algorithm, b"xyz", data) == 0
    with pytest.raises(OwnershipError):
        bytes(part)
    data.free()
    with pytest.raises(OwnershipError):
        data.free()
    assert sdk.sync(data) == (RetCode.OWNERSHIP_ERROR, b"")
    assert aie.aie_client_sync_process(sdk.info, sdk.algorithm, b"again", data) == 0
    assert (bytes(data), data.length) == (b"again", 5)
    with pytest.warns(ResourceWarning, match="5 bytes was never freed"):
        del data
        gc.collect()


def test_a_plugin_that_once_failed_to_import_is_tried_again(tmp_path):
    samples = (CONFIG["plugin_path"][0] / "samples.py").read_text()
    (tmp_path / "samples.py").write_text(f"import _vendor\n{samples}")
    with Service(
        config={"plugin_path": [tmp_path], "engines": {"a": {"plugin": "sample-async"}}}
    ) as service:
        sdk = Sdk(service.dir, is_async=True)
        assert (sdk.init(), sdk.prepare()[0]) == (0, 1003)
        assert "No module named '_vendor'" in aie.last_error()
        (tmp_path / "_vendor.py").touch()
        assert (sdk.prepare()[0], aie.aie_client_destroy(sdk.info)) == (0, 0)
