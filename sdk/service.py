"""Service: a private inferd for a script or a test."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

from inferd.ipc.arguments import expect
from inferd.ipc.errors import ConfigError

StrPath = str | os.PathLike[str]

_LONGEST_PARENT = 64  # in bytes. A socket's whole path can have 107.


class Service:
    """Runs a private service in a temporary folder, which is `dir`. Give that to `Client`.

    Making one returns once preloaded engines can answer. The service ends with `close`, or with
    this process however that ends.

    Args:
        models: Model files, or folders of them. Each becomes an engine, named after its stem.
        config: A TOML file, or the same settings as a dict.
    """

    def __init__(
        self,
        models: Iterable[StrPath] | StrPath = (),
        config: StrPath | Mapping[str, Any] | None = None,
    ) -> None:
        models = (
            list(models)
            if isinstance(models, Iterable) and not isinstance(models, str)
            else [models]
        )
        for model in models:
            expect("each of models", model, str | os.PathLike, "a path")
        expect("config", config, str | os.PathLike | Mapping | None, "a path or a dict")
        arguments = ["--", *(os.fspath(model) for model in models)]
        table = dict(config) if isinstance(config, Mapping) else {}
        try:
            encoded = json.dumps(table, default=os.fspath).encode()
        except TypeError as error:
            raise TypeError(f"config holds a value that no setting takes: {error}") from None
        if config is not None and not isinstance(config, Mapping):
            arguments.insert(0, f"--config={os.fspath(config)}")
        self.dir = _make_folder()
        settings = os.memfd_create("settings")  # any user can read a command line
        readable, writable = os.pipe()
        command = [sys.executable, "-P", "-m", "inferd.runtime.supervisor", f"--dir={self.dir}"]
        command += [f"--owner={os.getpid()}", f"--ready-fd={writable}"]
        command += [f"--settings-fd={settings}", *arguments]
        with (
            os.fdopen(readable, encoding="utf-8") as ready,
            os.fdopen(writable, "wb") as theirs,
            os.fdopen(settings, "wb") as file,
        ):
            file.write(encoded)
            file.seek(0)
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                pass_fds=[writable, settings],
                process_group=0,
                env={"INFERD_LOG": "warning", **os.environ, "NOTIFY_SOCKET": ""},
            )
            self._finalizer = weakref.finalize(self, _stop, self._process, self.dir, os.getpid())
            theirs.close()
            try:
                verdict = json.loads(ready.readline() or '"the service ended while it started"')
                if verdict is not None:
                    raise ConfigError(verdict)
            except BaseException:
                self.close()
                raise

    @property
    def pid(self) -> int:
        """The supervisor's process id."""
        return self._process.pid

    def close(self) -> None:
        """Let running requests finish, stop every process and remove the folder."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _make_folder() -> Path:
    """Make it in TMPDIR, unless that is too long for the paths of sockets."""
    parents = (tempfile.gettempdir(), os.environ.get("XDG_RUNTIME_DIR", ""), "/tmp", "/dev/shm")
    short = (each for each in parents if len(os.fsencode(each)) <= _LONGEST_PARENT)
    usable = (each for each in short if os.access(each, os.W_OK | os.X_OK))
    return Path(tempfile.mkdtemp(prefix="inferd-", dir=next(usable, None)))


def _stop(process: "subprocess.Popen[bytes]", folder: Path, owner: int) -> None:
    if os.getpid() != owner:
        return
    process.terminate()
    process.send_signal(signal.SIGCONT)
    process.wait()
    shutil.rmtree(folder, ignore_errors=True)
