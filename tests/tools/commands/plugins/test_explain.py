import json

import pytest
from click.testing import CliRunner

from inferd.sdk import InvalidInput, Service
from inferd.tools.commands.plugins import explain
from tests.support import inferd
from tests.support.tflite import add_constant


@pytest.fixture
def model(tmp_path):
    return add_constant(tmp_path / "add.tflite")


def test_a_heuristic_of_the_service_applies_to_a_model_file(model):
    config = model.with_name("inferd.toml")
    config.write_text('"heuristic::litert::add" = 3')
    ended = inferd("plugins", "explain", model, "--config", config)
    lines = [" ".join(line.split()) for line in ended.stdout.splitlines()]
    assert lines[0] == "add.tflite: tflite on cpu, 1 operator, in one piece"
    scores = "litert-reference 10, litert 3 (by heuristic::litert::add)"
    assert lines[-1] == f"0 ADD nc litert-reference {scores} y"


def test_an_engine_of_the_running_service_is_explained(model):
    with Service([model]) as service:
        ended = inferd("plugins", "explain", "add", "--dir", service.dir, "--json")
    (operator,) = json.loads(ended.stdout)["operators"]
    assert (operator["operator"], operator["backend"]) == ("ADD", "litert")


def test_a_model_that_does_not_load_is_an_error(model):
    model.write_text("not a model")
    ended = inferd("plugins", "explain", model)
    assert ended.returncode == 1
    (line,) = ended.stderr.splitlines()
    assert "it is not a TFLite model" in line


def test_a_manifest_is_not_taken_for_a_model(tmp_path):
    (manifest := tmp_path / "word.json").write_text('{"model": "word.tflite"}')
    with pytest.raises(InvalidInput, match="is a manifest; explain the model file that it names"):
        CliRunner().invoke(explain.command, [str(manifest)], catch_exceptions=False)
