"""Installs the checkout on the board with the manual's commands.

The system and the first install are slow, so each is kept until its recipe changes. Every run then
upgrades a copy of that disk to the present code.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.board import cases, machine, system
from tests.board.manual import commands
from tests.board.system import run
from tests.support import ROOT

GUEST = Path(__file__).with_name("guest")


def prepare(folder, data):
    """Leaves in the folder all that `machine.boot` needs."""
    with tempfile.TemporaryDirectory() as scratch:
        source, files = Path(scratch, "source"), Path(scratch, "files")
        shutil.copytree(GUEST, files)
        _make_kit(source, files)
        cases.write(data, files)
        shutil.copy(ROOT / "packaging/inferd.service", files)
        (files / "inferd.toml").write_text('group = "inferd"\n')
        system.make_disk(files, folder / "data.img", "512M")

    root = folder / "root.img"
    bare = _named(folder, "system", Path(system.__file__).read_text())
    if not bare.exists():
        system.build(folder / "kernel", root)
        root.rename(bare)
    installed = _named(folder, "installed", bare.name, commands("Install them"))
    if not installed.exists():
        run("cp", bare, root)
        with machine.boot(folder, writable=True) as board:
            board.run(commands("Install them"))
        root.rename(installed)

    run("cp", installed, root)
    with machine.boot(folder, writable=True) as board:
        for heading in ("Upgrade", "Put it on the board", "Start it with the system"):
            board.run(commands(heading))
        board.run(commands("Admit another group"))
        board.run("systemctl stop inferd; cp ten.toml /etc/inferd/inferd.toml")
        board.run("useradd --system --groups video camera")
        board.run("/opt/inferd/bin/python direct.py")


def _make_kit(source, files):
    """In a copy of the checkout, because pip and CMake leave their builds there."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=ROOT, text=True).split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    env = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for heading in ("Collect the packages", "Cross-compile it"):
        run("bash", "-ec", commands(heading), cwd=source, env=env)
    kit = shutil.move(source / "kit", files / "kit")
    prefix = Path(kit, "libaie/usr/local")
    for program in GUEST.glob("*.c"):
        flags = ["-Wall", "-Werror", f"-I{prefix}/include", f"-L{prefix}/lib", "-laie"]
        run("aarch64-linux-gnu-gcc", program, *flags, "-o", files / program.stem)


def _named(folder, stage, *ingredients):
    """The stage's disk for these ingredients. Outdated ones are deleted."""
    disk = folder / f"{stage}-{hashlib.sha256(repr(ingredients).encode()).hexdigest()[:12]}.img"
    for other in set(folder.glob(f"{stage}-*.img")) - {disk}:
        other.unlink()
    return disk
