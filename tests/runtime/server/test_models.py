"""Several models in one plugin, and one copy of each for all engines."""

import hashlib
import os
import signal

import numpy as np
import onnx
import pytest

from inferd.sdk import Client, LoadFailed, Service
from tests.support import inferd, worker_pid
from tests.support.onnx import build
from tests.support.rig import Listening, engine_status
from tests.support.tflite import add_constant

ZEROS = np.zeros((1, 4), "float32")

CHAIN = """
from pathlib import Path
from inferd.sdk.plugin import *

@plugin_interface_impl(name="chain", version=1, api="1.0")
class Chain(Plugin):
    stateless = True

    def load(self, context):
        manifest = Path(context.model.read_text())
        self.models = [context.open_model(each) for each in ("first", "second", manifest)]

    def sync_process(self, request):
        values = decode(request.msg)
        for model in self.models:
            values = model.run(values, request)
        return Response(request.encode(*values))
"""


def chain(folder, models='first = "a.tflite", second = "b.tflite"'):
    for name, constant in (("a", 1), ("b", 10), ("c", 100)):
        add_constant(folder / f"{name}.tflite", constant)
    (folder / "manifest.txt").write_text("c.tflite")
    (folder / "chain.py").write_text(CHAIN)
    table = f'plugin = "chain"\nmodel = "manifest.txt"\nmodels = {{ {models} }}'
    (folder / "inferd.toml").write_text(f'plugin_path = ["."]\n[engines.chain]\n{table}')
    return Service(config=folder / "inferd.toml")


def test_a_plugins_models_are_accepted_together_or_not_at_all(tmp_path):
    with chain(tmp_path) as service, Listening(service.dir) as client:
        session = client.prepare("chain")
        assert session.infer(ZEROS)[0, 0] == 111
        shown = engine_status(client, "chain")["models"]["second"]["sha256"]
        assert shown == hashlib.sha256((tmp_path / "b.tflite").read_bytes()).hexdigest()
        assert client.reload()["replaced"] == []
        add_constant(tmp_path / "c.tflite", 200)
        assert client.reload()["replaced"] == ["chain"]
        assert session.infer(ZEROS)[0, 0] == 211
        add_constant(tmp_path / "a.tflite", 2)
        (tmp_path / "b.tflite").write_bytes(b"cut")
        with pytest.raises(LoadFailed, match=r"b\.tflite"):
            client.reload()
        (tmp_path / "c.tflite").unlink()
        for victim in (worker_pid(client, "chain"), client.status()["server"]["pid"]):
            os.kill(victim, signal.SIGKILL)
            client.next_event()
            assert session.infer(ZEROS)[0, 0] == 211


def test_a_dump_tells_the_models_apart(tmp_path):
    np.save(tmp_path / "x.npy", ZEROS)
    with chain(tmp_path) as service:
        where = ("-o", tmp_path / "dump", "--dir", service.dir)
        assert inferd("dump", "run", "chain", tmp_path / "x.npy", *where).returncode == 0
    shown = inferd("dump", "show", tmp_path / "dump", "--json").stdout
    assert [name for name in ("first/", "second/", "c/") if f'"{name}' not in shown] == []


def test_a_model_that_the_engine_does_not_name_is_an_error(tmp_path):
    with (
        chain(tmp_path, 'first = "a.tflite", secnod = "b.tflite"') as service,
        Client(service.dir) as client,
        pytest.raises(LoadFailed, match="name 'second' in its `models`; did you mean 'secnod'"),
    ):
        client.prepare("chain")


def copies(folder):
    return len({each.stat().st_ino for each in folder.rglob("add.tflite")})


def test_engines_with_the_same_model_hold_one_copy_and_old_copies_go(tmp_path):
    model = add_constant(tmp_path / "add.tflite", 1)
    engines = {name: {"model": str(model), "preload": True} for name in "ab"}
    settings = {"engines": engines, "state_dir": tmp_path / "state"}
    with Service(config=settings) as service, Client(service.dir) as client:
        assert copies(tmp_path / "state") == 1
        add_constant(model, 2)
        assert client.reload()["replaced"] == ["a", "b"]
        assert [client.prepare(name).infer(ZEROS)[0, 0] for name in "ab"] == [2, 2]
        assert copies(tmp_path / "state") == 1


def test_a_model_with_weights_in_another_file_is_replaced_only_when_they_change(tmp_path):
    path, weights = tmp_path / "split.onnx", tmp_path / "weights"
    model = build("g (float[1, 4] x) => (float[1, 4] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(ZEROS + 1, "w"))
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    with Service([path], {"cache_dir": tmp_path}) as service, Client(service.dir) as client:
        session = client.prepare("split")
        assert client.reload()["replaced"] == []
        weights.write_bytes((ZEROS + 2).tobytes())
        assert session.infer(ZEROS)[0, 0] == 1
        assert client.reload()["replaced"] == ["split"]
        assert session.infer(ZEROS)[0, 0] == 2
