"""The engines of `examples/assistant`: what a stream costs, how soon one stops, and who waits.

It needs that example's libraries and models.
"""

import importlib.util
import random
import runpy
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from inferd.runtime.server.usage import cpu_seconds
from inferd.sdk import Client, InvalidInput, Service, Session, kws
from inferd.tools.bench.measure import Figure, Settings, Times, helper, skip, take_turns

EXAMPLE = Path(__file__).parents[1] / "examples/assistant"
QUESTION, TOKENS = "Tell me a long story about a dog.", 48
HOP = 0.03  # seconds of audio for one run of the wake word's model

_LOAD = """
import sys
from inferd.sdk import Client
folder, engine, text = sys.argv[1:]
session = Client(folder).prepare(engine)
while True:
    for chunk in session.stream(*[text] if engine == "chat" else [text * 5, None]):
        print(end=".", flush=True)
"""


def measure(settings: Settings) -> Iterator[Figure]:
    needed = ("faster_whisper", "onnxruntime_genai", "piper", "pymicro_features")
    if not (EXAMPLE / "models").is_dir() or not all(map(importlib.util.find_spec, needed)):
        skip("the assistant's figures", "set it up as docs/assistant.md says")
        return
    with Service(config=EXAMPLE / "inferd.toml") as service, Client(service.dir) as client:
        yield from _tokens(client, settings)
        yield from _wake_word(service, client, settings)


def _tokens(client: Client, settings: Settings) -> Iterator[Figure]:
    """The baseline is the plugin's own calls to the library. Both include reading the prompt."""
    plugin = runpy.run_path(str(EXAMPLE / "plugins/chat.py"))
    local = plugin["LanguageModel"](EXAMPLE / "models/chat", 1, plugin["Options"]())
    answers = set[tuple[str, ...]]()

    def read(answer: Callable[[], Iterable[str]]) -> Callable[[], None]:
        return lambda: answers.add(tuple(answer()))

    with client.prepare("chat") as chat:
        ways = {
            "local": read(partial(local.answer, QUESTION, plugin["Parameters"](TOKENS))),
            "served": read(partial(chat.stream, QUESTION, {"max_tokens": TOKENS})),
        }
        times = take_turns(ways, 1 + settings.count(10), 1, warm_up=False)
        if [*map(len, answers)] != [TOKENS]:
            raise RuntimeError(f"the two ways did not give the same {TOKENS} tokens")
        theirs, ours = (1e6 * TOKENS / median(each[1:]) for each in times.values())
        yield Figure("SmolLM2, tokens through a stream", ours, "/s", None, "in process", theirs)
        token, cancels = Times(), Times()
        phases = random.Random(0)
        for _ in range(settings.count(30)):
            cancels.append(_cancel(chat, token, phases.random()))
        yield cancels.figure("SmolLM2, from a cancel until it is free", ("one token", token))


def _cancel(chat: Session, token: Times, phase: float) -> float:
    """Cancel at some point of a token. The next stream, which is refused, has to wait for that."""
    with chat.stream(QUESTION) as stream:
        next(stream)
        start = time.perf_counter()
        for _ in range(4):
            next(stream)
        token.append(1e6 * (time.perf_counter() - start) / 4)
        time.sleep(phase * token[-1] / 1e6)
        start = time.perf_counter()
    with suppress(InvalidInput):
        next(chat.stream(0))
    return 1e6 * (time.perf_counter() - start)


def _wake_word(service: Service, client: Client, settings: Settings) -> Iterator[Figure]:
    """Idle and loaded runs alternate. The load's clients are processes of their own."""
    noise = np.random.default_rng(0).integers(-3000, 3000, int(16_000 * HOP), np.int16).tobytes()
    engines = client.status()["engines"]
    pids = [engines[name]["workers"][0]["pid"] for name in ("chat", "voice")]
    idle, loaded, busy = Times(), Times(), list[float]()
    with kws.KeywordSpotter("wake", print, client=client, wait=True) as spotter:

        def listen() -> Times:
            return take_turns({"": partial(spotter.feed, noise)}, 1, 100, HOP)[""]

        for _ in range(settings.count(5)):
            while any(each["streams"] for each in client.status()["engines"].values()):
                time.sleep(0.01)
            idle += listen()
            with ExitStack() as stack:
                loads = [helper(_LOAD, service.dir, name, QUESTION) for name in ("chat", "voice")]
                for load in [*map(stack.enter_context, loads)]:
                    assert load.stdout is not None
                    load.stdout.read(1)
                used, start = sum(map(cpu_seconds, pids)), time.monotonic()
                loaded += listen()
                busy.append((sum(map(cpu_seconds, pids)) - used) / (time.monotonic() - start))
    name = "a wake word beside SmolLM2 and Piper"
    yield Figure(f"{name}, median", loaded.p50, "µs", None, "idle", idle.p50)
    yield Figure(f"{name}, p99", loaded.p99, "µs", None, "idle", idle.p99)
    yield Figure(f"{name}, the CPU time of those two", 100 * median(busy), "%")
