import json
import os
import subprocess
import sys
import threading
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from PIL import Image

from inferd.runtime.server.usage import size_of
from inferd.sdk import Client, InvalidInput, LimitExceeded, Service, dump
from inferd.sdk.npu import Codegen
from inferd.tools.cli import main
from inferd.tools.commands.profile.recording import _collect
from tests.support import inferd, onnx, worker_pid
from tests.support.media import media_engines, tones
from tests.support.plugins import algorithm
from tests.support.served import serve, socket_folder, write_config
from tests.support.tflite import Graph, add_constant

PLUGINS = Path(__file__).parent / "plugins"
ROW = np.ones((1, 4), "float32")

BRANCH = """
branch (float[256, 256] x) => (float[256, 256] y) {
    [pick] top = ReduceMax <keepdims = 0> (x)
    [test] go = Cast <to = 9> (top)
    [branch] y = If (go) <
        then_branch = a () => (float[256, 256] p) { [heavy] p = MatMul(x, x) },
        else_branch = b () => (float[256, 256] q) { [unused] q = Neg(x) }
    >
}"""


def napping(path, name):
    graph = Graph()
    x, y, z = (graph.tensor(each, [1, 4]) for each in ("x", "doubled", name))
    graph.operator("ADD", [x, x], [y], "Add")
    graph.operator("Nap", [y], [z])
    return graph.save(path, [x], [z])


def convolution(path):
    """A heavy layer, with padding before it and its weights packed, and a light one."""
    graph = Graph()
    x, y = (graph.tensor(name, [1, 32, 32, 32]) for name in ("x", "heavy"))
    padded, z = graph.tensor("padded", [1, 34, 34, 32]), graph.tensor("light", [1, 32, 32, 32])
    edges = graph.tensor("edges", [4, 2], "int32", [[0, 0], [1, 1], [1, 1], [0, 0]])
    packed = graph.tensor("packed", [32, 3, 3, 32], "float16", np.ones((32, 3, 3, 32)))
    weights, bias = graph.tensor("w", [32, 3, 3, 32]), graph.tensor("b", [32], value=np.zeros(32))
    graph.operator("DEQUANTIZE", [packed], [weights])
    graph.operator("PAD", [x, edges], [padded], "Pad")
    graph.operator(
        "CONV_2D", [padded, weights, bias], [y], "Conv2D", padding=1, strideW=1, strideH=1
    )
    graph.operator("ADD", [y, x], [z], "Add")
    return graph.save(path, [x], [z])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("profile")


@pytest.fixture(scope="module")
def service(folder):
    nap = napping(folder / "nap.tflite", "nap")
    total = onnx.save(
        folder / "total.onnx",
        "total (float[4] x, float[4] s) => (float[4] y, float[4] t) { y = Add(x, s) t = Abs(y) }",
    )
    engines = {
        "add": {"model": add_constant(folder / "add.tflite"), "max_batch": 4},
        "last": {"model": folder / "add.tflite"},
        "paced": {"plugin": "paced", "model": nap},
        "later": {"plugin": "later", "model": nap},
        "doze": {"model": napping(folder / "doze.tflite", "doze"), "hang_timeout": 0.7},
        "fail": {"model": napping(folder / "fail.tflite", "fail")},
        "conv": {"model": convolution(folder / "conv.tflite")},
        "branch": {"model": onnx.save(folder / "branch.onnx", BRANCH)},
        "total": {"model": total, "feedback": {"t": "s"}},
        **media_engines(folder),
    }
    with Service(config={"engines": engines, "plugin_path": [PLUGINS]}) as service:
        yield service


@pytest.fixture
def profile(service, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("INFERD_DIR", str(service.dir))

    def run(*arguments, status=0):
        words = ["profile", "-n", "4", *map(str, arguments)]
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.output) if "--json" in arguments else result.output

    return run


def means(found):
    return {name: each["mean"] for name, each in found["phases"].items()}


def test_each_step_of_a_plugin_counts_in_its_phase(profile, channel):
    found = profile("paced", "--json", "--channel", channel)
    times = means(found)
    assert times["preprocessing"] >= 0.01
    assert times["model"] >= 0.02
    assert times["rest"] >= 0.03
    assert min(times.values()) > 0
    assert sum(times.values()) == pytest.approx(found["total"]["mean"])
    add, nap = found["parts"]
    assert (add["name"], nap["name"], nap["runs_per_request"]) == ("0:litert", "1:Nap", 1)
    assert add["run"]["mean"] + nap["run"]["mean"] == pytest.approx(times["model"])
    assert [each["name"] for each in found["operators"]] == ["1:Nap", "doubled"]
    assert found["memory"]["engine"] > found["memory"]["files"] > 0


def test_private_memory_leaves_out_the_runtimes_of_other_engines(profile, client):
    """As `memory_limit` does."""
    client.prepare("total").close()  # so that the template has imported ONNX Runtime
    counted = profile("last", "--json", "--top", "0")["memory"]["private"]
    assert 0 < counted < size_of(worker_pid(client, "last")).private - 2_000_000


def test_an_asynchronous_plugin_is_timed_in_its_threads(profile):
    times = means(profile("later", "--json"))
    assert times["preprocessing"] >= 0.01
    assert times["model"] >= 0.02


def test_time_behind_another_client_is_waiting(profile, client):
    done = threading.Event()

    def keep_busy(session):
        while not done.is_set():
            session.submit(b"").result().free()

    with client.prepare("paced") as a, client.prepare("paced") as b:
        threads = [threading.Thread(target=keep_busy, args=[each]) for each in (a, b)]
        for thread in threads:
            thread.start()
        try:
            found = profile("paced", "--json", "--top", "0", "--trace", "busy.json")
        finally:
            done.set()
            for thread in threads:
                thread.join()
    times = means(found)
    assert times["waiting"] > max(times["transport"], 0.03)
    assert [part["runs_per_request"] for part in found["parts"]] == [1, 1]
    slices = tracks("busy.json")
    assert slices["other sessions"]
    for name, seconds in times.items():
        lengths = [end - start for start, end, each in slices["requests"] if each == name]
        assert sum(lengths) / 4e9 == pytest.approx(seconds, abs=1e-6)
    for track in slices.values():
        around = []
        for start, end, _ in sorted(track, key=lambda each: (each[0], -each[1])):
            around = [each for each in around if each > start]
            assert all(end <= each for each in around)
            around.append(end)


def tracks(path):
    """Slices in nanoseconds, by the names of their tracks."""
    names, slices = {}, defaultdict(list)
    for event in json.loads(Path(path).read_text())["traceEvents"]:
        if event["name"] == "thread_name":
            names[event["tid"]] = event["args"]["name"]
        elif event["ph"] == "X":
            start, length = round(event["ts"] * 1000), round(event["dur"] * 1000)
            slices[names[event["tid"]]].append((start, start + length, event["name"]))
    return slices


def test_litert_operators_are_timed_as_xnnpack_merges_them(profile):
    found = profile("conv", "--json", "--trace", "conv.json")
    named = [(each["name"], each["operator"]) for each in found["operators"]]
    assert named == [("heavy", "PAD+CONV_2D"), ("light", "ADD")]
    assert "no profiler" in found["parts"][0]["method"]
    assert [name for *_, name in tracks("conv.json")["operators of litert"]] == [
        n for _, n in named
    ]
    assert profile("conv", "--json", "--top", "0")["operators"] == []


def test_an_onnx_branch_counts_without_what_is_inside_it(profile):
    seconds = {each["name"]: each["seconds"] for each in profile("branch", "--json")["operators"]}
    assert set(seconds) == {"pick", "test", "branch", "heavy"}
    assert seconds["heavy"] > seconds["branch"]


@pytest.mark.parametrize("accelerator", ["ethos-u65-256", "ethos-u85-256"])
def test_the_estimates_for_an_npu_add_up_to_those_of_vela(profile, data, client, accelerator):
    model = data / "models/kws_ref_model.tflite"
    found = profile(model, "--json", "--device", "ethos-u-emulator", "--accelerator", accelerator)
    with Codegen(client) as codegen:
        report = codegen.compile(model.read_bytes(), accelerator, {"check": False}).report
    assert sum(each["seconds"] for each in found["operators"]) == pytest.approx(report.seconds)
    assert all(each["estimated"] for each in found["operators"])
    assert "DEPTHWISE_CONV_2D" in {each["operator"] for each in found["operators"]}


@pytest.mark.parametrize("accelerator", ["ethos-u65-256", "ethos-u85-256"])
def test_missing_estimates_are_explained(profile, data, accelerator):
    model = data / "public/voice/alexa.tflite"
    found = profile(model, "--json", "--device", "ethos-u-emulator", "--accelerator", accelerator)
    assert any("several subgraphs" in part["method"] for part in found["parts"])
    assert not any(each["estimated"] for each in found["operators"])


def test_a_slow_profiler_is_no_hang_and_its_words_stay_text(profile, client):
    printed = profile("doze")
    assert "By the [bold]clock." in printed
    assert "nap" in printed
    assert "\x1b" not in printed
    assert client.status()["engines"]["doze"]["restarts"] == 0


def test_a_profiler_that_fails_costs_only_its_operators(profile):
    add, nap = profile("fail", "--json")["parts"]
    assert add["operators_seconds"] > 0
    assert "RuntimeError: no counters" in nap["method"]


def test_other_sessions_keep_their_state_and_their_dumps(profile, client):
    with client.prepare("total") as session, client.prepare("total") as watched:
        session.infer(ROW[0])
        profile("total")
        _collect(watched)
        with dump.capture(session) as layers:
            assert session.infer(ROW[0]).tolist() == [2] * 4
        assert len(layers)
        assert _collect(watched).requests == []


def test_a_worker_takes_one_profile_at_a_time(profile, client):
    with client.prepare("add") as first, client.prepare("add") as second:
        _collect(first)
        with pytest.raises(LimitExceeded, match=f"process {os.getpid()} is profiling"):
            _collect(second)
        first._driver.abort()
        second.infer(ROW)
    assert profile("add", "--json")["requests"] == 4


def test_a_session_is_not_both_dumped_and_profiled(client):
    with client.prepare("add") as session, dump.capture(session):
        session.infer(ROW)
        with pytest.raises(InvalidInput, match="dumped"):
            _collect(session)


def test_pictures_sounds_and_arrays_serve_as_inputs(profile):
    Image.new("RGB", (40, 30)).save("black.png")
    soundfile.write("song.wav", tones("low"), 16_000)
    soundfile.write("song.raw", tones("low"), 16_000, "PCM_16")
    np.save("song.npy", tones("low"))
    np.save("rows.npy", np.ones((3, 4), "float32"))
    for engine, file, said in [
        ("colours", "black.png", "40 x 30"),
        ("colours", None, "640 x 480"),
        ("tones", "song.wav", "hops of"),
        ("tones", "song.raw", "hops of"),
        ("tones", "song.npy", "hops of"),
        ("tones", None, "noise"),
        ("add", "rows.npy", "rows.npy"),
    ]:
        found = profile(engine, *filter(None, [file]), "--json", "-n", "60", "--rate", "2000")
        assert said in found["input"]
        assert means(found)["model"] > 0


def test_mistakes_are_named(profile):
    np.save("wide.npy", np.ones((1, 5), "float32"))
    Path("die.bin").write_bytes(b"die")
    assert "(1, 5)" in profile("add", "wide.npy", status=1)
    assert "would overwrite" in profile("add", "wide.npy", "--trace", "wide.npy", status=1)
    assert "cannot write no/t.json" in profile("add", "--trace", "no/t.json", status=1)
    assert "--rate" in profile("add", "--rate", "nan", status=2)
    assert "exit" in profile("paced", "die.bin", "-n", "9", status=1)


AS_USER = """
import os, sys, inferd.ipc.zeromq
from inferd.sdk import Client, InvalidInput
from inferd.tools.commands.profile.recording import _collect
os.setuid(54322)
with Client(sys.argv[1]) as client:
    for engine in ("open", "closed"):
        with client.prepare(engine) as session:
            try:
                print(_collect(session).requests)
            except InvalidInput as error:
                print(error)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_other_users_may_profile_only_where_they_may_dump(tmp_path):
    closed = {"plugin": "probe", "allow": [54322]}
    engines = {"open": {**closed, "allow_dumps": True}, "closed": closed}
    settings = write_config(tmp_path / "s.toml", {"engines": engines})
    with socket_folder() as folder, serve(folder, settings), Client(folder) as root:
        root.status()
        printed = subprocess.check_output([sys.executable, "-P", "-c", AS_USER, folder], text=True)
    refusal = "user 54322 may profile only if the engine sets `allow_dumps`"
    assert printed.splitlines() == ["[]", refusal]


def test_a_model_that_is_opened_on_first_use_is_profiled(tmp_path):
    body = """
    def load(self, context):
        self.model = __import__("functools").cache(context.open_model)

    def sync_process(self, request):
        return Response(request.encode(*self.model().run(decode(request.msg), request)))
    """
    (tmp_path / "lazy.py").write_text(algorithm("lazy", body=body))
    np.save(tmp_path / "x.npy", ROW)
    engines = {"lazy": {"plugin": "lazy", "model": str(add_constant(tmp_path / "add.tflite"))}}
    file = write_config(tmp_path / "inferd.toml", {"plugin_path": ["."], "engines": engines})
    done = inferd("profile", "lazy", tmp_path / "x.npy", "--config", file, "--json", "-n", 3)
    assert (done.returncode, '"ADD"' in done.stdout) == (0, True), done.stderr
