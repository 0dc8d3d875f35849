"""Killing and stopping processes on a seeded schedule. All are descendants of this one."""

import random
import time
from collections import Counter
from contextlib import suppress

import psutil

from inferd.tools.stress.crowd import Crowd
from inferd.tools.stress.usage import service_processes

_BLOWS = {
    ("kill", "worker"): 48,
    ("kill", "client"): 16,
    ("kill", "server"): 8,
    ("kill", "template"): 6,
    ("stop", "template"): 2,
    ("stop", "worker"): 8,
    ("stop", "client"): 6,
    ("stop", "server"): 6,
}


class Chaos:
    def __init__(
        self, supervisor: psutil.Process, crowd: Crowd, seed: int, interval: float
    ) -> None:
        self.dealt: Counter[str] = Counter()
        self._supervisor = supervisor
        self._crowd = crowd
        self._random = random.Random(seed)
        self._interval = interval
        self._due = time.monotonic()
        self._needs_answers = 1
        self._stopped: list[tuple[float, psutil.Process]] = []

    def step(self) -> None:
        """Deal the next blow if it is due. Most wait for an answer since the one before."""
        now, answers = time.monotonic(), self._crowd.counts["right"] + self._crowd.counts["wrong"]
        self.resume(now)
        if now < self._due or answers < self._needs_answers:
            return
        ((action, role),) = self._random.choices(tuple(_BLOWS), tuple(_BLOWS.values()))
        pick, pause, hasty = (self._random.random() for _ in range(3))
        self._due = now + self._random.uniform(0, 2 * self._interval)
        self._needs_answers = answers + (hasty > 0.15)  # the rest land during the recovery
        members = [member for member in self._crowd.members if not member.killed]
        found = [each for kind, each in service_processes(self._supervisor) if kind == role]
        victims = [member.process for member in members] if role == "client" else found
        if not victims:
            return
        index = int(pick * len(victims))
        with suppress(psutil.NoSuchProcess):  # psutil checks that the pid has not been reused
            if action == "stop":
                victims[index].suspend()
                self._stopped.append((now + 3 * pause**4, victims[index]))
            elif role == "client":
                self._crowd.kill(members[index])
            else:
                victims[index].kill()
            self.dealt[f"{action} {role}"] += 1

    def resume(self, now: float) -> None:
        for entry in [entry for entry in self._stopped if entry[0] <= now]:
            self._stopped.remove(entry)
            with suppress(psutil.NoSuchProcess):
                entry[1].resume()
