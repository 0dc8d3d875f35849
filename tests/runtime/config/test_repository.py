from pathlib import Path

import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.runtime.config.repository import earlier
from inferd.sdk import ConfigError


def engines(root, files, inside=""):
    for name in files.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    found = load(ConfigSource.of(None, {}, [str(root / inside)])).engines
    return {name: str(Path(e.model).relative_to(root)) for name, e in found.items() if e.model}


def test_a_repository_gives_the_highest_version_of_each_model(tmp_path):
    files = """relu/9/model.onnx relu/10/model.onnx relu/config.pbtxt relu/old/model.onnx
        v1.2/1/any.tflite big/1/model.onnx/model.onnx loose.ort notes/read.me .git/1/model.onnx
        both/1/model.onnx both/1/extra.onnx"""
    assert engines(tmp_path, files) == {
        "relu": "relu/10/model.onnx",
        "v1.2": "v1.2/1/any.tflite",
        "big": "big/1/model.onnx/model.onnx",
        "both": "both/1/model.onnx",
        "loose": "loose.ort",
    }
    assert engines(tmp_path, "", "relu") == {"relu": "relu/10/model.onnx"}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ("a/1/model.onnx a/2/model.plan", "holds no .* none as NAME/VERSION/FILE"),
        ("a/1/model.onnx a/1/model.tflite", "would both be the engine 'a'"),
    ],
)
def test_no_other_model_stands_in_for_the_one_that_is_meant(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        engines(tmp_path, files)


def test_the_paths_of_named_models_start_at_the_configuration(tmp_path):
    (tmp_path / "c.toml").write_text('engines.a = { plugin = "p", models = { b = "m/b.onnx" } }')
    config = load(ConfigSource.of(str(tmp_path / "c.toml"), {}, []))
    assert config.engines["a"].models == {"b": str(tmp_path / "m/b.onnx")}


def from_model_path(root, **settings):
    table = {"model_path": ["models"], **settings}
    found = load(ConfigSource(str(root), table=table)).engines
    return {name: Path(e.model).name for name, e in found.items() if e.model}


def test_model_path_may_be_empty_but_not_missing(tmp_path):
    with pytest.raises(ConfigError, match=r"model_path: .*/models is not a folder"):
        from_model_path(tmp_path)
    (tmp_path / "models").mkdir()
    assert from_model_path(tmp_path) == {}


def test_a_file_of_model_path_gets_an_engine_unless_a_table_names_it(tmp_path):
    engines(tmp_path, "models/a.onnx models/b.onnx models/c.onnx models/d/1/model.onnx", "models")
    tables = {"x": {"model": "models/b.onnx", "models": {"part": "models/../models/c.onnx"}}}
    expected = {"a": "a.onnx", "x": "b.onnx", "d": "model.onnx"}
    assert from_model_path(tmp_path, engines=tables) == expected
    with pytest.raises(ConfigError, match="would both be the engine 'a'"):
        from_model_path(tmp_path, engines={"a": {"model": "other.onnx"}})


def test_only_a_repositorys_own_engine_turns_to_its_earlier_version(tmp_path):
    engines(tmp_path, "yard/1/birds.onnx yard/2/people.onnx")
    paths, model = [str(tmp_path)], str(tmp_path / "yard/2/people.onnx")
    assert earlier(paths, "yard", model) == str(tmp_path / "yard/1/birds.onnx")
    assert earlier(paths, "people", model) is None
