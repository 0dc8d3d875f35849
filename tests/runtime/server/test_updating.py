"""Only an accepted reload changes what runs."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inferd.sdk import Client, ConfigError, EngineNotFound, LoadFailed, Service, StateLost
from tests.support import inferd, wait_until, worker_pid
from tests.support.rig import Listening, config
from tests.support.served import write_config
from tests.support.tflite import add_constant

PLUGIN = """
import _helper
from inferd.sdk.plugin import *

@plugin_interface_impl(name="words", version=1, api="1.0", algorithm_type=7)
class Words(Plugin):
    stateless = True

    def load(self, context):
        self.labels = context.accept("labels.txt").read_text()
        try:
            self.labels += context.accept("optional.txt").read_text()
        except FileNotFoundError:
            pass
        (context.folder / "plain.txt").read_text()

    def sync_process(self, request):
        from _package import late
        return Response(request.encode(" ".join(["one", _helper.WORD, late.WORD, self.labels])))
"""

FILES = {
    "inferd.toml": 'plugin_path = ["."]\n[engines.words]\nplugin = "words"',
    "words.py": PLUGIN,
    "_helper.py": "WORD = 'one'",
    "_package/__init__.py": "",
    "_package/late.py": "from .deep import WORD",
    "_package/deep.py": "WORD = 'one'",
    "labels.txt": "one",
    "plain.txt": "one",
}


def write(path, text):
    """As on an image whose files all have the same time."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    os.utime(path, (0, 0))


def serve(folder):
    for name, text in FILES.items():
        write(folder / name, text)
    return Service(config=folder / "inferd.toml")


def crash_both(client, engine):
    for find in (lambda: worker_pid(client, engine), lambda: client.status()["server"]["pid"]):
        os.kill(find(), signal.SIGKILL)
        client.next_event()
        yield


def test_a_reload_compares_every_file_by_content(tmp_path):
    with serve(tmp_path) as service, Client(service.dir) as client:
        session = client.prepare("words")
        write(tmp_path / "unrelated.py", PLUGIN.replace('"words"', '"other"'))
        (tmp_path / "words.py").touch()
        assert client.reload()["replaced"] == []
        edited = ("words.py", "_helper.py", "_package/deep.py", "labels.txt", "plain.txt")
        for count, name in enumerate(edited, 1):
            write(tmp_path / name, FILES[name].replace("one", "two"))
            assert client.reload()["replaced"] == ["words"], name
            assert session.infer(0).split()[:count].count("two") == min(count, 4)
        write(tmp_path / "optional.txt", "!")
        assert client.reload()["replaced"] == ["words"]
        assert session.infer(0) == "two two two two!"
        write(tmp_path / "newer.py", PLUGIN.replace("version=1", "version=2"))
        assert client.reload()["replaced"] == ["words"]
        assert session.infer(0) == "one two two two!"
        write(tmp_path / "inferd.toml", "max_clients = 9\n" + FILES["inferd.toml"])
        assert client.reload()["replaced"] == []
        write(tmp_path / "inferd.toml", "drain_timeout = 60\n" + FILES["inferd.toml"])
        assert "words" in client.reload()["replaced"]  # whose workers time their streams by it


def test_no_crash_brings_in_what_a_reload_has_not_accepted(tmp_path, capfd):
    with serve(tmp_path) as service, Listening(service.dir) as client:
        session = client.prepare("words")
        write(tmp_path / "_helper.py", "def broken(")
        with pytest.raises(LoadFailed, match="SyntaxError"):
            client.reload()
        write(tmp_path / "newer.py", PLUGIN.replace("version=1", "version=2").replace("one", "two"))
        for name in ("labels.txt", "optional.txt"):
            write(tmp_path / name, "two")
        for name in ("words.py", "_package/deep.py", "_package/__init__.py"):
            (tmp_path / name).unlink()
        for _ in crash_both(client, "words"):
            assert session.infer(0) == "one one one one"
    assert "parked" not in capfd.readouterr().err


def test_an_installed_plugin_is_accepted_with_its_package(tmp_path, monkeypatch):
    site = tmp_path / "site"
    write(site / "placeholder", "")
    write(site / "words-1.dist-info/METADATA", "Name: words\nVersion: 1")
    write(site / "words-1.dist-info/entry_points.txt", "[inferd.plugins]\nwords = _package.words")
    for name, text in {**FILES, "_package/words.py": PLUGIN}.items():
        write(site / name, text)
    (site / "inferd.toml").write_text('[engines.words]\nplugin = "words"')
    monkeypatch.setenv("PYTHONPATH", str(site))
    with Service(config=site / "inferd.toml") as service, Listening(service.dir) as client:
        session = client.prepare("words")
        write(site / "_package/deep.py", "WORD = 'two'")
        (site / "words-1.dist-info").rename(site / "in-the-middle-of-an-upgrade")
        os.kill(worker_pid(client, "words"), signal.SIGKILL)
        client.next_event()
        assert session.infer(0) == "one one one one"
        (site / "in-the-middle-of-an-upgrade").rename(site / "words-1.dist-info")
        assert client.reload()["replaced"] == ["words"]
        assert session.infer(0) == "one one two one"


def test_force_rolls_out_other_tensors_under_an_open_session(tmp_path):
    model, wider = add_constant(tmp_path / "add.tflite", 1), np.zeros((1, 5), "float32")
    with Service([model]) as service, Client(service.dir) as client:
        session = client.prepare("add")
        add_constant(model, 2, width=5)
        with pytest.raises(ConfigError, match="--force"):
            client.reload()
        assert inferd("reload", "--force", "--dir", service.dir).stdout == "replaced: add\n"
        with pytest.raises(StateLost, match="other inputs or outputs"):
            session.infer(wider)
        assert session.infer(wider).tolist() == [[2] * 5]


def test_reloading_one_engine_restarts_it_and_leaves_the_rest(tmp_path):
    path = tmp_path / "inferd.toml"

    def configure(label):
        write_config(path, config(**{name: {"options": {"label": label}} for name in "ab"}))

    configure("old")
    with Service(config=path) as service, Client(service.dir) as client:
        a, b = client.prepare("a"), client.prepare("b")
        pids = a.infer("pid"), b.infer("pid")
        assert inferd("reload", "a", "--dir", service.dir).stdout == "replaced: a\n"
        assert a.infer("pid") != pids[0]
        configure("new")
        client.reload(engines=["a"])
        assert (a.infer("label"), b.infer("label"), b.infer("pid")) == ("new", "old", pids[1])
        with pytest.raises(EngineNotFound, match="no engine 'c'"):
            client.reload(engines=["c"])
        assert client.reload()["replaced"] == ["b"]


def test_a_reload_sees_a_file_that_changed_while_the_plugin_loaded(tmp_path):
    service = serve(tmp_path)
    read = '(context.folder / "plain.txt").read_text()'
    edit = """__import__("os").system(f"echo two > {context.folder}/plain.txt")"""
    write(tmp_path / "words.py", PLUGIN.replace(read, f"{read}; {edit}"))
    with service, Client(service.dir) as client:
        client.prepare("words")
        assert client.reload()["replaced"] == ["words"]
        assert client.reload()["replaced"] == []


def test_a_plugins_class_may_keep_open(tmp_path):
    with serve(tmp_path) as service, Client(service.dir) as client:
        kept = "opener = open\n    def load(self, context):\n        self.opener(__file__).close()"
        write(tmp_path / "words.py", PLUGIN.replace("def load(self, context):", kept))
        assert client.prepare("words").infer(0) == "one one one one"


def test_a_reload_replaces_an_engine_that_is_still_loading_the_earlier_files(tmp_path):
    stalled = "(context.folder / 'loading').touch(); __import__('signal').pause()"
    with serve(tmp_path) as service, Client(service.dir) as client, ThreadPoolExecutor() as pool:
        write(tmp_path / "words.py", PLUGIN.replace("try:", f"try:\n            {stalled}"))
        opening = pool.submit(client.prepare, "words")
        wait_until((tmp_path / "loading").exists)
        write(tmp_path / "words.py", PLUGIN)
        assert client.reload()["replaced"] == ["words"]
        assert opening.result().infer(0) == "one one one one"


def test_a_new_version_that_is_unloaded_at_once_has_not_failed():
    hasty = config(rig={"workers": 2, "idle_unload": 1e-6})
    with Service(config=hasty) as service, Client(service.dir) as client:
        assert client.reload(engines=["rig"])["replaced"] == ["rig"]
