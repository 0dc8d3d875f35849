"""Eight clients of one engine with `max_batch`, against a batch of eight that is made by hand."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from statistics import median
from time import perf_counter

import numpy as np

from inferd.sdk import Client, Service
from inferd.tools.bench.footprint import LARGE
from inferd.tools.bench.measure import Figure, Settings, skip

CLIENTS = 8
TOKENS = 16  # a short sentence
SECONDS = 1.0  # of each turn


def measure(settings: Settings) -> Iterator[Figure]:
    model = settings.data and settings.data / LARGE
    if model is None or not model.exists():
        skip("the batching figures", f"--data has no {LARGE}")
        return
    ids = np.random.default_rng(0).integers(1000, 30000, (CLIENTS, TOKENS))
    batch = [ids, np.ones_like(ids), np.zeros_like(ids)]
    rows = [[each[at : at + 1] for each in batch] for at in range(CLIENTS)]
    engines = {"alone": {"model": model}, "batched": {"model": model, "max_batch": CLIENTS}}
    with Service(config={"engines": engines}) as service, ExitStack() as stack:

        def caller(engine: str, inputs: Sequence[object]) -> Callable[[], object]:
            client = stack.enter_context(Client(service.dir))
            return partial(stack.enter_context(client.prepare(engine)).infer, *inputs)

        turns = {name: [caller(name, row) for row in rows] for name in engines}
        turns["by hand"] = [caller("alone", batch)]
        rates: dict[str, list[float]] = {name: [] for name in turns}
        for _ in range(settings.count(7)):
            for name, calls in turns.items():
                rates[name].append(_rate(calls) * CLIENTS / len(calls))
    alone, batched, by_hand = map(median, rates.values())
    name = f"MiniLM, {CLIENTS} clients, {TOKENS} tokens, max_batch = {CLIENTS}"
    yield Figure(name, batched, "/s", None, "a batch made by hand", by_hand)
    yield Figure(name, batched, "/s", None, "no batching", alone)


def _rate(calls: Sequence[Callable[[], object]]) -> float:
    """Answers a second, when each caller asks again as soon as it has one."""
    start = perf_counter()

    def repeat(call: Callable[[], object]) -> int:
        count = 0
        while perf_counter() < start + SECONDS:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(len(calls)) as threads:
        return sum(threads.map(repeat, calls)) / (perf_counter() - start)
