"""No other plugin serves in the place of one that is broken."""

import sys

import pytest

from inferd.runtime.loader.registry import Registry
from inferd.sdk import Client, LoadFailed, Service
from inferd.sdk.plugin import Plugin
from tests.support.plugins import algorithm

NEW = algorithm("probe", 2)
BROKEN = {
    "empty": ("", "declares no plugin"),
    "cut in its name": (NEW[: NEW.index("robe")], "SyntaxError"),
    "cut before its class": (NEW[: NEW.index("@")], "declares no plugin"),
    "cut in its class": (NEW[: NEW.index("(self")], "SyntaxError"),
    "lacking a library": (f"import vendor_sdk\n{NEW}", "vendor_sdk"),
    "for another API": (algorithm("probe", 2, "2.0"), "is for plugin API '2.0'"),
}


@pytest.fixture
def find(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])

    def find(name, files):
        for file, text in files.items():
            (tmp_path / file).write_text(text)
        return Registry([str(tmp_path)]).plugin(Plugin, name)

    return find


@pytest.mark.parametrize("others", [{}, {"old.py": algorithm("probe")}], ids=["built-in", "older"])
@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_file_fails_the_load(find, fault, others):
    text, cause = BROKEN[fault]
    with pytest.raises(LoadFailed, match=rf"probe_v2\.py.*{cause}"):
        find("probe", {"probe_v2.py": text, **others})


def test_a_leftover_with_the_same_version_fails_the_load(find):
    with pytest.raises(LoadFailed, match=r"p\.old\.py and .*p\.py declare the same version"):
        find("p", {"p.py": algorithm("p"), "p.old.py": algorithm("p")})


def test_files_that_would_not_serve_anyway_do_no_harm(find):
    assert find("probe", {"probe.py": "WIDTH = 3", "other.py": ""}).declaration.version == 1
    chosen = find("p", {"old.py": algorithm("p", 1, "0.9"), "p.py": algorithm("p", 2)})
    assert chosen.declaration.version == 2


def test_a_reload_is_refused_when_the_serving_file_has_lost_its_plugin(tmp_path):
    (mine := tmp_path / "mine.py").write_text(algorithm("probe"))
    config = {"plugin_path": [tmp_path], "engines": {"a": {"plugin": "probe"}}}
    with Service(config=config) as service, Client(service.dir) as client:
        session = client.prepare("a")
        mine.write_text("import os\n")
        with pytest.raises(LoadFailed, match=r"mine\.py"):
            client.reload()
        assert session.infer() == "probe"
        mine.unlink()
        assert client.reload()["replaced"] == ["a"]
