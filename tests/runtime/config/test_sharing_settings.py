"""Which settings keep an engine out of a shared worker."""

import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.sdk import ConfigError


def read(first, second, **settings):
    engines = {"a": first, "b": second}
    tables = {n: {"model": "m.tflite", "process": "p", **each} for n, each in engines.items()}
    return load(ConfigSource.of(None, {"engines": tables, **settings}, []))


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ({"allow": [1234]}, "`allow` is not that of engine 'a'"),
        ({"nice": 5}, "`nice` is not that of engine 'a'"),
        ({"cpus": [0]}, "`cpus` is not that of engine 'a'"),
        ({"trust_named_segments": True}, "lets a client kill"),
        ({"workers": 2}, "`workers`"),
        ({"exclusive": True}, "`exclusive`"),
        ({"memory_limit": "9 MiB"}, "`memory_limit`"),
        ({"plugin": "mine"}, "'mine' is not built in"),
        ({"plugin": "npu-codegen"}, "forks"),
        ({"delegate": "libvendor.so"}, "`delegate` is a library"),
    ],
)
def test_an_engine_that_cannot_share_safely_is_refused_with_the_reason(table, reason):
    with pytest.raises(ConfigError, match=f"engines.b.process: it cannot share 'p': .*{reason}"):
        read({}, table)


def test_engines_that_agree_count_as_one_worker():
    both = ({"allow": users, "preload": True} for users in ([1, 2], [2, 1]))
    assert read(*both, max_workers=1).engines["b"].process == "p"


def test_models_on_the_command_line_join_a_process_on_the_same_terms(tmp_path):
    (model := tmp_path / "m.onnx").touch()
    assert load(ConfigSource.of(None, {}, [str(model)], "p")).engines["m"].process == "p"
    table = {"engines": {"a": {"plugin": "probe", "process": "p", "allow": [1234]}}}
    with pytest.raises(ConfigError, match="`allow` is not that of engine 'a'"):
        load(ConfigSource.of(None, table, [str(model)], "p"))
    with pytest.raises(ConfigError, match="printable"):
        load(ConfigSource.of(None, {}, [str(model)], ""))
