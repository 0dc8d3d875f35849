"""A model format from an outside package, which inferd knows nothing of."""

import json
import re
import sys

import numpy as np
import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.sdk import Client, ConfigError, Service
from tests.support import inferd
from tests.support.plugins import install

TOY = """
from inferd.sdk.kinds import *

@register_framework(name="toy", api="1.0")
class Toy(Framework):
    def read(self, path):
        x, y = (Tensor(at, TensorSpec(name, "float32", (2,))) for at, name in enumerate("xy"))
        add = Node(0, "y", "ADD", [x], [y], options=path.read_bytes())
        return Graph("toy", path, [add], [x], [y])

@register_backend(name="toy", api="1.0")
class Runs(Backend):
    frameworks, scores = ("toy",), {"*": 100}

    def load(self, graph, target):
        import os, numpy, toy_runtime
        kernel, added = Kernel(), float(graph.nodes[0].options)
        forked = toy_runtime.IMPORTED_BY != os.getpid()
        kernel.run = lambda x, _: [numpy.float32([(x[0][0] + added) * target.toy_gain, forked])]
        return kernel
"""

MANIFEST = """
settings.toy_gain = { type = "number", default = 1.0 }
settings.toy_table = { type = "path" }
imports.".toy" = ["toy_runtime"]
"""


@pytest.fixture
def site(tmp_path, monkeypatch):
    site = install(tmp_path / "site", "toy", TOY, "framework.toy", "backend.toy")
    (site / "toy_runtime.py").write_text("import os; IMPORTED_BY = os.getpid()")
    (site / "inferd-plugins.toml").write_text(MANIFEST)
    (tmp_path / "models").mkdir()
    (tmp_path / "models/three.toy").write_text("3")
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setattr(sys, "path", [*sys.path, str(site)])
    monkeypatch.chdir(tmp_path)
    return site


def engine(**settings):
    table = {"engines": {"a": {"model": "a.toy", **settings}}}
    return load(ConfigSource.of(None, table, [])).engines["a"]


def test_run_takes_the_format_and_its_setting(site):
    np.save("x.npy", np.float32([1, 0]))
    done = inferd("run", "models/three.toy", "x.npy", "--set", "toy_gain=2", "--json")
    assert json.loads(done.stdout)["outputs"][0]["value"][0] == 8


def test_a_folder_is_served_and_the_template_imports_the_runtime(site):
    with Service(["models"]) as service, Client(service.dir) as client:
        assert client.prepare("three").infer(np.float32([1, 0])).tolist() == [4, True]


def test_its_settings_are_checked_with_the_configuration(site, tmp_path):
    assert engine(toy_table="t.txt").declared == {"toy_table": str(tmp_path / "t.txt")}
    with pytest.raises(ConfigError, match=r"engines\.a\.toy_gain: Expected `float"):
        engine(toy_gain="much")
    with pytest.raises(ConfigError, match="did you mean 'toy_gain'"):
        engine(toy_gian=1)
    with pytest.raises(ConfigError, match=r"unknown key engines\.a\.declared"):
        engine(declared={})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('settings.x.type = "float"', "settings"),
        ('settings.threads.type = "integer"', "has that setting already"),
        ("import = {}", "did you mean 'imports'"),
        ("[", "Invalid"),
    ],
)
def test_a_mistake_in_a_manifest_is_logged_and_stops_no_other_plugin(site, caplog, text, message):
    (site / "inferd-plugins.toml").write_text(text)
    assert engine(accelerator="x").declared == {"accelerator": "x"}
    assert re.search(rf"inferd-plugins\.toml: .*{message}", caplog.text)


def test_a_file_of_an_unknown_format_is_called_so(tmp_path):
    (tmp_path / "m.toy").write_text("3")
    assert "no framework reads files that end in '.toy'" in inferd("run", tmp_path / "m.toy").stderr
