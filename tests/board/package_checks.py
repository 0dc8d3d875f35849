"""The life of the Debian packages under a live systemd. Each check goes on from the one before."""

import json
import re
import shutil
import tempfile
import zlib
from pathlib import Path

import pytest
from PIL import Image

from tests.board import cases, installing, machine
from tests.board.machine import PYTHON
from tests.board.manual import commands
from tests.board.system import run

ANSWER = f"{PYTHON} answer.py sums"
WIDTH, HEIGHT = 400, 200

# What dpkg, apt, passwd and systemd keep for themselves.
THE_SYSTEMS_OWN = re.compile(r"/var/(cache|log)/|/var/lib/(apt|dpkg|systemd)/|/etc/\w+-$")


@pytest.fixture(scope="module")
def board(data):
    with installing.disks("package", writable=True) as (folder, files):
        answer = cases.write_sums(files / "sums.onnx", megabytes=1, seed=0)
        (files / "expected").write_text(str(zlib.crc32(answer)))
        shutil.copy(data / "public/vision/coco_ssd_mobilenet_v1.tflite", files / "ssd.tflite")
        with Image.open(data / "public/vision/cats_and_dogs.jpg") as photo:
            (files / "frame.rgb").write_bytes(photo.resize((WIDTH, HEIGHT)).tobytes())
        things = cases.table("things", plugin="object-detection", model="/srv/ssd.tflite")
        (files / "things.toml").write_text(things)
        write_next_release(files)
    with machine.boot(folder, writable=True) as board:
        yield board


def write_next_release(folder):
    """The service's package with a higher version, and another default configuration."""
    with tempfile.TemporaryDirectory() as scratch:
        run("dpkg-deb", "--raw-extract", *installing.PACKAGES.glob("inferd_*.deb"), scratch)
        control = Path(scratch, "DEBIAN/control")
        config = Path(scratch, "usr/share/inferd/inferd.toml")
        control.write_text(re.sub(r"(?m)^Version: .*", r"\g<0>+next", control.read_text()))
        config.write_text(config.read_text() + "# The next release says more.\n")
        Path(scratch).chmod(0o755)
        run("dpkg-deb", "--build", "-Znone", scratch, folder)


def test_installing_starts_the_service_with_no_model():
    status = json.loads(installing.FIRST_STATUS.read_text())
    assert status["healthy"]
    assert [name for name, each in status["engines"].items() if each["sha256"]] == []


def test_a_file_in_the_folder_of_models_is_served_after_a_reload(board):
    assert board.unit("ActiveState") == "active"
    board.run("cp sums.onnx /etc/inferd/models/; systemctl reload inferd")
    assert board.run(ANSWER) == board.run("cat expected")


def test_the_gstreamer_element_finds_the_cats_in_a_frame(board):
    board.run("cat things.toml >> /etc/inferd/inferd.toml; systemctl reload inferd")
    source = f"filesrc location=frame.rgb blocksize={WIDTH * HEIGHT * 3}"
    caps = f"video/x-raw,format=RGB,width={WIDTH},height={HEIGHT},framerate=1/1"
    line = f"{source} ! {caps} ! inferd engine=things timeout=300 ! fakesink"
    messages = board.run(f"GST_REGISTRY=/tmp/registry gst-launch-1.0 -m {line}").replace("\\", "")
    assert re.findall(r'"label":"(\w+)"', messages)[:2] == ["cat", "cat"], messages


def test_an_upgrade_keeps_the_configuration_and_the_store(board):
    """The model's file is spoilt first, so only the store can still answer."""
    config, pid = board.run("cat /etc/inferd/inferd.toml"), board.unit("MainPID")
    board.run("truncate -s 999 /etc/inferd/models/sums.onnx")
    board.run(commands("Install the service"))
    assert board.run("dpkg-query --show inferd").endswith("+next")
    assert board.unit("MainPID") not in ("0", pid)
    assert board.run("cat /etc/inferd/inferd.toml") == config
    assert board.run(ANSWER) == board.run("cat expected")


def test_a_purge_leaves_nothing(board):
    board.run(commands("Remove the service"))
    board.run("dpkg --purge libaie gstreamer1.0-inferd")
    before, after = installing.FILES_BEFORE.read_text(), installing.list_files(board)
    left = {*after.splitlines()} - {*before.splitlines()}
    assert [path for path in left if "inferd" in path or not THE_SYSTEMS_OWN.match(path)] == []
    assert "inferd" not in board.run("cat /etc/passwd /etc/group")
    assert [board.unit("LoadState"), board.unit("ActiveState")] == ["not-found", "inactive"]
