import os
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from inferd.runtime.loader.sources import KINDS
from inferd.sdk import InvalidInput
from inferd.tools.commands.plugins import new
from tests.support import inferd
from tests.support.plugins import install


def scaffold(*arguments):
    return CliRunner().invoke(new.command, list(map(str, arguments)), catch_exceptions=False)


def test_every_kind_passes_its_own_test_and_an_algorithm_keeps_the_contract(tmp_path):
    site, projects = tmp_path / "site", tmp_path / "projects"
    for kind in KINDS:
        assert scaffold(f"my-{kind}", "--kind", kind, "-o", projects / kind).exit_code == 0
        settings = tomllib.loads((projects / kind / "pyproject.toml").read_text())
        (module,) = settings["tool"]["setuptools"]["py-modules"]
        entry_points = settings["project"]["entry-points"]["inferd.plugins"]
        assert set(entry_points.values()) == {module}
        install(site, module, (projects / kind / f"{module}.py").read_text(), *entry_points)
    how = {"cwd": projects / "algorithm", "env": {**os.environ, "PYTHONPATH": str(site)}}
    command = [sys.executable, "-m", "pytest", "-q", projects]
    tested = subprocess.run(command, capture_output=True, text=True, **how)
    assert f"{len(KINDS)} passed" in tested.stdout, tested.stdout
    checked = inferd("plugins", "check", **how)
    assert (checked.returncode, checked.stdout.count("  ok  ")) == (0, 8), checked.stdout


@pytest.mark.parametrize(
    "name", ["", "7up", "../up", 'a"b', "a b", "a--b", "a\n", "x" * 49, "probe"]
)
def test_a_name_that_would_not_work_is_refused(tmp_path, name):
    with pytest.raises(InvalidInput, match="name"):
        scaffold(name, "-o", tmp_path / "new")
    assert not (tmp_path / "new").exists()


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "pyproject.toml").write_text("mine")
    with pytest.raises(InvalidInput, match="is not empty"):
        scaffold("scale", "-o", tmp_path)
    assert (tmp_path / "pyproject.toml").read_text() == "mine"
