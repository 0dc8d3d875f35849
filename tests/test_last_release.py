"""What was built or written with an earlier release works with this one."""

import configparser
import os
import re
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner

from inferd.sdk import Client, LoadFailed, Service
from inferd.sdk.vision import Frame
from inferd.tools.cli import main
from tests.plugins.ethosu.compiler.models import chain
from tests.support import ROOT, c, onnx
from tests.support.detectors import constant_tflite, ssd
from tests.support.tflite import add_constant, run_in_process

RELEASES = {"0.1.0": "33b9161", "0.2.0": "3eb9d76"}
LAST = max(RELEASES)

PYTHON_CLIENT = """
import asyncio, sys
import numpy as np
import inferd.sdk
from inferd.sdk import Client, WorkerDied, dump
from loudness_sdk import LoudnessSdk

folder, old = sys.argv[1:]
assert inferd.sdk.__file__.startswith(old)
with Client(folder) as client:
    for channel in ("zmq", "lane"):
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

# The release's own commands store a dump and a compiled model.
STORING = """
from inferd.tools.cli import main
for line in (
    "dump run add.tflite x.npy -o dump",
    "npu compile net.tflite --accelerator ethos-u55-128 -o compiled.tflite",
):
    assert not main(line.split(), standalone_mode=False)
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

# Each setting that any release's manual lists, one to a line. A release gets those that it had.
SETTINGS = f"""
cache_dir = "cache"
group = {os.getgid()}
heuristics = {{"heuristic::litert::softmax" = 1}}
max_workers = 32
max_clients = 100
max_sessions = 400
max_client_sessions = 200
shared_memory = "1.5 GB"
client_memory = "512 MiB"
drain_timeout = 5
"""
ENGINES = f"""
[engines.compiled]
plugin = "model"
version = 1
model = "compiled.tflite"
device = "ethos-u-emulator"
accelerator = "ethos-u55-128"
threads = 2
workers = 1
preload = false
template = true
idle_unload = 60
exclusive = true
hang_timeout = 20
load_timeout = 60
memory_limit = "1 GiB"
allow_dumps = true
dump_memory = "8 MiB"
max_in_flight = 7
channels = ["lane"]
trust_named_segments = true
allow = ["root", 1]
cpus = [{min(os.sched_getaffinity(0))}]
nice = 19
[engines.doubling]
model = "doubling.onnx"
providers = ["CPUExecutionProvider"]
provider_options = {{CPUExecutionProvider = {{}}}}
session_options = {{enable_mem_pattern = false}}
max_batch = 4
options = {{}}
[engines.never-started]
model = "net.tflite"
models = {{other = "add.tflite"}}
signature = "serving_default"
state = "keep"
feedback = {{t0 = "x"}}
vela = {{optimise = "Size"}}
delegate = "libvendor.so"
delegate_options = {{target = "npu"}}
"""


@pytest.fixture(scope="module")
def trees(tmp_path_factory):
    """Each release's tree. With the folder above it on the path, it is an installed package."""
    found = {}
    for version, commit in RELEASES.items():
        if not (ROOT / ".git").exists() or subprocess.call(
            ["git", "cat-file", "-e", commit], cwd=ROOT
        ):
            pytest.skip(f"this checkout's history does not have {commit}")
        site = tmp_path_factory.mktemp("release")
        archive = c.run("git", "archive", "--prefix=inferd/", commit, cwd=ROOT)
        c.run("tar", "x", input=archive, cwd=site)
        setup = configparser.ConfigParser()
        setup.read(site / "inferd/setup.cfg", "utf-8")
        (info := site / f"inferd-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: inferd\nVersion: {version}\n")
        groups = setup["options.entry_points"].items()
        (info / "entry_points.txt").write_text("".join(f"[{k}]\n{v}\n" for k, v in groups))
        found[version] = site / "inferd"
    return found


@pytest.fixture(scope="module", params=RELEASES)
def old(request, trees):
    return trees[request.param]


def old_python(old, *arguments, **how):
    env = {**c.ENVIRONMENT, "PYTHONPATH": f"{old.parent}:{old}/examples/sync_plugin"}
    return c.run(sys.executable, "-P", *arguments, env=env, **how).decode().splitlines()


def settings_of(old):
    """Return the parts of SETTINGS and ENGINES that the release had, which are all that it had."""
    manual = (old / "docs/configuration.md").read_text("utf-8")
    listed = set(re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)) - {"plugin_path", "engines"}
    assert listed <= set(re.findall(r"^(\w+) =", SETTINGS + ENGINES, re.MULTILINE))
    return [
        "".join(x for x in text.splitlines(True) if x[0] == "[" or x.split(" =")[0] in listed)
        for text in (SETTINGS, ENGINES)
    ]


@pytest.fixture(scope="module")
def folder(old, tmp_path_factory):
    """It has the release's plugins, what the release stored, and a configuration for it."""
    c.require("gcc")
    folder = tmp_path_factory.mktemp("service")
    (folder / "rig.py").symlink_to(old / "tests/sdk/c/rig.py")
    (folder / "loudness.py").symlink_to(old / "examples/sync_plugin/plugins/loudness.py")
    flags = ["-shared", "-fPIC", "-I", old / "sdk/c/include", "-o", folder / "echo.so"]
    c.run("gcc", *flags, "-xc", "-", input=C_PLUGIN.encode())
    add_constant(folder / "add.tflite")
    chain(folder / "net.tflite")
    onnx.save(folder / "doubling.onnx", "g (float[N] x) => (float[N] y) { y = Add(x, x) }")
    np.save(folder / "x.npy", np.float32([[1, 2, 3, 4]]))
    old_python(old, "-c", STORING, cwd=folder)
    tests = (old / "tests/sdk/c/test_client.py").read_text()
    (for_c,) = re.findall(r'CONFIG = """(.*?)"""', tests, re.DOTALL)
    more = 'loudness = {plugin = "loudness"}\necho = {plugin = "echo"}\n'
    settings, engines = settings_of(old)
    (folder / "inferd.toml").write_text(settings + for_c + more + engines)
    return folder


@pytest.fixture(scope="module")
def service(folder):
    """It is this release's."""
    with Service(config=folder / "inferd.toml") as service:
        yield service


def test_its_python_client(old, service):
    death = "the worker of engine 'stateful' was killed by SIGKILL while it ran this request"
    printed = old_python(old, "-c", PYTHON_CLIENT, service.dir, old)
    assert printed == [death, "prepare:3 a=1", death, "prepare:3 a=1", "-6"]


@pytest.fixture(scope="module")
def old_library(old, tmp_path_factory):
    c.require_msgpack("gcc", c.ENVIRONMENT)
    build = tmp_path_factory.mktemp("libaie")
    names = ("msgpack", "msgpack-c")
    name = next(each for each in names if not subprocess.call(["pkg-config", "--exists", each]))
    msgpack = c.run("pkg-config", "--cflags", "--libs", name).decode().split()
    include, sources = ["-I", old / "sdk/c/include"], (old / "sdk/c/src").glob("*.c")
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Wl,-soname,libaie.so.0", *include, *msgpack]
    c.run("gcc", *sources, *flags, "-o", build / "libaie.so.0")
    for name in {name for name, _, _ in cases_of(old)}:
        source = old / f"tests/sdk/c/{name}.c"
        c.run("gcc", source, *include, build / "libaie.so.0", "-o", build / name)
    return build


def cases_of(old):
    """List the release's own tests of libaie, but for those that need a hand from Python."""
    return [
        (path.stem, case, body)
        for path in sorted((old / "tests/sdk/c").glob("*.c"))
        if path.stem in ("calls", "deaths", "frames")
        for case, body in re.findall(r"^CASE\((\w+)\)(.*?)^}", path.read_text(), re.M | re.S)
        if "ask_python" not in body
    ]


@pytest.mark.parametrize("library", ["old", "new"])
def test_its_c_programs_with_either_shared_library(
    trees, old, old_library, service, tmp_path_factory, library
):
    cases, libraries = cases_of(old), old_library
    assert len(cases) > 20
    if library == "new":
        libraries = c.Library(tmp_path_factory, "plain").folder / "lib"
        if old != trees[LAST]:  # the last release's turn runs the cases that both have
            cases = sorted(set(cases) - set(cases_of(trees[LAST])))
    for name, case, _ in cases:
        scratch = tmp_path_factory.mktemp("case") / "x"
        env = {**c.ENVIRONMENT, "LD_LIBRARY_PATH": libraries}
        c.run(old_library / name, case, service.dir, scratch, env=env)


def test_a_plugin_built_with_its_header(trees, old, service):
    with Client(service.dir) as client:
        if old == trees["0.1.0"]:
            with pytest.raises(LoadFailed, match="PLUGIN_INTERFACE_SIZE; build it again"):
                client.prepare("echo")
            return
        with client.prepare("echo") as session:
            session.reset()
            with session.process(b"hello") as result:
                assert bytes(result) == b"hello"


def test_a_configuration_with_all_its_settings(client):
    assert {"compiled", "doubling", "never-started"} <= client.status()["engines"].keys()
    with client.prepare("doubling") as session:
        assert session.infer(np.float32([1, 2])).tolist() == [2, 4]


def test_a_model_that_it_compiled(client, folder):
    x = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 8), "int8")
    (expected,) = run_in_process(folder / "net.tflite", x)
    with client.prepare("compiled", channel="lane") as session:
        assert session.max_in_flight == 7
        assert np.abs(session.infer(x) - expected.astype(int)).max() <= 1


def test_a_dump_that_it_wrote(service, folder, tmp_path):
    def dump(*arguments):
        done = CliRunner().invoke(main, ["dump", *map(str, arguments)], catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return done.stdout

    assert "ADD" in dump("show", folder / "dump", "--export", tmp_path / "arrays", "--json")
    (exported,) = (tmp_path / "arrays").glob("*.npy")
    assert np.load(exported).tolist() == [[2, 3, 4, 5]]
    dump("run", "add", folder / "x.npy", "--dir", service.dir, "-o", tmp_path / "new")
    assert "same" in dump("compare", folder / "dump", tmp_path / "new")


@pytest.mark.parametrize(
    ("example", "program", "line"),
    [
        ("sync_plugin", "loudness_sdk.py", "a tone at half scale: -9.0 dB"),
        ("async_plugin", "spectrum_sdk.py", "clip 1: 440 Hz"),
        ("custom_layer", "demo.py", "edges-reference: litert-reference+SoftClip agrees with numpy"),
    ],
)
def test_each_version_of_an_example(trees, example, program, line):
    versions = {
        c.run("git", "rev-parse", f"{RELEASES[version]}:examples/{example}", cwd=ROOT): tree
        for version, tree in trees.items()
    }
    for tree in versions.values():
        assert line in c.run(sys.executable, tree / "examples" / example / program).decode()


def test_the_cascade_plugin_of_its_camera_example(trees, tmp_path):
    scores = constant_tflite(tmp_path / "scores.tflite", [[0.1, 0.7, 0.2]], scale=1 / 256)
    models = {"detector": ssd(tmp_path / "ssd.tflite", range(4)), "classifier": scores}
    config = {
        "plugin_path": [trees["0.2.0"] / "examples/camera/plugins"],
        "engines": {"camera": {"plugin": "cascade", "models": models}},
    }
    with (
        Service(config=config) as service,
        Client(service.dir) as client,
        client.prepare("camera") as session,
    ):
        things = session.infer(*Frame(bytes(64 * 48), "nv12", 64, 32).values())
    assert [round(each["kind_score"], 2) for each in things[:2]] == [0.7, 0.7]
