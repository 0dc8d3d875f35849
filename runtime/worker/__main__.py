"""A worker's start and end. `worker` has what it does in between."""

import faulthandler
import os
import select
import signal
import socket
import sys
from collections.abc import Sequence

from inferd.ipc import packets
from inferd.ipc.errors import InferdError
from inferd.ipc.messages import MAX_TEXT, pack, unpack
from inferd.runtime import control as c
from inferd.runtime.config.settings import EngineConfig
from inferd.runtime.log import log, start_logging


def _await_order(control: socket.socket) -> tuple[c.Load, Sequence[int]]:
    select.select([control], [], [])
    data, fds = packets.read_spilled(*packets.receive(control))
    if not data:
        sys.exit()
    order: c.Load = unpack(c.decoder(c.Load), data)
    return order, fds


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


def _serve(control: socket.socket) -> int:
    order, fds = _await_order(control)
    try:
        _set_up_process(order.engine)
        from inferd.runtime.worker.loading import load_worker  # which imports numpy

        worker = load_worker(control, order, fds)
    except Exception as error:
        expected = isinstance(error, InferdError)
        if not expected:
            log.exception("loading failed")
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        control.send(pack(c.LoadError(text.encode(errors="replace").decode()[:MAX_TEXT])))
        return 1
    worker.run()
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
