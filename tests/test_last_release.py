"""What was built or written with the last release works with this one."""

import configparser
import re
import subprocess
import sys

import numpy as np
import pytest

from inferd.sdk import Client, Service
from tests.support import ROOT, c, inferd
from tests.support.tflite import add_constant

RELEASE = "33b9161"

PYTHON_CLIENT = """
import asyncio, sys
import numpy as np
import inferd.sdk
from inferd.sdk import Client, WorkerDied, dump
from loudness_sdk import LoudnessSdk

folder, channel, old = sys.argv[1:]
assert inferd.sdk.__file__.startswith(old)
with Client(folder) as client:
    with client.prepare("add", channel=channel) as session:
        for rows in (1, 5000):
            x = client.empty((rows, 4), "float32")
            x[:] = rows
            assert (session.infer(x) == rows + 1).all()
            assert (asyncio.run(session.infer_async(x.copy())) == rows + 1).all()
        with dump.capture(session) as layers:
            session.infer(x)
        assert [layer.operator for layer in layers] == ["ADD"]
    with client.prepare("stateful", b"abc", channel=channel) as session:
        session.set_option("a", b"1")
        try:
            session.process(b"", operation=2)
        except WorkerDied as error:
            print(error)
        with session.process(b"", operation=4) as history:
            print(bytes(history).decode())
    assert client.status()["engines"]["add"]["workers"]
    client.reload()
sdk = LoudnessSdk(folder)
sdk.create()
print(round(sdk.measure(np.full(16000, 16384, "int16"))))
sdk.destroy()
"""

# What lies behind its struct is no hook, and would be taken for one if the struct were read on.
C_PLUGIN = """
#include <aie_plugin.h>
#include <stdlib.h>
static int echo(aie_response *response, const aie_request *request)
{
    return aie_response_copy(response, request->msg.data, request->msg.length);
}
static const struct {
    aie_plugin plugin;
    void (*behind[8])(void);
} all = {{.stateless = true, .sync_process = echo}, {abort, abort, abort, abort}};
PLUGIN_INTERFACE_IMPL("echo", all.plugin);
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """The release's tree. With the folder above it on the path, it is an installed package."""
    if not (ROOT / ".git").exists() or subprocess.call(
        ["git", "cat-file", "-e", RELEASE], cwd=ROOT
    ):
        pytest.skip(f"this checkout's history does not have {RELEASE}")
    site = tmp_path_factory.mktemp("release")
    c.run(
        "tar", "x", input=c.run("git", "archive", "--prefix=inferd/", RELEASE, cwd=ROOT), cwd=site
    )
    setup = configparser.ConfigParser()
    setup.read(site / "inferd/setup.cfg", "utf-8")
    (info := site / "inferd-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: inferd\nVersion: 0.1.0\n")
    plugins = setup["options.entry_points"]["inferd.plugins"]
    (info / "entry_points.txt").write_text(f"[inferd.plugins]{plugins}\n")
    return site / "inferd"


def old_python(old, *arguments):
    env = {**c.ENVIRONMENT, "PYTHONPATH": f"{old.parent}:{old}/examples/sync_plugin"}
    return c.run(sys.executable, "-P", *arguments, env=env).decode().splitlines()


@pytest.fixture(scope="module")
def service(old, tmp_path_factory):
    """This release's, with the old plugins and the configuration of the old C tests."""
    c.require("gcc")
    folder = tmp_path_factory.mktemp("service")
    (folder / "rig.py").symlink_to(old / "tests/sdk/c/rig.py")
    (folder / "loudness.py").symlink_to(old / "examples/sync_plugin/plugins/loudness.py")
    add_constant(folder / "add.tflite")
    flags = ["-shared", "-fPIC", "-I", old / "sdk/c/include", "-o", folder / "echo.so"]
    c.run("gcc", *flags, "-xc", "-", input=C_PLUGIN.encode())
    tests = (old / "tests/sdk/c/test_client.py").read_text()
    (config,) = re.findall(r'CONFIG = """(.*?)"""', tests, re.DOTALL)
    more = 'loudness = {plugin = "loudness"}\necho = {plugin = "echo"}\n'
    (folder / "inferd.toml").write_text(config + more)
    with Service(config=folder / "inferd.toml") as service:
        yield service


def test_its_python_client(old, service, channel):
    assert old_python(old, "-c", PYTHON_CLIENT, service.dir, channel, old) == [
        "the worker of engine 'stateful' was killed by SIGKILL while it ran this request",
        "prepare:3 a=1",
        "-6",
    ]


@pytest.fixture(scope="module")
def old_library(old, tmp_path_factory):
    c.require_msgpack("gcc", c.ENVIRONMENT)
    build = tmp_path_factory.mktemp("libaie")
    c.run("cmake", "-S", old / "sdk/c", "-B", build, "-DCMAKE_BUILD_TYPE=None")
    c.run("cmake", "--build", build, "--target", "aie")
    for name in ("calls", "deaths"):
        flags = ["-I", old / "sdk/c/include", f"-L{build}", "-laie", "-o", build / name]
        c.run("gcc", old / f"tests/sdk/c/{name}.c", *flags)
    return build


@pytest.mark.parametrize("library", ["old", "new"])
def test_its_c_programs_with_either_shared_library(
    old, old_library, service, tmp_path_factory, library
):
    """They are the release's own tests, but for those that need a hand from Python."""
    folder = (
        old_library if library == "old" else c.Library(tmp_path_factory, "plain").folder / "lib"
    )
    ran = 0
    for name in ("calls", "deaths"):
        source = (old / f"tests/sdk/c/{name}.c").read_text()
        for case, body in re.findall(r"^CASE\((\w+)\)(.*?)^}", source, re.MULTILINE | re.DOTALL):
            if "ask_python" not in body:
                scratch = tmp_path_factory.mktemp("case") / "x"
                env = {**c.ENVIRONMENT, "LD_LIBRARY_PATH": folder}
                c.run(old_library / name, case, service.dir, scratch, env=env)
                ran += 1
    assert ran > 20


def test_a_plugin_built_with_its_header(service):
    with Client(service.dir) as client, client.prepare("echo") as session:
        session.reset()
        with session.process(b"hello") as result:
            assert bytes(result) == b"hello"


@pytest.mark.parametrize(
    ("program", "line"),
    [
        ("sync_plugin/loudness_sdk.py", "a tone at half scale: -9.0 dB"),
        ("async_plugin/spectrum_sdk.py", "clip 1: 440 Hz"),
        ("custom_layer/demo.py", "edges-reference: litert-reference+SoftClip agrees with numpy"),
    ],
)
def test_its_examples(old, program, line):
    assert line in c.run(sys.executable, old / "examples" / program).decode().splitlines()


def test_a_dump_that_it_wrote(old, tmp_path):
    np.save(tmp_path / "x.npy", np.float32([[1, 2, 3, 4]]))
    dump_run = ["dump", "run", add_constant(tmp_path / "add.tflite"), tmp_path / "x.npy", "-o"]
    old_python(old, "-m", "inferd.tools", *dump_run, tmp_path / "old")
    shown = inferd("dump", "show", tmp_path / "old", "--export", tmp_path / "arrays", "--json")
    assert "ADD" in shown.stdout
    (exported,) = (tmp_path / "arrays").glob("*.npy")
    assert np.load(exported).tolist() == [[2, 3, 4, 5]]
    assert inferd(*dump_run, tmp_path / "new").returncode == 0
    compared = inferd("dump", "compare", tmp_path / "old", tmp_path / "new")
    assert (compared.returncode, "same" in compared.stdout) == (0, True)
