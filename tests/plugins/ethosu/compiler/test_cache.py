import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest

from inferd.plugins.ethosu.compiler import NpuCodegen, Vela
from inferd.plugins.ethosu.compiler.cache import Cache
from inferd.sdk import Service
from inferd.sdk.npu import VelaSettings
from tests.plugins.ethosu.compiler.models import chain

U55 = "ethos-u55-128"
FILES = {"model": bytes(1000)}
LIMIT = 3500  # three entries of FILES


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def service(folder):
    options = {"options": {"cache_size": 40_000}}
    with Service(config={"cache_dir": folder, "engines": {"npu-codegen": options}}) as service:
        yield service


@pytest.fixture
def entries(folder):
    """Lists the service's cache, which starts empty."""
    for entry in folder.glob("*/*"):
        entry.unlink()
    return lambda: list(folder.glob("*/*"))


def test_only_the_same_request_is_served_from_the_cache(codegen, entries, tmp_path):
    model, other = (chain(tmp_path / "m.tflite", seed=seed).read_bytes() for seed in (0, 1))
    first = codegen.compile(model, U55)
    again = codegen.compile(model, U55, VelaSettings(optimise="Performance"))
    assert (first.cached, again.cached) == (False, True)
    assert (again.model, again.report, again.debug) == (first.model, first.report, first.debug)
    for request in [(other, U55), (model, "ethos-u55-64"), (model, U55, {"optimise": "Size"})]:
        assert not codegen.compile(*request).cached
    assert len(entries()) == 4


def test_another_version_of_vela_compiles_again(tmp_path):
    model, options = chain(tmp_path / "m.tflite").read_bytes(), NpuCodegen.Options()
    context = SimpleNamespace(find=lambda *_: Vela(), cache_dir=tmp_path, options=options)
    Vela.init()
    for version, cached in (("5.2.0", False), ("5.2.0", True), ("5.2.1", False)):
        with mock.patch.object(Vela, "init", return_value={"ethos-u-vela": version}):
            (engine := NpuCodegen()).load(context)
            assert (
                engine._compile(U55, {"check": False}, math.inf, bulk=model, caller=0)[1] is cached
            )


def test_a_damaged_entry_is_rebuilt(codegen, entries, tmp_path):
    codegen.compile(chain(tmp_path / "m.tflite", seed=1).read_bytes(), U55)
    (stranger,) = entries()
    model = chain(tmp_path / "m.tflite").read_bytes()
    expected = codegen.compile(model, U55).model
    (entry,) = set(entries()) - {stranger}
    whole = entry.read_bytes()
    flipped = whole[:500] + bytes([whole[500] ^ 1]) + whole[501:]
    for damaged in (b"", whole[:-1], flipped, bytes(len(whole)), stranger.read_bytes()):
        entry.write_bytes(damaged)
        done = codegen.compile(model, U55)
        assert (done.cached, done.model) == (False, expected)
        assert codegen.compile(model, U55).cached


def test_the_engine_keeps_to_cache_size(codegen, entries, tmp_path):
    for seed in range(6):
        codegen.compile(chain(tmp_path / "m.tflite", depth=32, seed=seed).read_bytes(), U55)
        assert 0 < sum(entry.stat().st_size for entry in entries()) <= 40_000
    assert len(entries()) < 6


def test_the_least_recently_used_goes_first(tmp_path):
    cache = Cache(tmp_path, LIMIT)
    for age, key in enumerate("abc"):
        cache.put(key, FILES)
        os.utime(tmp_path / key, (age, age))
    assert cache.get("a") == FILES
    cache.put("d", FILES)
    assert sorted(os.listdir(tmp_path)) == ["a", "c", "d"]  # noqa: PTH208


def test_an_entry_above_the_limit_evicts_nothing(tmp_path):
    cache = Cache(tmp_path, LIMIT)
    cache.put("small", FILES)
    cache.put("large", {"model": bytes(LIMIT)})
    assert (cache.get("small"), cache.get("large")) == (FILES, None)


def test_the_draft_of_a_killed_worker_ages_out(tmp_path):
    draft = tmp_path / "tmp1234.part"
    draft.write_bytes(bytes(3000))
    Cache(tmp_path, LIMIT).put("a", FILES)
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]


def test_a_failed_write_leaves_nothing_and_fails_nothing(tmp_path, caplog):
    (tmp_path / "a").mkdir()
    cache = Cache(tmp_path, 2**20)
    cache.put("a", FILES)
    assert cache.get("a") is None
    assert list(tmp_path.iterdir()) == [tmp_path / "a"]
    assert "cannot write to the cache" in caplog.text
