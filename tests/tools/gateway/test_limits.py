"""Callers that are silent, slow or huge, beside a health probe."""

import gzip
import json
import resource
import select
import socket
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from inferd.sdk import InvalidInput, Service
from tests.support import wait_until
from tests.support.tflite import add_constant
from tests.tools.gateway.test_gateway import MIB, config, start
from tests.tools.gateway.test_protocol import parse


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = add_constant(tmp_path_factory.mktemp("models") / "add.tflite")
    puppets = {"puppet": {"plugin": "puppet"}, "stateful": {"plugin": "stateful-puppet"}}
    with Service(config=config(add={"model": model}, **puppets)) as service:
        yield service


def peak_memory(gateway):
    with open(f"/proc/{gateway.process.pid}/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024


def connect(stack, gateway, data=b""):
    sock = stack.enter_context(socket.create_connection(("127.0.0.1", gateway.port)))
    sock.sendall(data)
    return sock


def post(path, body):
    return b"POST %b HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (
        path,
        len(body),
        body,
    )


@pytest.mark.parametrize("said", [b"", b"GET /v2 HT", post(b"/v2/models/add/infer", b"{}")[:-1]])
def test_silent_connections_give_way_to_a_probe(service, said):
    with start(service.dir) as gateway, ExitStack() as stack:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
        for _ in range(700):
            connect(stack, gateway, said)
        assert gateway.ask("/v2/health/ready")[0] == 200
        assert psutil.Process(gateway.process.pid).num_fds() < 300


def test_requests_that_wait_for_an_engine_leave_room_for_a_probe_and_for_others(service, tmp_path):
    held = tmp_path / "held"
    command = {"name": "command", "datatype": "BYTES", "shape": [], "data": [f"wait {held}"]}
    request = post(b"/v2/models/stateful/infer", json.dumps({"inputs": [command]}).encode())
    with start(service.dir) as gateway, ExitStack() as stack:
        resource.prlimit(gateway.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        connect(stack, gateway, request)
        wait_until(held.exists)
        stack.callback(held.unlink)
        for _ in range(32):
            last = connect(stack, gateway, request.replace(b"wait", b"noop"))
            assert gateway.ask("/v2/health/live")[0] == 200
        assert last.recv(12) == b"HTTP/1.1 503"
        assert gateway.call("puppet", "count")[0] == 200


def test_generations_that_wait_leave_sessions_for_other_engines():
    request = post(b"/v2/models/it/generate_stream", b'{"text_input": ""}')
    with (
        Service(config=config(it={"plugin": "ticker"})) as service,
        start(service.dir) as gateway,
        ExitStack() as stack,
    ):
        for _ in range(200):
            last = connect(stack, gateway, request)
        last.settimeout(10)
        assert last.recv(12) == b"HTTP/1.1 503"


def test_answers_that_nobody_reads_are_bounded_and_then_dropped(service):
    command = {"name": "command", "datatype": "BYTES", "shape": [], "data": [f"zeros {24 * MIB}"]}
    body = json.dumps({"inputs": [command], "parameters": {"binary_data_output": True}}).encode()
    with start(service.dir, "--timeout=3") as gateway, ExitStack() as stack:
        assert gateway.call("puppet", "ready")[0] == 200
        process, before = psutil.Process(gateway.process.pid), peak_memory(gateway)
        statuses = []
        for _ in range(12):
            sock = connect(stack, gateway, post(b"/v2/models/puppet/infer", body))
            select.select([sock], [], [])
            statuses.append(int(sock.recv(12)[9:]))
        assert statuses[:5] == [200] * 5 and 503 in statuses
        assert peak_memory(gateway) - before < 140 * MIB
        wait_until(lambda: len(process.net_connections("tcp")) <= 1 + statuses.count(503))


@pytest.mark.parametrize(
    ("value", "status"), [(b"0.5", 200), (b'"\xf0\x9f\x98\x80"', 400), (b"{}", 400), (b"[]", 400)]
)
def test_a_small_compressed_body_takes_little_memory(service, value, status):
    count = 2**21
    text = b'{"inputs":[{"name":"x","datatype":"FP32","shape":[%d,4],"data":[%b]}],%b}' % (
        count // 4,
        b",".join([value] * count),
        b'"parameters":{"binary_data_output":true}',
    )
    with start(service.dir) as gateway, gateway.connect() as connection:
        assert gateway.ask("/v2/models/add")[0] == 200
        before, headers = peak_memory(gateway), {"Content-Encoding": "gzip"}
        connection.request("POST", "/v2/models/add/infer", gzip.compress(text, 1), headers)
        response = connection.getresponse()
        assert response.status == status
        assert status != 200 or response.read()[-4 * count :] == np.full(count, 1.5, "f4").tobytes()
        assert peak_memory(gateway) - before < 64 * MIB


def test_a_long_list_is_read_and_written_like_a_short_one():
    array = np.random.default_rng(0).normal(size=(70, 1, 1000)).astype("float32")
    array[3, 0, :3] = np.nan, np.inf, -np.inf
    for data in (array.tolist(), array.ravel().tolist()):
        inference = parse("float32", shape=array.shape, data=data)
        np.testing.assert_array_equal(inference.arrays[0], array, strict=True)
    (text,) = inference.respond("m", 1, [array, b""])
    np.testing.assert_array_equal(json.loads(text)["outputs"][0]["data"], array.ravel())
    for dtype, shape, data, cause in [
        ("float32", [1000, 1, 70], array.tolist(), "neither flat nor nested"),
        ("float32", [69_999], array.ravel().tolist(), "takes 69999 values, not 70000"),
        ("int8", [70_000], [1] * 69_999 + [128], "<= 127"),
        ("str", [70_000], [1] * 70_000, "Expected `str`"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            parse(dtype, shape=shape, data=data)
