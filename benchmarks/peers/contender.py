"""One server and its clients, as processes that are started, measured and ended from outside."""

import json
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from inferd.runtime.server.usage import cpu_seconds

PATIENCE = 90  # seconds, for a server to start or a client to obey


class Contender(ExitStack):
    """`name` is a product and its variant. With `batch`, there are that many clients too."""

    def __init__(self, name: str, environments: Path, files: Sequence[Path], batch: int = 1):
        super().__init__()
        self.name, self._files, self._batch = name, files, batch
        self._product, _, self._variant = name.partition(" ")
        own = self._product in ("inferd", "process")
        self._python = sys.executable if own else environments / self._product / "bin/python"
        self._started: set[psutil.Process] = set()

    def start(self) -> float:
        """Gives the seconds from the server's launch until each model has answered."""
        self._folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="peers")))
        self._log = self.enter_context((self._folder / "log").open("w"))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self.callback(self._end_server)
        alone = self._product == "process"
        self._clients = [self._client(seat) for seat in range(1 if alone else self._batch)]
        self._replies()
        start = time.monotonic()
        if alone:
            self._server = self._clients[0]
        else:
            self._server = self._launch("serve", 0, stdout=self._log)
            self._started.add(self._server)
        while None in (answered := self.tell("reach", 5)):
            if self._server.poll() is not None or time.monotonic() > start + PATIENCE:
                self._fail("did not start")
        self._started.update(self._serving())
        return min(answered) - start

    def tell(self, *command: object) -> list[Any]:
        for client in self._clients:
            print(json.dumps(command), file=client.stdin, flush=True)
        return self._replies()

    def repeat(self, seconds: float, period: float = 0) -> tuple[list[float], float, float]:
        """The duration of each call, the time for them all, and the CPU time of every process."""
        pids = {each.pid for each in (*self._serving(), *self._clients)}
        self.tell("repeat", seconds / 10, period)  # other contenders have had the caches
        before, start = sum(map(cpu_seconds, pids)), time.monotonic()
        times = [each for reply in self.tell("repeat", seconds, period) for each in reply]
        return times, time.monotonic() - start, sum(map(cpu_seconds, pids)) - before

    def memory(self) -> int:
        """The PSS of the server's processes, but with their files in shared memory in full."""
        total, files = 0, {}
        for process in self._serving():
            total += sum(each.pss for each in process.memory_maps() if not _is_shared(each.path))
            for fd in Path(f"/proc/{process.pid}/fd").iterdir():
                with suppress(FileNotFoundError):
                    if _is_shared(str(fd.readlink())):
                        files[fd.stat().st_dev, fd.stat().st_ino] = fd.stat().st_blocks * 512
        return total + sum(files.values())

    def kill_worker(self, patience: float) -> float | None:
        """Gives the seconds until the next answer. It kills the busiest process with LiteRT."""
        before = {
            process: cpu_seconds(process.pid)
            for process in self._server.children(recursive=True)
            if any("ai_edge_litert" in each.path for each in process.memory_maps())
        }
        self.tell("repeat", 0.3, 0)
        worker = max(before, key=lambda each: cpu_seconds(each.pid) - before[each])
        start = time.monotonic()
        worker.kill()
        (answered,) = self.tell("reach", patience)
        return answered and answered - start

    def _serving(self) -> list[psutil.Process]:
        with suppress(psutil.NoSuchProcess):
            return [self._server, *self._server.children(recursive=True)]
        return []

    def _launch(self, role: str, seat: int, **pipes: Any) -> psutil.Popen:
        script = Path(__file__).with_name(f"play_{self._product}.py")
        place = [self._variant, self._folder, self._port, self._batch, seat, *self._files]
        command = [str(each) for each in (self._python, script, role, *place)]
        return psutil.Popen(command, stderr=self._log, text=True, **pipes)

    def _client(self, seat: int) -> psutil.Popen:
        client = self._launch("call", seat, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.callback(client.stdout.close)
        self.callback(_end, [client])
        self.callback(client.stdin.close)
        return client

    def _replies(self) -> list[Any]:
        replies = []
        for client in self._clients:
            if not select.select([client.stdout], [], [], PATIENCE)[0]:
                self._fail("hangs")
            replies.append(json.loads(client.stdout.readline() or self._fail("has failed")))
        return replies

    def _fail(self, how: str) -> str:
        sys.exit(f"{self.name} {how}:\n{(self._folder / 'log').read_text()}")

    def _end_server(self) -> None:
        """The peers leave orphans and files in shared memory when a worker has been killed."""
        if self._started:
            self._started.update(self._serving())
            with suppress(psutil.NoSuchProcess):
                self._server.terminate()
            _end(list(self._started))
        for left in Path("/dev/shm").glob(f"{self._folder.name}*"):
            left.unlink()


def _end(processes: list[psutil.Process]) -> None:
    for process in psutil.wait_procs(processes, timeout=2)[1]:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=0.5)


def _is_shared(path: str) -> bool:
    return path.startswith(("/memfd:", "/dev/shm/"))
