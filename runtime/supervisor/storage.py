"""Finding and locking the service's stores, and the configuration that it starts with."""

import os
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from inferd.ipc.errors import ConfigError
from inferd.runtime.config import reading
from inferd.runtime.config.settings import Config
from inferd.runtime.shared import sockets
from inferd.runtime.shared.log import log
from inferd.runtime.store import record
from inferd.runtime.store.store import Store, sync

NAME = "inferd-store"
OVERRIDE = "INFERD_STATE_DIR"  # goes before the setting; if it is empty, nothing lasts


def state_dir(source: reading.ConfigSource, config: Config | None, private: bool) -> str | None:
    """A script's private service with no configuration file is not the one that a unit is for."""
    if OVERRIDE in os.environ:
        return os.environ.pop(OVERRIDE) or None
    of_unit = os.environ.get("STATE_DIRECTORY", "").partition(":")[0]
    named = config.state_dir if config else _salvage(source)
    return named or (of_unit if source.file or not private else None) or None


def open_lasting(folder: str) -> tuple[Store | None, record.Record | None]:
    """Lock the store in `state_dir` until this process ends, and read its record."""
    root = Path(folder, NAME).absolute()
    store = Store(str(root), lasting=True)
    try:
        if not root.exists():
            missing = [each for each in (root, *root.parents) if not each.exists()]
            root.mkdir(0o700, parents=True)
            for each in missing:
                sync(each.parent)
        sockets.lock(root)
        return store, record.read(store)
    except record.Damaged as error:
        log.error("the store in %s is damaged, and starts afresh: %s", folder, error)
        return store, None
    except (OSError, record.TooNew) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        log.warning("no version will outlive a restart, as %s cannot be used: %s", root, reason)
        return None, None


@contextmanager
def temporary(socket_folder: Path) -> Iterator[Store]:
    """Make the store for what cannot go in `state_dir`, in the largest place that takes it."""
    places = [Path(os.environ.get("TMPDIR") or "/tmp").absolute(), Path("/dev/shm"), socket_folder]
    places = [each for each in places if os.access(each, os.W_OK | os.X_OK)]
    for place in sorted(places, key=lambda each: -shutil.disk_usage(each).total):
        _remove_abandoned(place)
        if root := _make_locked(place):
            break
    else:
        raise ConfigError(f"cannot make a folder in {socket_folder} or in a temporary folder")
    try:
        yield Store(str(root))
    finally:
        shutil.rmtree(root, ignore_errors=True)


def _make_locked(place: Path) -> Path | None:
    """Another service may take the new folder for an abandoned one, until it is locked."""
    for _ in range(3):
        with suppress(OSError):
            root = Path(tempfile.mkdtemp(sockets.SCRATCH, f"{NAME}-", place))
            if os.fstat(sockets.lock(root)).st_nlink:
                return root
    return None


def _remove_abandoned(place: Path) -> None:
    """Remove the temporary stores of this user's services that were killed."""
    for root in place.glob(f"{NAME}-*{sockets.SCRATCH}"):
        with suppress(OSError):
            fd = sockets.lock(root)
            shutil.rmtree(root, ignore_errors=True)
            os.close(fd)


def _salvage(source: reading.ConfigSource) -> str | None:
    """Find `state_dir` in a file that is damaged elsewhere."""
    with suppress(OSError), Path(source.file or os.devnull).open("rb") as file:
        for line in file.read(reading.MAX_FILE).splitlines():
            with suppress(ConfigError, ValueError, KeyError, TypeError, RecursionError):
                table = tomllib.loads(line.decode("utf-8-sig"))
                return reading.path_in(Path(source.folder), table["state_dir"], "state_dir")
    return None
