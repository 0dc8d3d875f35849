"""A shared worker's main thread, which gives each engine a thread and otherwise only waits."""

import ctypes
import faulthandler
import gc
import os
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import NoReturn

from inferd.ipc.messages import pack
from inferd.runtime.model.surplus import trim_heap
from inferd.runtime.shared import control as c
from inferd.runtime.shared.log import log, name_thread

Serve = Callable[[socket.socket, c.Load], object]

_STACK = 8 * 2**20  # as much as a main thread usually has
_M_ARENA_MAX = -8  # malloc.h

_decoder = c.decoder(c.Host | c.Ping)
_load_decoder = c.decoder(c.Load)


def run(line: socket.socket, crash_fd: int, serve: Serve) -> NoReturn:
    """Host engines until the server hangs up. It reads from `crash_fd` whose thread has crashed."""
    faulthandler.enable(crash_fd, all_threads=False)
    threading.stack_size(_STACK)
    os.umask(0o077)  # threads that each set it around a bind would undo each other's
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)  # one heap, so that any engine can use what another has freed
    while True:
        message, fds = c.await_message(line, _decoder)
        if isinstance(message, c.Host):
            _Guest(line, message.worker, socket.socket(fileno=fds[0]), crash_fd, serve).start()
        else:
            line.send(pack(message))


class _Guest(threading.Thread):
    """One engine's thread."""

    def __init__(
        self, line: socket.socket, number: int, control: socket.socket, crash_fd: int, serve: Serve
    ) -> None:
        super().__init__(daemon=True)
        self._line, self._number, self._control = line, number, control
        self._crash_fd, self._serve = crash_fd, serve

    def run(self) -> None:
        order, _ = c.await_message(self._control, _load_decoder)
        label = c.thread_label(self._number, order.name)
        name_thread(f"worker {os.getpid()} ({order.name})")
        with suppress(OSError):
            Path("/proc/thread-self/comm").write_bytes(label.encode()[:15])
        # A copy of the method under that name, so that each stack of this thread says whose it is.
        FunctionType(self._work.__code__.replace(co_name=label), globals())(self, order)
        gc.collect()
        trim_heap()
        with suppress(ConnectionError):
            self._line.send(pack(c.Ended(self._number)))

    def _work(self, order: c.Load) -> None:
        try:
            with self._control:
                self._serve(self._control, order)
        except SystemExit:  # the server is gone
            os._exit(0)
        except BaseException:  # its clients' links are open, and only a death will close them
            log.exception("the worker failed")
            faulthandler.dump_traceback(self._crash_fd, all_threads=False)
            os._exit(1)
