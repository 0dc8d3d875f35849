"""Namespaces, and what systemd does around the service."""

import os
import subprocess
import tempfile

import pytest

from inferd.sdk import Client, Service
from tests.support import ROOT, wait_until
from tests.support.rig import config, script
from tests.support.served import serve, socket_folder, write_config

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs namespaces and other users")

UNIT = (ROOT / "packaging/inferd.service").read_text().splitlines()


def in_unit(key):
    return " ".join(line.partition("=")[2] for line in UNIT if line.startswith(f"{key}="))


def test_a_private_service_starts_with_a_long_tmpdir(tmp_path, monkeypatch, channel):
    (deep := tmp_path / ("d" * 120)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    monkeypatch.setattr(tempfile, "tempdir", None)
    with Service(config=config(rig={})) as service, Client(service.dir) as client:
        assert client.prepare("rig", channel=channel).infer("echo", 1) == 1
    assert not service.dir.exists()


@as_root
def test_a_dead_client_outside_the_services_pid_namespace_is_released(tmp_path):
    apart = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*apart, "true"], check=False, capture_output=True).returncode:
        pytest.skip("this user cannot make a pid namespace")
    if tuple(map(int, os.uname().release.split(".")[:2])) < (6, 5):
        pytest.skip("this kernel has no SO_PEERPIDFD")
    # The fork is libc's, as a C library's would be, so no hook of Python's closes anything.
    code = """
import ctypes
session = Client(dir).prepare("rig")
result = session.process(encode("fill", 100_000, 1))
if ctypes.PyDLL(None).fork():
    print("forked")
os.read(0, 1)
os._exit(0)
"""
    file = write_config(tmp_path / "inferd.toml", config(rig={}))
    with socket_folder() as folder, serve(folder, file, prefix=apart) as outer:
        try:
            with Client(folder) as observer, script(code, folder) as doomed:
                assert doomed.stdout.readline() == "forked\n"
                assert observer.status()["buffers"]["reserved"]
                doomed.kill()
                wait_until(lambda: not observer.status()["buffers"]["reserved"], 10)
        finally:
            outer.kill()  # unshare ignores SIGTERM while it waits


@as_root
def test_systemd_finds_nothing_to_reset_in_the_socket_folder(tmp_path):
    member = """
import inferd.ipc.zeromq
os.setgroups(list(map(int, sys.argv[2:])))
os.setgid(54321)
os.setuid(54321)
try:
    print(Client(dir).prepare("rig").infer("echo", "served"))
except AccessDenied:
    print("denied")
"""
    file = write_config(tmp_path / "inferd.toml", config({"group": 54320}, rig={"preload": True}))
    mode = int(in_unit("RuntimeDirectoryMode"), 8)
    with socket_folder() as folder:
        folder.mkdir(mode)
        folder.chmod(mode)
        env = {**os.environ, "RUNTIME_DIRECTORY": str(folder)}
        with serve(folder, file, env=env), Client(folder) as client:
            client.prepare("rig").close()
            # As before each command of a unit: the mode, and every owner if the folder's differs.
            folder.chmod(mode)
            if folder.stat().st_gid != os.getgid():
                for path in (folder, *folder.iterdir()):
                    os.chown(path, -1, os.getgid())
            for groups, outcome in (([54320], "served\n"), ([], "denied\n")):
                with script(member, folder, *groups) as child:
                    assert child.stdout.read() == outcome


def test_the_unit_keeps_its_folder_and_waits_for_the_drivers_of_its_devices():
    assert in_unit("RuntimeDirectoryPreserve") == "yes"
    modules = {"char-accel": "drm", "char-ethosu": "ethosu"}
    for device in in_unit("DeviceAllow").split()[::2]:
        for key in ("Wants", "After"):
            assert f"modprobe@{modules[device]}.service" in in_unit(key).split()
