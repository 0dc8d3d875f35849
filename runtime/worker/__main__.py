"""A worker's start and end. `worker` has what it does in between."""

import faulthandler
import io
import os
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path

from inferd.ipc.errors import InferdError
from inferd.ipc.messages import MAX_TEXT, pack, sendable
from inferd.runtime.config.room import kernel_score
from inferd.runtime.config.settings import IMPORTANCE, EngineConfig
from inferd.runtime.shared import control as c
from inferd.runtime.shared import cpus, preload
from inferd.runtime.shared.log import log, name_process, start_logging
from inferd.runtime.store.files import StoreFailed

_decoder = c.decoder(c.Load | c.Share)  # made in the template, since that touches many pages


def _set_up_process(engine: EngineConfig) -> None:
    """Before any library starts a thread, because threads inherit all this."""
    threads = 1 if engine.process else engine.threads  # numpy's are those of the whole process
    preload.set_environment(threads)
    with suppress(OSError):  # the server lowers this once the worker has loaded
        Path("/proc/self/oom_score_adj").write_text(
            str(kernel_score(IMPORTANCE[engine.importance]))
        )
    cpus.settle(engine)
    if threads > 1 and "numpy" in sys.modules:  # the template has loaded it for one thread
        from threadpoolctl import threadpool_limits

        threadpool_limits(min(threads, len(os.sched_getaffinity(0))))


def _serve(control: socket.socket, order: c.Load) -> int:
    """Run one engine in the calling thread, and give the exit status."""
    try:
        _set_up_process(order.engine)
        from inferd.runtime.worker.loading import load_worker  # which imports numpy

        worker = load_worker(control, order)
    except Exception as error:
        expected = isinstance(error, InferdError)
        if not expected:
            log.exception("loading failed")
        text = str(error) if expected else f"{type(error).__name__}: {error}"
        control.send(pack(c.LoadError(sendable(text)[:MAX_TEXT], isinstance(error, StoreFailed))))
        return 1
    worker.run()
    if order.engine.process:  # otherwise the exit closes everything
        worker.close()
    return 0


def _host(control: socket.socket) -> int:
    order, fds = c.await_message(control, _decoder)
    if isinstance(order, c.Share):
        from inferd.runtime.worker import host  # which a worker with one engine does without

        host.run(control, fds[0], _serve)
    return _serve(control, order)


def main() -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # needs no GIL, so it works in a native deadlock too
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe to the supervisor
        sys.stdout.reconfigure(line_buffering=True)
    name_process(f"worker {os.getpid()} ({sys.argv[1]})")
    control = socket.socket(fileno=int(os.environ.pop(c.CONTROL_FD)))
    control.set_inheritable(False)
    status = 1
    try:
        status = _host(control)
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
    start_logging("worker")  # a fork has the template's
    main()
