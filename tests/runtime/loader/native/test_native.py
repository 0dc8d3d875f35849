"""C plugins in real workers."""

import json
import math
import os
import signal
import socket
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec import msgpack

from inferd.runtime.loader import sources
from inferd.sdk import (
    InvalidInput,
    LimitExceeded,
    LoadFailed,
    PluginError,
    Service,
    WorkerDied,
    decode,
)
from inferd.sdk.plugin import API_VERSION, TensorSpec
from inferd.tools.cli import main
from tests.support import c, inferd, wait_until, worker_pid
from tests.support.rig import Listening

ECHO, CRASH, FAIL, PLACES, SHORTEN, OVERRUN, HUGE, TENSORS, BAD_TENSOR, MIX, REFUSE = range(11)

CONFIG = """
plugin_path = ["."]
cache_dir = "cache"
[engines]
now = {plugin = "now", model = "weights", threads = 3, options = {a = [1, 2.5], b = "é"}}
later = {plugin = "later"}
brief = {plugin = "now", idle_unload = 0.1}
unwilling = {plugin = "now"}
bare = {plugin = "bare"}
counter = {plugin = "counter"}
needy = {plugin = "needy"}
"""

# In C++, with one hook.
BARE = """
#include <aie_plugin.h>
extern "C" int vendor_answer();
static int process(aie_response *response, const aie_request *)
{
    char answer = ANSWER;
    return aie_response_copy(response, &answer, 1);
}
static aie_plugin describe()
{
    aie_plugin plugin{};
    plugin.sync_process = HOOK;
    return plugin;
}
static const aie_plugin plugin = describe();
PLUGIN_INTERFACE_IMPL(NAME, plugin);
"""


def build(folder, name, source, *flags, compiler="g++"):
    how = ["-shared", "-fPIC", "-fvisibility=hidden", "-s", *c.WARNINGS, "-I", c.SOURCE / "include"]
    c.run(compiler, *how, f'-DNAME="{name}"', source, *flags, "-o", folder / f"{name}.so")


def build_bare(folder, name, *flags, answer="'a'", hook="process", source=BARE):
    (folder / "bare.cc").write_text(source)
    build(folder, name, folder / "bare.cc", f"-DANSWER={answer}", f"-DHOOK={hook}", *flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    c.require("gcc", "g++")
    folder, sample = tmp_path_factory.mktemp("native"), Path(__file__).with_name("sample.c")
    build(folder, "now", sample, "-std=c11", compiler="gcc")
    build(folder, "later", sample, "-std=c11", "-DLATER", "-pthread", compiler="gcc")
    build(folder, "counter", sample.with_name("counter.c"), "-std=c11", compiler="gcc")
    build_bare(folder, "bare")
    build_bare(folder, "libvendor", source="")
    build_bare(folder, "needy", "-Wl,--no-as-needed", f"-L{folder}", "-lvendor")
    build_bare(folder, "unbound", answer="(char)vendor_answer()")
    build_bare(folder, "idle", "-Wno-unused-function", hook="nullptr")
    other = '#include <aie_plugin.h>\n#undef AIE_PLUGIN_API\n#define AIE_PLUGIN_API "2.0"\n'
    build_bare(folder, "future", source=other + BARE)
    (folder / "exports").write_text("{global: PLUGIN_INTERFACE; local: *;};")
    build_bare(folder, "sizeless", f"-Wl,--version-script={folder}/exports")
    build_bare(folder, "fragile", source=BARE + "int early = (__builtin_trap(), 0);\n")
    (folder / "text.so").write_text("not a shared object, however long it may be\n" * 9)
    (folder / "weights").write_text("1 2 3")
    (folder / "inferd.toml").write_text(CONFIG, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def service(folder):
    with Service(config=folder / "inferd.toml") as service:
        yield service


@pytest.fixture(params=["now", "later"])
def session(client, request):
    with client.prepare(request.param, channel="lane") as session:
        yield session


def ask(session, data=b"", operation=ECHO):
    with session.process(data, operation=operation) as result:
        return bytes(result)


def option(session, which):
    with session.get_option(which) as result:
        return bytes(result)


def test_it_answers(session):
    for size in (0, 1, 4096, 4097, 1_000_000):
        data = np.random.default_rng(size).bytes(size)
        assert ask(session, data) == data
        assert ask(session, data, SHORTEN) == data[: size // 2]


def test_it_describes_itself(session):
    info = session.info
    assert (info.version, info.stateless, info.asynchronous) == (4, True, info.plugin == "later")
    assert info.inputs == (TensorSpec("x", "int8", (None, 4), 0.5, -3),)
    assert info.outputs == (TensorSpec("y", "float32", None),)


def test_it_works_on_shared_buffers_in_place(client, session):
    assert ask(session, b"short", PLACES) == b"private shared 0 0"
    with client.alloc(10) as frame, client.encode(client.empty(7000, "int8")) as tensor:
        assert ask(session, frame.view(3, 4), PLACES) == b"shared shared 0 3"
        assert ask(session, tensor, PLACES) == b"shared shared 7000 0"


def test_it_writes_tensors_in_place(session):
    with session.process(b"x", operation=TENSORS) as result:
        numbers, text, none = decode(result)
        assert result.length < numbers.nbytes
    assert numbers.dtype == "int16"
    assert np.array_equal(numbers, np.arange(10_000).reshape(2, 5000))
    assert (text.item(), none.dtype, none.shape) == (b"abc", "U2", (0,))
    assert np.array_equal(decode(option(session, "tensors"))[0], numbers)  # a hook with no pool


@pytest.mark.parametrize(
    ("operation", "data", "error", "code", "words"),
    [
        (FAIL, struct.pack("i", 7) + b"100% \xff\0", PluginError, 7, r"100% \\xff"),
        (FAIL, struct.pack("i", 7) + b"x" * 9000 + b"\0", PluginError, 7, "^x{511}$"),
        (FAIL, struct.pack("i", -1) + b"\0", PluginError, -1, "failed with code -1"),
        (FAIL, struct.pack("i", 1006) + b"no\0", InvalidInput, 1006, "no"),
        (OVERRUN, b"abc", PluginError, 1700, "4 bytes are not from aie_response_alloc"),
        (HUGE, b"x", LimitExceeded, 1001, "memory"),
        (BAD_TENSOR, b"x", PluginError, 1700, "dtype 0"),
        (MIX, b"x", PluginError, 1700, "both a buffer and added tensors"),
    ],
    ids=range(8),
)
def test_an_error_fails_one_call(client, session, operation, data, error, code, words):
    with pytest.raises(error, match=words) as raised:
        ask(session, data, operation)
    assert raised.value.code == code
    assert ask(session, b"next") == b"next"
    wait_until(lambda: client.status()["buffers"]["live"] == 0)


def test_an_asynchronous_plugin_may_refuse_at_once(client):
    with client.prepare("later") as session, pytest.raises(PluginError, match="not taken"):
        ask(session, b"x", REFUSE)


def test_a_null_dereference_costs_one_request(client, session):
    with client.prepare(session.info.plugin) as other:
        session.set_option("kept", b"1")
        futures = [session.submit(b"%d" % i, operation=CRASH * (i == 3)) for i in range(8)]
        with pytest.raises(WorkerDied, match="SIGSEGV while it ran this request"):
            futures.pop(3).result()
        for i, future in zip((0, 1, 2, 4, 5, 6, 7), futures, strict=True):
            with future.result() as result:
                assert bytes(result) == b"%d" % i
        assert (option(session, 0), ask(other, b"too")) == (b"kept/0=1", b"too")


def test_sessions_have_their_own_state_until_their_release(client):
    with client.prepare("now", b"hello") as first, client.prepare("now") as second:
        assert first.prepared == f"hello {os.getuid()} {os.getpid()}".encode()
        first.set_option("größe", b"1")
        second.set_option(-5, b"2")
        assert (option(first, 0).decode(), option(second, 0)) == ("größe/0=1", b"/-5=2")
        second.close(b"bye")
        assert option(first, 1) == b"/-5=2 bye 0"
    with client.prepare("now") as third:
        assert option(third, 1).decode() == "größe/0=1  1"


def test_reset_reaches_its_hook_if_there_is_one(client, session):
    session.reset()
    assert option(session, 0) == b"afresh"
    with client.prepare("bare") as bare, pytest.raises(InvalidInput, match="cannot reset"):
        bare.reset()


def test_what_c_cannot_hold_is_refused(service):
    """Neither library sends such calls, so this is a client written from docs/protocol.md."""

    def ask_on(sock, *message):
        sock.send(msgpack.encode(message))
        data, fds, _, _ = socket.recv_fds(sock, 32768, 1)
        return msgpack.decode(data), fds

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as lifeline:
        lifeline.connect(str(service.dir / "server.sock"))
        ask_on(lifeline, 16, 1)
        _, (fd,) = ask_on(lifeline, 19, 1, "now", "lane")
        with socket.socket(fileno=fd) as link:
            calls = enumerate([(1, 0), (0, 2**63), (2, "a\0b"), (0, ECHO)], start=1)
            replies = [ask_on(link, 1, i, op, math.inf, x, [b"hi"], [])[0] for i, (op, x) in calls]
    assert "int64_t" in replies[1][3][2]
    assert "zero in the option name" in replies[2][3][2]
    assert replies[3] == [2, 4, [b"hi"], None]


def test_load_gets_its_context(client, service, folder):
    with client.prepare("now") as session, client.prepare("later") as plain:
        assert decode(option(session, "options")) == ({"a": [1, 2.5], "b": "é"},)
        assert decode(option(plain, "options")) == ({},)
        wanted = ["now", "1 2 3", "cpu", folder, folder / "cache", service.dir, 3]
        assert option(session, "context").decode().split("\n") == list(map(str, wanted))
        assert option(plain, "context").split(b"\n")[1] == b"none"


def test_unload_runs_last(client, folder):
    client.prepare("brief").close()
    wait_until((folder / "brief.unloaded").exists)


@pytest.mark.parametrize(
    ("engine", "words"), [("unwilling", "no licence for cpu"), ("needy", r"libvendor\.so")]
)
def test_a_client_hears_why_it_does_not_load(client, engine, words):
    with pytest.raises(LoadFailed, match=words):
        client.prepare(engine)


def test_other_hooks_are_optional_and_only_a_reload_takes_a_new_file(client, folder, tmp_path):
    with client.prepare("bare") as session:
        assert (session.prepared, ask(session)) == (b"", b"a")
        for call in (lambda: session.set_option(1, b""), lambda: session.get_option(1)):
            with pytest.raises(InvalidInput, match="has no option 1"):
                call()
        build_bare(tmp_path, "bare", answer="'b'")
        (folder / "bare.so").write_bytes((tmp_path / "bare.so").read_bytes())  # as cp does
        assert ask(session) == b"a"
    client.reload()
    with client.prepare("bare") as session:
        assert ask(session) == b"b"


def test_inferd_plugins_says_why_one_is_rejected(folder, monkeypatch):
    monkeypatch.setattr(sources, "installed", list)  # each of those would cost a process too
    command = ["plugins", "--config", str(folder / "inferd.toml"), "--json"]
    survey = json.loads(CliRunner().invoke(main, command, catch_exceptions=False).stdout)
    (now,) = (each for each in survey["plugins"]["algorithm"] if each["name"] == "now")
    assert (now["version"], now["algorithm_type"], now["summary"]) == (4, 55, "A sample.")
    reasons = {Path(each["source"]).stem: each["reason"] for each in survey["rejected"]}
    for name, words in {
        "needy": "libvendor.so: cannot open shared object file",
        "unbound": "undefined symbol: vendor_answer",
        "libvendor": "missing symbol PLUGIN_INTERFACE",
        "sizeless": "missing symbol PLUGIN_INTERFACE_SIZE; build it again",
        "future": f"is for plugin API '2.0', and this is '{API_VERSION}'",
        "idle": "must define one of sync_process and async_process",
        "fragile": "crashes",
        "text": "invalid ELF header",
    }.items():
        assert words in reasons[name]


def test_the_scaffold_builds_and_passes_its_test_and_the_contract(tmp_path):
    c.require_msgpack("gcc", c.ENVIRONMENT)
    assert inferd("plugins", "new", "my-gain", "--language", "c", cwd=tmp_path).returncode == 0
    folder = tmp_path / "my-gain"
    c.run("cmake", "-B", "build", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_C_FLAGS=-Werror", cwd=folder)
    c.run("cmake", "--build", "build", cwd=folder)
    c.run(sys.executable, "-m", "pytest", "--basetemp", tmp_path / "inner", cwd=folder)
    checked = inferd("plugins", "check", "my-gain", "--config", "inferd.toml", cwd=folder)
    assert checked.returncode == 0, checked.stdout


def test_a_crash_brings_in_neither_a_new_plugin_nor_its_new_library(tmp_path):
    """The plugin also opens a driver beside itself, long after it has loaded."""
    c.require("gcc", "g++")
    (library := tmp_path / "lib").mkdir()

    def build_library(answer):
        (library / "vendor.c").write_text(f"int vendor_answer(void) {{ return '{answer}'; }}")
        c.run("gcc", "-shared", "-fPIC", library / "vendor.c", "-o", library / "libvendor.so")

    build_library("a")
    (tmp_path / "drivers").mkdir()
    (tmp_path / "drivers/libdriver.so").write_bytes((library / "libvendor.so").read_bytes())
    flags = ("-L", library, "-lvendor", "-ldl", "-Wl,-rpath,$ORIGIN/drivers:$ORIGIN/lib")
    answer = """dlopen("libdriver.so", RTLD_NOW) ? (char)vendor_answer() : '?'"""
    build_bare(tmp_path, "bare", *flags, answer=answer, source="#include <dlfcn.h>" + BARE)
    config = {"plugin_path": [str(tmp_path)], "engines": {"bare": {"plugin": "bare"}}}
    with Service(config=config) as service, Listening(service.dir) as client:
        session, good = client.prepare("bare"), (tmp_path / "bare.so").read_bytes()
        for file in (library / "libvendor.so", tmp_path / "bare.so"):
            file.write_bytes(b"half of it")  # in place, as `cp` does
        assert ask(session) == b"a"
        build_library("b")
        os.kill(worker_pid(client, "bare"), signal.SIGKILL)
        client.next_event()
        session.close()
        with client.prepare("bare") as session:
            assert ask(session) == b"a"
        (tmp_path / "bare.so").write_bytes(good)
        assert client.reload()["replaced"] == ["bare"]
        with client.prepare("bare") as session:
            assert ask(session) == b"b"


def test_a_worker_that_dies_while_it_loads_a_copy_leaves_nothing_in_the_socket_folder(tmp_path):
    c.require("gcc", "g++")
    crash = f'static int once = unlink("{tmp_path}/crash") || raise(SIGKILL);'
    build_bare(tmp_path, "bare", source=f"#include <signal.h>\n#include <unistd.h>{BARE}{crash}")
    config = {"plugin_path": [str(tmp_path)], "engines": {"bare": {"plugin": "bare"}}}
    with Service(config=config) as service, Listening(service.dir) as client:
        client.prepare("bare", channel="lane").close()
        for name in ("bare.so", "crash"):
            (tmp_path / name).write_bytes(b"")
        os.kill(worker_pid(client, "bare"), signal.SIGKILL)
        wait_until(lambda: client.status()["engines"]["bare"]["restarts"] == 2)
        assert ask(client.prepare("bare", channel="lane")) == b"a"
        assert [path.name for path in service.dir.iterdir()] == ["server.sock"]


def test_a_stream_is_closed_once_however_it_ends(client):
    def read(chunk):
        with chunk:
            return bytes(chunk)

    session = client.prepare("counter")
    assert b"".join(map(read, session.process_stream(b"abc" * 2000))) == b"abc" * 2000
    stream = session.process_stream(b"a!")
    assert read(next(stream)) == b"a"
    with pytest.raises(PluginError, match="no shouting"):
        next(stream)
    stream = session.process_stream(b"a?b", timeout=0.2)
    assert read(next(stream)) == b"a"
    with pytest.raises(TimeoutError):
        next(stream)
    wait_until(lambda: read(session.get_option(0)) == bytes([3, 3, 1]))
