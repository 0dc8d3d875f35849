"""The template: a process that imports what workers have in common, and forks each of them.

It runs no user's plugin and never sees an engine's name, settings or descriptors. The supervisor
sends it `Fork` with one end of a new socket pair, and all else is said over that pair:

    template:  forks twice, so that the worker is orphaned and falls to the supervisor
    worker:    `Born`, once it has a process group and its new parent
    supervisor: `Become`, with the control socket and the tether

Until `Become`, nothing is lost with a process. End-of-file makes the supervisor replace the
template and ask again.
"""

import ctypes
import gc
import io
import os
import select
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress

from inferd.ipc.messages import Message, pack
from inferd.runtime.shared import control as c
from inferd.runtime.shared import preload
from inferd.runtime.shared.log import start_logging
from inferd.runtime.supervisor import forking


class Fork(Message, tag=True):
    preload: tuple[str, ...]


class Born(Message, tag=True):
    pid: int


class Threaded(Message, tag=True):
    """Importing those modules has started a thread, so a fork is not safe."""


class Become(Message, tag=True):
    module: str
    label: str


_decoder = c.decoder(Fork | Become)

_FRESH, _MOST_FILLED = 2**10, 2**15  # in malloc's smallest pieces, of up to 32 bytes


class _Installation:
    """This tells when a package has been installed, removed or upgraded under this process.

    The paths are one string and the result is one number. A check that touched an object for each
    module would copy pages that the workers share.
    """

    def __init__(self) -> None:
        self.note_imports()

    def note_imports(self) -> None:
        files = (getattr(each, "__dict__", {}).get("__file__") for each in sys.modules.values())
        self._files = b"\n".join(os.fsencode(file) for file in files if file)
        self._noted = self._fingerprint()

    def has_changed(self) -> bool:
        return self._fingerprint() != self._noted

    def _fingerprint(self) -> int:
        """Use the inodes' times, which move even where images and packages fix the files' own."""
        total = 0
        for path in self._paths():
            with suppress(OSError):
                total += hash((path, os.stat(path).st_ctime_ns))  # noqa: PTH116
        return total

    def _paths(self) -> Iterator[str | bytes]:
        yield from map(bytes.rstrip, io.BytesIO(self._files))
        for folder in sys.path:
            with suppress(OSError), os.scandir(folder) as entries:
                yield from (each.path for each in entries if each.name.endswith(("-info", ".pth")))


def _fill_holes() -> None:
    """Use up the gaps that imports have left in the C heap, until malloc hands out fresh memory.

    A worker's small allocations would go there, and each would make it copy a whole page.
    """
    malloc = ctypes.CDLL(None).malloc
    malloc.restype, malloc.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
    last = in_a_row = 0
    for _ in range(_MOST_FILLED):
        address = malloc(1)
        last, in_a_row = address, in_a_row + 1 if 0 < address - last <= 32 else 0
        if in_a_row == _FRESH:
            return


def _fork_twice(birth: socket.socket) -> None:
    def in_between() -> None:
        itself = os.pidfd_open(os.getpid())
        if not os.fork():
            select.select([itself], [], [])
            _become(birth)

    gc.freeze()  # or a worker's collections would write to every page of objects
    if not (pid := os.fork()):
        forking.run_and_exit(in_between)
    os.waitpid(pid, 0)


def _become(birth: socket.socket) -> None:
    os.setpgid(0, 0)
    forking.close_all_but(birth.fileno())
    with birth:
        with suppress(ConnectionError):
            birth.send(pack(Born(os.getpid())))
        order, (control_fd, tether) = c.await_message(birth, _decoder)
    os.set_inheritable(tether, True)
    forking.take_role(order.module, order.label, control_fd)
    if random := sys.modules.get("numpy.random"):  # Python's own seeds itself after a fork
        random.seed()
    gc.enable()
    sys.modules[f"{order.module}.__main__"].main()


def main() -> None:
    gc.disable()  # a collection leaves holes, which workers would fill and so copy the pages
    start_logging("template")
    control = socket.socket(fileno=int(os.environ.pop(c.CONTROL_FD)))
    preload.set_environment(threads=1)
    installation, loaded = _Installation(), set[str]()
    while True:
        order, fds = c.await_message(control, _decoder)
        with socket.socket(fileno=fds[0]) as birth:
            if installation.has_changed():
                return
            if missing := [name for name in order.preload if name not in loaded]:
                preload.load(missing)
                loaded.update(missing)
                installation.note_imports()
                _fill_holes()
            if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
                birth.send(pack(Threaded()))
                return
            _fork_twice(birth)


if __name__ == "__main__":
    forking.take_role("inferd.runtime.template", "", int(os.environ[c.CONTROL_FD]))
    forking.run_and_exit(main)
