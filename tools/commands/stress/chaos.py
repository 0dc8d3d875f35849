"""Reloading engines, killing and stopping processes, and damaging files, on a seeded schedule.

The processes are all descendants of this one.
"""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import psutil

from inferd.sdk import Client, ConfigError, InferdError, LoadFailed, ServiceDead
from inferd.tools.commands.stress.crowd import Crowd, Member
from inferd.tools.commands.stress.damage import Damage
from inferd.tools.commands.stress.usage import service_processes
from inferd.tools.commands.stress.workload import LONGEST_STOP, Plan

T = TypeVar("T")

RELOAD_TIME = 300.0
WITH_DAMAGE = 0.2  # the share of blows that a damaged file goes with

_BLOWS = {
    ("kill", "worker"): 48,
    ("kill", "client"): 16,
    ("kill", "server"): 8,
    ("kill", "template"): 6,
    ("reload", "engine"): 6,
    ("stop", "template"): 2,
    ("stop", "worker"): 8,
    ("stop", "client"): 6,
    ("stop", "server"): 6,
}


class Chaos:
    def __init__(
        self,
        supervisor: psutil.Process,
        client: Client,
        crowd: Crowd,
        plan: Plan,
        interval: float,
        damage: Damage | None = None,
    ) -> None:
        self.dealt = Counter({"reload engine": 0, "damage original": 0})  # the thread adds no key
        self._supervisor = supervisor
        self.problems: list[str] = []
        self._client, self._crowd = client, crowd
        self._engines = [target.engine for target in plan.engines]
        self._reloading = threading.Thread()
        self._random = random.Random(plan.seed)
        self._damage, self._interval = damage, interval
        self._due = time.monotonic()
        self._hasty = False  # the next blow does not wait for the recovery
        self._killed: set[psutil.Process] = set()  # and not yet gone, so that none counts twice
        self._stopped: list[tuple[float, psutil.Process]] = []

    def step(self) -> None:
        """Deal the next blow if it is due."""
        now = time.monotonic()
        self.resume(now)
        members = [member for member in self._crowd.members if not member.killed]
        if now < self._due or not (self._hasty or self._all_answered(members)):
            return
        ((action, role),) = self._random.choices(tuple(_BLOWS), tuple(_BLOWS.values()))
        pick, pause, hasty = (self._random.random() for _ in range(3))
        self._due = now + self._random.uniform(0, 2 * self._interval)
        self._hasty = hasty <= 0.15
        is_free = not self._reloading.is_alive()  # so that one file is damaged at a time
        if action == "reload":
            if is_free:
                self._in_background(self._reload, self._engines[int(pick * len(self._engines))])
            return
        if is_free and self._damage and hasty > 1 - WITH_DAMAGE / 2:
            self._in_background(self._reload_damaged, self._damage)
        elif is_free and self._damage and hasty > 1 - WITH_DAMAGE:
            self.dealt["damage store"] += self._damage.in_store()
        found = [each for kind, each in service_processes(self._supervisor) if kind == role]
        self._killed = {each for each in self._killed if each.is_running()}
        found = [each for each in found if each not in self._killed]
        victims = [member.process for member in members] if role == "client" else found
        if not victims:
            return
        index = int(pick * len(victims))
        with suppress(psutil.NoSuchProcess):  # psutil checks that the pid has not been reused
            if action == "stop":
                victims[index].suspend()
                self._stopped.append((now + LONGEST_STOP * pause**4, victims[index]))
            elif role == "client":
                self._crowd.kill(members[index])
            else:
                victims[index].kill()
                self._killed.add(victims[index])
            self.dealt[f"{action} {role}"] += 1

    def close(self) -> None:
        self.resume(math.inf)
        if self._reloading.is_alive():
            self._reloading.join(RELOAD_TIME)

    def _all_answered(self, members: list[Member]) -> bool:
        """Since the blow fell due. It could end a request that is stuck, and so hide it."""
        stopped = [process for _, process in self._stopped]
        calling = [each for each in members if each.answered and each.process not in stopped]
        return bool(calling) and all(each.answered > self._due for each in calling)

    def _in_background(self, work: Callable[[T], None], argument: T) -> None:
        self._reloading = threading.Thread(target=work, args=[argument], daemon=True)
        self._reloading.start()

    def _reload_damaged(self, damage: Damage) -> None:
        with damage.of_an_original() as victim, suppress(ServiceDead, LoadFailed, ConfigError):
            if victim is not None:
                self.dealt["damage original"] += 1
                self._client.reload(timeout=RELOAD_TIME)
                self.problems.append(f"a reload has accepted a damaged {victim.name}")

    def _reload(self, engine: str) -> None:
        try:
            self._client.reload(timeout=RELOAD_TIME, engines=[engine])
            self.dealt["reload engine"] += 1
        except (ServiceDead, LoadFailed):
            pass  # a kill has hit the server, or the workers that it tried
        except InferdError as error:
            self.problems.append(f"a reload failed: {error}")

    def resume(self, now: float) -> None:
        for entry in [entry for entry in self._stopped if entry[0] <= now]:
            self._stopped.remove(entry)
            with suppress(psutil.NoSuchProcess):
                entry[1].resume()
