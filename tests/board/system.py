"""A small Debian 12 for arm64. Packages are only unpacked, so building it runs no Arm code."""

import io
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

# Debian 12's default kernel, 6.1, has neither udmabuf nor a DMA heap. This one has udmabuf, and
# boots from NVMe without an initramfs.
KERNEL = "linux-image-6.12-cloud-arm64"
PACKAGES = """
    ?essential apt gstreamer1.0-tools kmod libgstreamer-plugins-base1.0-0 libmsgpackc2 mount passwd
    python3 systemd systemd-sysv
""".split()  # noqa: SIM905

FILES = {
    "etc/fstab": "tmpfs /tmp tmpfs size=32M 0 0\n",
    "etc/hostname": "board\n",
    "etc/machine-id": "0123456789abcdef0123456789abcdef\n",
    "etc/systemd/system/agent.service": """
[Unit]
Before=inferd.service

[Service]
ExecStartPre=insmod /usr/lib/virtio_blk.ko.xz
ExecStartPre=mount /dev/vda /srv
ExecStartPre=sh -e /srv/boot.sh
ExecStart=python3 /srv/agent.py
TimeoutStartSec=infinity
OOMPolicy=continue
""",
}
LINKS = {
    "etc/systemd/system/multi-user.target.wants/agent.service": "../agent.service",
    "etc/systemd/system/getty.target": "/dev/null",
}


def run(*command, **how):
    subprocess.run(list(map(str, command)), check=True, **how)


def make_disk(folder, disk, size):
    disk.write_bytes(b"")
    run(
        "mke2fs",
        "-q",
        "-t",
        "ext4",
        "-b",
        4096,
        "-E",
        "lazy_itable_init=0",
        "-d",
        folder,
        disk,
        size,
    )


def build(kernel, disk):
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch) / "root"
        _unpack(root)
        _register(root)
        _configure(root)
        _take_kernel(Path(scratch), kernel, root)
        make_disk(root, disk, "3G")


def _unpack(root):
    query = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirror = subprocess.check_output(query, text=True).split()[0]
    for name in ("bin", "lib", "sbin"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    options = ["--variant=extract", "--architectures=arm64", "--skip=check/empty,check/qemu"]
    options += [f"--include={name}" for name in PACKAGES]
    options.append('--extract-hook=cp "$1"/var/cache/apt/archives/*.deb "$1"/..')
    run("mmdebstrap", *options, "bookworm", root, mirror)


def _register(root):
    """Tell dpkg what was unpacked, so that it checks the dependencies and files of what comes."""
    database, status = root / "var/lib/dpkg", []
    (database / "info").mkdir(parents=True, exist_ok=True)
    (database / "info/format").write_text("1\n")
    for package in sorted(root.parent.glob("*.deb")):
        control = subprocess.check_output(["dpkg-deb", "--field", package], text=True)
        status.append(f"{control}Status: install ok installed\n")
        name = package.name.partition("_")[0] + ":arm64" * ("Multi-Arch: same" in control)
        content = subprocess.check_output(["dpkg-deb", "--fsys-tarfile", package])
        with tarfile.open(fileobj=io.BytesIO(content)) as archive:
            paths = [path.removeprefix(".") or "/." for path in archive.getnames()]
        (database / f"info/{name}.list").write_text("".join(f"{path}\n" for path in paths))
        package.unlink()
    (database / "status").write_text("\n".join(status))


def _configure(root):
    """What the packages' own scripts would have done, as far as the checks need it."""
    for name in ("passwd", "group"):
        shutil.copy(root / f"usr/share/base-passwd/{name}.master", root / "etc" / name)
    for name, text in FILES.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    for name, target in LINKS.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).symlink_to(target)
    for name in ("opt", "srv"):
        (root / name).mkdir(exist_ok=True)
    # Bytecode is the same on every machine.
    run("/usr/bin/python3.11", "-m", "compileall", "-q", "-s", root, "-p", "/", root / "usr/lib")


def _take_kernel(scratch, kernel, root):
    needs = subprocess.check_output(["apt-cache", "depends", f"{KERNEL}:arm64"], text=True)
    package = next(line.split()[1] for line in needs.splitlines() if "Depends:" in line)
    run("apt-get", "-qq", "-o", "APT::Sandbox::User=root", "download", package, cwd=scratch)
    run("dpkg-deb", "--extract", *scratch.glob("*.deb"), scratch / "kernel")
    shutil.copy(*scratch.glob("kernel/boot/vmlinuz-*"), kernel)
    shutil.copy(*scratch.glob("kernel/**/virtio_blk.ko.xz"), root / "usr/lib")
