"""Where a service's sockets are."""

import os
from pathlib import Path

from inferd.ipc.arguments import expect

SERVER_SOCKET = "server.sock"
SYSTEM_FOLDER = Path("/run/inferd")


def candidates(folder: str | os.PathLike[str] | None = None) -> list[Path]:
    """List the folders that a client tries. A service that this user starts takes the first."""
    expect("dir", folder, str | os.PathLike | None, "a path")
    chosen = folder or os.environ.get("INFERD_DIR")
    if chosen:
        return [Path(chosen).absolute()]
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    own = [Path(runtime, "inferd")] if runtime else []
    return [SYSTEM_FOLDER, *own] if os.geteuid() == 0 else [*own, SYSTEM_FOLDER]
