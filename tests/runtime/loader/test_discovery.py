import sys

import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.runtime.loader import sources
from inferd.runtime.loader.registry import Registry
from inferd.runtime.shared.control import Load
from inferd.runtime.store.files import Files
from inferd.runtime.store.store import Store
from inferd.runtime.worker.loading import load_plugin
from inferd.sdk import Client, InferdError, LoadFailed, Service
from inferd.sdk.kinds import Device, register_jit
from inferd.sdk.plugin import Plugin
from tests.support.plugins import algorithm, install


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def find(name, version=None, **files):
        for stem, text in files.items():
            (tmp_path / f"{stem}.py").write_text(text)
        return Registry([str(tmp_path)]).plugin(Plugin, name, version)

    return find


def test_only_the_file_that_holds_the_plugin_is_imported(find, tmp_path):
    mark = f"open({str(tmp_path / 'imported')!r}, 'w').close()\n"
    assert find("a", first=mark + algorithm("b"), second=algorithm("a")).declaration.name == "a"
    assert not (tmp_path / "imported").exists()


def test_the_highest_version_serves_unless_one_is_named(find):
    assert find("a", one=algorithm("a"), two=algorithm("a", 2)).declaration.version == 2
    assert find("a", 1).declaration.version == 1
    with pytest.raises(LoadFailed, match="of version 3; there is version 1; there is version 2"):
        find("a", 3)


def test_a_file_goes_before_an_installed_plugin(find):
    assert find("probe").__module__ == "inferd.plugins.probe"
    assert find("probe", mine=algorithm("probe")).__module__ == "inferd_plugin_mine"


def test_an_entry_point_is_found(find, tmp_path):
    sys.path.append(str(install(tmp_path / "site", "outside", algorithm("theirs"), "theirs")))
    assert find("theirs").__module__ == "outside"


def test_a_name_may_come_from_a_constant_and_files_may_share_a_module(find):
    text = "from _words import ANSWER\nNAME = 'a'\n" + algorithm("?").replace("'?'", "NAME")
    assert find("a", _words="ANSWER = 1", plugin=text).declaration.name == "a"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_a_file_may_be_saved_in_any_way_that_python_reads(find, tmp_path, encoding):
    cookie = "# coding: latin-1\n" * (encoding == "latin-1")
    (tmp_path / "my plugin.py").write_text(cookie + algorithm("süß"), encoding, newline="\r\n")
    (tmp_path / "._my plugin.py").write_bytes(b"\0\5\26\7")
    assert find("süß").declaration.name == "süß"
    assert len(sources.files([str(tmp_path)])) == 1


@pytest.mark.parametrize("api", ["0.9", "1.1", "2.0", "1", 1.0])
def test_any_other_api_version_is_rejected(find, api):
    with pytest.raises(LoadFailed, match=f"is for plugin API {api!r}, and this is '1.0'"):
        find("a", plugin=algorithm("a", api=api))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import vendor_sdk\n" + algorithm("a"), "does not import: .* named 'vendor_sdk'"),
        ("raise SystemExit(3)\n" + algorithm("a"), "does not import: SystemExit: 3"),
        ("def (\n" + algorithm("a"), "does not import: SyntaxError"),
        ("class A: pass", r"a\.py declares no plugin"),
        (algorithm("a", body="pass"), "must define one of sync_process and async_process"),
        (algorithm("a", body="async def async_process(*_): pass"), "async_process with a plain"),
        (algorithm("a", body="class Options: a = 1\nsync_process = 1"), "dataclass"),
        (algorithm("a").replace("api=", "algorithm_type='7', api="), "for its algorithm_type"),
        (algorithm("a").replace("(Plugin)", ""), "for a subclass of Plugin"),
        (algorithm("a", "1"), "an integer for its version"),
    ],
)
def test_a_rejection_gives_its_reason(find, text, message):
    with pytest.raises(LoadFailed, match=message):
        find("a", a=text)


def test_a_misspelt_name_gets_a_suggestion(find):
    with pytest.raises(LoadFailed, match=r"no plugin 'prboe'.*'probe'"):
        find("prboe")


def test_a_decorator_refuses_a_class_of_another_kind():
    with pytest.raises(TypeError, match="for a subclass of Jit"):
        register_jit(name="a", api="1.0")(type("A", (Device,), {}))


def test_a_plugin_that_crashes_or_hangs_on_import_harms_no_other(tmp_path):
    (tmp_path / "crash.py").write_text("import os; os.abort()\n" + algorithm("crash"))
    (tmp_path / "hang.py").write_text("import time; time.sleep(600)\n" + algorithm("hang"))
    (tmp_path / "sound.py").write_text(algorithm("sound"))
    engines = {name: {"plugin": name} for name in ("crash", "hang", "sound")}
    engines["hang"]["load_timeout"] = 0.5
    with (
        Service(config={"plugin_path": [tmp_path], "engines": engines}) as service,
        Client(service.dir) as client,
        client.prepare("sound") as session,
    ):
        with pytest.raises(InferdError, match="SIGABRT"):
            client.prepare("crash")
        with pytest.raises(InferdError, match="load_timeout"):
            client.prepare("hang")
        assert session.infer() == "sound"
        assert client.status()["engines"]["sound"]["restarts"] == 0
    assert not (tmp_path / "__pycache__").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("concurrency = None", "concurrency must be an integer"),
        ("inputs = [('x', float, (1,))]", "tensors must be like"),
        ("outputs = [('x', 'int8', 4)]", "tensors must be like"),
    ],
)
def test_an_attribute_of_the_wrong_type_fails_the_load(tmp_path, monkeypatch, line, message):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "a.py").write_text(algorithm("a", body=f"sync_process = None; {line}"))
    table = {"plugin_path": [str(tmp_path)], "engines": {"a": {"plugin": "a"}}}
    config = load(ConfigSource.of(None, table, []))
    order = Load("a", config.engines["a"], config, ".", ".", Store(str(tmp_path / "store")), "new")
    with pytest.raises(LoadFailed, match=message):
        load_plugin(order, Files(order.store, order.version), Registry(config.plugin_path))
