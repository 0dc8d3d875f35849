"""The socket folder: its lock, its permissions and what is left in it."""

import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from inferd.ipc.errors import ConfigError
from inferd.ipc.folder import SERVER_SOCKET
from inferd.runtime.config.settings import Config

SCRATCH = ".inferd-scratch"  # the suffix of a worker's temporary folder, named like its sockets

_MAX_PATH = 107  # sun_path, less its terminator
_MAX_NAME = len("w4194304-0123abcd.sock")


def worker_socket(folder: Path) -> Path:
    """Give a path that no other worker has had, even one with the same pid."""
    return folder / f"w{os.getpid()}-{os.urandom(4).hex()}.sock"


def claim(folder: Path) -> int:
    """Make the socket folder, and `lock` it."""
    longest = _MAX_PATH - _MAX_NAME - 1
    if len(bytes(folder)) > longest:
        raise ConfigError(f"{folder} is too long for socket paths: the limit is {longest} bytes")
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        fd = lock(folder)
    except BlockingIOError:
        raise ConfigError(f"another inferd service is running in {folder}") from None
    except OSError as error:
        raise ConfigError(
            f"cannot use {folder} for sockets: {error.strerror}; name another with --dir"
        ) from None
    if os.fstat(fd).st_mode & 0o022 and not _is_ours_alone(folder):
        os.close(fd)
        raise ConfigError(f"other users can write to {folder}; name a folder of its own")
    return fd


def lock(folder: Path) -> int:
    """Lock a folder of this user's until the returned descriptor is closed, or raise OSError.

    The folder itself is locked, so there is no lock file to go stale or to be deleted. That also
    keeps systemd-tmpfiles from cleaning it.
    """
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        if (owner := os.fstat(fd).st_uid) != os.geteuid():
            raise PermissionError(errno.EPERM, f"it belongs to user {owner}")
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        os.close(fd)
        if isinstance(error, BlockingIOError):
            error.strerror = "another service is using it"
        raise
    return fd


def is_claimed(folder: Path, fd: int) -> bool:
    """Say whether the folder at this path is still the one that `claim` has locked."""
    try:
        return os.path.samestat(folder.stat(), os.fstat(fd))
    except OSError:
        return False


def sweep(folder: Path, pid: int | None = None) -> None:
    """Remove what a worker that is gone has left, or else what all processes have."""
    for path in (folder / SERVER_SOCKET, *folder.glob("w*-????????.*")):
        if pid is None or path.name.startswith(f"w{pid}-"):
            if path.suffix == SCRATCH:
                shutil.rmtree(path, ignore_errors=True)
            elif path.suffix == ".sock" and path.is_socket():
                path.unlink(missing_ok=True)


def has_guests(config: Config) -> bool:
    return any(engine.allow for engine in config.engines.values())


def check_group(group: str | int | None) -> None:
    """Try giving a file to the group, which in a container even root may be unable to do."""
    if isinstance(group, int):
        with os.fdopen(os.memfd_create("inferd-group")) as file:
            try:
                os.fchown(file.fileno(), -1, group)
            except OSError as error:
                raise ConfigError(
                    f"group: the service cannot give its sockets to group {group}: "
                    f"{error.strerror}; add its user to that group"
                ) from None


def open_up(folder: Path, config: Config) -> None:
    """Let those whom the configuration admits reach the sockets, but not list them."""
    if _is_ours_alone(folder) and not _is_opened_by_systemd(folder):
        permit(folder, 0o700, 0o111, config.group, has_guests(config))


def permit(path: Path, base: int, bits: int, group: str | int | None, everyone: bool) -> None:
    """Give `bits` to the group, or to everyone, on top of the mode `base`."""
    if isinstance(group, int):
        os.chown(path, -1, group)
    path.chmod(base | bits & (0o077 if everyone else 0o070 if group is not None else 0))


@contextmanager
def private_umask() -> Iterator[None]:
    """Make a socket closed to others from the moment that it is bound."""
    before = os.umask(0o077)
    try:
        yield
    finally:
        os.umask(before)


def _is_opened_by_systemd(folder: Path) -> bool:
    """Before each command of a unit, a reload's too, systemd puts this folder's mode back.

    If its group had changed, systemd also resets that of every socket in it. So it is left as it
    is, and the sockets' own permissions decide.
    """
    managed = map(Path, filter(None, os.environ.get("RUNTIME_DIRECTORY", "").split(":")))
    is_managed = folder.resolve() in (each.resolve() for each in managed)
    return is_managed and folder.stat().st_mode & 0o033 == 0o011


def _is_ours_alone(folder: Path) -> bool:
    """A folder with anything else in it, such as a home or /tmp, keeps its permissions."""
    sticky = folder.stat().st_mode & stat.S_ISVTX
    return not sticky and all(p.is_socket() or p.suffix == SCRATCH for p in folder.iterdir())
