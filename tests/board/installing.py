"""Builds the checkout's Debian packages, and installs them on a board with the manual's commands.

`make test-board` runs this first. Each file of checks then boots a board of its own from the disk
that it leaves. The bare system is kept until its recipe changes.
"""

import hashlib
import os
import shutil
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from tests.board import machine, system
from tests.board.manual import commands
from tests.board.system import run
from tests.support import ROOT

FOLDER = ROOT / "build/emulated"
PACKAGES = FOLDER / "packages"
GUEST = Path(__file__).with_name("guest")

# What the install leaves: its disk, the system's files before it, and the status right after it.
INSTALLED = FOLDER / "install/root.img"
FILES_BEFORE = FOLDER / "install/files"
FIRST_STATUS = FOLDER / "install/status.json"


def install():
    FOLDER.mkdir(parents=True, exist_ok=True)
    bare = _bare_system()
    _build_packages()
    with disks("install", bare, writable=True) as (folder, files):
        shutil.copytree(PACKAGES, files, dirs_exist_ok=True)
    with machine.boot(folder, writable=True) as board:
        FILES_BEFORE.write_text(list_files(board))
        board.run(commands("Install the service"))
        FIRST_STATUS.write_text(board.run("inferd status --json"))
        board.run(commands("Install the C library"))
        board.run("dpkg --install gstreamer1.0-inferd_*.deb")
        board.run(commands("Admit another group"))
        board.run("systemctl stop inferd; useradd --system --groups video camera")


def list_files(board):
    return board.run("find / -xdev; find /run -name '*inferd*'")


@contextmanager
def disks(name, root=INSTALLED, *, writable=False):
    """Gives the folder for `machine.boot`, and one to fill with what the board sees as /srv."""
    folder = FOLDER / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        if writable:
            run("cp", root, folder / "root.img")
        else:
            (folder / "root.img").symlink_to(root)
            system.make_disk(scratch, folder / "state.img", "2G")
        files = shutil.copytree(GUEST, Path(scratch, "files"))
        yield folder, files
        system.make_disk(files, folder / "data.img", "2G")


def compile_programs(files):
    """Links the board's C programs with the packaged libaie."""
    with tempfile.TemporaryDirectory() as scratch:
        run("dpkg-deb", "--extract", *PACKAGES.glob("libaie_*.deb"), scratch)
        folders = f"-I{scratch}/usr/include", f"-L{scratch}/usr/lib/aarch64-linux-gnu"
        for program in GUEST.glob("*.c"):
            flags = "-Wall", "-Werror", *folders, "-laie"
            run("aarch64-linux-gnu-gcc", program, *flags, "-o", files / program.stem)


def _bare_system():
    recipe = hashlib.sha256(Path(system.__file__).read_bytes()).hexdigest()[:12]
    disk = FOLDER / f"system-{recipe}.img"
    if not disk.exists():
        for outdated in FOLDER.glob("system-*.img"):
            outdated.unlink()
        system.build(FOLDER / "kernel", draft := FOLDER / "system-draft.img")
        draft.rename(disk)
    return disk


def _build_packages():
    """An emulated core takes minutes longer to unpack the default compression."""
    quick = {"DPKG_DEB_COMPRESSOR_TYPE": "zstd", "DPKG_DEB_COMPRESSOR_LEVEL": "1"}
    run("make", "deb", "ARCH=arm64", "EXTRAS=voice,onnx,vision", cwd=ROOT, env=os.environ | quick)
    shutil.rmtree(PACKAGES, ignore_errors=True)
    PACKAGES.mkdir()
    for package in ROOT.glob(f"dist/*_{version('inferd')}_arm64.deb"):
        shutil.copy(package, PACKAGES)


if __name__ == "__main__":
    install()
