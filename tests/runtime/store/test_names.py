"""Real names, folders, pins, and files that have no copy."""

import hashlib
import os
import signal
import subprocess
from pathlib import Path

import onnx
import psutil
import pytest

from inferd.sdk import Client, ConfigError, LoadFailed, Service
from tests.support import worker_pid
from tests.support.onnx import build
from tests.support.plugins import algorithm
from tests.support.rig import Listening, engine_status
from tests.support.served import write_config

LOOK = """
    stateless = True
    def load(self, context):
        self.context, self.loaded = context, eval(context.options.get("load", "0"))
    def sync_process(self, request):
        (code,) = decode(request.msg)
        return Response(request.encode(eval(code, {"model": self.context.model, "self": self})))
"""


def looking(folder, **engine):
    (folder / "look.py").write_text(algorithm("look", body=LOOK))
    settings = {"plugin_path": ["."], "engines": {"look": {"plugin": "look", **engine}}}
    return write_config(folder / "inferd.toml", settings)


def test_a_model_has_its_name_and_its_neighbours_on_a_path_that_follows_them(tmp_path):
    for name in ("voice.bin", "voice.bin.json"):
        (tmp_path / name).write_text("1")
    accept = {"load": "context.accept(f'{context.model_source}.json')"}
    file = looking(tmp_path, model="voice.bin", options=accept)
    both = "model.read_text() + model.resolve().with_name('voice.bin.json').read_text()"
    with Service(config=file) as service, Client(service.dir) as client:
        session, paths = client.prepare("look"), set()
        for changed, expected in ((None, "11"), ("voice.bin", "21"), ("voice.bin.json", "22")):
            if changed:
                (tmp_path / changed).write_text("2")
                client.reload()
            assert session.infer(both) == expected
            paths.add(Path(session.infer("str(model)")))
    assert [path.name for path in paths] == ["voice.bin"] * 3
    assert not any(path.exists() for path in paths)


def test_a_folder_is_accepted_whole_and_can_be_pinned(tmp_path):
    (folder := tmp_path / "smol/deep").mkdir(parents=True)
    (folder / "weights").write_text("1")
    (tmp_path / "blob").write_text("2")
    (folder.parent / "config.json").symlink_to("../blob")
    recipe = "find -L . -type f | LC_ALL=C sort | xargs -d '\\n' sha256sum | sha256sum"
    pin = subprocess.check_output(recipe, shell=True, cwd=folder.parent, text=True)[:64]
    (folder / "circle").symlink_to("..")
    os.mkfifo(folder / "pipe")
    read = "{str(p.relative_to(model)): p.read_text() for p in model.rglob('*') if p.is_file()}"
    first = {"config.json": "2", "deep/weights": "1"}
    file = looking(tmp_path, model="smol/", sha256=pin)
    with Service(config=file) as service, Listening(service.dir) as client:
        session = client.prepare("look")
        assert (session.infer("model.name"), session.infer(read)) == ("smol", first)
        assert client.reload()["replaced"] == []
        (folder / "added").write_text("3")
        with pytest.raises(LoadFailed, match=f"`sha256` asks for {pin}"):
            client.reload()
        os.kill(worker_pid(client, "look"), signal.SIGKILL)
        client.next_event()
        assert session.infer(read) == first
        looking(tmp_path, model="smol/")
        client.reload()
        assert session.infer(read) == {**first, "deep/added": "3"}
        (folder / "added").unlink()
        assert client.reload()["replaced"] == ["look"]


def test_a_pin_notices_a_block_of_zeros(tmp_path):
    weights = os.urandom(8192)
    (tmp_path / "m.bin").write_bytes(weights[:4096] + bytes(4096))
    file = looking(tmp_path, model="m.bin", sha256=hashlib.sha256(weights).hexdigest().upper())
    with Service(config=file) as service, Client(service.dir) as client:
        with pytest.raises(LoadFailed, match=r"m\.bin has the SHA-256"):
            client.prepare("look")
        (tmp_path / "m.bin").write_bytes(weights)
        client.reload()
        assert client.prepare("look").infer("model.read_bytes()") == weights
        for mistake in ({"model": "m.bin", "sha256": "abc"}, {"sha256": "0" * 64}):
            looking(tmp_path, **mistake)
            with pytest.raises(ConfigError, match=r"engines\.look\.sha256"):
                client.reload()


def test_a_large_file_that_a_plugin_only_opens_is_not_read_and_is_still_watched(tmp_path):
    with (large := tmp_path / "large").open("wb") as file:
        file.truncate(2**31)
    peek = {"load": f"open({str(large)!r}, 'rb').read(16)"}
    with Service(config=looking(tmp_path, options=peek)) as service, Client(service.dir) as client:
        session = client.prepare("look")
        assert psutil.Process(worker_pid(client, "look")).io_counters().read_chars < 2**27
        assert client.reload()["replaced"] == []
        before = large.stat()
        with large.open("r+b") as file:
            file.write(b"new")
        os.utime(large, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert client.reload()["replaced"] == ["look"]
        assert session.infer("self.loaded")[:3] == b"new"


def test_a_precompiled_onnx_model_has_its_file_beside_it(tmp_path):
    model = build("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    how = {"domain": "com.microsoft", "embed_mode": 0, "ep_cache_context": "npu/m.bin"}
    model.graph.node[0].CopyFrom(onnx.helper.make_node("EPContext", ["x"], ["y"], **how))
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "npu").mkdir()
    (tmp_path / "npu/m.bin").write_text("compiled")
    file = looking(tmp_path, model="m.onnx")
    with Service(config=file) as service, Client(service.dir) as client:
        beside = client.prepare("look").infer("(model.parent / 'npu/m.bin').read_text()")
        assert beside == "compiled"
        assert str(tmp_path / "npu/m.bin") in engine_status(client, "look")["files"]
