"""A stress run: a baseline, the load with its chaos, a calm stretch, and the baseline again."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from inferd.runtime.shared.log import printable
from inferd.sdk import AccessDenied, Client, InferdError, TensorSpec, encode
from inferd.tools.commands.common.inputs import made_up, read_request, read_tensor
from inferd.tools.commands.stress import usage
from inferd.tools.commands.stress.chaos import Chaos, kills
from inferd.tools.commands.stress.crowd import Crowd
from inferd.tools.commands.stress.damage import Damage
from inferd.tools.commands.stress.workload import GRACE, Plan, Target, flatten

CASES = 8
SAMPLES = 400
SETTLE_TIME = 5.0

_BAD = {"wrong": "wrong answers", "lost": "lost requests", "failed": "unexpected errors"}
_ENDINGS = ("right", "interrupted", *_BAD)


@dataclass
class Result:
    seconds: float
    counts: dict[str, int]
    streams: dict[str, int]  # the whole ones are among the answers too
    evictions: int
    blows: dict[str, int]
    before: usage.Usage
    after: usage.Usage
    history: usage.History
    problems: list[str]


class Length(NamedTuple):
    """A run lasts until it has reached all three."""

    seconds: float
    requests: int
    kills: int

    def wants_more(self, crowd: Crowd, chaos: Chaos) -> bool:
        """A run that has failed or stalled is not prolonged, since it might never get there."""
        if chaos.problems or crowd.has_stalled() or any(crowd.counts[kind] for kind in _BAD):
            return False
        return crowd.counts["right"] < self.requests or kills(chaos.dealt) < self.kills


def calm_time(duration: float) -> float:
    """A killed process takes its leak with it, so a run ends in peace, for 20 samples or more."""
    return max(min(duration * 0.4, 60.0), 20 * duration / SAMPLES)


class Run:
    def __init__(self, client: Client, plan: Plan, clients: int) -> None:
        self._client = client
        self._plan = plan
        self._size = clients
        self._supervisor = psutil.Process(client.status()["supervisor"]["pid"])

    def add(self, engine: str, inputs: Sequence[str], expect: Sequence[str]) -> None:
        """With no files, requests differ, so that an answer given to the wrong caller shows."""
        channels = self._client.status()["engines"].get(engine, {}).get("channels", ["zmq"])
        with self._client.prepare(engine, channel=channels[0], timeout=self._plan.timeout) as one:
            if inputs or expect or not one.inputs:
                with read_request(one, inputs) as request:
                    requests = [bytes(request)]
            else:
                random = np.random.default_rng(self._plan.seed)
                requests = [encode(*(made_up(x, random) for x in one.inputs)) for _ in range(CASES)]
        target = Target(engine, tuple(channels), [(each, b"") for each in requests])
        answers = self._undisturbed_answers(target)
        if expect:
            any_shape = TensorSpec("expected", "uint8", (None,))
            answers = [b"".join(read_tensor(Path(file), any_shape).tobytes() for file in expect)]
        target.cases = list(zip(requests, answers, strict=True))
        self._plan.engines.append(target)

    def execute(self, length: Length, interval: float, damage: Damage) -> Result:
        before, history, restarts = self._idle_usage(), usage.History(), self._server_restarts()
        calm = calm_time(length.seconds)
        with closing(Crowd(self._plan, self._size)) as crowd:
            chaos = Chaos(self._supervisor, self._client, crowd, self._plan, interval, damage)
            try:
                seconds = self._load(crowd, chaos, history, length, calm)
            finally:
                crowd.is_calm = False  # since closing may reload
                chaos.close()
            crowd.stop()
        problems = [
            f"{crowd.counts[kind]} {label}; the first: {crowd.examples[kind]}"
            for kind, label in _BAD.items()
            if crowd.counts[kind]
        ]
        problems += chaos.problems
        if not crowd.counts["right"] and not problems:
            problems.append("no request was answered")
        problems += history.growth(shortest_life=calm / 2)
        try:
            for target in self._plan.engines:
                self._undisturbed_answers(target)
        except InferdError as error:
            problems.append(f"an engine does not answer after the run: {error}")
        if (crashes := self._server_restarts() - restarts - chaos.dealt["kill server"]) > 0:
            problems.append(f"deaths of the server that no blow explains: {crashes}")
        engines = self._client.status()["engines"].values()
        moved = sum(len(each["workers"]) for each in engines if each["apart"])
        give_up = time.monotonic() + SETTLE_TIME
        while left := list(usage.residue(before, after := self._idle_usage(), moved)):
            if time.monotonic() > give_up:
                break
            time.sleep(0.1)
        counts = {kind: crowd.counts[kind] for kind in _ENDINGS}
        streams = {kind: crowd.counts[kind] for kind in ("whole", "cancelled")}
        blows, problems = dict(+chaos.dealt), problems + left
        return Result(
            seconds, counts, streams, chaos.evictions, blows, before, after, history, problems
        )

    def _load(
        self, crowd: Crowd, chaos: Chaos, history: usage.History, length: Length, calm: float
    ) -> float:
        give_up = time.monotonic() + self._plan.timeout
        while not crowd.counts and crowd.members and time.monotonic() < give_up:
            crowd.listen(0.1)  # the clock starts with the first ending
        start, sampled, console = time.monotonic(), -math.inf, Console(stderr=True)
        shown: set[str] = set()
        columns = (BarColumn(), TextColumn("{task.description}"))
        with Progress(*columns, console=console, disable=not console.is_terminal) as progress:
            task, logged, calm_at = progress.add_task(""), 0.0, length.seconds - calm
            while True:
                now = time.monotonic() - start
                if length.wants_more(crowd, chaos):
                    calm_at = max(calm_at, now + 0.1)
                if now >= calm_at + calm or not crowd.members:
                    return now
                crowd.is_calm = now > calm_at + self._plan.timeout + GRACE
                crowd.listen(0.02)
                if self._plan.chaos and now < calm_at:
                    chaos.step()
                else:
                    chaos.resume(math.inf)
                span = max(length.seconds, now) if now < calm_at else length.seconds
                if now - sampled < max(span / SAMPLES, 0.1):  # so a prolonged run keeps few more
                    continue
                sampled = now
                clients = [("client", each.process) for each in crowd.members if each.answered]
                history.add(now, usage.measure(usage.service_processes(self._supervisor) + clients))
                counts = ", ".join(f"{crowd.counts[k]:,} {k}" for k in _ENDINGS if crowd.counts[k])
                line = f"{now:.0f} s: {counts}, {kills(chaos.dealt):,} kills"
                progress.update(task, total=calm_at + calm, completed=now, description=line)
                for kind in _BAD.keys() & crowd.examples.keys() - shown:  # a run may last for hours
                    shown.add(kind)
                    console.print(f"{kind}: {printable(crowd.examples[kind])}", markup=False)
                if not console.is_terminal and now - logged >= 10:
                    logged = now
                    console.print(line)

    def _undisturbed_answers(self, target: Target) -> list[bytes]:
        timeout = self._plan.timeout
        with ExitStack() as stack:
            for channel in target.channels:
                session = self._client.prepare(target.engine, channel=channel, timeout=timeout)
                stack.enter_context(session)
                results = [session.process(request, timeout) for request, _ in target.cases]
                answers = [flatten(stack.enter_context(result)) for result in results]
        return answers

    def _server_restarts(self) -> int:
        return int(self._client.status()["server"]["restarts"])

    def _idle_usage(self) -> usage.Usage:
        """Once no session of ours is left, and every worker has loaded."""
        give_up = time.monotonic() + SETTLE_TIME
        while time.monotonic() < give_up:
            status = self._client.status()["engines"]
            engines = [status[target.engine] for target in self._plan.engines]
            ready = all(worker["state"] == "ready" for e in engines for worker in e["workers"])
            if ready and not any(engine["sessions"] for engine in engines):
                break
            time.sleep(0.02)
        try:
            sample = usage.measure(usage.service_processes(self._supervisor))
        except PermissionError:
            raise AccessDenied("only root and the service's user can watch its processes") from None
        return usage.Usage.total(list(sample.values()))
