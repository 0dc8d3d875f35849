"""A worker's start and end. `host` has what it does in between."""

import faulthandler
import os
import select
import signal
import socket
import sys
from typing import TYPE_CHECKING

from inferd.ipc import packets
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import MAX_TEXT, pack, unpack
from inferd.runtime import control as c
from inferd.runtime import snapshot
from inferd.runtime.log import log, start_logging
from inferd.runtime.settings import EngineConfig

if TYPE_CHECKING:
    from inferd.runtime.host import Host


def _await_order(control: socket.socket) -> tuple[c.Load, int | None]:
    select.select([control], [], [])
    data, fds = packets.read_spilled(*packets.receive(control))
    if not data:
        sys.exit()
    order: c.Load = unpack(c.decoder(c.Load), data)
    return order, fds[0] if fds else None


def _set_up_process(engine: EngineConfig) -> None:
    """Before any library loads or starts a thread, because they read and inherit all this."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
        os.environ[name] = str(engine.threads)
    try:
        if engine.cpus:
            os.sched_setaffinity(0, engine.cpus)
        if engine.nice is not None:
            os.setpriority(os.PRIO_PROCESS, 0, engine.nice)
    except OSError as error:
        raise InferdError(f"cannot set the engine's `cpus` and `nice`: {error.strerror}") from None


def _survey(order: c.Load) -> c.Surveyed:
    from inferd.runtime.discovery import find_plugin

    sys.dont_write_bytecode = True
    cls = find_plugin(order.engine.plugin, order.engine.version, order.service.plugin_path)
    return c.Surveyed(cls.declaration.algorithm_type, cls.declaration.version)


def _load(control: socket.socket, order: c.Load, model_fd: int | None) -> "Host":
    from inferd.runtime.host import Host
    from inferd.runtime.loading import load_plugin, take_model

    sys.dont_write_bytecode = True  # the service does not write to plugin_path
    sha256 = None
    if model_fd is None and order.engine.model is not None:
        model_fd, sha256 = take_model(order.engine.model, order.service.plugin_path)
    plugin, info = load_plugin(order, None if model_fd is None else snapshot.path_of(model_fd))
    if model_fd is not None and sha256 is not None:
        packets.send(control, pack(c.Accepted(order.name, sha256)), [model_fd])
    return Host(control, order, plugin, info)


def _serve(control: socket.socket) -> int:
    order, model_fd = _await_order(control)
    try:
        _set_up_process(order.engine)
        if order.survey:
            control.send(pack(_survey(order)))
            return 0
        host = _load(control, order, model_fd)
    except Exception as error:
        expected = isinstance(error, InferdError)
        if not expected:
            log.exception("loading failed")
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        control.send(pack(c.LoadError(text.encode(errors="replace").decode()[:MAX_TEXT])))
        return 1
    host.run()
    return 0


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # needs no GIL, so it works in a native deadlock too
    start_logging(f"worker {os.getpid()} ({sys.argv[1]})")
    control = socket.socket(fileno=int(os.environ.pop(c.CONTROL_FD)))
    control.set_inheritable(False)
    status = 1
    try:
        status = _serve(control)
    except SystemExit as request:
        status = request.code if isinstance(request.code, int) else int(request.code is not None)
    except BaseException:
        log.exception("the worker failed")
    finally:
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)  # a normal exit would wait for the plugin's threads


if __name__ == "__main__":
    main()
