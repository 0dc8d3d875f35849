import importlib
import json
import pkgutil

import pytest
from click.testing import CliRunner

import benchmarks
from inferd.tools.cli import main
from tests.support import inferd


def test_each_ratio_is_to_a_baseline_of_the_same_run():
    done = inferd("bench", "recovery", "--quick", "--json")
    assert done.returncode == 0, done.stderr
    figures = {each["name"]: each for each in json.loads(done.stdout)["figures"]}
    figure = figures["kill to next answer"]
    assert figure["ratio"] == figure["value"] / figure["baseline"]
    assert figures["kill to callback"]["ratio"] is None


def test_every_benchmark_for_developers_can_be_imported():
    names = [each.name for each in pkgutil.iter_modules(benchmarks.__path__)]
    sections = [name for name in names if not name.startswith("_")]
    assert "voice" in sections
    for name in sections:
        assert callable(importlib.import_module(f"benchmarks.{name}").measure)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model a.onnx", "a.onnx is no .tflite file"),
        ("--model a.tflite", "LiteRT cannot load a.tflite"),
        ("--data .", "vww_96_int8.tflite is no .tflite file"),
    ],
)
def test_a_model_that_cannot_be_measured_is_named(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("INFERD_TEST_DATA", raising=False)  # which may be a relative path
    monkeypatch.setenv("INFERD_LOG", "info")  # which the command would set for good
    for name in ("a.onnx", "a.tflite"):
        (tmp_path / name).write_text("no model")
    assert message in CliRunner().invoke(main, ["bench", "calls", *arguments.split()]).output
