"""Run inferd and its peers in turn on the same work. `make bench-peers` sets up their environments.

This process imports no numpy until the end, since sharing its pages would flatter inferd's memory.
"""

import argparse
import json
import os
import select
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import psutil
import report
from player import LARGEST

CONTENDERS = (
    "inferd zmq",
    "inferd lane",
    "triton http",
    "triton grpc",
    "mosec http",
    "iceoryx2 blocking",
    "iceoryx2 polling",
)
SIZES = {"64 B": 64, "150 KB": 150_000, "6.2 MB": LARGEST}

Process = subprocess.Popen[str]


class Contender:
    def __init__(self, name: str, environments: Path, folder: str, seconds: float) -> None:
        self._product, variant = name.split()
        own = self._product == "inferd"
        python = sys.executable if own else environments / self._product / "bin/python"
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self._script = [python, Path(__file__).with_name(f"play_{self._product}.py")]
        self._place = [variant, folder, str(port)]
        self._log = Path(folder, "log")
        self._seconds = seconds

    def measure(self) -> Iterator[tuple[str, float]]:
        with self._log.open("w") as log:
            command = [*self._script, "serve", *self._place, "0"]
            server = psutil.Popen(command, stdout=log, stderr=log)
        try:
            with self._clients(1, server) as clients:
                self._time(clients, 64, True)
            yield from _idle(server)
            with self._clients(1, server) as clients:
                yield from self._alone(clients)
            with self._clients(4, server) as clients:
                for label, size in SIZES.items():
                    rate = len(self._time(clients, size, True)) / self._seconds
                    yield f"{label}, copied in, four clients (requests/s)", rate
        finally:
            server.terminate()
            server.wait()
            for left in Path("/dev/shm").glob(f"{self._log.parent.name}*"):  # by iceoryx2
                left.unlink()

    def _alone(self, clients: list[Process]) -> Iterator[tuple[str, float]]:
        ways = {"copied in": True} | ({} if self._product == "mosec" else {"in place": False})
        for pace, gap in (("back to back", 0), ("30 a second", 1 / 30)):
            for way, copied in ways.items():
                for label, size in SIZES.items():
                    times = self._time(clients, size, copied, gap)
                    yield f"{label}, {way}, {pace} (µs)", median(times) * 1e6

    def _time(self, clients: list[Process], size: int, copied: bool, gap: float = 0) -> list[float]:
        for client in clients:
            print(json.dumps([size, copied, gap, self._seconds]), file=client.stdin, flush=True)
        return [each for client in clients for each in json.loads(_line(client))]

    @contextmanager
    def _clients(self, count: int, server: psutil.Popen) -> Iterator[list[Process]]:
        with ExitStack() as stack:
            clients = []
            for seat in range(count):
                command = [*self._script, "call", *self._place, str(seat)]
                pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
                clients.append(client := stack.enter_context(Process(command, text=True, **pipes)))
                while not select.select([client.stdout], [], [], 0.2)[0]:
                    if server.poll() is not None:
                        client.kill()
                        sys.exit(f"{self._product} did not start:\n{self._log.read_text()}")
                _line(client)
            yield clients


def _line(client: Process) -> str:
    return (client.stdout and client.stdout.readline()) or sys.exit("a client has failed")


def _idle(server: psutil.Popen) -> Iterator[tuple[str, float]]:
    """Of all the server's processes, once it has answered and its client has gone."""
    processes = [server, *server.children(recursive=True)]
    time.sleep(0.5)
    before, seconds = sum(map(_cpu_seconds, processes)), 2.0
    time.sleep(seconds)
    yield "idle CPU (%)", (sum(map(_cpu_seconds, processes)) - before) / seconds * 100
    yield "idle PSS (MB)", sum(each.memory_full_info().pss for each in processes) / 1e6


def _cpu_seconds(process: psutil.Process) -> float:
    return sum(process.cpu_times()[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", type=Path, help="has a virtual environment for each peer")
    parser.add_argument("output", type=Path, help="a folder for peers.md, .json and .svg")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.0, help="of each case in each round")
    arguments = parser.parse_args()
    os.environ["IOX2_LOG_LEVEL"] = "error"
    rounds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for number in range(arguments.rounds):
        for name in CONTENDERS:
            print(f"round {number + 1}: {name}", file=sys.stderr)
            with tempfile.TemporaryDirectory(prefix="peers") as folder:
                contender = Contender(name, arguments.environments, folder, arguments.seconds)
                for case, value in contender.measure():
                    rounds[case][name].append(value)
    arguments.output.mkdir(parents=True, exist_ok=True)
    (arguments.output / "peers.json").write_text(json.dumps(rounds, indent=1))
    figures = {case: {name: median(row[name]) for name in row} for case, row in rounds.items()}
    text = report.tables(figures)
    (arguments.output / "peers.md").write_text(text)
    report.plot(figures, arguments.output / "peers.svg")
    print(text)


if __name__ == "__main__":
    main()
