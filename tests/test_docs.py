"""The manual's examples run, its links lead somewhere, and its settings are the real ones."""

import importlib
import inspect
import re
import subprocess
import sys
import tomllib

import pytest

from tests.support import ROOT
from tests.support.reference import PAGE, with_current_tables

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(language, start=""):
    pattern = re.compile(rf"^```{language}\n({re.escape(start)}.*?)^```", re.DOTALL | re.MULTILINE)
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, code in enumerate(pattern.findall(page.read_text()), 1)
    ]


@pytest.mark.parametrize("code", blocks("python", "# Runs as it is."))
def test_an_example_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    command = [sys.executable, "-W", "always::ResourceWarning", "example.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "ResourceWarning" not in done.stderr


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_toml_example_parses(text):
    assert tomllib.loads(text)


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")), ids=lambda page: page.stem)
def test_links_into_the_manual_lead_somewhere(page):
    """`make docs` checks those inside it."""
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in ROOT.glob("docs/*.md") if f"docs/{page.name}" not in readme] == []


@pytest.mark.parametrize("module", ["inferd.sdk", "inferd.sdk.plugin", "inferd.sdk.vision"])
def test_the_reference_has_every_class_and_function(module):
    """The pages of these modules pick their names one by one, to put them in a useful order."""
    pages = "".join(page.read_text() for page in ROOT.glob("docs/reference/*.md"))
    listed = set(re.findall(r"^::: (\S+)", pages, re.MULTILINE))
    names = {each.rpartition(".")[2] for each in listed}
    module = importlib.import_module(module)
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.isclass(value) or inspect.isfunction(value):
            assert name in names or value.__module__ in listed, name


def test_the_settings_reference_is_current():
    text = PAGE.read_text()
    assert text == with_current_tables(text), "run: python -m tests.support.reference"
