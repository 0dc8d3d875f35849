"""Runs the cases of the C files beside it under the sanitizers, against a real service."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from inferd.ipc.messages import PROTOCOL, Hello, pack
from inferd.sdk import Client, Service
from tests.support import c, wait_until
from tests.support.detectors import ssd
from tests.support.tflite import add_constant

HERE = Path(__file__).parent
CASES = [
    (file, name)
    for file in ("calls.c", "deaths.c", "frames.c", "streams.c", "vision.c")
    for name in re.findall(r"^CASE\((\w+)\)", (HERE / file).read_text(), re.MULTILINE)
]
CONFIG = """
plugin_path = ["."]
client_memory = "64 MiB"
[engines]
stateless = {plugin = "stateless", max_in_flight = 200}
stateful = {plugin = "stateful"}
mixed = {plugin = "mixed"}
wide = {plugin = "wide"}
drowsy = {plugin = "stateless", idle_unload = 0.3}
fickle = {idle_unload = 0.3, plugin = "stateless"}
zmq-only = {plugin = "stateless", channels = ["zmq"]}
add = {model = "add.tflite"}
things = {plugin = "object-detection", model = "ssd.tflite", options = {labels = ["dog", "cat"]}}
reloaded = {plugin = "stateful", hang_timeout = 10}
"""
EDITS = {
    "reload": ("hang_timeout = 10", "hang_timeout = 11"),
    "widen": ('0.3, plugin = "stateless"', '0.3, plugin = "wide"'),
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c.Library(tmp_path_factory, "sanitized")


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rig")
    shutil.copy(HERE / "rig.py", folder)
    add_constant(folder / "add.tflite")
    ssd(folder / "ssd.tflite", range(4))
    (folder / "inferd.toml").write_text(CONFIG)
    return folder / "inferd.toml"


@pytest.fixture(scope="module")
def service(library, config):
    with Service(config=config) as service:
        yield service


def do(client, config, what, *numbers):
    """What a case asks for with `ask_python`."""
    if what == "buffers":
        wanted = dict(zip(("live", "bytes"), map(int, numbers), strict=False))
        wait_until(lambda: wanted.items() <= client.status()["buffers"].items())
    elif what in EDITS:
        config.write_text(config.read_text().replace(*EDITS[what]))
        client.reload()
    else:
        assert what == "kill-server"
        os.kill(client.status()["server"]["pid"], signal.SIGKILL)


@pytest.mark.parametrize(("file", "case"), CASES, ids=[name for _, name in CASES])
def test_case(library, service, config, tmp_path_factory, file, case):
    scratch = tmp_path_factory.mktemp("case") / "x"
    flags = ["-Wl,--wrap=realloc"] if file == "streams.c" else []
    command = [*library.program(HERE / file, *flags), case, service.dir, scratch]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=c.ENVIRONMENT, **pipes) as program:
        try:
            for line in program.stdout:
                with Client(service.dir) as client:
                    do(client, config, *line.split())
                print(file=program.stdin, flush=True)
            assert program.wait() == 0
        finally:
            program.kill()
            scratch.unlink(missing_ok=True)


def assert_same_as_python(library, service, engine, x):
    with Client(service.dir) as client, client.prepare(engine) as session:
        expected = session.infer(x).tobytes()
    program = library.program(HERE / "infer.c")
    assert c.run(*program, "infer", service.dir, engine, input=x.tobytes()) == expected


def test_a_model_gives_what_it_gives_in_python(library, service):
    assert_same_as_python(library, service, "add", np.float32([[0.1, -2, 3e9, np.inf]]))


@pytest.mark.parametrize("ahead", [-1, 1])
def test_deadlines_hold_in_another_time_namespace(library, service, tmp_path, ahead):
    offset = ahead * min(int(time.monotonic()) - 1, 1000)
    unshare = ["unshare", "--map-current-user", "--time", f"--monotonic={offset}", "--fork"]
    if subprocess.call([*unshare, "true"]):
        pytest.skip("this user cannot make a time namespace")
    program = library.program(HERE / "infer.c")
    c.run(*unshare, *program, "keep_deadlines", service.dir, tmp_path / "gate")


def test_a_public_model_gives_what_it_gives_in_python(library, data):
    image = np.random.default_rng(0).integers(-128, 128, (1, 96, 96, 3), "int8")
    with Service([data / "models/vww_96_int8.tflite"]) as service:
        assert_same_as_python(library, service, "vww_96_int8", image)


def test_another_protocol_version_is_refused_with_both_named(library, service, tmp_path_factory):
    """A relay puts another version in the C client's Hello, and passes the server's answer on."""
    folder = tmp_path_factory.mktemp("relay")
    command = [*library.program(HERE / "infer.c"), "be_refused", folder]
    with (
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server,
    ):
        listener.bind(str(folder / "server.sock"))
        listener.listen()
        server.connect(str(service.dir / "server.sock"))
        server.send(pack(Hello(PROTOCOL + 1)))
        refusal = server.recv(1000)
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
            listener.settimeout(0.05)
            while program.poll() is None:
                try:
                    connection, _ = listener.accept()
                except TimeoutError:
                    continue
                with connection:
                    assert connection.recv(1000) == pack(Hello(PROTOCOL))
                    connection.send(refusal)
            said = program.stdout.read()
    assert said == f"1806 the client speaks protocol {PROTOCOL + 1} and the service {PROTOCOL}"
