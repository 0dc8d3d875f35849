"""The gateway as a process, on loopback, in front of a real service."""

import gzip
import http.client
import json
import os
import re
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from onnx import TensorProto, helper, save
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from inferd.sdk import Client, LoadFailed, Service
from tests.support import inferd, wait_until, worker_pid
from tests.support.tflite import add_constant

X = np.arange(8, dtype="float32").reshape(2, 4)
MIB = 2**20
TYPES = ["bool", "float16", "float32", "float64"]
TYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


class Gateway:
    def __init__(self, process, port):
        self.process, self.port = process, port

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port))

    def ask(self, path, body=None, headers=None):
        body = json.dumps(body) if isinstance(body, dict) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body, headers or {})
            response = connection.getresponse()
            text, kind = response.read().decode(), response.headers["content-type"]
        return response.status, json.loads(text) if kind == "application/json" else text

    def call(self, engine, command, **rest):
        inputs = [{"name": "command", "datatype": "BYTES", "shape": [], "data": [command]}]
        return self.ask(f"/v2/models/{engine}/infer", {"inputs": inputs, **rest})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = (sample for family in families for sample in family.samples)
        return sum(s.value for s in samples if s.name == name and s.labels == labels)


@contextmanager
def start(folder, *arguments):
    command = [sys.executable, "-P", "-m", "inferd.tools", "gateway", f"--dir={folder}", "--port=0"]
    env = {**os.environ, "INFERD_LOG": "info"}
    env.pop("INFERD_GATEWAY_TOKEN", None)
    how = {"stderr": subprocess.PIPE, "text": True, "env": env}
    with subprocess.Popen([*command, *arguments], **how) as process:
        try:
            line = process.stderr.readline()
            yield Gateway(process, int(re.search(r"http://127\.0\.0\.1:(\d+)", line)[1]))
        finally:
            process.terminate()
        assert (process.stderr.read(), process.wait()) == ("", 0)


def identity_model(path):
    """Passes one tensor of each type through."""
    kinds = {name: helper.np_dtype_to_tensor_dtype(np.dtype(name)) for name in TYPES}
    kinds["text"] = TensorProto.STRING
    graph = helper.make_graph(
        [helper.make_node("Identity", [name], [f"{name}.out"]) for name in kinds],
        "identity",
        [helper.make_tensor_value_info(name, kind, ["n"]) for name, kind in kinds.items()],
        [helper.make_tensor_value_info(f"{name}.out", kind, ["n"]) for name, kind in kinds.items()],
    )
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def config(**engines):
    return {"plugin_path": [Path(__file__).parent / "plugins"], "engines": engines}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    engines = config(
        add={"model": add_constant(folder / "add.tflite")},
        batched={"model": folder / "add.tflite", "max_batch": 8, "channels": ["zmq"]},
        identity={"model": identity_model(folder / "identity.onnx")},
        puppet={"plugin": "puppet", "max_in_flight": 2},
        pair={"plugin": "puppet", "workers": 2, "preload": True},
        stateful={"plugin": "stateful-puppet", "channels": ["lane"]},
        probe={"plugin": "probe"},
    )
    with Service(config=engines) as service:
        yield service


@pytest.fixture(scope="module")
def gateway(service):
    import gevent

    gevent.sleep(0)  # Triton's client keeps this event loop for good, which is no test's leak
    with start(service.dir, "--max-body=1") as gateway:
        yield gateway


@pytest.fixture
def tritons(gateway):
    with triton.InferenceServerClient(f"127.0.0.1:{gateway.port}") as client:
        yield client


@contextmanager
def held(gateway, engine, gate):
    """Keeps one worker busy. Yields the future of that request."""
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(gateway.call, engine, f"wait {gate}")
        try:
            wait_until(gate.exists)
            yield future
        finally:
            gate.unlink()


def tensor(name, array, binary=True):
    given = triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def request(**changes):
    x = {"name": "x", "shape": [2, 4], "datatype": "FP32", "data": X.tolist()}
    return {"inputs": [x | changes]}


def answer(reply):
    assert reply[0] == 200, reply
    return json.loads(reply[1]["outputs"][0]["data"][0])


def test_tritons_client_reads_health_and_metadata(tritons):
    assert tritons.is_server_live() and tritons.is_model_ready("add")
    wait_until(tritons.is_server_ready)
    assert tritons.is_model_ready("add", "1")
    assert not tritons.is_model_ready("add", "2") and not tritons.is_model_ready("absent")
    assert "binary_tensor_data" in tritons.get_server_metadata()["extensions"]
    assert tritons.get_model_metadata("add") == {
        "name": "add",
        "versions": ["1"],
        "platform": "tensorflow_lite",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1, 4]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1, 4]}],
        "properties": {},
    }
    wanted = [{"name": "x", "data_type": "TYPE_FP32", "dims": [-1, 4]}]
    assert tritons.get_model_config("add")["input"] == wanted
    assert {"name": "add", "state": "READY"} in tritons.get_model_repository_index()


def test_a_model_that_batches_says_so_as_triton_does(tritons):
    assert tritons.get_model_config("add")["max_batch_size"] == 0
    config = tritons.get_model_config("batched")
    assert config["max_batch_size"] == 8
    assert [config[side][0]["dims"] for side in ("input", "output")] == [[4], [4]]
    assert tritons.get_model_metadata("batched")["inputs"][0]["shape"] == [-1, 4]
    np.testing.assert_array_equal(tritons.infer("batched", [tensor("x", X)]).as_numpy("y"), X + 1)


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False])
def test_every_datatype_comes_back_exactly(tritons, binary_in, binary_out):
    arrays = {"text": np.array(["größe".encode(), b"", b"a b"], object)}
    for name in TYPES:
        if name.startswith("float"):
            values = [0.1, np.finfo(name).max, np.nan, -np.inf]
        else:
            values = [True, False] if name == "bool" else [np.iinfo(name).min, np.iinfo(name).max]
        arrays[name] = np.array(values, name)
    inputs = [tensor(name, array, binary_in) for name, array in arrays.items()]
    outputs = [triton.InferRequestedOutput(f"{name}.out", binary_out) for name in arrays]
    result = tritons.infer("identity", inputs, outputs=outputs)
    if not binary_out:
        arrays["text"] = np.array([each.decode() for each in arrays["text"]], object)
    for name, array in arrays.items():
        np.testing.assert_array_equal(result.as_numpy(f"{name}.out"), array, strict=True)


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_tritons_client_infers_with_its_defaults(tritons, compression):
    x = np.random.default_rng(0).random((50_000, 4), "float32")
    how = {"request_id": "42", "request_compression_algorithm": compression}
    result = tritons.infer("add", [tensor("x", x)], "1", **how)
    np.testing.assert_array_equal(result.as_numpy("y"), x + 1)
    assert result.get_response()["id"] == "42"


def test_tritons_client_gets_errors_as_text(tritons):
    with pytest.raises(InferenceServerException, match=r"\[400\].*float32 of shape \(any, 4\)"):
        tritons.infer("add", [tensor("x", X.T)])
    with pytest.raises(InferenceServerException, match=r"\[404\] there is no engine 'absent'"):
        tritons.infer("absent", [tensor("x", X)])
    with pytest.raises(InferenceServerException, match=r"\[400\].*'sequence_id'"):
        tritons.infer("add", [tensor("x", X)], sequence_id=7)
    with pytest.raises(InferenceServerException, match=r"\[413\].*--max-body"):
        tritons.infer("add", [tensor("x", np.zeros((MIB, 4), "float32"))])
    np.testing.assert_array_equal(tritons.infer("add", [tensor("x", X)]).as_numpy("y"), X + 1)


def test_plain_json_has_the_specifications_form(gateway):
    output = {"name": "y", "datatype": "FP32", "shape": [2, 4], "data": [1, 2, 3, 4, 5, 6, 7, 8]}
    wanted = {"model_name": "add", "model_version": "1", "id": "7", "outputs": [output]}
    assert gateway.ask("/v2/models/add/infer", {"id": "7", **request()}) == (200, wanted)
    assert gateway.ask("/v2/models/add/ready") == (200, {"name": "add", "ready": True})
    assert gateway.ask("/v2/health/live") == (200, {"live": True})
    assert gateway.ask("/v2/")[1].keys() == {"name", "version", "extensions"}


@pytest.mark.parametrize(
    ("path", "body", "headers", "code", "text"),
    [
        ("/nowhere", None, {}, 404, "Not Found"),
        ("/v2/models/npu-codegen", None, {}, 404, "no engine 'npu-codegen'"),
        ("/v2/models/add/infer", None, {}, 405, "Not Allowed"),
        ("/v2/models/add/versions/3/infer", request(), {}, 404, "has version 1, not '3'"),
        ("/v2/models/probe/infer", request(), {}, 400, "declares no input and output tensors"),
        ("/v2/models/add/infer", "{", {}, 400, "not an inference request"),
        ("/v2/models/add/infer", "{}", {"Content-Encoding": "br"}, 415, "gzip or deflate"),
        ("/v2/models/add/infer", "{}{}", {"Content-Encoding": "gzip"}, 400, "not valid gzip"),
        ("/v2/models/add/infer", "", {"Content-Length": str(2**40)}, 413, "--max-body"),
        ("/v2/models/add/infer", request(), {"Origin": "null"}, 403, "web pages"),
        ("/v2/models/add", None, {"Sec-Fetch-Site": "cross-site"}, 403, "web pages"),
        ("/metrics", None, {"Host": "localhost.example.test"}, 403, "Host must be"),
        ("/metrics", None, {"Host": "127.0.0.1.example.test:80"}, 403, "Host must be"),
    ],
)
def test_errors_have_the_protocols_form(gateway, path, body, headers, code, text):
    status, reply = gateway.ask(path, body, headers)
    assert (status, list(reply)) == (code, ["error"])
    assert text in reply["error"]


def test_the_limit_holds_for_chunked_and_compressed_bodies(gateway):
    path, packed = "/v2/models/add/infer", {"Content-Encoding": "gzip"}
    text = json.dumps(request()).encode()
    for size, code in ((MIB, 200), (MIB + 1, 413)):
        assert gateway.ask(path, iter([text, b" " * (size - len(text))]))[0] == code
        assert gateway.ask(path, gzip.compress(text.ljust(size)), packed)[0] == code
    assert "cut short" in gateway.ask(path, gzip.compress(text)[:-4], packed)[1]["error"]


def test_bodies_together_have_a_limit_and_give_it_back(gateway):
    path, body = "/v2/models/add/infer", json.dumps(request()).ljust(MIB)
    with ExitStack() as stack:
        unfinished = {}
        for _ in range(5):
            connection = stack.enter_context(gateway.connect())
            connection.request("POST", path, body[:-1], {"Content-Length": str(MIB)})
            unfinished[connection.sock] = connection
        answered = select.select(unfinished, [], [])[0]
        assert unfinished[answered[0]].getresponse().status == 503
    wait_until(lambda: gateway.ask(path, body)[0] == 200)


def test_requests_never_see_each_others_state(gateway, client):
    assert [answer(gateway.call("stateful", "count"))["calls"] for _ in range(3)] == [1, 1, 1]
    wait_until(lambda: client.status()["engines"]["stateful"]["sessions"] == 0)


def test_a_busy_worker_is_passed_over_and_idle_sessions_close(gateway, client, tmp_path):
    with held(gateway, "pair", tmp_path / "gate") as first:
        second = gateway.call("pair", "count")
    assert answer(first.result())["pid"] != answer(second)["pid"]
    wait_until(lambda: client.status()["engines"]["pair"]["sessions"] == 0)
    assert answer(gateway.call("pair", "count"))["calls"] == 1
    wait_until(lambda: client.status()["buffers"]["live"] == 0)


def test_deadlines_and_full_queues_are_errors(gateway, tmp_path):
    with held(gateway, "puppet", tmp_path / "gate"):
        assert gateway.call("puppet", "count", parameters={"timeout": 1000})[0] == 504
        status, reply = gateway.call("puppet", "count")
        assert status == 503 and "max_in_flight" in reply["error"]


def test_an_abandoned_request_never_starts(gateway, client, tmp_path):
    def live():
        return client.status()["buffers"]["live"]

    before, gate = gateway.metric("inferd_gateway_responses_total", code="499"), tmp_path / "never"
    wait_until(lambda: live() == 0)
    with held(gateway, "puppet", tmp_path / "gate") as first:
        with gateway.connect() as connection:
            body = request(name="command", datatype="BYTES", shape=[], data=[f"wait {gate}"])
            connection.request("POST", "/v2/models/puppet/infer", json.dumps(body))
            wait_until(lambda: live() == 2)
        wait_until(lambda: gateway.metric("inferd_gateway_responses_total", code="499") > before)
    assert answer(gateway.call("puppet", "count"))["calls"] == answer(first.result())["calls"] + 1
    assert not gate.exists()


def test_requests_that_wait_for_a_stateful_engine_go_with_their_callers(gateway, client, tmp_path):
    def hung_up():
        return gateway.metric("inferd_gateway_responses_total", code="499")

    def engine():
        return client.status()["engines"]["stateful"]

    before, body = hung_up(), request(name="command", datatype="BYTES", shape=[], data=["count"])
    with held(gateway, "stateful", tmp_path / "gate") as first:
        answered = engine()["requests"]
        for _ in range(20):
            with gateway.connect() as connection:
                connection.request("POST", "/v2/models/stateful/infer", json.dumps(body))
                assert gateway.ask("/v2/models/add/infer", request())[0] == 200
        wait_until(lambda: hung_up() >= before + 19, 10)  # one is opening its session
    assert first.result()[0] == 200
    wait_until(lambda: hung_up() == before + 20 and engine()["sessions"] == 0)
    assert engine()["requests"] == answered + 1


def test_a_failure_costs_one_request(gateway, client):
    assert gateway.call("puppet", "raise") == (500, {"error": "RuntimeError: as told"})
    pid = worker_pid(client, "puppet")
    status, reply = gateway.call("puppet", "exit")
    assert status == 503 and "while it ran this request" in reply["error"]
    assert answer(gateway.call("puppet", "count"))["pid"] != pid
    assert gateway.metric("inferd_engine_restarts_total", engine="puppet") == 1


def test_metrics_count_every_client_of_an_engine(gateway, client):
    names = ("engine_requests_total", "engine_latency_seconds_count")
    names += ("gateway_latency_seconds_count",)
    before = [gateway.metric(f"inferd_{name}", engine="add") for name in names]
    gateway.ask("/v2/models/add/infer", request())
    with client.prepare("add") as session:
        session.infer(X)
    after = [gateway.metric(f"inferd_{name}", engine="add") for name in names]
    assert np.subtract(after, before).tolist() == [2, 2, 1]
    bucket = "inferd_engine_latency_seconds_bucket"
    assert gateway.metric(bucket, engine="add", le="33.554431") == after[0]
    assert gateway.metric("inferd_engine_state", engine="add", state="ready") == 1
    with client.prepare("add") as session:
        assert len(list(session.stream(X))) == 1
    assert gateway.metric("inferd_engine_first_chunk_seconds_count", engine="add") == 1
    assert gateway.metric("inferd_engine_superseded_total", engine="add") == 0


def test_health_follows_the_service_and_a_token_guards_it(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    (tmp_path / "bad.tflite").write_bytes(b"not a model")
    bearer = {"Authorization": "Bearer s3cret", "Host": "models.example.test"}
    bad = {"model": tmp_path / "bad.tflite"}
    with (
        Service(config=config(bad=bad, **{"npu-codegen": {"options": {"bad": 1}}})) as service,
        start(service.dir, f"--token-file={tmp_path / 'token'}") as gateway,
    ):
        for wrong in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Basic s3crét"}):
            assert gateway.ask("/v2/health/live", headers=wrong)[0] == 401
        assert gateway.ask("/v2", headers={**bearer, "Origin": "null"})[0] == 403
        status, reply = gateway.ask("/v2/models/bad/ready", headers=bearer)
        assert (status, reply["ready"]) == (503, False) and "cannot load" in reply["error"]
        with Client(service.dir) as client, pytest.raises(LoadFailed):
            client.prepare("npu-codegen")  # which is not served, and so does not count
        down = {"live": True, "ready": False, "error": "engine 'bad' is failed"}
        assert gateway.ask("/v2/health/ready", headers=bearer) == (503, down)
        assert gateway.ask("/v2/models/bad/infer", request(), bearer)[0] == 503
        assert "inferd_healthy 0.0" in gateway.ask("/metrics", headers=bearer)[1]
        service.close()
        paths = ("/v2/health/live", "/v2/health/ready", "/v2/models/bad/ready", "/metrics")
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(lambda path: gateway.ask(path, headers=bearer), paths))
        assert [status for status, _ in replies] == [503, 503, 503, 200]
        assert "inferd_up 0.0" in replies[3][1]


def test_a_stop_lets_running_requests_finish(service, tmp_path):
    def refuses():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", gateway.port)) != 0

    with start(service.dir) as gateway:
        with held(gateway, "puppet", tmp_path / "gate") as running:
            gateway.process.send_signal(signal.SIGINT)
            wait_until(refuses)
        assert running.result()[0] == 200
        gateway.process.wait()


def test_a_port_in_use_is_named(gateway, service):
    ended = inferd("gateway", f"--dir={service.dir}", f"--port={gateway.port}")
    assert ended.returncode == 2
    assert f"cannot listen on port {gateway.port}" in ended.stderr


def test_versions_follow_a_reload(tmp_path):
    source = (Path(__file__).parent / "plugins/puppet.py").read_text()
    (plugin := tmp_path / "puppet.py").write_text(source)
    settings = {"plugin_path": [tmp_path], "engines": {"it": {"plugin": "puppet"}}}
    with (
        Service(config=settings) as service,
        Client(service.dir) as client,
        start(service.dir) as gateway,
    ):

        def codes(*versions):
            return [gateway.ask(f"/v2/models/it/versions/{each}/ready")[0] for each in versions]

        assert codes(1, 22) == [200, 404]
        assert gateway.call("it", "report")[0] == 200
        plugin.write_text(source.replace("version=1", "version=22"))
        client.reload()
        assert codes(1, 22) == [404, 200]
        assert gateway.ask("/v2/models/it")[1]["versions"] == ["22"]
        assert gateway.call("it/versions/22", "report")[1]["model_version"] == "22"
        assert gateway.call("it/versions/1", "report")[0] == 404
