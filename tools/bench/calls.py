"""`infer` on real models at a stream's pace, against the floor of the same channel."""

import os
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from inferd.ipc.messages import ChannelName
from inferd.runtime.server.usage import cpu_seconds
from inferd.sdk import Client, Service
from inferd.tools.bench import floor
from inferd.tools.bench.measure import Figure, Settings, Times, skip, take_turns

MODELS = (
    "models/kws_ref_model.tflite",
    "models/vww_96_int8.tflite",
    "public/voice/silero_vad.onnx",
)
CHANNELS: tuple[ChannelName, ...] = ("lane", "zmq")


def measure(settings: Settings) -> Iterator[Figure]:
    if settings.own_model is not None:
        yield from _timed(settings.own_model, settings)
    elif settings.data is not None:
        for name in MODELS:
            yield from _timed(settings.data / name, settings)
    else:
        skip("the calls", "give --model or --data")


def _timed(model: Path, settings: Settings) -> Iterator[Figure]:
    run, inputs = floor.in_process(model)
    outputs, name = run(inputs), model.stem
    with ExitStack() as stack:
        engines = {name: {"model": model}}
        client = stack.enter_context(
            Client(stack.enter_context(Service(config={"engines": engines})).dir)
        )
        calls: dict[str, Callable[[], object]] = {}
        pids: dict[str, int] = {}
        for channel in CHANNELS:
            bare = f"{channel} floor"
            calls[bare], pids[bare] = stack.enter_context(
                floor.across(model, channel, inputs, outputs)
            )
            calls[channel] = partial(client.prepare(name, channel=channel).infer, *inputs)
            pids[channel] = client.status()["engines"][name]["workers"][0]["pid"]
            answer = calls[channel]()
            for got, wanted in zip(
                answer if type(answer) is tuple else [answer], outputs, strict=True
            ):
                np.testing.assert_array_equal(got, wanted)

        for rate in (100, 30):
            times, used = {key: Times() for key in calls}, {key: list[float]() for key in calls}
            each = settings.count(rate // 2)
            for _ in range(settings.count(8)):
                for key, call in calls.items():
                    call()
                    before = _cpu_time(pids[key])
                    times[key] += take_turns({key: call}, 1, each, 1 / rate, warm_up=False)[key]
                    used[key].append((_cpu_time(pids[key]) - before) / each)
            for channel in CHANNELS:
                case, bare = f"{name}, {channel}, {rate} a second", f"{channel} floor"
                yield times[channel].figure(case, ("the floor", times[bare]))
                ours, theirs = (statistics.median(used[key]) for key in (channel, bare))
                yield Figure(f"{case}, CPU time", ours, "µs", None, "the floor", theirs)

        calls = {channel: calls[channel] for channel in CHANNELS}
        times = take_turns({**calls, "own": partial(run, inputs)}, settings.count(20), 100)
        for channel in CHANNELS:
            own = ("the model in process", times["own"])
            yield times[channel].figure(f"{name}, {channel}, back to back", own)


def _cpu_time(worker: int) -> float:
    """Of all threads of this process and the worker, in microseconds."""
    return (cpu_seconds(os.getpid()) + cpu_seconds(worker)) * 1e6
