"""Builds the C library, once for a whole test run, and programs that use it."""

import fcntl
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import ROOT

SOURCE = ROOT / "sdk/c"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
_SANITIZERS = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

# A damaged count makes msgpack-c ask for more memory than there is, which must simply fail.
_ASAN = "allocator_may_return_null=1:max_allocation_size_mb=128:detect_leaks=1"
ENVIRONMENT = {**os.environ, "ASAN_OPTIONS": _ASAN}


def run(*command, **how):
    """The output of a command that must succeed."""
    how = {"env": ENVIRONMENT, "timeout": 100, **how}
    done = subprocess.run(list(map(str, command)), capture_output=True, check=False, **how)
    assert done.returncode == 0, (done.stdout + done.stderr).decode(errors="replace")[-6000:]
    return done.stdout


def missing(what):
    if os.environ.get("CI") == "true":
        pytest.fail(f"{what} is missing; .ci/c-toolchain installs it")
    pytest.skip(f"no C toolchain: {what} is missing; .ci/c-toolchain installs it")


def require(*tools):
    for tool in tools:
        if shutil.which(tool) is None:
            missing(tool)


def require_msgpack(compiler, env):
    """All that it takes to build the library."""
    require("cmake", "make", "pkg-config", compiler)
    names = ("msgpack", "msgpack-c")
    if all(subprocess.call(["pkg-config", "--exists", name], env=env) for name in names):
        missing(f"msgpack-c for {compiler}")


class Library:
    """The installed library. `kind` is "plain", "sanitized" or "aarch64"."""

    def __init__(self, tmp_path_factory, kind):
        base = tmp_path_factory.getbasetemp()
        self.folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"c-{kind}"
        self.folder.mkdir(exist_ok=True)
        cross = kind == "aarch64"
        self.compiler = "aarch64-linux-gnu-gcc" if cross else "gcc"
        self.flags = _SANITIZERS if kind == "sanitized" else []
        self.runner = ["qemu-aarch64"] if cross and platform.machine() != "aarch64" else []
        self.env = {**ENVIRONMENT, "PKG_CONFIG_PATH": str(self.folder / "lib/pkgconfig")}
        if cross:
            self.env["PKG_CONFIG_LIBDIR"] = "/usr/lib/aarch64-linux-gnu/pkgconfig"
        require(*self.runner)
        require_msgpack(self.compiler, self.env)
        self.once(self.folder / "lib/pkgconfig/aie.pc", lambda: self._install(kind))

    def options(self, *more):
        return run("pkg-config", "--cflags", "--libs", *more, "aie", env=self.env).decode().split()

    def program(self, source, *flags):
        """The command that runs a C file, linked with the static library."""
        binary = self.folder / Path(source).stem
        libraries = ["-l:libaie.a" if x == "-laie" else x for x in self.options("--static")]
        command = [self.compiler, "-std=c11", *WARNINGS, *self.flags, *flags, source, *libraries]
        self.once(binary, lambda: run(*command, "-o", binary))
        return [*self.runner, binary]

    def _install(self, kind):
        settings = {
            "BUILD_TYPE": "Debug" if kind == "sanitized" else "Release",
            "C_COMPILER": self.compiler,
            "C_FLAGS": " ".join(["-Werror", *self.flags]),
            "INSTALL_PREFIX": self.folder,
            "INSTALL_LIBDIR": "lib",
        }
        if self.runner:
            settings |= {"SYSTEM_NAME": "Linux", "SYSTEM_PROCESSOR": "aarch64"}
        defines = [f"-DCMAKE_{name}={value}" for name, value in settings.items()]
        defines.append(f"-DAIE_GSTREAMER={kind == 'sanitized'}")  # the one that is tested
        run("cmake", "-S", SOURCE, "-B", self.folder / "build", *defines, env=self.env)
        run("cmake", "--build", self.folder / "build", "--target", "install")

    def once(self, product, make):
        """Make a product, unless another process of this test run has."""
        with (self.folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not product.exists():
                make()
