"""The last good version outlives a restart, and the status tells the truth about it."""

import os
import shutil
import signal
import subprocess
from contextlib import contextmanager

import numpy as np
import psutil
import pytest

from inferd.sdk import Client, ConfigError, LoadFailed, Service
from tests.support import inferd, wait_until, worker_pid
from tests.support.rig import Listening, engine_status
from tests.support.served import serve, socket_folder, write_config
from tests.support.tflite import add_constant

ZEROS = np.zeros((1, 4), "float32")


class Device:
    """A model, a configuration and a folder for the state, as a unit would give them."""

    def __init__(self, folder):
        self.model, self.file = add_constant(folder / "add.tflite", 1), folder / "inferd.toml"
        self.state = folder / "state"
        self.configure()

    def configure(self, **engine):
        write_config(self.file, {"engines": {"add": {"model": self.model.name, **engine}}})

    @contextmanager
    def boot(self):
        with Service(config=self.file) as service, Listening(service.dir) as client:
            yield client

    def stored(self):
        (copy,) = self.state.rglob("add.tflite")
        return copy


def added(client, engine="add"):
    with client.prepare(engine) as session:
        return session.infer(ZEROS)[0, 0]


def kill(client, pid):
    is_server = pid == client.status()["server"]["pid"]
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid))
    if is_server:  # a call that starts before the client has noticed fails with ServiceDead
        wait_until(lambda: client.next_event().scope == "server")


def overwrite(path, data):
    path.chmod(0o600)
    path.write_bytes(data)


@pytest.fixture
def device(tmp_path, monkeypatch):
    """It has served version 1, and is switched off."""
    device = Device(tmp_path)
    monkeypatch.setenv("STATE_DIRECTORY", str(device.state))
    with device.boot() as client:
        assert added(client) == 1
    return device


def test_files_that_do_not_load_at_boot_give_way_to_the_last_good_ones(device, capfd):
    device.model.write_bytes(b"")
    with device.boot() as client:
        assert added(client) == 1
        shown = inferd("status", "--dir", client.dir)
        assert (shown.returncode, "present files do not load" in shown.stdout) == (3, True)
        kill(client, client.status()["server"]["pid"])
        assert (added(client), client.status()["healthy"]) == (1, False)
        add_constant(device.model, 1)
        assert (client.reload()["replaced"], client.status()["healthy"]) == ([], True)
    assert "last good version" in capfd.readouterr().err
    add_constant(device.model, 2)
    with device.boot() as client:
        assert (added(client), client.status()["healthy"]) == (2, True)
    device.configure(model="next.tflite")
    with device.boot() as client:
        assert not client.status()["healthy"]
        assert (added(client), client.status()["healthy"]) == (2, False)
    assert device.stored().read_bytes() == device.model.read_bytes()


def test_a_damaged_or_empty_configuration_gives_way_to_the_last_good_one(device):
    for text in (b"\0" * 40, b"", None):
        device.file.unlink() if text is None else device.file.write_bytes(text)
        with device.boot() as client:
            assert (added(client), client.status()["healthy"]) == (1, False)
            assert "inferd.toml" in client.status()["problem"]
            device.configure()
            assert (client.reload()["replaced"], client.status()["healthy"]) == ([], True)
    with pytest.raises(ConfigError, match="No such file"):
        Service(config=device.file.with_name("another.toml"))


def test_state_dir_is_found_in_a_file_that_is_damaged_further_down(device, monkeypatch):
    monkeypatch.delenv("STATE_DIRECTORY")
    device.file.write_text('state_dir = "state"\n[engines.ad')
    with device.boot() as client:
        assert added(client) == 1


def test_a_refused_reload_is_not_healthy_and_an_empty_one_needs_force(device):
    with device.boot() as client:
        device.model.write_bytes(b"half")
        for check_only in (True, False):
            with pytest.raises(LoadFailed):
                client.reload(check_only=check_only)
            assert engine_status(client, "add")["healthy"] == check_only
        device.file.write_text("")
        with pytest.raises(ConfigError, match="empty; --force"):
            client.reload()
        assert added(client) == 1
        assert client.reload(force=True)["removed"] == ["add"]
        assert client.status()["healthy"]
    assert [path.name for path in device.state.rglob("*") if path.is_file()] == ["record"]


def test_a_boot_with_no_change_writes_nothing(device):
    def times():
        return {each: each.stat().st_ctime_ns for each in device.state.rglob("*")}

    before = times()
    assert device.stored() in before
    for step in (added, Client.reload):
        with device.boot() as client:
            step(client)
            assert added(client) == 1
    assert times() == before


def test_a_damaged_copy_is_never_served(device, tmp_path, capfd):
    other = add_constant(tmp_path / "other.tflite", 7).read_bytes()
    overwrite(device.stored(), other)
    with device.boot() as client:
        assert (added(client), client.status()["healthy"]) == (1, True)
        overwrite(device.stored(), other)
        kill(client, worker_pid(client, "add"))
        assert added(client) == 1
    assert capfd.readouterr().err.count("add.tflite is damaged") == 2
    times = device.stored().stat()
    overwrite(device.stored(), other)
    os.utime(device.stored(), ns=(times.st_atime_ns, times.st_mtime_ns))
    device.model.write_bytes(b"")
    with device.boot() as client, pytest.raises(LoadFailed):
        added(client)


def test_a_damaged_copy_does_not_bring_back_a_withdrawn_configuration(tmp_path):
    add_constant(tmp_path / "add.tflite", 1)
    settings = {"state_dir": tmp_path / "state", "engines": {"add": {"model": "add.tflite"}}}
    file = write_config(tmp_path / "inferd.toml", settings)
    with Service(config=file) as service, Client(service.dir) as client:
        assert added(client) == 1
    good = file.read_text()
    file.write_text(good.replace("add.tflite", "other.tflite"))
    with Service(config=file) as service, Client(service.dir) as client:
        assert added(client) == 1
        file.write_text(good)
        client.reload()
        client.unload("add")
        add_constant(tmp_path / "other.tflite", 7)
        (copy,) = (tmp_path / "state").rglob("add.tflite")
        overwrite(copy, b"x")
        assert added(client) == 1


def test_a_second_service_leaves_the_store_of_the_first_alone(device, capfd):
    with device.boot() as first:
        assert added(first) == 1
        copy = device.stored()
        add_constant(device.model, 2)
        with device.boot() as second:
            assert added(second) == 2
        assert device.stored() == copy
    assert "another service is using it" in capfd.readouterr().err


@contextmanager
def on_a_small_disk(device, then):
    """Serve with a copy of the state on a disk of its own, which only that service sees."""
    if subprocess.run(["unshare", "-m", "true"], check=False, capture_output=True).returncode:
        pytest.skip("this user cannot make a mount namespace")
    (disk := device.state.with_name("disk")).mkdir(exist_ok=True)
    steps = f"""set -e; mount -t tmpfs -o size=256k none {disk}; cp -a {device.state}/. {disk}
        {then.format(disk=disk)}; STATE_DIRECTORY={disk} exec "$@" """
    prefix = ["unshare", "-m", "sh", "-c", steps, "sh"]
    with socket_folder() as folder, serve(folder, device.file, prefix) as supervisor:
        with Listening(folder) as client:
            yield client, f"/proc/{supervisor.pid}/root{disk}"
        supervisor.terminate()


def test_a_full_disk_fails_a_reload_and_loses_nothing_and_stops_no_boot(device):
    fill = "cat /dev/zero > {disk}/filler 2> /dev/null || true"
    with on_a_small_disk(device, fill) as (client, disk):
        assert added(client) == 1
        for change in (lambda: device.configure(nice=5), lambda: add_constant(device.model, 2)):
            change()
            with pytest.raises(LoadFailed, match="No space left"):
                client.reload()
        kill(client, client.status()["server"]["pid"])
        assert (added(client), client.status()["healthy"]) == (1, False)
        os.remove(f"{disk}/filler")  # noqa: PTH107
        client.reload()
        assert (added(client), client.status()["healthy"]) == (2, True)
        assert engine_status(client, "add")["sealed"] == device.model.stat().st_size
    with on_a_small_disk(device, fill) as (client, _):
        assert added(client) == 2


def test_a_disk_that_has_become_read_only_still_gives_its_last_good_version(device):
    device.model.write_bytes(b"")
    with on_a_small_disk(device, "mount -o remount,ro {disk}") as (client, _):
        assert added(client) == 1
        add_constant(device.model, 2)
        client.reload()
        assert (added(client), client.status()["healthy"]) == (2, True)


def test_a_half_copied_version_in_a_repository_does_not_remove_a_good_one(tmp_path):
    for version in "12":
        (tmp_path / "add" / version).mkdir(parents=True)
    add_constant(tmp_path / "add/1/model.tflite", 1)
    with Service([tmp_path]) as service, Client(service.dir) as client:
        assert added(client) == 1
        (tmp_path / "add/2/model.tflite.part").write_bytes(b"half")
        with pytest.raises(LoadFailed, match=r"2/model\.tflite"):
            client.reload()
        assert added(client) == 1
    (tmp_path / "add/2/model.tflite.part").rename(tmp_path / "add/2/model.tflite")
    with Service([tmp_path]) as service, Client(service.dir) as client:
        assert (added(client), client.status()["healthy"]) == (1, False)
        add_constant(tmp_path / "add/2/model.tflite", 2)
        client.reload()
        assert (added(client), client.status()["healthy"]) == (2, True)


def test_one_missing_model_does_not_stop_the_others(tmp_path):
    model, late = add_constant(tmp_path / "add.tflite", 1), tmp_path / "late.tflite"
    with Service([late, model]) as service, Client(service.dir) as client:
        assert (added(client), client.status()["healthy"]) == (1, False)
        assert "late.tflite is missing" in engine_status(client, "late")["problem"]
        shutil.copy(model, late)
        assert (added(client, "late"), client.status()["healthy"]) == (1, True)
