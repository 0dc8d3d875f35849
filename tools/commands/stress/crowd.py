"""The client processes of a stress run, and the tally of what they report."""

import itertools
import os
import selectors
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

import msgspec
import psutil

from inferd.tools.commands.stress.workload import GRACE, Plan, Progress


@dataclass(eq=False)
class Member:
    process: psutil.Popen
    heard: float
    unread: bytes = b""
    answered: float = 0.0  # when it last reported an answer. Until then, it may be importing.
    killed: bool = False


class Crowd:
    def __init__(self, plan: Plan, size: int) -> None:
        self.members: list[Member] = []
        self.counts: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self.is_calm = False  # the last blow is so long ago that it explains nothing
        self._plan = plan
        self._seeds = itertools.count(plan.seed * 1_000_003)
        self._selector = selectors.DefaultSelector()
        self._stopping = False
        self._answered = time.monotonic()
        for _ in range(size):
            self._spawn()

    def listen(self, seconds: float) -> None:
        for key, _ in self._selector.select(seconds):
            self._read(key.data)
        for member in self.members:
            # A client reports after at most a few dozen calls, each of which has a deadline.
            silence = time.monotonic() - member.heard
            if silence > 4 * (self._plan.timeout + GRACE) and not member.killed:
                self._note("lost", f"a client's call has not returned for {silence:.0f} s")
                self.kill(member)

    def has_stalled(self) -> bool:
        """Say whether nobody has had an answer for as long as a request may take."""
        return time.monotonic() - self._answered > self._plan.timeout + GRACE

    def kill(self, member: Member) -> None:
        member.killed = True
        member.process.kill()

    def stop(self) -> None:
        """Let each client finish its calls and close."""
        self._stopping = True
        for member in self.members:
            member.process.stdin.close()
        while self.members:
            self.listen(0.2)

    def close(self) -> None:
        for member in self.members:
            with member.process, suppress(psutil.NoSuchProcess):
                member.process.kill()
        self._selector.close()

    def _spawn(self) -> None:
        command = [
            sys.executable,
            "-P",
            "-c",
            "from inferd.tools.commands.stress.workload import main; main()",
        ]
        # Left to adapt, glibc keeps freed payloads in its heap, which at first looks like a leak.
        env = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
        pipe = subprocess.PIPE
        process = psutil.Popen(command, stdin=pipe, stdout=pipe, process_group=0, env=env)
        member = Member(process, time.monotonic())
        self.members.append(member)
        self._selector.register(process.stdout, selectors.EVENT_READ, member)
        plan = msgspec.structs.replace(self._plan, seed=next(self._seeds))
        process.stdin.write(msgspec.json.encode(plan) + b"\n")
        process.stdin.flush()

    def _read(self, member: Member) -> None:
        data = os.read(member.process.stdout.fileno(), 65536)
        *lines, member.unread = (member.unread + data).split(b"\n")
        member.heard = time.monotonic()
        for line in lines:
            progress = msgspec.json.decode(line, type=Progress)
            if progress.counts.keys() & {"right", "wrong"}:
                self._answered = member.answered = member.heard
            for kind in progress.counts.keys() & {"interrupted", "death"} if self.is_calm else ():
                example = f"long after the last blow: {progress.examples[kind]}"
                self._note("failed", example, progress.counts.pop(kind))
            self.counts.update(progress.counts)
            self.examples = {**progress.examples, **self.examples}
        if data:
            return
        self._selector.unregister(member.process.stdout)
        self.members.remove(member)
        with member.process:
            status = member.process.wait()
        if member.killed:
            if not self._stopping:
                self._spawn()
        elif status or not self._stopping:
            self._note("failed", f"a client ended with status {status}")

    def _note(self, kind: str, example: str, count: int = 1) -> None:
        self.counts[kind] += count
        self.examples.setdefault(kind, example)
