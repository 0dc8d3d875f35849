"""The bridge as a process, and a client that speaks as Frigate does."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import zmq

from inferd.sdk import InvalidInput, Service
from inferd.tools.bridge import frigate
from tests.support import inferd, is_gone, wait_until, worker_pid
from tests.support.detectors import THINGS, ssd
from tests.support.served import socket_folder, write_config

PICTURE = np.random.default_rng(0).integers(0, 256, (1, 32, 64, 3), "uint8")
ROWS = np.zeros((20, 6))
ROWS[:2] = THINGS[:2, [5, 4, 1, 0, 3, 2]] / [1, 1, 32, 64, 32, 64]

HANDSHAKE = json.dumps({"model_request": True, "model_name": "other.tflite"}).encode()
READY = {"model_available": True, "model_loaded": True}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    model = ssd(tmp_path_factory.mktemp("frigate") / "ssd.tflite", range(4))
    engines = {
        "things": {"plugin": "object-detection", "model": model},
        "probe": {"plugin": "probe"},
    }
    with Service(config={"engines": engines}) as service:
        yield service


@contextmanager
def running(*arguments):
    """The bridge's process, and its endpoint."""
    with socket_folder() as path:
        command = [sys.executable, "-P", "-m", "inferd.tools", "bridge", "frigate", "things"]
        command += [*arguments, "--endpoint", f"ipc://{path}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bridge:
            try:
                assert bridge.stdout.readline() == f"listening on ipc://{path}\n"
                yield bridge, f"ipc://{path}"
            finally:
                bridge.terminate()
        assert not path.exists()


@pytest.fixture(scope="module")
def endpoint(service):
    with running("--dir", service.dir) as (bridge, endpoint):
        yield endpoint
    assert bridge.returncode == 0


@contextmanager
def connected(endpoint, kind=zmq.REQ):
    with zmq.Context() as context, context.socket(kind) as socket:
        socket.linger, socket.rcvtimeo = 0, 30_000
        socket.connect(endpoint)
        yield socket


def ask(socket, *parts):
    socket.send_multipart(parts)
    (answer,) = socket.recv_multipart()
    return answer


def message(tensor):
    header = {"shape": tensor.shape, "dtype": tensor.dtype.name, "model_type": "ssd"}
    return json.dumps(header).encode(), tensor.tobytes()


def assert_rows(answer):
    np.testing.assert_allclose(np.frombuffer(answer, "float32").reshape(20, 6), ROWS, atol=1e-5)


def test_a_handshake_and_frames_while_workers_die(client, endpoint):
    with connected(endpoint) as socket:
        assert json.loads(ask(socket, HANDSHAKE)) == READY
        assert_rows(ask(socket, *message(PICTURE)))
        pid = worker_pid(client, "things")
        os.kill(pid, signal.SIGSTOP)  # so that it dies with the frame
        socket.send_multipart(message(PICTURE))
        assert not socket.poll(200)
        os.kill(pid, signal.SIGKILL)
        assert_rows(socket.recv())


def test_a_detector_that_gave_up_on_a_frame_starts_again(client, endpoint):
    os.kill(pid := worker_pid(client, "things"), signal.SIGSTOP)
    with connected(endpoint) as socket:
        socket.send_multipart(message(PICTURE))
        assert not socket.poll(200)
    with connected(endpoint) as socket:
        socket.send(HANDSHAKE)
        os.kill(pid, signal.SIGKILL)
        assert json.loads(socket.recv()) == READY
        assert_rows(ask(socket, *message(PICTURE)))


def test_no_wait_comes_near_frigates_watchdog(client, endpoint):
    os.kill(pid := worker_pid(client, "things"), signal.SIGSTOP)
    try:
        with connected(endpoint) as socket:
            socket.send_multipart(message(PICTURE))
            assert not socket.poll(200)
        with connected(endpoint) as socket:
            socket.send(HANDSHAKE)
            assert socket.poll(9000)
            assert json.loads(socket.recv()) == READY
    finally:
        os.kill(pid, signal.SIGCONT)
    with connected(endpoint) as socket:
        assert_rows(ask(socket, *message(PICTURE)))


def test_a_private_service_that_dies_is_replaced_or_ends_the_bridge(tmp_path):
    def kill_service():
        (supervisor,) = psutil.Process(bridge.pid).children()
        processes = [supervisor, *supervisor.children(recursive=True)]
        supervisor.kill()
        wait_until(lambda: all(map(is_gone, processes)))

    things = {"plugin": "object-detection", "model": ssd(tmp_path / "ssd.tflite", range(4))}
    things["channels"] = ["zmq"]
    config = write_config(tmp_path / "inferd.toml", {"engines": {"things": things}})
    with running("--config", config) as (bridge, endpoint), connected(endpoint) as socket:
        assert_rows(ask(socket, *message(PICTURE)))
        kill_service()
        assert_rows(ask(socket, *message(PICTURE)))
        config.write_text("[engines")
        kill_service()
        socket.send_multipart(message(PICTURE))
        assert bridge.wait(30) == 2


def test_a_sigterm_that_another_thread_takes_ends_it(service):
    def takes_sigterm(thread):
        blocked = re.search(r"SigBlk:\s*(\w+)", (thread / "status").read_text())[1]
        return not int(blocked, 16) >> (signal.SIGTERM - 1) & 1

    with running("--dir", service.dir) as (bridge, endpoint), connected(endpoint) as socket:
        assert_rows(ask(socket, *message(PICTURE)))
        wait_until(lambda: psutil.Process(bridge.pid).status() == psutil.STATUS_SLEEPING)
        threads = filter(takes_sigterm, Path(f"/proc/{bridge.pid}/task").iterdir())
        other = next(int(each.name) for each in threads if each.name != str(bridge.pid))
        os.kill(other, signal.SIGTERM)  # Linux prefers the thread whose id is given
        assert bridge.wait(10) == 0


def test_a_malformed_message_gets_a_reply(endpoint):
    header, pixels = message(PICTURE)
    messages = [
        [b""],
        [b"\xff"],
        [b"[]"],
        [b"{}"],
        [b'{"a":' + b"[" * 10**5],
        [header],
        [b"{}", b"1"],
    ]
    messages += [[header, pixels[1:]], [header, pixels, pixels], message(PICTURE[..., :2])]
    messages += [message(PICTURE.astype("int64")), message(np.full((1, 2, 2, 3), np.nan, "f4"))]
    messages += [[b'{"shape": [1, -2, -2, 3]}', bytes(12)]]
    with connected(endpoint) as socket:
        for parts in messages:
            assert "error" in json.loads(ask(socket, *parts))
        assert not json.loads(ask(socket, b'{"model_data": true}', b"weights"))["model_saved"]
        assert_rows(ask(socket, header, pixels))
    with connected(endpoint, zmq.DEALER) as socket:
        assert_rows(ask(socket, header, pixels))


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 3, 1, 2), (1, 2, 0, 3), (1, 2, 3, 0)])
def test_each_of_frigates_input_forms_is_the_same_picture(axes):
    for tensor in (PICTURE, np.float32(PICTURE), np.float32(PICTURE) / 255):
        header, pixels = message(tensor.transpose(axes))
        form = frigate.Header(shape=json.loads(header)["shape"], dtype=tensor.dtype.name)
        np.testing.assert_array_equal(frigate._frame(form, [pixels], "rgb").data, PICTURE[0])


def test_it_takes_no_path_that_is_in_use(endpoint, tmp_path):
    (tmp_path / "notes").write_text("mine")
    with zmq.Context() as context, context.socket(zmq.ROUTER) as router:
        for taken in (endpoint, f"ipc://{tmp_path}/notes"):
            with pytest.raises(InvalidInput, match="is in use"):
                frigate._bind(router, taken, None)
    assert (tmp_path / "notes").read_text() == "mine"


def test_an_engine_that_is_no_detector_is_refused(service):
    with socket_folder() as path:
        arguments = ["probe", "--dir", service.dir, "--endpoint", f"ipc://{path}"]
        done = inferd("bridge", "frigate", *arguments)
    assert (done.returncode, "runs probe, not object-detection" in done.stderr) == (1, True)
