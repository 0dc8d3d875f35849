"""This describes the service to the rules of its memory, and carries out their plan."""

import math
from collections import deque
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any
from weakref import WeakSet

from inferd.runtime.config.room import Room, hard_rooms
from inferd.runtime.config.settings import IMPORTANCE, EngineConfig
from inferd.runtime.server import usage
from inferd.runtime.server.budget import rules
from inferd.runtime.server.budget.growth import NOTICED
from inferd.runtime.server.budget.rules import Demand, Do, Grower, Loaded
from inferd.runtime.server.budget.samples import RECOUNT_AFTER, Descendants, Sample
from inferd.runtime.server.context import Context, OnRoom
from inferd.runtime.server.engine import Engine
from inferd.runtime.server.process import Process, processes
from inferd.runtime.server.worker import Host, WorkerRecord
from inferd.runtime.shared.control import Leaving
from inferd.runtime.shared.log import log

REMEMBERED = 20  # of its latest actions, for the status


class MemoryOwner:
    """`wake` asks for a `review` soon."""

    def __init__(
        self, context: Context, engines: Mapping[str, Engine], wake: Callable[[], None]
    ) -> None:
        self.samples: dict[Host, Sample] = {}
        self._context, self._engines, self._wake = context, engines, wake
        self._hard = hard_rooms()
        self._descendants = Descendants()
        self._demands: deque[tuple[Demand, OnRoom]] = deque()
        self._actions: deque[tuple[float, list[str], str]] = deque(maxlen=REMEMBERED)
        self._others = 0, -math.inf  # the memory of all but workers and results, and when it was
        self._asked_clients = -math.inf
        self._measured: WeakSet[WorkerRecord] = WeakSet()

    def hard_rooms(self) -> list[Room]:
        """A server with no descriptor to spare goes by what it has read last."""
        with suppress(OSError):
            self._hard = hard_rooms()
        return self._hard

    def room(self, hard: Sequence[Room] = ()) -> Room:
        """Give what is left under the limit that the service would meet first.

        A reload that raises `memory` has that room for its candidates.
        """
        rooms, present = [*(hard or self.hard_rooms())], self._context.config
        limit, proposed = present.memory, (self._context.proposed or present).memory
        if limit is not None and proposed is not None:
            budget = max(limit, proposed)
            rooms.append(Room(budget - self._used(), budget, "the setting `memory`", hard=False))
        return min(rooms, key=lambda each: each.spare)

    def ask(
        self,
        engine: str,
        config: EngineConfig,
        size: int,
        then: OnRoom,
        patience: float = 0.0,
        insists: bool = False,
    ) -> bool:
        """This is the context's `ask_for_room`."""
        self._follow_processes()
        rank, now = IMPORTANCE[config.importance], monotonic()
        demand = Demand(engine, rank, size, now, patience, insists)
        loading = (self._describe(w, {}) for w in self._workers() if w.state == "loading")
        ahead = rules.promised_to(loading) + sum(each.size for each, _ in self._demands)
        fits = self.room().spare >= size + ahead
        if not fits:
            self._demands.append((demand, then))
        if patience or not fits:  # a load that starts at once must be watched too
            self._wake()
        return fits

    def review(self, now: float, hard: Sequence[Room]) -> bool:
        """Measure, and act if need be. Say whether something is under way."""
        descendants = self._descendants.find()
        self._follow_processes()
        total, before = min(each.total for each in hard), {}
        for process, sample in self.samples.items():
            before[sample] = sample.size.private
            sample.take(now, descendants.get(process.pid or 0, []))
            sample.tell_the_kernel(total)
            self._learn_sizes(sample)
        room = self.room(hard)
        for sample in self.samples.values():
            if sample.collect_trim() and (freed := before[sample] - sample.size.private) >= NOTICED:
                self._note(sample.process.workers, f"gave back {_mb(freed)}, {_left(room)}")
        self._follow_clients(now)
        for engine in self._engines.values():
            if engine.admission.refusal:
                rank = IMPORTANCE[engine.config.importance]
                engine.admission.on_room(rules.within_reach(now, room, self._loaded(), rank))
        return self._decide(now, room)

    def beside(self, worker: WorkerRecord) -> int:
        """Give the memory of its descendants, and the shared memory that its plugin has made."""
        sample = self.samples.get(worker.process)
        return int(sample.beside * worker.share) if sample else 0

    def overhead(self) -> int:
        """Count the memory of all but the workers and the results, with each stored file once."""
        copies: dict[str, int] = {}
        for engine in self._engines.values():
            copies |= engine.files.sizes()[1]
        own = sum(usage.pages_of(pid).share for pid in self._context.own_pids)
        return own + sum(copies.values())

    def report(self, engines: Collection[str]) -> dict[str, Any]:
        """Describe the budget, and what was done to these engines to keep it."""
        room, now = self.room(), monotonic()
        actions = [
            {"age": now - when, "engines": names, "text": text}
            for when, names, text in self._actions
            if all(name in engines for name in names)
        ]
        return {"total": room.total, "free": room.free, "set_by": room.name, "actions": actions}

    def _decide(self, now: float, room: Room) -> bool:
        """The most important demand goes first.

        Loads stand in line, or small ones would take the room that is being made for a large one.
        """
        waiting: list[tuple[Demand, OnRoom] | None] = []
        waiting += sorted(self._demands, key=lambda each: -each[0].importance)
        if not waiting and room.spare > room.total // 2:
            return False  # so a device with plenty of room counts no pages
        acted = a_load_waits = False
        for asked in waiting or [None]:
            demand = asked[0] if asked else None
            if demand and demand.patience and a_load_waits:
                demand.since = now
                continue
            found = rules.plan(now, room, self._loaded(), self._growers(), demand)
            for action, key in found.remedies:
                self._carry_out(action, key, room, demand)
            acted = acted or bool(found.remedies)
            if asked and demand and found.granted is not None:
                self._demands.remove(asked)
                refusal = f"it needs about {_mb(demand.size)}, {_left(room)} and no more to free"
                asked[1](None if found.granted else refusal)
                self._follow_processes()  # the next demand must count the load that has started
                room = self.room()
            elif demand and demand.patience:
                a_load_waits = True
        return acted or bool(self._demands)

    def _carry_out(self, action: Do, key: Hashable, room: Room, demand: Demand | None) -> None:
        why = _left(room) + (f", to make room for engine {demand.engine!r}" if demand else "")
        if isinstance(key, WorkerRecord):
            self._remove(action, key, why)
        elif isinstance(key, Sample):
            self._shrink(action, key, why)

    def _remove(self, action: Do, worker: WorkerRecord, why: str) -> None:
        if action is Do.STOP_LOADING:
            worker.engine.admission.on_outgrown(size := self._size_of(worker))
            self._note([worker], f"stopped loading at {_mb(size)}, {why}")
            worker.drain("it does not fit")
        elif worker.state == "ready":  # or it has left with another worker of its engine
            self._note([worker], f"was unloaded, {why}")
            worker.engine.stop("memory is short")

    def _shrink(self, action: Do, sample: Sample, why: str) -> None:
        assert sample.growth is not None
        size, workers = sample.growth.size, sample.process.workers
        grew = f"grew from {_mb(size - sample.growth.grown)} to {_mb(size)}, {why}"
        if action is Do.TRIM:
            sample.trim()
        elif action is Do.REPLACE:
            self._note(workers, f"was replaced, as it {grew}")
            replace(sample.process, grew)
        else:
            self._note(workers, f"was killed, as it {grew}")
            sample.process.kill(grew, *sample.at_work)

    def _note(self, workers: Collection[WorkerRecord], what: str) -> None:
        names = [each.order.name for each in workers]
        text = f"the worker of {' and '.join(f'engine {name!r}' for name in names)} {what}"
        log.warning("%s", text)
        self._actions.append((monotonic(), names, text))

    def _workers(self) -> list[WorkerRecord]:
        return [worker for each in self.samples.values() for worker in each.process.workers]

    def _size_of(self, worker: WorkerRecord) -> int:
        return int(self.samples[worker.process].pages().own * worker.share)

    def _loaded(self) -> list[Loaded]:
        """Describe the workers, but none that is stuck, whose memory may never come back."""
        active_at = {w: at for each in self.samples.values() for w, at in each.active_at.items()}
        return [self._describe(w, active_at) for w in self._workers() if w.state != "stuck"]

    def _describe(self, worker: WorkerRecord, active_at: Mapping[WorkerRecord, float]) -> Loaded:
        engine = worker.engine
        return Loaded(
            key=worker,
            engine=worker.order.name,
            importance=IMPORTANCE[worker.order.engine.importance],
            size=self._size_of(worker),
            state="leaving" if worker.state == "killed" else str(worker.state),
            has_state=_has_state(worker),
            idle_since=max(active_at.get(each, math.inf) for each in engine.workers),
            expected=engine.admission.expected,
            insists=engine.admission.insists,
            ready_since=worker.life.ready_since or -math.inf,
            is_candidate=engine.is_candidate,
        )

    def _growers(self) -> list[Grower]:
        found = []
        for sample in self.samples.values():
            states = {each.state for each in sample.process.workers}
            if sample.growth and states & {"ready", "leaving"}:
                leaving = "ready" not in states
                stateless = not any(map(_has_state, sample.process.workers))
                facts = sample.importance, sample.growth, sample.busy, leaving, stateless
                found.append(Grower(sample, *facts))
        return found

    def _learn_sizes(self, sample: Sample) -> None:
        """Note the size of each engine that has just loaded, for its next load.

        What requests have taken is left out, since in a shared worker they may be another's.
        """
        for worker in sample.process.workers:
            if worker.state == "ready" and sample.growth and worker not in self._measured:
                self._measured.add(worker)
                sample.recount()
                steady = max(sample.pages().own - sample.growth.grown, 0)
                worker.engine.admission.expected = int(steady * worker.share)

    def _follow_processes(self) -> None:
        present = [each for each in processes(self._context) if each.workers]
        if present != list(self.samples):
            self.samples = {each: self.samples.get(each) or Sample(each) for each in present}
            self._others = 0, -math.inf
            for sample in self.samples.values():
                sample.recount()

    def _follow_clients(self, now: float) -> None:
        """Only a client knows when it frees the results of a worker that is gone."""
        if now - self._asked_clients > rules.RECENT:
            self._asked_clients = now
            for client in self._context.clients:
                client.count_what_is_kept()

    def _used(self) -> int:
        """Count the service's memory as `inferd status` does."""
        now = monotonic()
        is_loading = any(each.state == "loading" for each in self._workers())
        if is_loading or now - self._others[1] > RECOUNT_AFTER:  # the template imports meanwhile
            self._others = self.overhead(), now
        workers = sum(each.pages().share for each in self.samples.values())
        return self._others[0] + self._context.memory.held + workers


def replace(process: Process, reason: str) -> None:
    """Have its engines finish their requests, and go on in a new process."""
    for worker in process.workers:
        if worker.state == "ready":
            worker.engine.on_leaving(Leaving(f"it {reason}", idle=False))
    process.drain(f"it {reason}")


def _has_state(worker: WorkerRecord) -> bool:
    return bool(worker.engine.sessions and worker.info and not worker.info.stateless)


def _left(room: Room) -> str:
    return f"with {_mb(room.free)} left of the {_mb(room.total)} of {room.name}"


def _mb(size: int) -> str:
    return f"{max(size, 0) / 1e6:.0f} MB"
