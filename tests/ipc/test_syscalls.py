"""The stand-ins for what conda's Python lacks. CI also runs the service on that Python."""

import errno
import fcntl
import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

from inferd.ipc import syscalls


def test_the_numbers_are_pythons_own():
    for module, names in syscalls._NAMES.items():
        numbers = {name: value for name, value in names.items() if isinstance(value, int)}
        assert {name: getattr(module, name) for name in numbers} == numbers


def test_a_memfd_has_its_name_and_flags():
    with os.fdopen(syscalls._memfd_create("größe")) as plain:
        assert "größe" in Path(f"/proc/self/fd/{plain.fileno()}").readlink().name
        assert not os.get_inheritable(plain.fileno())
        assert fcntl.fcntl(plain, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SEAL
    with os.fdopen(syscalls._memfd_create("it", os.MFD_ALLOW_SEALING)) as open_to_seals:
        assert not fcntl.fcntl(open_to_seals, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SEAL
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        syscalls._memfd_create("x" * 300)


def test_a_pidfd_is_readable_once_its_process_has_ended():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        fd = syscalls._pidfd_open(child.pid)
        assert not select.select([fd], [], [], 0)[0]
    assert select.select([fd], [], [], 0)[0]
    os.close(fd)
    with pytest.raises(ProcessLookupError):
        syscalls._pidfd_open(child.pid)


def test_a_client_imports_posix_ipc_only_for_a_named_segment():
    code = "import sys; from inferd.sdk import Client; sys.exit('posix_ipc' in sys.modules)"
    assert subprocess.run([sys.executable, "-P", "-c", code], check=False).returncode == 0
