"""An update that is cut at any step leaves the old version or the new one, whole."""

import itertools
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from inferd.runtime.config.reading import ConfigSource, load
from inferd.runtime.store import record
from inferd.runtime.store.store import Store
from inferd.sdk import Client, ServiceDead
from tests.support import wait_until
from tests.support.plugins import algorithm
from tests.support.served import socket_folder, write_config

PLUGIN = """
    def load(self, context):
        self.parts = [int(context.model.read_text()), context.options["number"], {}]
    def sync_process(self, request): return Response(request.encode(self.parts))
"""


def install(folder, number):
    (folder / "model").write_text(str(number))
    (folder / "a.py").write_text(algorithm("a", body=PLUGIN.format(number)))
    engine = {"plugin": "a", "model": "model", "options": {"number": number}, "channels": ["lane"]}
    write_config(folder / "inferd.toml", {"plugin_path": ["."], "engines": {"a": engine}})


@contextmanager
def booted(folder):
    command = [sys.executable, "-P", Path(__file__).with_name("cutting.py")]
    env = {**os.environ, "STATE_DIRECTORY": str(folder / "state"), "INFERD_LOG": "critical"}
    with socket_folder() as sockets:
        command += ["--dir", sockets, "--config", folder / "inferd.toml"]
        with psutil.Popen(command, env=env) as supervisor:
            try:
                wait_until((sockets / "server.sock").exists)
                with Client(sockets) as client:
                    yield client, client.prepare("a", channel="lane").infer(0)
            finally:
                if supervisor.poll() is None:
                    supervisor.terminate()


@pytest.fixture
def folder():
    """A short path has fewer folders to sync, and so fewer steps."""
    with socket_folder() as inside:
        yield inside.parent


def test_each_restart_serves_the_old_version_or_the_new_from_the_store_alone(folder):
    """Each boot shows what the last cut has left, and then takes an update that is cut later."""
    fuse, journal, outcomes = folder / "fuse", folder / "journal", []
    install(folder, old := 0)
    for cut in itertools.count(1):
        with booted(folder) as (client, parts):
            assert parts in ([old] * 3, [cut - 1] * 3)
            outcomes.append("old" if parts[0] == old else "new")
            old = parts[0]
            install(folder, cut)
            (folder / "synced").write_text("")
            fuse.write_text(str(cut))
            try:
                client.reload()
                break
            except ServiceDead:
                pass
        for name in ("fuse", "journal", "model", "a.py", "inferd.toml"):
            (folder / name).unlink()
    assert outcomes == sorted(outcomes, reverse=True) and {*outcomes[1:]} == {"old", "new"}

    # A kill loses nothing that the kernel has cached, and a power cut does. So check the order too.
    store, steps = folder / "state/inferd-store", journal.read_text().splitlines()
    (version,) = store.glob("versions/*")
    commit = steps.index(f"os.rename {store}/record")
    needed = (*version.rglob("*"), version, version.parent, store / "record.draft")
    assert {f"sync {each}" for each in needed} <= {*steps[:commit]}
    originals = folder, folder / "model", folder / "a.py", folder / "inferd.toml"
    assert {*map(str, originals)} <= {*(folder / "synced").read_text().splitlines()}
    assert steps[commit + 1] == f"sync {store}"
    assert {step.split()[0] for step in steps[commit + 2 :]} == {"shutil.rmtree"}
    assert f"write {store}/record.draft" in steps[:commit]


def test_a_record_is_known_by_its_checksum_and_its_format(tmp_path, monkeypatch):
    store, source = Store(str(tmp_path)), ConfigSource.of(None, {}, [])
    written = record.Record(source, load(source), {})
    record.write(store, written)
    assert record.read(store) == written
    good = (tmp_path / "record").read_bytes()
    for bad in (b"", good[:-1], good.replace(b"store 1", b"store 3"), good[:99] + bytes(4096)):
        (tmp_path / "record").write_bytes(bad)
        with pytest.raises(record.Damaged):
            record.read(store)
    with monkeypatch.context() as later:
        later.setattr(record, "FORMAT", record.FORMAT + 1)
        record.write(store, written)
    with pytest.raises(record.TooNew):
        record.read(store)
