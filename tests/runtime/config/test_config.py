import os

import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.runtime.shared import sockets
from inferd.sdk import ConfigError

TEXT = """\
plugin_path = ["."]
shared_memory = "1.5 MiB"
"heuristic::a::add" = 1

[engines.kws]
model = "models/kws.tflite"
memory_limit = 4096
allow = ["root", 7]
"heuristic::b::add" = 2
"""


def read(tmp_path, data):
    (tmp_path / "inferd.toml").write_bytes(data if isinstance(data, bytes) else data.encode())
    return load(ConfigSource.of(str(tmp_path / "inferd.toml"), {}, []))


def test_paths_start_at_the_file_and_values_are_resolved(tmp_path):
    config = read(tmp_path, TEXT)
    engine = config.engines["kws"]
    assert (config.plugin_path, engine.model) == ((str(tmp_path),), f"{tmp_path}/models/kws.tflite")
    assert (config.shared_memory, config.client_memory) == (1572864, 786432)
    assert (engine.memory_limit, engine.allow) == (4096, (0, 7))
    assert engine.heuristics == {"heuristic::a::add": 1, "heuristic::b::add": 2}


def test_a_size_that_is_pasted_with_a_non_breaking_space_reads_the_same(tmp_path):
    assert read(tmp_path, TEXT.replace("1.5 MiB", "1.5\xa0MiB")) == read(tmp_path, TEXT)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert read(tmp_path, "\ufeff" + TEXT.replace("\n", "\r\n")) == read(tmp_path, TEXT)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("plugins_path = []", "unknown key plugins_path; did you mean 'plugin_path'"),
        ("[engine.a]", "unknown key engine; did you mean 'engines'"),
        ("[engines.a]\nmodle = 'x'", "unknown key engines.a.modle; did you mean 'model'"),
        ("[engines.a]\nmodel = 'x'\nworkers = 0", "engines.a.workers: Expected `int` >= 1"),
        ("[engines.a]\nmodel = 'x'\nhang_timeout = nan", "engines.a.hang_timeout"),
        ("[engines.a]\nmodel = 'x'\nchannels = ['lan']", "engines.a.channels.*did you mean 'lane'"),
        ("[engines.a]\nmodel = 'x'\nmemory_limit = 'big'", "engines.a.memory_limit.*64 MiB"),
        ("[engines.a]\nmodel = 'x'\ncpus = [9999]", "no CPU 9999"),
        ("[engines.a]\nmodel = 'x'\nallow = ['no one']", "engines.a.allow: no such user.*no one"),
        ("[engines.a]\nmodel = 'x'\nexclusive = true\nworkers = 2", "exclusive engine has one"),
        ("[engines.a]\nsession_options.session.x = 1", "session_options.*a dot in quotes"),
        ("[engines.a]\nworkers = 1", "engines.a: it needs a model or a plugin"),
        ('[engines."a\\nb"]\nmodel = "x"', "printable"),
        ("[[engines]]\nmodel = 'x'", "engines: Expected `object`"),
        ("engines.a = 3", "engines.a: Expected `object`"),
        ("max_clients = 99999999999999999999", "exceeds 64 bits"),
        ("shared_memory = '99999999999 TB'", "exceeds 64 bits"),
        ('engines.a.model = "a\\u0000"', "engines.a.model: .* has a NUL"),
        ('engines.a = {model = "a", models.b = "\\u0000"}', "engines.a.models.b: .* has a NUL"),
        ('state_dir = "\\u0000"', "state_dir: .* has a NUL"),
        ("group = 'no such group'", "there is no group"),
        ("plugin_path = ['missing']", "missing is not a folder"),
        ("max_workers = 1\nengines.a = {model = 'x', preload = true, workers = 2}", "max_workers"),
        ("a = \n", "not valid TOML.*line 1"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        ("#" * 2**21, "longer than the limit"),
    ],
    ids=lambda each: ascii(each)[-24:],
)
def test_a_mistake_is_refused_with_the_file_and_the_key(tmp_path, text, message):
    with pytest.raises(ConfigError, match=rf"^{tmp_path}/inferd.toml: .*{message}"):
        read(tmp_path, text)


def test_a_folder_gives_an_engine_for_each_model(tmp_path):
    for name in ("a.tflite", "B.ONNX", "._a.tflite", "notes.txt"):
        (tmp_path / name).touch()
    engines = load(ConfigSource.of(None, {}, [str(tmp_path)])).engines
    assert {name for name, engine in engines.items() if engine.model} == {"a", "B"}
    (tmp_path / "a.onnx").touch()
    with pytest.raises(ConfigError, match="would both be the engine 'a'"):
        load(ConfigSource.of(None, {}, [str(tmp_path)]))


def test_a_folder_with_other_files_keeps_them_and_its_permissions(tmp_path_factory):
    folder = tmp_path_factory.mktemp("f")
    (folder / "server.sock").write_text("not a socket")
    folder.chmod(0o755)
    os.close(sockets.claim(folder))
    sockets.open_up(folder, load(ConfigSource.of(None, {}, [])))
    sockets.sweep(folder)
    assert (folder.stat().st_mode & 0o777, len(list(folder.iterdir()))) == (0o755, 1)
    folder.chmod(0o777)
    with pytest.raises(ConfigError, match="other users can write"):
        sockets.claim(folder)
    with pytest.raises(ConfigError, match="too long"):
        sockets.claim(folder / ("x" * 99))


def test_a_folder_that_cannot_be_examined_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="xxx: File name too long"):
        read(tmp_path, f"plugin_path = ['{'x' * 300}']")
