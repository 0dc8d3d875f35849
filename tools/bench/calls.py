"""`infer` on real models at a stream's pace, against the floor of the same channel."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from time import sleep

import numpy as np

from inferd.ipc.messages import ChannelName
from inferd.runtime.server.usage import cpu_seconds
from inferd.sdk import Client, Service, decode
from inferd.tools.bench import bytecodes, floor
from inferd.tools.bench.measure import Figure, Settings, Times, skip, take_turns

MODELS = (
    "models/kws_ref_model.tflite",
    "models/vww_96_int8.tflite",
    "public/voice/silero_vad.onnx",
)
CHANNELS: tuple[ChannelName, ...] = ("lane", "zmq")

_COUNTING = """
from inferd.sdk.plugin import plugin_interface_impl
from inferd.tools.bench.bytecodes import Counting

@plugin_interface_impl(name="counting", version=1, api="1.0")
class Declared(Counting):
    pass
"""


def measure(settings: Settings) -> Iterator[Figure]:
    models = [settings.data / name for name in MODELS] if settings.data else []
    if settings.model is not None and settings.model not in models:
        models = [settings.model]
    if not models:
        skip("the calls", "give --model or --data")
        return
    for model in models:
        yield from _timed(model, settings)
    yield from _counted(models[0], settings.count(200))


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
                yield times[channel].figure(case, ("the floor", times[bare]), at_most=1.3)
                ours, theirs = (statistics.median(used[key]) for key in (channel, bare))
                yield Figure(
                    f"{case}, CPU time", ours, "µs", None, "the floor", theirs, at_most=1.35
                )

        calls = {channel: calls[channel] for channel in CHANNELS}
        times = take_turns({**calls, "own": partial(run, inputs)}, settings.count(20), 100)
        for channel in CHANNELS:
            own = ("the model in process", times["own"])
            yield times[channel].figure(f"{name}, {channel}, back to back", own)


def _counted(model: Path, count: int) -> Iterator[Figure]:
    _, inputs = floor.in_process(model)
    with tempfile.TemporaryDirectory(prefix="inferd-") as folder:
        Path(folder, "counting.py").write_text(_COUNTING)
        config = {
            "plugin_path": [folder],
            "engines": {"it": {"plugin": "counting", "model": model}},
        }
        with Service(config=config) as service, Client(service.dir) as client:
            for channel in CHANNELS:
                session, counter = client.prepare("it", channel=channel), bytecodes.Counter()
                for _ in range(3):
                    session.infer(*inputs)
                session.set_option("start")
                for _ in range(count):
                    sleep(0.005)
                    counter.run(session.infer, *inputs)
                with session.get_option("stop") as result:
                    sides = {"caller": counter.count, "worker": decode(result)[0]}
                for side, total in sides.items():
                    name = f"{model.stem}, {channel}, bytecodes in the {side}"
                    yield Figure(name, total / count, "", at_most=400)


def _cpu_time(worker: int) -> float:
    """Of all threads of this process and the worker, in microseconds."""
    return (cpu_seconds(os.getpid()) + cpu_seconds(worker)) * 1e6
