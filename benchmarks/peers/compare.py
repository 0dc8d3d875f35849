"""Run inferd and its peers by turns on the same work. `make bench-peers` installs the peers.

This process imports no numpy until the end, since sharing its pages would flatter those that use
the same environment.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import report
from contender import Contender

SERVERS = ("inferd zmq", "inferd lane", "triton http", "mosec http")
SMALL_INPUTS = (*SERVERS, "triton grpc")
EVERY_WAY = (*SMALL_INPUTS, "triton http shm", "triton grpc shm")
CLIENTS = 8
CALLS = 3  # more of each model before its memory counts, since the second may take more
GIVE_UP = 5  # seconds after a kill

# ONNX Runtime must not report home, and numpy's idle threads must not spin.
ENVIRONMENT = {"ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1", "IOX2_LOG_LEVEL": "error"}

Samples = Iterator[tuple[str, str, float | None]]  # each with its row and its contender


class Cases:
    """Each method is one case's part of a round, and starts its servers afresh."""

    def __init__(self, environments: Path, models: Path, turns: int) -> None:
        self._environments, self._models, self._turns = environments, models, turns

    def camera(self) -> Samples:
        with self._running(("process", *EVERY_WAY), [self._models / "vww.tflite"]) as contenders:
            for each in contenders * self._turns:
                times, _, cpu = each.repeat(0.5, 1 / 30)
                yield "paced", each.name, median(times) * 1e6
                yield "cpu", each.name, cpu / len(times) * 1e6
            for each in contenders * self._turns * 3:
                yield "steady", each.name, median(each.repeat(0.08)[0]) * 1e6

    def batches(self) -> Samples:
        names, files = ("process by hand", *SMALL_INPUTS), [self._models / "minilm.onnx"]
        with self._running(names, files, CLIENTS) as contenders:
            for each in contenders * self._turns:
                times, seconds, _ = each.repeat(0.8)
                rows = CLIENTS if each is contenders[0] else 1
                yield "batches", each.name, len(times) * rows / seconds

    def memory(self) -> Samples:
        files = [each for each in sorted(self._models.glob("ten*")) if each.suffix != ".npz"]
        for name in ("process", *SERVERS, "inferd shared", "mosec fork"):
            with self._running([name], files) as (contender,):
                contender.tell("warm", CALLS)
                time.sleep(1)
                yield "memory", name, contender.memory() / 1e6

    def recovery(self) -> Samples:
        """A peer's first start stands for a restart by a supervisor that loses no time at all."""
        for name in SERVERS:
            with Contender(name, self._environments, [self._models / "vww.tflite"]) as contender:
                first_start, ours = contender.start(), name.startswith("inferd")
                if not ours:
                    yield "restart", name, first_start * 1000
                for _ in range(self._turns):
                    seconds = contender.kill_worker(GIVE_UP)
                    for row in ("kill", "restart") if ours else ("kill",):
                        yield row, name, seconds and seconds * 1000
                    if seconds is None:
                        break

    def trivial(self) -> Samples:
        """One at a time, because a polling iceoryx2 takes a core even when it is idle."""
        for name in (*EVERY_WAY, "iceoryx2 blocking", "iceoryx2 polling"):
            with self._running([name], [self._models / "trivial"]) as (contender,):
                for _ in range(self._turns):
                    yield "trivial", name, median(contender.repeat(0.08)[0]) * 1e6

    @contextmanager
    def _running(
        self, names: Sequence[str], files: Sequence[Path], batch: int = 1
    ) -> Iterator[list[Contender]]:
        with ExitStack() as stack:
            contenders = [Contender(name, self._environments, files, batch) for name in names]
            for each in contenders:
                stack.enter_context(each).start()
            yield contenders


def _rounds(cases: Sequence[str], seconds: float) -> Iterator[str]:
    """One round, and then more while another is likely to fit."""
    start = time.monotonic()
    for done in itertools.count(1):
        yield from cases
        if (time.monotonic() - start) / done * (done + 1) > seconds:
            return


def main() -> None:
    cases = [name for name in vars(Cases) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environments", type=Path, help="has a virtual environment for each peer")
    parser.add_argument("output", type=Path, help="a folder for peers.md, .json and .svg")
    parser.add_argument("--data", type=Path, required=True, help="as for inferd bench")
    parser.add_argument("--minutes", type=float, default=5, help="to fill with whole rounds")
    parser.add_argument("--turns", type=int, default=5, help="of each contender in each round")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    arguments = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    arguments.output.mkdir(parents=True, exist_ok=True)
    samples: report.Samples = defaultdict(lambda: defaultdict(list))
    with tempfile.TemporaryDirectory(prefix="models") as folder:
        prepare = Path(__file__).with_name("prepare.py")
        subprocess.run([sys.executable, prepare, arguments.data, folder], check=True)
        measured = Cases(arguments.environments.resolve(), Path(folder), arguments.turns)
        for case in _rounds(arguments.only, arguments.minutes * 60):
            start = time.monotonic()
            for row, name, value in getattr(measured, case)():
                samples[row][name].append(value)
            (arguments.output / "peers.json").write_text(json.dumps(samples, indent=1))
            print(f"{case} took {time.monotonic() - start:.0f} s", file=sys.stderr)
    (arguments.output / "peers.md").write_text(text := report.table(samples))
    report.plot(samples, arguments.output / "peers.svg")
    print(text)


if __name__ == "__main__":
    main()
