"""Reloads, unloads, kills, stops, crashes, damaged files and a tight budget, on a seeded schedule.

The processes are all descendants of this one.
"""

import math
import os
import random
import resource
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from inferd.sdk import Client, ConfigError, InferdError, LimitExceeded, LoadFailed, ServiceDead
from inferd.tools.commands.stress.crowd import Crowd, Member
from inferd.tools.commands.stress.damage import Damage
from inferd.tools.commands.stress.usage import service_processes
from inferd.tools.commands.stress.workload import LONGEST_STOP, SHARING, Plan

T = TypeVar("T")

RELOAD_TIME = 300.0
TIGHT_TIME, APART_TIME = 1.0, 0.3
WITH_DAMAGE = 0.2  # the share of blows that a damaged file goes with

_BLOWS = {
    ("kill", "worker"): 34,
    ("crash", "thread"): 6,
    ("unload", "engine"): 4,
    ("tighten", "budget"): 4,
    ("kill", "client"): 16,
    ("kill", "server"): 8,
    ("kill", "template"): 6,
    ("reload", "engine"): 6,
    ("stop", "template"): 2,
    ("stop", "worker"): 8,
    ("stop", "client"): 6,
    ("stop", "server"): 6,
}


def kills(blows: Mapping[str, int]) -> int:
    return sum(count for blow, count in blows.items() if blow.startswith("kill"))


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
        # The thread that deals these adds no key.
        later = "reload engine", "unload engine", "tighten budget", "damage original"
        self.dealt = Counter(dict.fromkeys(later, 0))
        self._supervisor = supervisor
        self.problems: list[str] = []
        self.evictions = 0  # at least: a server that is killed takes its account with it
        self._client, self._crowd = client, crowd
        self._engines = [target.engine for target in plan.engines]
        self._reloading = threading.Thread()
        self._random = random.Random(plan.seed)
        self._damage, self._interval = damage, interval
        self._own_files = damage if plan.built_in and plan.chaos else None  # which it may change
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
        engine = self._engines[int(pick * len(self._engines))] if self._engines else ""
        if action in ("reload", "unload", "tighten", "crash"):
            if is_free:
                self._deal_to_an_engine(action, engine, pick)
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
        self._reunite()

    def _deal_to_an_engine(self, action: str, engine: str, pick: float) -> None:
        """Only the built-in engines have files with which a crash or a budget can be undone."""
        if action == "reload":
            self._in_background(self._reload, engine)
        elif action == "unload":
            self._in_background(self._unload, engine)
        elif self._own_files and action == "tighten":
            self._in_background(self._tighten, 0.8 + pick / 4)
        elif self._own_files and self._crash(SHARING[int(pick * len(SHARING))]):
            self.dealt["crash thread"] += 1
            self._in_background(self._reunite, APART_TIME)

    def _crash(self, engine: str) -> bool:
        """Send SIGSEGV to its thread in a shared worker. Linux prefers the thread with that id."""
        for role, process in service_processes(self._supervisor):
            with suppress(OSError, psutil.Error):
                for name in Path(f"/proc/{process.pid}/task").glob("*/comm"):
                    thread = int(name.parent.name)
                    is_guest = role == "worker" and thread != process.pid
                    if is_guest and name.read_text().endswith(f":{engine}\n"):
                        process.rlimit(resource.RLIMIT_CORE, (0, 0))
                        os.kill(thread, signal.SIGSEGV)
                        return True
        return False

    def _reunite(self, delay: float = 0.0) -> None:
        """Update the built-in engines that have moved apart, so that they share again."""
        time.sleep(delay)
        for name in SHARING if self._own_files else ():
            with suppress(ServiceDead):
                if self._own_files and self._client.status()["engines"][name]["apart"]:
                    self._own_files.update(name)
                    self._reload(name)

    def _unload(self, engine: str) -> None:
        with suppress(ServiceDead):
            self._client.unload(engine, RELOAD_TIME)
            self.dealt["unload engine"] += 1

    def _tighten(self, share: float) -> None:
        """For a moment, give the service a budget of this share of what it uses."""
        assert self._own_files is not None
        with suppress(ServiceDead, LoadFailed, LimitExceeded):
            start = time.monotonic()
            self._own_files.set_budget(int(self._client.status()["memory"] * share))
            self._client.reload(timeout=RELOAD_TIME)
            self.dealt["tighten budget"] += 1
            time.sleep(TIGHT_TIME)
            self.evictions += sum(
                "was unloaded" in action["text"]
                for action in self._client.status()["budget"]["actions"]
                if action["age"] < time.monotonic() - start
            )
        self._own_files.set_budget(None)
        for _ in range(10):  # a kill may hit any of them
            with suppress(ServiceDead, LoadFailed, LimitExceeded):
                self._client.reload(timeout=RELOAD_TIME)
                return
            time.sleep(0.1)
        self.problems.append("no reload has lifted a tight budget")

    def _all_answered(self, members: list[Member]) -> bool:
        """Since the blow fell due. It could end a request that is stuck, and so hide it."""
        stopped = [process for _, process in self._stopped]
        calling = [each for each in members if each.answered and each.process not in stopped]
        return bool(calling) and all(each.answered > self._due for each in calling)

    def _in_background(self, work: Callable[[T], None], argument: T) -> None:
        def guarded() -> None:
            try:
                work(argument)
            except Exception as error:
                self.problems.append(f"a blow failed: {type(error).__name__}: {error}")

        self._reloading = threading.Thread(target=guarded, daemon=True)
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
