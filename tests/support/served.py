"""`inferd serve` as an operator runs it."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil


def write_config(path, settings):
    def toml(value):
        if isinstance(value, dict):
            return "{" + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + "}"
        return json.dumps(value, default=os.fspath)

    path.write_text("".join(f"{key} = {toml(value)}\n" for key, value in settings.items()))
    return path


@contextmanager
def socket_folder():
    """A short path that other users can reach, and that does not exist yet."""
    parent = Path(tempfile.mkdtemp(prefix="inferd-"))
    parent.chmod(0o755)
    try:
        yield parent / "run"
    finally:
        shutil.rmtree(parent)


@contextmanager
def serve(folder, config_file, prefix=(), **how):
    command = [*prefix, sys.executable, "-P", "-m", "inferd.tools", "serve", "--dir", folder]
    with psutil.Popen(
        [*command, "--config", config_file], stdin=subprocess.DEVNULL, **how
    ) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                child.terminate()
